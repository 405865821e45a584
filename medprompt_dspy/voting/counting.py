"""Counting ballots, and knowing when to stop.

`marks[..., ballot, answer]` is the share of its weight that a ballot gives an answer: one-hot for a counted ballot,
probabilities for a soft one, and zeros for a spoiled one. The heaviest answer wins. A tie goes to the answer voted
first: the one with more on the earliest ballot that tells them apart, and failing that the earlier column.

`ranks` numbers each ballot's model. Given those, a tie first goes to the answer with more from the last model that
tells them apart. A replay takes none.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Leads = Sequence[float | None]  # The lead that is enough after each ballot, or None where none is.

# Weight is counted in whole points, so sums and ties are exact. This many keep thirds, sevenths and tenths whole.
_POINTS = 720_720 * 10**6
MOST_WEIGHT = 10**6  # Its points still fit in 64 bits.


class Standings(NamedTuple):
    """How things stand after each ballot, as arrays `[..., ballots]`."""

    leader: Ints
    lead: Floats
    decided: NDArray[np.bool_]


class Outcome(NamedTuple):
    """How each question's vote ended, as arrays `[...]`."""

    counted: Ints
    winner: Ints
    margin: Floats


def spread(chosen: int, probabilities: Mapping[int, float], answers: int) -> Floats:
    """One soft ballot's marks. Answers with no probability share what is left; with none at all, `chosen` has it."""
    marks = np.zeros(answers)
    marks[list(probabilities)] = list(probabilities.values())
    left = max(0.0, 1 - marks.sum())
    unnamed = [answer for answer in range(answers) if answer not in probabilities]
    if chosen in unnamed:
        marks[chosen] = left
    elif unnamed:
        # What is left may have gone to words that are no answer, so it must not outvote the chosen one.
        marks[unnamed] = min(left / len(unnamed), 0.999 * marks[chosen])
    if not marks.any():
        marks[chosen] = 1
    return marks / marks.sum()


def temper(marks: ArrayLike, temperature: ArrayLike) -> Floats:
    """Calibrate soft marks, with one temperature or one for each ballot. Counted and spoiled ballots are unchanged.

    Above 1, it tells a model's 0.99 from its 0.9999, which would otherwise add almost the same weight.
    """
    powers = np.asarray(marks, float) ** (1 / np.asarray(temperature, float)[..., None])
    total = powers.sum(-1, keepdims=True)
    return powers / np.where(total > 0, total, 1)


def winner(marks: ArrayLike, weights: Sequence[float] | None = None, ranks: Sequence[int] = ()) -> int:
    """The column that leads one question's ballots so far, or -1. Weights of ballots yet to come are ignored."""
    return _race(_points(marks, weights), ranks)[0]


def margin(marks: ArrayLike, weights: Sequence[float] | None = None) -> float:
    """The winner's lead over the runner-up on one question, as a share of the weight cast."""
    points = _points(marks, weights)
    cast = len(points) if weights is None else sum(weights[: len(points)])
    return _race(points)[1] / (cast * _POINTS) if cast else 0.0


def sure_to_be_needed(
    marks: ArrayLike,
    weights: Sequence[float],
    leads: Leads,
    stop_early: bool,
    ranks: Sequence[int] = (),
    proven: Sequence[float] = (),
) -> int:
    """The fewest further ballots after which one question's voting could stop; zero if it stops now.

    Voting stops soonest if they all go to the leader. With `proven`, only that share of each ballot builds a lead for
    `leads`, though all of it counts against one.
    """
    points = _points(marks, weights)
    _, lead = _race(points)
    proven_lead = _proven_lead(points, proven) if proven else lead
    cast, weight_by, enough = len(points), _weight_by(weights), _enough(leads)
    for end in range(max(cast, 1), len(weights)):
        gained, left = weight_by[end] - weight_by[cast], weight_by[-1] - weight_by[end]
        if proven_lead + gained >= enough[end - 1] or (stop_early and lead + gained > left):
            return end - cast
        if stop_early and lead + gained == left and (not left or _wins_every_tie(points, weights, ranks, end)):
            return end - cast
    return len(weights) - cast


def standings(marks: ArrayLike, weights: Sequence[float]) -> Standings:
    """The leader, its lead and whether it can still lose, after each of a full set of ballots."""
    leader, lead, decided = _standings(marks, weights)
    return Standings(leader, lead / _POINTS, decided)


