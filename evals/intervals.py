"""How often the 95% intervals hold the truth, how wide they are, and how often the paired test cries wolf.

All of it is simulated: python -m evals.intervals
"""

from itertools import product
from typing import NamedTuple

import click
import numpy as np
import pandas as pd

from medprompt_dspy.runs.statistics import Z, mean_score, paired

LAYOUTS = ("independent", "equal groups", "unequal groups", "one large group", "repeats", "fractional scores")
CLUSTERS = (2, 3, 5, 10, 30, 100, 300)
CORRELATIONS = (0.05, 0.5, 1)
ACCURACIES = (0.5, 0.8, 0.95, 0.99)
LOST = 0.1  # The share of its score that the worse of two runs loses.


class Scene(NamedTuple):
    layout: str
    clusters: int
    correlation: float
    accuracy: float

    @property
    def sizes(self) -> np.ndarray:
        if self.layout == "unequal groups":
            return np.geomspace(1, 40, self.clusters).round().astype(int)
        if self.layout == "one large group":  # It holds over half of the questions.
            return np.array([2 * self.clusters + 10] + [2] * (self.clusters - 1))
        return np.full(self.clusters, {"equal groups": 8, "repeats": 3}.get(self.layout, 1))

    def draw(self, mean: float, trials: int, rng: np.random.Generator) -> np.ndarray:
        """A row of scores for each trial. Each cluster has a chance of its own, drawn from a beta distribution."""
        shape = trials, self.clusters
        if self.correlation == 1:
            chances = (rng.random(shape) < mean).astype(float)
        else:
            count = 1 / self.correlation - 1
            chances = rng.beta(mean * count, (1 - mean) * count, shape)
        chances = np.repeat(chances, self.sizes, axis=1)
        return chances if self.layout == "fractional scores" else (rng.random(chances.shape) < chances).astype(float)


def simulate(scene: Scene, trials: int, seed: int = 0) -> dict[str, float]:
    """Widths are multiples of the width that someone who knew the true standard error would give."""
    rng = np.random.default_rng([seed, scene.clusters, round(100 * scene.correlation), round(100 * scene.accuracy)])
    clusters = np.repeat(range(scene.clusters), scene.sizes).tolist()
    scores = scene.draw(scene.accuracy, trials, rng)
    # Lopsided differences are the hard case. Here one run only ever loses to the other.
    gains = scores * scene.draw(LOST, trials, rng)
    # And an equally good run is steady where the first varies, as an average over many repeats is.
    steady = scene.accuracy if scene.layout != "independent" else scene.draw(scene.accuracy, trials, rng)
    estimates = np.array([(each.low, each.high) for each in (mean_score(row, clusters, 0) for row in scores)])
    changes = np.array([(each.low, each.high) for each in (paired(row, clusters) for row in gains)])
    rivals = scores - scene.draw(scene.accuracy, trials, rng)
    gaps = np.array([(each.low, each.high) for each in (paired(row, clusters) for row in rivals)])
    return {
        "coverage": _covering(estimates, scene.accuracy),
        "paired coverage": min(_covering(changes, scene.accuracy * LOST), _covering(gaps, 0)),
        "false alarms": float(np.mean([paired(row, clusters).p_value < 0.05 for row in scores - steady])),
        "width": _width(estimates, scores),
        "paired width": _width(gaps, rivals),
        "one-sided paired width": _width(changes, gains),
    }


def _covering(intervals: np.ndarray, truth: float) -> float:
    return float(np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])))


def _width(intervals: np.ndarray, values: np.ndarray) -> float:
    return float(np.diff(intervals).mean() / (2 * Z * values.mean(axis=1).std()))


@click.command(help=__doc__)
@click.option("--trials", default=1000, show_default=True, help="For each scene.")
def main(trials: int) -> None:
    scenes = [Scene(*each) for each in product(LAYOUTS, CLUSTERS, CORRELATIONS, ACCURACIES)]
    # Without clusters, correlation means nothing; and fractional scores that are wholly correlated are just 0 or 1.
    scenes = [
        each for each in scenes if (each.correlation == 1) == (each.layout == "independent") or each.sizes.max() > 1
    ]
    table = pd.DataFrame([scene._asdict() | simulate(scene, trials) for scene in scenes])
    figures = {"coverage": "min", "paired coverage": "min", "false alarms": "max"}
    print(f"{len(scenes)} scenes, {trials:,} trials each. The worst scene of each kind:")
    print(table.groupby(["layout", "clusters"], sort=False).agg(figures).round(3).to_string())
    print("\nMedian widths with clusters or fractional scores, as multiples of the width with a known standard error:")
    widths = [name for name in table if name.endswith("width")]
    many = table[(table.clusters >= 30) & (table.layout != "independent")]
    print(many.groupby(["clusters", "accuracy"])[widths].median().round(2).to_string())
    print(many.groupby(["clusters", "correlation"])[widths].median().round(2).to_string())


if __name__ == "__main__":
    main()
