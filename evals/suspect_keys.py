"""How well the list of suspect keys finds MMLU's real wrong keys, as MMLU-Redux's annotators judged them.

A replay of 14 models' recorded zero-shot answers, one vote each.
"""

import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import pandas as pd

from evals.recorded import data_dir, read
from medprompt_dspy.answers.options import LETTERS
from medprompt_dspy.runs.records import Record
from medprompt_dspy.studies.suspects import suspects_in
from medprompt_dspy.voting.ballot import Ballot

PANELS = (1, 3, 5)


def records_of(rows: list[dict[str, Any]], model: int) -> list[Record]:
    records = []
    for place, row in enumerate(rows):
        key, vote = row["gold"], row["votes"][model]
        ballot = Ballot(order=None, reply="", vote=vote, spoiled=vote is None, model=str(model))
        inputs = {"options": LETTERS[: row["options"]]}
        records.append(Record(str(place), 0, inputs, key, vote, float(vote == key), ballots=[ballot], row=place))
    return records


def measure(rows: list[dict[str, Any]], models: list[int]) -> dict[str, float]:
    """The top is as many questions as have a wrong key."""
    wrong = sum(row["verdict"] == "wrong_groundtruth" for row in rows)
    suspects = suspects_in({str(model): records_of(rows, model) for model in models})
    verdicts = [rows[suspect.row]["verdict"] for suspect in suspects]
    return {
        "wrong keys": wrong,
        "in top 20": verdicts[:20].count("wrong_groundtruth"),
        "in the top": verdicts[:wrong].count("wrong_groundtruth"),
        "any fault in the top": sum(verdict != "ok" for verdict in verdicts[:wrong]),
        "listed": len(verdicts),
        "in whole list": verdicts.count("wrong_groundtruth"),
    }


def replay(rows: list[dict[str, Any]], seeds: int) -> dict[int, dict[str, float]]:
    """Mean counts by the number of models, which are drawn at random."""
    trials, models = defaultdict(list), len(rows[0]["votes"])
    for seed in range(seeds):
        rng = random.Random(seed)
        # Ties keep the file's order, which must not decide the result.
        shuffled = rng.sample(rows, len(rows))
        for size in (*(size for size in PANELS if size < models), models):
            trials[size].append(measure(shuffled, rng.sample(range(models), size)))
    return {size: {name: fmean(each[name] for each in found) for name in found[0]} for size, found in trials.items()}


@click.command(help=__doc__)
@data_dir
@click.option("--seeds", default=10, show_default=True)
def main(data_dir: Path, seeds: int) -> None:
    rows = read(data_dir, "wrong_keys_mmlu")
    print(f"A replay of {len(rows):,} questions, averaged over {seeds} seeds")
    print(pd.DataFrame(replay(rows, seeds)).T.rename_axis("models").round(1).to_string())


if __name__ == "__main__":
    main()
