"""Which of a prediction's outputs is voted on, and which are held against labels."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import dspy

from medprompt_dspy.answers.kinds import Equal

VOTE_FIELDS = ("votes", "votes_by_field", "agreement", "stopped_early", "ballots")
NEVER_VOTED_ON = ("reasoning", "demos", "logprobs", "trajectory")


class Judged(NamedTuple):
    field: str
    others: list[str]  # These are voted on too where they can be, and must match their labels.
    equal: Equal | None
    in_any_order: bool = False  # Lists of labels were voted on as sets.


class JudgedPrediction(dspy.Prediction):
    how_judged: Judged | None = None


def judged(outputs: Any, named: str | None = None, equal: Equal | None = None) -> Judged:
    """The field that the user named, or else `answer`, or else the last output along with all the others."""
    if not isinstance(outputs, dspy.Example | Mapping):
        raise TypeError(f"A module that is voted on must return a dspy.Prediction, not {type(outputs).__name__}.")
    if not named and isinstance(outputs, JudgedPrediction) and outputs.how_judged:
        return outputs.how_judged._replace(equal=equal or outputs.how_judged.equal)
    names = [name for name in outputs if name not in NEVER_VOTED_ON]
    *others, field = [named] if named else ["answer"] if "answer" in names or not names else names
    if field not in outputs:
        raise ValueError(f"There is no field {field!r} to vote on: the module returned {list(outputs)}.")
    return Judged(field, others, equal)


def require_free_names(outputs: Iterable[str]) -> None:
    if taken := [name for name in outputs if name in VOTE_FIELDS]:
        raise ValueError(f"The vote's own {taken[0]!r} would hide the output of that name: rename the output.")
