"""A vote's plan: who casts each ballot, what it weighs, and when to stop."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import cycle, islice
from typing import Annotated, Any, Literal, NamedTuple, Self

import dspy
import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, InstanceOf, TypeAdapter

from medprompt_dspy.answers.kinds import Equal
from medprompt_dspy.calls.context import ALLOWANCE, Allowance
from medprompt_dspy.calls.models import describe_model, describe_server
from medprompt_dspy.errors import SavedProgramError
from medprompt_dspy.prompts.description import describe_models
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.support.digests import digest, name_of
from medprompt_dspy.support.limits import MAX_K, MAX_VOTES
from medprompt_dspy.support.state import State
from medprompt_dspy.voting import counting
from medprompt_dspy.voting.calibration import Calibration

Prefer = Literal["cost", "speed"]
Consensus = Literal["majority", "each", "embedding", "model"]
_Positive = Annotated[float, Field(gt=0, le=MAX_VOTES)]
_Weight = Annotated[float, Field(ge=0, le=MAX_VOTES)]
_ALWAYS_SAVED = ("votes", "lead", "stop_early", "prefer", "seed", "field", "consensus")
# Left out where they have these values, so that a plain vote is described as it is in format 1.
_SAVED_IF_SET: dict[str, Any] = {"soft": False, "shuffle": True}
USUAL_VOTES = 5
_sure_to_be_needed = lru_cache(1_024)(counting.sure_to_be_needed)  # Most votes go one of a few ways.


class Voter(NamedTuple):
    """Places in the vote's lists of modules and models. A tuned voter may use less than its module offers."""

    module: int = 0
    model: int | None = None
    most_demos: int | None = None
    may_reason: bool = True

    def settings(self, models: Sequence[dspy.BaseLM]) -> dict[str, Any]:
        """For `dspy.context`, while it votes."""
        settings = {} if self.model is None else {"lm": models[self.model]}
        if self.most_demos is None and self.may_reason:
            return settings
        return settings | ALLOWANCE.to(
            Allowance(MAX_K if self.most_demos is None else self.most_demos, self.may_reason)
        )


