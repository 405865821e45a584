"""95% intervals and paired tests. Scores that share a cluster (a group, or one question's repeats) move together."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb, sqrt

import numpy as np

TAIL, Z = 0.025, 1.959963984540054
SIGNIFICANT_BELOW = 2 * TAIL
_QUANTILES = (np.arange(200) + 0.5) / 200


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval."""

    value: float
    low: float
    high: float
    questions: int

    def __str__(self) -> str:
        return f"{self.value:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"


@dataclass(frozen=True)
class Difference:
    """A difference in accuracy on the same questions, with its 95% interval and two-sided p-value."""

    difference: float
    low: float
    high: float
    p_value: float

    def __str__(self) -> str:
        interval = f"{points(self.low)} to {points(self.high)}"
        return f"{points(self.difference)} points ({interval}, {p_text(self.p_value)})"


def points(share: float) -> str:
    """Percentage points. A small one keeps a digit, since an interval's side of zero is its verdict."""
    value = round(100 * share, 4) + 0
    return f"{value:+.1f}" if abs(value) >= 0.05 or not value else f"{value:+.1g}"


def p_text(value: float) -> str:
    # Near the line, two digits could round a value across it.
    digits = 4 if abs(value - SIGNIFICANT_BELOW) < 0.001 else 2
    return "p < 0.001" if value < 0.001 else f"p = {value:.{digits}g}"


def wilson(share: float, count: int) -> tuple[float, float]:
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def mean_score(scores: Sequence[float], clusters: Sequence[Hashable], questions: int) -> Estimate:
    """Wilson's interval for independent right-or-wrong scores, and otherwise Gaffke's over clusters."""
    means, sizes = _by_cluster(scores, clusters)
    mean = float(np.mean(scores))
    if sizes.max() == 1 and np.isin(means, (0, 1)).all():
        return Estimate(mean, *wilson(mean, len(means)), questions)
    (low, _), (high, _) = _lower_bound(means, sizes, 0), _lower_bound(-means, sizes, -1)
    return Estimate(mean, min(mean, low), max(mean, -high), questions)


def paired(differences: Sequence[float] | np.ndarray, clusters: Sequence[Hashable]) -> Difference:
    """Gaffke's interval and the test that goes with it, which for independent right-or-wrong scores is McNemar's."""
    means, sizes = _by_cluster(differences, clusters)
    mean = float(np.mean(differences))
    if sizes.max() == 1 and np.isin(means, (-1, 0, 1)).all():
        (low, p_gain), (high, p_loss) = _exact_lower_bound(means), _exact_lower_bound(-means)
    else:
        (low, p_gain), (high, p_loss) = _lower_bound(means, sizes, -1), _lower_bound(-means, sizes, -1)
    return Difference(mean, min(mean, low), max(mean, -high), min(1.0, 2 * p_gain, 2 * p_loss))


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values corrected so that the chance of any false alarm among them all is at most the level chosen."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[place])
        adjusted[place] = min(1.0, highest)
    return adjusted


def shapley(scores: Mapping[frozenset[str], np.ndarray], players: Sequence[str]) -> dict[str, np.ndarray]:
    """Each player's exact Shapley value on each question, from the scores of every subset of players."""
    values = {}
    for player in players:
        others = [other for other in players if other != player]
        subsets = [frozenset(subset) for size in range(len(players)) for subset in combinations(others, size)]
        gains = [(scores[team | {player}] - scores[team]) / comb(len(others), len(team)) for team in subsets]
        values[player] = np.sum(gains, axis=0) / len(players)
    return values


def _by_cluster(values: Sequence[float] | np.ndarray, clusters: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    places: dict[Hashable, int] = {}
    which = np.array([places.setdefault(cluster, len(places)) for cluster in clusters])
    return np.bincount(which, np.asarray(values, dtype=float)) / np.bincount(which), np.bincount(which)


def _lower_bound(means: np.ndarray, sizes: np.ndarray, worst: float) -> tuple[float, float]:
    """The interval's lower end, and the p-value against a mean of zero or less.

    A few clusters, or many that agree, can't show how bad an unseen one might be. So Gaffke's bound adds one with the
    `worst` score, then weights all at random. A beta with that mean and variance stands in for the random draws.
    """
    from scipy.special import betainc, betaincinv

    means, sizes = np.append(means, worst), np.append(sizes, sizes @ sizes / sizes.sum())
    least, span, weights = means.min(), np.ptp(means), sizes / sizes.sum()
    if span < 1e-9:
        return float(least), 1.0
    scaled = (means - least) / span
    centre = weights @ scaled
    count = centre * (1 - centre) * (1 + weights @ weights) / (weights**2 @ (scaled - centre) ** 2) - 1
    shape = centre * count, (1 - centre) * count
    return float(least + span * betaincinv(*shape, TAIL)), float(betainc(*shape, np.clip(-least / span, 0, 1)))


def _exact_lower_bound(signs: np.ndarray) -> tuple[float, float]:
    """The same for differences of -1, 0 and 1, with no stand-in, so that the interval agrees with McNemar's test.

    The weight of the questions that differ is one beta, and the gains' share of that weight is another.
    """
    from scipy.special import betainc, betaincinv

    gains, ties, losses = (signs == 1).sum(), (signs == 0).sum(), (signs == -1).sum() + 1
    if not (gains and ties):
        return _lower_bound(signs, np.ones(len(signs)), -1)  # With two values, the stand-in is exact.
    differing = betaincinv(gains + losses, ties, _QUANTILES)
    low, high = -1.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        below = betainc(gains, losses, np.clip((1 + middle / differing) / 2, 0, 1)).mean()
        low, high = (middle, high) if below < TAIL else (low, middle)
    return (low + high) / 2, float(betainc(gains, losses, 0.5))
