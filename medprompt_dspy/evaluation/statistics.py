"""95% intervals and paired tests. Scores that share a cluster (a group, or one question's repeats) move together."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb, sqrt

import numpy as np

Z = 1.959963984540054
RESAMPLES = 4_000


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
class Comparison:
    """A difference in accuracy on the same questions, with its 95% interval and two-sided p-value."""

    difference: float
    low: float
    high: float
    p_value: float

    def __str__(self) -> str:
        interval = f"{self.low * 100:+.1f} to {self.high * 100:+.1f}"
        return f"{self.difference * 100:+.1f} points ({interval}, p = {self.p_value:.3g})"


def wilson(share: float, count: int) -> tuple[float, float]:
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def mean_score(scores: Sequence[float], clusters: Sequence[Hashable], questions: int) -> Estimate:
    """Wilson's interval for independent right-or-wrong scores, and otherwise a bootstrap over clusters."""
    sums, sizes = _by_cluster(scores, clusters)
    mean = float(sums.sum() / sizes.sum())
    independent = sizes.max() == 1 and np.isin(sums, (0, 1)).all()
    # Resampling clusters that all agree would give an interval of no width.
    if independent or (np.ptp(sums / sizes) == 0 and 0 <= mean <= 1):
        return Estimate(mean, *wilson(mean, len(sums)), questions)
    return Estimate(mean, *_bootstrap(sums, sizes), questions)


def paired(differences: Sequence[float] | np.ndarray, clusters: Sequence[Hashable]) -> Comparison:
    """McNemar's exact test and the Agresti-Min interval, or for clusters a sign-flip test and a bootstrap."""
    from scipy.special import bdtr

    sums, sizes = _by_cluster(differences, clusters)
    mean = float(sums.sum() / sizes.sum())
    if (sizes.max() == 1 and np.isin(sums, (-1, 0, 1)).all()) or np.ptp(sums / sizes) == 0:
        gained, lost, count = int((sums > 0).sum()), int((sums < 0).sum()), len(sums) + 2
        centre = (gained - lost) / count
        half = Z * sqrt(gained + lost + 1 - (gained - lost) ** 2 / count) / count
        p_value = min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))
        return Comparison(mean, min(mean, max(-1.0, centre - half)), max(mean, min(1.0, centre + half)), p_value)
    rng, moved = np.random.default_rng(0), sums[sums != 0]
    flipped = np.array([(rng.choice((-1, 1), len(moved)) * moved).sum() for _ in range(RESAMPLES)])
    p_value = ((np.abs(flipped) >= abs(sums.sum()) - 1e-9).sum() + 1) / (RESAMPLES + 1)
    return Comparison(mean, *_bootstrap(sums, sizes), float(p_value))


def shapley(scores: Mapping[frozenset[str], np.ndarray], players: Sequence[str]) -> dict[str, np.ndarray]:
    """Each player's exact Shapley value on each question, from the scores of every subset of players."""
    values = {}
    for player in players:
        others = [each for each in players if each != player]
        subsets = [frozenset(subset) for size in range(len(players)) for subset in combinations(others, size)]
        gains = [(scores[each | {player}] - scores[each]) / comb(len(others), len(each)) for each in subsets]
        values[player] = np.sum(gains, axis=0) / len(players)
    return values


def _by_cluster(values: Sequence[float] | np.ndarray, clusters: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    # Sorted, so that the resampling doesn't depend on the order of the file.
    _, which = np.unique([str(cluster) for cluster in clusters], return_inverse=True)
    return np.bincount(which, np.asarray(values, dtype=float)), np.bincount(which)


def _bootstrap(sums: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    # Clusters with the same sum and size are alike, so a resample need only say how many of each kind it drew.
    kinds, counts = np.unique(np.column_stack((sums.round(9), sizes)), axis=0, return_counts=True)
    rng = np.random.default_rng(0)
    totals = np.concatenate(
        [rng.multinomial(len(sums), counts / len(sums), RESAMPLES // 40) @ kinds for _ in range(40)]
    )
    low, high = np.quantile(totals[:, 0] / totals[:, 1], (0.025, 0.975))
    return float(low), float(high)
