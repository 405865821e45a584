"""A run's figures. The keys of `summary.json` are these fields' names, so renaming one breaks users' scripts."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np

from medprompt_dspy.answers.options import LETTERS, POSITIONS
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.report.wording import tally_text
from medprompt_dspy.runs.records import Record
from medprompt_dspy.runs.statistics import Difference, Estimate, mean_score

_MOST_TALLIES = 12
_MARGIN_EDGES = (1.0, 0.95, 0.8, 0.6, 0.4, 0.2, 0.0)  # Soft votes crowd near 1, so the top band is narrow.
_MOST_COVERAGE_POINTS = 50


@dataclass(frozen=True)
class PositionShares:
    chosen: float
    right: float


@dataclass(frozen=True)
class PositionBias:
    """How often each position was chosen, beside how often it held the key."""

    ballots_a_question: int
    ballots: int
    positions: dict[str, PositionShares]


@dataclass(frozen=True)
class CoveragePoint:
    """The share of questions won by at least `margin`, and the error among them."""

    margin: float
    coverage: float
    error: float


def accuracy_of(records: Sequence[Record]) -> Estimate:
    scores, clusters = [record.score for record in records], [record.cluster for record in records]
    return mean_score(scores, clusters, len({record.id for record in records}))


def accuracy_by(records: Sequence[Record], key: Callable[[Record], Hashable | None]) -> dict[Any, Estimate]:
    """Accuracy for each value of `key`, in order, leaving out the records for which it is None."""
    subsets = defaultdict(list)
    for record in records:
        if (value := key(record)) is not None:
            subsets[value].append(record)
    return {value: accuracy_of(subsets[value]) for value in sorted(subsets)}  # type: ignore[type-var]


def vote_strengths(records: Sequence[Record]) -> dict[str, list[Record]]:
    """The records by tally, strongest first. Fractional or very varied tallies are put in bands of margin."""
    voted = [record for record in records if sum(record.tally)]
    tallies = {tuple(record.tally) for record in voted}
    if len(tallies) <= _MOST_TALLIES and all(count == int(count) for tally in tallies for count in tally):
        ordered = sorted(tallies, key=lambda tally: (((*tally, 0)[1] - tally[0]) / sum(tally), -tally[0], tally))
        groups: dict[str, list[Record]] = {tally_text(tally): [] for tally in ordered}
        for record in voted:
            groups[tally_text(record.tally)].append(record)
        return groups
    bands = {f"margin {low:.0%} to {high:.0%}": low for high, low in pairwise(_MARGIN_EDGES)}
    groups = {name: [] for name in bands}
    for record in voted:
        margin = max(0.0, round(record.margin or 0, 9))
        groups[next(name for name, low in bands.items() if margin >= low)].append(record)
    return {name: members for name, members in groups.items() if members}


def position_bias(records: Sequence[Record]) -> PositionBias | None:
    """Later ballots go only to the hard questions, so only those that every question got are counted."""
    voted = [
        record
        for record in records
        if record.error is None and record.ballots and record.ballots[0].order
        if _is_letter(record.label) and record.inputs.get("options")
    ]
    if not voted:
        return None
    common = min(len(record.ballots) for record in voted)
    size = Counter(len(record.inputs["options"]) for record in voted).most_common(1)[0][0]
    shown = [
        (ballot.order.index(POSITIONS[ballot.vote]), ballot.order.index(POSITIONS[record.label]))
        for record in voted
        for ballot in record.ballots[:common]
        if ballot.order and len(ballot.order) == len(record.inputs["options"]) == size and _is_letter(ballot.vote)
    ]
    chosen, right = Counter(pair[0] for pair in shown), Counter(pair[1] for pair in shown)
    shares = {
        LETTERS[at]: PositionShares(chosen[at] / len(shown), right[at] / len(shown)) for at in range(size) if shown
    }
    return PositionBias(common, len(shown), shares)


def _is_letter(value: Any) -> bool:
    return isinstance(value, str) and value in POSITIONS


def coverage(records: Sequence[Record]) -> list[CoveragePoint]:
    """What would be answered, and how well, were weaker votes to abstain. Each point that is kept is exact."""
    voted = [record for record in records if record.margin is not None]
    margins, which = np.unique(np.array([record.margin for record in voted], float), return_inverse=True)
    answered = np.cumsum(np.bincount(which)[::-1])
    right = np.cumsum(np.bincount(which, [record.score for record in voted])[::-1])
    kept = np.arange(len(margins))
    if len(kept) > _MOST_COVERAGE_POINTS:
        steps = np.linspace(0, len(voted), _MOST_COVERAGE_POINTS + 1)[1:]
        kept = np.unique(np.searchsorted(answered, steps))
    return [
        CoveragePoint(float(margins[-1 - at]), int(answered[at]) / len(records), float(1 - right[at] / answered[at]))
        for at in kept
    ]


@dataclass(frozen=True)
class Sampling:
    """Which of the data's questions were scored. Without a `limit`, all were but those held out."""

    limit: int | None
    seed: int | None
    eyes_off: bool
    leave_one_out: bool
    group: str | None
    repeats: int

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        names = ("limit", "sample_seed", "eyes_off", "leave_one_out", "group", "repeats")
        return cls(*(settings[name] for name in names))


