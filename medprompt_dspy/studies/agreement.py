"""Deciding which items a program must answer, so that the pool of its answers can answer the rest.

A stand-in learns for a few rounds. Then its guesses are ranked, surest first, and a fresh random sample decides how
many may stand. Only that test bears on the promise: a poor stand-in, or a poor estimate of it, just saves less.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from medprompt_dspy.voting.stand_in import StandIn, spread_out

NO_ANSWER = -1
_MOST_ROUNDS = 10
_ROUND_SIZE = 2.4  # Times the square root of the number of items.
_MOST_KNOWN = 5_000  # Fitting takes the cube of this.
_CANDIDATES, _FIRST_CANDIDATES = 4, 20  # For each item that a round asks about.
_RECENT_ROUNDS = 3  # Those that say how often a guess is wrong.
_ENOUGH = 1.15  # Learning stops once the rest seem to hold this many times the allowed errors.
_STRAY_ERRORS = 0.004  # The share of even the surest guesses that is taken to be wrong.
# The sample is large enough to hold this many of the allowed errors, times the square root of their number.
_ERRORS_IN_SAMPLE = 1.1

type Ask = Callable[[np.ndarray, str], np.ndarray]
"""Takes items and a name for the step. Gives each one's answer as a number, or `NO_ANSWER`."""


class Verdict(NamedTuple):
    """`guesses` has each item's answer from the pool, or `NO_ANSWER`. `sample` has an item for each row drawn."""

    guesses: np.ndarray
    sample: np.ndarray


def delegate(
    vectors: np.ndarray, copies: np.ndarray, ask: Ask, *, allowed: int, probability: float, seed: int
) -> Verdict:
    """Guesses of which, with the given probability, at most `allowed` rows differ from the program's answers.

    `copies` is each item's number of rows. A guess for an item in the sample must give way to the program's answer.
    """
    rng, standing = np.random.default_rng(seed), np.full(len(vectors), NO_ANSWER)
    ranked, guesses = _learn(vectors, copies, ask, allowed, rng)
    places = np.repeat(np.arange(len(ranked)), copies[ranked])
    drawn = np.sort(rng.choice(places, _sample_size(len(places), allowed, probability), replace=False))
    agrees = ask(ranked[drawn], "Testing") == guesses[drawn]
    count = _passing(drawn, agrees, tolerated(len(places), len(drawn), allowed, probability), len(ranked))
    standing[ranked[:count]] = guesses[:count]
    return Verdict(standing, ranked[drawn])


def tolerated(rows: int, sampled: int, allowed: int, probability: float) -> int:
    """How many wrong guesses a sample may hold among those that stand, or -1 if it is too small to pass any.

    If guesses stand up to the sample's error number c + 1, the promise is broken only when at most c of the ranking's
    first `allowed + c + 1` errors were drawn. The chance of that is hypergeometric, wherever the errors lie.
    """
    from scipy.stats import hypergeom

    def is_too_many(seen: int) -> bool:
        errors = allowed + seen + 1
        return errors <= rows and hypergeom.cdf(seen, rows, errors, sampled) > 1 - probability

    return next(filter(is_too_many, range(sampled + 1)), sampled + 1) - 1


def _sample_size(rows: int, allowed: int, probability: float) -> int:
    # A stricter promise needs more evidence.
    errors = max(_ERRORS_IN_SAMPLE * math.sqrt(allowed), 6) * math.log(1 - probability) / math.log(0.05)
    about = min(math.ceil(rows * errors / (allowed + errors)), rows)
    tolerated_in = partial(tolerated, rows, allowed=allowed, probability=probability)
    # Rows that don't raise the number of tolerated errors only make the test harder.
    return bisect_left(range(about), tolerated_in(about), key=tolerated_in)


def _passing(drawn: np.ndarray, agrees: np.ndarray, most_errors: int, items: int) -> int:
    """How many of the ranking's first items stand. It ends sooner where guesses become more often wrong than right."""
    if most_errors < 0:
        return 0
    wrong = drawn[~agrees]
    passed = int(wrong[most_errors]) if most_errors < len(wrong) else items
    gains = np.cumsum([0, *np.where(agrees, 1, -1)[drawn < passed]])
    best = len(gains) - 1 - int(gains[::-1].argmax())
    if not gains[best]:
        return 0
    return passed if best == len(gains) - 1 else int(drawn[best])


def _learn(
    vectors: np.ndarray, copies: np.ndarray, ask: Ask, allowed: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The items that the program hasn't been asked about, surest first, and the guess for each."""
    items, size = np.arange(len(vectors)), math.ceil(min(_ROUND_SIZE * math.sqrt(len(vectors)), _MOST_KNOWN / 5))
    answers, guesses = np.full((2, len(items)), NO_ANSWER)
    asked, margins = np.zeros(len(items), bool), np.zeros(len(items))
    wanted = typical = spread_out(vectors, rng.permutation(items)[: _FIRST_CANDIDATES * size], size, rng)
    stand_in = StandIn(vectors)
    trials = []  # For each round, the margins of the guesses for its items, and which were wrong.
    for number in range(1, _MOST_ROUNDS + 1):
        answers[wanted], asked[wanted] = ask(wanted, f"Learning, round {number}"), True
        known, rest = items[answers != NO_ANSWER], items[~asked]
        if not (len(known) and len(rest)):
            return items[:0], items[:0]
        trials.append((margins[wanted], guesses[wanted] != answers[wanted]))
        guesses, margins = stand_in.guess(known, answers[known])
        # Later rounds were picked for being hard, so leaving their items out in turn would overstate the errors.
        evidence = [(margins[typical], guesses[typical] != answers[typical]), *trials[1:][-_RECENT_ROUNDS:]]
        # An item saves one call, however many rows it could get wrong.
        errors = _error_rates(evidence, margins[rest]) * copies[rest]
        ranked = rest[np.lexsort((-margins[rest], errors))]
        if errors.sum() <= _ENOUGH * allowed or len(known) + size > _MOST_KNOWN:
            break
        wanted = spread_out(vectors, ranked[-_CANDIDATES * size :], size, rng)
    return ranked, guesses[ranked]


def _error_rates(evidence: list[tuple[np.ndarray, np.ndarray]], margins: np.ndarray) -> np.ndarray:
    """A logistic curve through the errors at the margins seen, which never rises with the margin."""
    from scipy.optimize import minimize
    from scipy.special import expit

    seen, wrong = map(np.concatenate, zip(*evidence, strict=True))

    def loss(curve: np.ndarray) -> float:
        odds = curve[0] - curve[1] * seen
        return float(np.sum(np.logaddexp(0, odds) - wrong * odds) + 0.01 * curve @ curve)

    level, slope = minimize(loss, [0.0, 1.0], bounds=[(None, None), (0, None)]).x
    return expit(level - slope * margins) + _STRAY_ERRORS
