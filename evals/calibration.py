"""Whether `calibrate` keeps its promise, over seeded splits of recorded votes."""

import random
from pathlib import Path

import click
import numpy as np

from evals import recorded
from medprompt_dspy.voting.calibration import Calibration
from medprompt_dspy.voting.plan import Plan, Voter


@click.command(help=__doc__)
@recorded.data_dir
@click.option("--splits", default=1_000)
@click.option("--size", default=500, help="Validation questions.")
def main(data_dir: Path, splits: int, size: int) -> None:
    print("set | asked | median promise | mean coverage | broken on the population | on the questions left out")
    for title, name in list(recorded.SETS.items())[:3]:
        rng, rows = random.Random(0), recorded.read(data_dir, name)
        marks, keys = recorded.drawn(rows, rng)
        ended = Plan.of([Voter()] * 5).replay(marks[:, :5])
        margins, right = ended.margin[ended.winner >= 0], (ended.winner == keys)[ended.winner >= 0]
        for asked in (0.05, 0.15):
            outcomes = []
            for seed in range(splits):
                # Drawn with replacement, so that the whole set is the population and its error is known exactly.
                seen = np.random.default_rng(seed).integers(len(margins), size=size)
                fit = Calibration.fit(margins[seen], right[seen], max_error=asked, probability=0.95, conditions={})
                answered = margins >= fit.threshold
                unseen = answered & ~np.isin(np.arange(len(margins)), seen)
                errors = (1 - right[answered].mean(), 1 - right[unseen].mean())
                outcomes.append((fit.max_error, answered.mean(), *(error > fit.max_error for error in errors)))
            promises, *rest = zip(*outcomes, strict=True)
            shares = " | ".join(f"{np.mean(figure):.1%}" for figure in rest)
            print(f"{title} | {asked:.0%} | {np.median(promises):.1%} | {shares}")


if __name__ == "__main__":
    main()