@dataclass(frozen=True)
class Costs:
    """What a run cost. A stored reply counts with the usage that it first had, except in `spent`.

    Attributes:
        total: The next three together. For an ablation, that is answering under every configuration.
        configuration: Answering.
        compile: Writing the pool's demos.
        metric: The calls of a metric that asks a model.
        spent: What the last invocation paid.
        by_model: `configuration` for each model.
    """

    total: Usage
    configuration: Usage
    compile: Usage
    metric: Usage
    spent: Usage
    by_model: dict[str, Usage]


@dataclass(frozen=True)
class NearCopy:
    id: str
    question: str
    in_pool: str


@dataclass(frozen=True)
class Repeats:
    accuracies: list[float]
    standard_deviation: float

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self | None:
        scores = defaultdict(list)
        for record in records:
            scores[record.repeat].append(record.score)
        accuracies = [statistics.fmean(scores[repeat]) for repeat in sorted(scores)]
        return cls(accuracies, statistics.stdev(accuracies)) if len(accuracies) > 1 else None


@dataclass(frozen=True)
class Calibrated:
    """The share of questions that a calibrated program answered, and its error on them."""

    coverage: float
    error: float | None

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self | None:
        if all(record.abstained is None for record in records):
            return None
        scores = [record.score for record in records if record.abstained is False]
        return cls(len(scores) / len(records), 1 - statistics.fmean(scores) if scores else None)


@dataclass(frozen=True)
class Summary:
    """A run's figures, with what it was run on and what reproduces it."""

    format: int
    kind: Literal["evaluation", "ablation"]
    date: str | None
    data: str
    pool: str
    sample: Sampling
    questions: int
    accuracy: float
    interval: tuple[float, float]
    errors: int
    unanswered: int
    refused: list[str]
    left_out: list[str]
    held_out: int
    ballots: int
    spoiled_ballots: int
    retried_ballots: int
    asked_ballots: int
    forced_ballots: int
    truncated_ballots: int
    ballots_without_probabilities: int  # In a soft vote.
    short_of_demos: int
    near_copies: list[NearCopy]
    without_near_copies: Estimate | None
    cost: Costs
    parts: dict[str, Estimate]
    by: dict[str, dict[str, Estimate]]
    repeats: Repeats | None
    by_tally: dict[str, Estimate]
    position_bias: PositionBias | None
    coverage: list[CoveragePoint]
    calibrated: Calibrated | None
    data_hash: str
    settings: dict[str, Any]
    versions: dict[str, str]


@dataclass(frozen=True)
class Configuration:
    """One program of an ablation. The control casts no votes."""

    name: str
    k: int
    reasoning: bool
    nearest: bool
    votes: int
    accuracy: Estimate
    cost: Usage
    errors: int
    unanswered: int
    spoiled_ballots: int
    forced_ballots: int


@dataclass(frozen=True)
class LadderStep(Configuration):
    """A step of the ladder, with its paired gain over the step before."""

    step: str
    gain: Difference | None


@dataclass(frozen=True)
class AblationSummary(Summary):
    """The whole program's summary, but that `errors` and `cost.total` cover every configuration."""

    ladder: list[LadderStep]
    control: Configuration | None  # A program with no demos has none.
    shapley: dict[str, Difference]
    sweep: list[Configuration]
    configurations: list[Configuration]
