"""A vote's settings, as they are checked and saved."""

from dataclasses import asdict, dataclass
from typing import Any

from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.support.digests import name_of
from medprompt_dspy.support.limits import MAX_VOTES, require_count, require_one_of
from medprompt_dspy.support.module import SavedProgramError, State
from medprompt_dspy.voting.calibration import Calibration
from medprompt_dspy.voting.election import Equal
from medprompt_dspy.voting.tally import StopRule

_SAVED = ("votes", "lead", "stop_early", "prefer", "seed", "field", "consensus")
_ALLOWED = {"stop_early": (True, False), "prefer": ("cost", "speed"), "consensus": ("majority", "embedding", "model")}


@dataclass(eq=False)
class Voting(State):
    votes: int
    lead: int | None
    stop_early: bool
    prefer: str
    seed: int
    field: str | None
    equal: Equal | None
    consensus: str
    embedding: Embedding
    calibration: Calibration | None = None

    def check(self, name: str, value: Any) -> None:
        if name == "votes" or (name == "lead" and value is not None):
            require_count(name, value, 1, MAX_VOTES)
        elif name == "seed":
            require_count(name, value, 0, 2**63)
        elif name in _ALLOWED:
            require_one_of(name, value, _ALLOWED[name])

    @property
    def rule(self) -> StopRule:
        # Any ballot could change which free text is nearest the others.
        return StopRule(self.votes, self.lead, self.stop_early and self.consensus == "majority")

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED} | {"equal": self.equal and name_of(self.equal)}

    def dump(self) -> dict[str, Any]:
        return self.describe() | {"calibration": self.calibration and asdict(self.calibration)}

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["equal"] and self.equal is None:
            raise SavedProgramError(f"The saved program voted with equal={saved['equal']}: pass that function again.")
        for name in _SAVED:
            setattr(self, name, saved[name])
        self.calibration = saved["calibration"] and Calibration(**saved["calibration"])
