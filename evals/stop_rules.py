"""Ballots against accuracy for each stop rule, replayed on recorded votes."""

import random
from pathlib import Path

import click
import matplotlib.pyplot as plt
import numpy as np

from evals import recorded
from medprompt_dspy.voting.plan import Plan, Voter

FAMILIES = {
    "every ballot": {f"{n}": Plan.of([Voter()] * n, stop_early=False) for n in (1, 3, 5, 9)},
    "exact stop (default)": {f"{n}": Plan.of([Voter()] * n) for n in (3, 5, 9)},
    "lead, of 9": {f"lead {m}": Plan.of([Voter()] * 9, lead=m) for m in (2, 3)},
}


@click.command(help=__doc__)
@recorded.data_dir
@click.option("--draws", default=100)
@click.option("--chart", default="docs/stop-rules.png")
def main(data_dir: Path, draws: int, chart: str) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(9, 6), layout="constrained")
    for (title, name), axis in zip(recorded.SETS.items(), axes.flat, strict=True):
        rng, rows = random.Random(0), recorded.read(data_dir, name)
        marks, keys = recorded.drawn(rows, rng, draws)
        for (family, rules), marker in zip(FAMILIES.items(), "os^", strict=True):
            points = []
            for label, rule in rules.items():
                ended = rule.replay(marks[:, : len(rule)])
                points.append((ended.counted.mean(), 100 * np.mean(ended.winner == keys)))
                print(f"{title:<32}{family:<22}{label:<8}{points[-1][0]:.2f} ballots  {points[-1][1]:.2f}%")
                offset = (-32, 3) if "lead" in label else (3, -11)
                axis.annotate(label, points[-1], xytext=offset, textcoords="offset points", fontsize=8)
            axis.plot(*zip(*points, strict=True), marker=marker, label=family)
        axis.set(title=title, xlabel="Ballots a question", ylabel="Accuracy of the replay, %")
        axis.margins(0.1)
    axes.flat[0].legend(loc="lower right")
    figure.savefig(chart, dpi=100)


if __name__ == "__main__":
    main()