def replay(marks: ArrayLike, weights: Sequence[float], leads: Leads, stop_early: bool) -> Outcome:
    """What a live vote would have done, given every ballot that it might have cast."""
    leader, lead, decided = _standings(marks, weights)
    stops = (lead >= np.array(_enough(leads))) | (decided & stop_early)
    stops[..., -1] = True
    last = stops.argmax(-1)
    leader, lead = (np.take_along_axis(series, last[..., None], -1)[..., 0] for series in (leader, lead))
    return Outcome(last + 1, leader, lead / np.maximum(np.array(_weight_by(weights))[last + 1], 1))


def _standings(marks: ArrayLike, weights: Sequence[float]) -> tuple[Ints, Ints, NDArray[np.bool_]]:
    points = _points(marks, weights)
    if points.shape[-2] != len(weights):
        raise ValueError(f"A replay needs all {len(weights)} ballots, not {points.shape[-2]}.")
    precedence = np.lexsort(-np.moveaxis(points, -2, 0)[::-1]).argsort(-1)
    totals = points.cumsum(-2)
    # Each answer in turn challenges the leader, since NumPy is slow to reduce a short last axis.
    top, second, leader, rank, second_rank = np.zeros((5, *points.shape[:-1]), np.int64)
    leader = leader - 1
    for answer in range(points.shape[-1]):
        total, place = totals[..., answer], precedence[..., answer, None]
        leads = (total > top) | ((total == top) & (place < rank))
        loser, loser_rank = np.where(leads, top, total), np.where(leads, rank, place)
        follows = (loser > second) | ((loser == second) & (loser_rank < second_rank))
        second, second_rank = np.maximum(loser, second), np.where(follows, loser_rank, second_rank)
        top, rank, leader = np.maximum(total, top), np.where(leads, place, rank), np.where(leads, answer, leader)
    weight_by = _weight_by(weights)
    left = weight_by[-1] - np.array(weight_by[1:])
    wins_a_tie = (second > 0) & (second_rank < rank)
    return leader, top - second, top - second - wins_a_tie >= left


def _weight_by(weights: Sequence[float]) -> list[int]:
    """The points that the first 0, 1, 2... ballots can give."""
    return list(accumulate((round(float(weight) * _POINTS) for weight in weights), initial=0))


def _enough(leads: Leads) -> list[int]:
    """The lead, in points, that stops the vote after each ballot."""
    never = 2 * MOST_WEIGHT
    return [max(1, round(min(lead or never, never) * _POINTS)) for lead in leads]


def _points(marks: ArrayLike, weights: Sequence[float] | None) -> Ints:
    shares = np.minimum(np.asarray(marks), 1.0, dtype=float)
    if shares.ndim < 2:
        shares = shares.reshape(0, 0)
    if not shares.shape[-1]:
        shares = np.zeros((*shares.shape[:-1], 1))
    if weights is not None:
        if shares.shape[-2] > len(weights):
            raise ValueError(f"There are {shares.shape[-2]} ballots, but only {len(weights)} weights.")
        shares *= np.array(weights[: shares.shape[-2]], float)[:, None]
    return np.rint(shares * _POINTS).astype(np.int64)


def _race(points: Ints, ranks: Sequence[int] = ()) -> tuple[int, int]:
    """One question's leader, and its lead."""
    models = np.array(ranks[: len(points)])
    by_model = [points[models == rank].sum(0) for rank in sorted(set(models), reverse=True)]
    columns = np.vstack([points.sum(0), *by_model, points]).T.tolist()
    answers = sorted(([*column, -answer] for answer, column in enumerate(columns) if column[0]), reverse=True)
    if not answers:
        return -1, 0
    first, second, *_ = [*answers, [0]]
    return -first[-1], first[0] - second[0]


def _wins_every_tie(points: Ints, weights: Sequence[float], ranks: Sequence[int], end: int) -> bool:
    """Whether the leader wins if it gets the ballots up to `end`, and any one rival gets all the rest."""
    (cast, named), worth = points.shape, np.diff(_weight_by(weights))
    # Two more answers that no ballot has named: one to lead if none does yet, and one that is always a rival.
    start = np.pad(points, ((0, len(weights) - cast), (0, 2)))
    leader = _race(points, ranks)[0] if points.any() else named
    start[cast:end, leader] = worth[cast:end]
    for rival in set(range(named + 2)) - {leader}:
        finish = start.copy()
        finish[end:, rival] = worth[end:]
        if _race(finish, ranks)[0] != leader:
            return False
    return True


def _proven_lead(points: Ints, proven: Sequence[float]) -> int:
    """The most by which any answer's proven points exceed all the points of its best rival."""
    totals = points.sum(0)
    own = np.rint(points * np.array(proven)[:, None]).astype(np.int64).sum(0)
    return max(int(own[answer] - np.delete(totals, answer).max(initial=0)) for answer in range(len(totals)))
