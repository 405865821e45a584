"""Counting ballots, and knowing when to stop.

`marks[..., ballot, answer]` is the share of its weight that a ballot gives an answer: one-hot for a counted ballot,
probabilities for a soft one, and zeros for a spoiled one. The heaviest answer wins. A tie goes to the answer voted
first: the one with more on the earliest ballot that tells them apart, and failing that the earlier column.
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


def winner(marks: ArrayLike, weights: Sequence[float] | None = None) -> int:
    """The column that leads one question's ballots so far, or -1. Weights of ballots yet to come are ignored."""
    return _race(_points(marks, weights))[0]


def margin(marks: ArrayLike, weights: Sequence[float] | None = None) -> float:
    """The winner's lead over the runner-up on one question, as a share of the weight cast."""
    points = _points(marks, weights)
    cast = len(points) if weights is None else sum(weights[: len(points)])
    return _race(points)[1] / (cast * _POINTS) if cast else 0.0


def sure_to_be_needed(marks: ArrayLike, weights: Sequence[float], leads: Leads, stop_early: bool) -> int:
    """The fewest further ballots after which one question's voting could stop; zero if it stops now.

    Voting stops soonest if they all go to the leader.
    """
    points = _points(marks, weights)
    _, lead, safe_lead = _race(points)
    cast, weight_by, enough = len(points), _weight_by(weights), _enough(leads)
    for end in range(cast, len(weights)):
        gained, left = weight_by[end] - weight_by[cast], weight_by[-1] - weight_by[end]
        if end and (lead + gained >= enough[end - 1] or (stop_early and safe_lead + gained >= left)):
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
    shares = np.minimum(marks, 1.0, dtype=float)
    if shares.ndim < 2:
        shares = shares.reshape(0, 0)
    if not shares.shape[-1]:
        shares = np.zeros((*shares.shape[:-1], 1))
    if weights is not None:
        if shares.shape[-2] > len(weights):
            raise ValueError(f"There are {shares.shape[-2]} ballots, but only {len(weights)} weights.")
        shares *= np.array(weights[: shares.shape[-2]], float)[:, None]
    return np.rint(shares * _POINTS).astype(np.int64)


def _race(points: Ints) -> tuple[int, int, int]:
    """One question's leader, its lead, and the most that any rival could gain without winning."""
    totals = points.sum(0).tolist()
    answers = [(total, points[:, answer].tolist(), -answer) for answer, total in enumerate(totals) if total]
    if not answers:
        return -1, 0, 0
    # An answer that no ballot has named yet is always a rival.
    (top, *precedence), (second, *rivals_precedence), *_ = [*sorted(answers, reverse=True), (0, [], 0)]
    return -max(answers)[2], top - second, top - second - (rivals_precedence > precedence)