@dataclass(frozen=True)
class Plan:
    """Every tuple has an entry for each ballot that may be cast. A voter that comes again casts its next one.

    Voting stops when the winner can't change (if `stop_early`), or is ahead by that ballot's lead, in units of weight.
    If `soft`, a ballot's marks are its probabilities, passed through `counting.temper` with its temperature.
    Labels have probabilities only with `soft_labels`, which a plan that was measured without them lacks.

    A hand-set plan may have two more rules. In a panel, `ranks` numbers each ballot's model, and a tie goes to the
    later one. With `leads_need_proof`, a ballot builds a lead only as far as its probabilities show it to be sure.
    """

    voters: tuple[Voter, ...]
    weights: tuple[float, ...]
    temperatures: tuple[float, ...]
    leads: tuple[float | None, ...]
    soft: bool
    stop_early: bool
    ranks: tuple[int, ...] = ()
    leads_need_proof: bool = False
    soft_labels: bool = False

    @classmethod
    def of(
        cls,
        voters: Sequence[Voter],
        weights: Sequence[float] | None = None,
        *,
        temperatures: Sequence[float] | None = None,
        lead: float | counting.Leads | None = None,
        soft: bool = False,
        stop_early: bool = True,
    ) -> Self:
        """By default, a counted vote in which all ballots weigh the same. A single `lead` serves for every ballot."""
        ones = [1.0] * len(voters)
        leads = lead if isinstance(lead, Sequence) else [lead] * len(voters)
        return cls(tuple(voters), tuple(weights or ones), tuple(temperatures or ones), tuple(leads), soft, stop_early)

    def __post_init__(self) -> None:
        for name in ("weights", "temperatures", "leads"):
            if (given := len(getattr(self, name))) != len(self):
                raise ValueError(f"{name} must have one number for each of the {len(self)} voters, not {given}.")
        if not all(weight >= 0 for weight in self.weights):
            raise ValueError(f"A vote needs a weight of zero or more for each ballot, not {self.weights}.")
        if not 0 < sum(self.weights) <= counting.MOST_WEIGHT:
            raise ValueError(
                f"The weights must add up to more than 0 and at most {counting.MOST_WEIGHT:,}: {self.weights}."
            )
        if not all(number is None or number > 0 for number in (*self.temperatures, *self.leads)):
            raise ValueError(f"Temperatures and leads must be above zero, not {self.temperatures} and {self.leads}.")

    def __len__(self) -> int:
        return len(self.voters)

    def turn(self, number: int) -> int:
        """How many ballots its voter casts before this one. It picks the order, which is then the same in any panel."""
        return self.voters[:number].count(self.voters[number])

    def repeats(self, voter: Voter) -> bool:
        return self.voters.count(voter) > 1

    def over(self, votes: int) -> Plan:
        """Cut short, or gone through again, to have this many ballots. A lead holds only the first time through."""

        def in_turn(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(islice(cycle(values), votes))

        leads = (*self.leads, *[None] * votes)[:votes]
        cycled = {name: in_turn(getattr(self, name)) for name in ("voters", "weights", "temperatures", "ranks")}
        return replace(self, leads=leads, **cycled)  # type: ignore[arg-type]

    def sure_to_be_needed(self, marks: ArrayLike, proven: Sequence[float] = ()) -> int:
        rows = tuple(map(tuple, np.asarray(marks).tolist()))
        proven = tuple(proven) if self.leads_need_proof else ()
        return _sure_to_be_needed(rows, self.weights, self.leads, self.stop_early, self.ranks, proven)

    def replay(self, marks: ArrayLike) -> counting.Outcome:
        if self.ranks or self.leads_need_proof:
            raise ValueError("A replay doesn't follow a hand-set plan's rules for ties and leads.")
        return counting.replay(marks, self.weights, self.leads, self.stop_early)

    def dump(self) -> dict[str, Any]:
        """The part that no setting of a vote gives."""
        saved: dict[str, Any] = {
            "voters": [list(voter) for voter in self.voters],
            "temperatures": list(self.temperatures),
        }
        if any(self.leads):
            saved["leads"] = list(self.leads)
        return saved | {"soft_labels": True} if self.soft_labels else saved

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        voters = TypeAdapter(list[Voter]).validate_python(saved["voters"])
        plan = cls.of(voters, temperatures=saved.get("temperatures"), lead=saved.get("leads"))
        return replace(plan, soft_labels=bool(saved.get("soft_labels")))


class Models(tuple[dspy.BaseLM, ...]):
    """A panel's models. Copies of a program share them, and a saved file holds only their names."""

    def __new__(cls, models: Sequence[dspy.BaseLM] | None = None) -> Self:
        if not (isinstance(models or (), list | tuple) and all(isinstance(lm, dspy.BaseLM) for lm in models or ())):
            raise TypeError("models must be a list of dspy.LM, such as [dspy.LM('openai/gpt-6-luna')].")
        return super().__new__(cls, models or ())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def dump(self) -> list[dict[str, str]]:
        return [{"name": lm.model, "settings": digest(describe_model(lm), describe_server(lm))[:8]} for lm in self]

    def matching(self, saved: list[dict[str, str]]) -> Models:
        """The caller's models for the saved names. Models that share a name are told apart by their settings."""
        own, chosen = self.dump(), []
        names = [Counter(entry["name"] for entry in side) for side in (own, saved)]
        for wanted in saved:
            name = wanted["name"]
            is_shared = any(count[name] > 1 for count in names)
            found = (
                lm
                for lm, entry in zip(self, own, strict=True)
                if (entry == wanted if is_shared else entry["name"] == name)
            )
            if (lm := next(found, None)) is None:
                settings = ", with the settings and server that it had" if is_shared else ""
                raise SavedProgramError(
                    f"The saved program votes with {name}{settings}: pass it in models= before loading."
                )
            chosen.append(lm)
        return Models(chosen)


class Voting(State):
    """A vote's settings, as they are checked and saved."""

    section = "voting"

    votes: int = Field(ge=1, le=MAX_VOTES)
    lead: _Positive | None
    stop_early: bool
    prefer: Prefer
    seed: int = Field(ge=0)
    field: str | None
    equal: Equal | None
    consensus: Consensus
    soft: bool
    shuffle: bool
    models: InstanceOf[Models]
    weights: list[_Weight] | None = Field(strict=False)  # One for each voter.
    embedding: Embedding
    calibration: InstanceOf[Calibration] | None = None
    tuned: InstanceOf[Plan] | None = None  # The settings above, which the user may still change, overrule it.
    tuning: dict[str, Any] | None = None

    def voters(self, modules: int) -> list[Voter]:
        """The tuner's, or else each module on its model. A single module or model serves all."""
        if self.tuned:
            return list(self.tuned.voters)
        models = len(self.models)
        if modules > 1 and models > 1 and modules != models:
            raise ValueError(f"Give one model, or one for each of the {modules} modules, not {models}.")
        return [Voter(place % modules, place % models if models else None) for place in range(max(modules, models))]

    @property
    def keeps_first_rules(self) -> bool:
        """Whether a calibration's promise rests on the first edition of the rules."""
        return bool(self.calibration and self.calibration.rules == 1)

    def ranks(self, modules: Sequence[dspy.Module]) -> tuple[int, ...]:
        """Each voter's model, numbered as they first vote, or nothing if they share one. A module may hold its own."""
        own = [set(map(digest, describe_models(module))) if len(modules) > 1 else None for module in modules]
        models = [(voter.settings(self.models).get("lm"), own[voter.module]) for voter in self.voters(len(modules))]
        ranks = tuple(map(models.index, models))
        return ranks if any(ranks) else ()

    def usual_votes(self, modules: Sequence[dspy.Module]) -> int:
        voters = len(self.voters(len(modules)))
        return _equal_turns(voters) if self.ranks(modules) else max(USUAL_VOTES, voters)

    def plan(self, modules: Sequence[dspy.Module]) -> Plan:
        # One model listed twice is one voter, whose ballots must differ.
        voters = [
            voter if voter.model is None else voter._replace(model=self.models.index(self.models[voter.model]))
            for voter in self.voters(len(modules))
        ]
        plan = Plan.of(
            voters,
            self.weights,
            temperatures=self.tuned.temperatures if self.tuned else None,
            lead=self.tuned.leads if self.tuned else None,
            soft=self.soft,
            # Any ballot could change which free text is nearest the others.
            stop_early=self.stop_early and self.consensus in ("majority", "each"),
        )
        if self.tuned:
            plan = replace(plan, soft_labels=self.soft and self.tuned.soft_labels)
        elif not self.keeps_first_rules:
            plan = replace(plan, ranks=self.ranks(modules), soft_labels=self.soft)
        plan = plan.over(self.votes)
        if not self.lead:
            return plan
        return replace(plan, leads=(self.lead,) * self.votes, leads_need_proof=self.soft and not self.keeps_first_rules)

    def follow(self, plan: Plan) -> None:
        self.tuned, self.votes, self.weights = plan, len(plan), list(plan.weights)
        self.lead, self.soft, self.stop_early = None, plan.soft, plan.stop_early

    def describe(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _ALWAYS_SAVED} | {"equal": self.equal and name_of(self.equal)}
        for name, usual in (_SAVED_IF_SET | {"weights": None}).items():
            if (value := getattr(self, name)) != usual:
                settings[name] = value
        if self.tuned:
            settings |= self.tuned.dump()
        calibration = self.calibration and {
            name: value for name, value in vars(self.calibration).items() if name not in ("witness", "rules")
        }
        return settings | {"calibration": calibration}

    def dump(self) -> dict[str, Any]:
        calibration = self.calibration and asdict(self.calibration)
        return self.describe() | {"models": self.models.dump(), "calibration": calibration, "tuning": self.tuning}

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["equal"] and self.equal is None:
            raise SavedProgramError(f"The saved program voted with equal={saved['equal']}: pass that function again.")
        settings = {name: saved[name] for name in _ALWAYS_SAVED}
        settings |= {name: saved.get(name, usual) for name, usual in _SAVED_IF_SET.items()}
        # A plain program's file leaves the caller's panel as it is.
        if saved.get("models") or self.tuned or "weights" in saved or "voters" in saved:
            self.models = self.models.matching(saved["models"]) if saved.get("models") else self.models
            settings |= {"weights": saved.get("weights"), "tuned": Plan.load(saved) if saved.get("voters") else None}
        elif len(set(self.models)) > 1 and saved["votes"] == USUAL_VOTES:
            settings["votes"] = _equal_turns(len(self.models))
        for name, value in (settings | {"tuning": saved.get("tuning")}).items():
            setattr(self, name, value)
        self.calibration = saved["calibration"] and Calibration(**saved["calibration"])


def _equal_turns(voters: int) -> int:
    """The number of ballots nearest the usual one that a panel can share equally."""
    return voters * max(1, round(USUAL_VOTES / voters))
