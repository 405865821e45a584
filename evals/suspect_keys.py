"""How well the list of suspect keys finds keys that were made wrong on purpose.

A replay of ten models' recorded zero-shot answers, one vote each. Keys that were already wrong count as false alarms.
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

SETS = ("medqa", "medmcqa", "mmlu")
CORRUPTED = 0.03


def corrupt(rows: list[dict[str, Any]], rng: random.Random) -> dict[int, str]:
    """Another option's letter for some rows, by their place."""
    places = rng.sample(range(len(rows)), round(CORRUPTED * len(rows)))
    return {
        at: rng.choice([each for each in LETTERS[: rows[at]["options"]] if each != rows[at]["gold"]]) for at in places
    }


def records_of(rows: list[dict[str, Any]], model: str, wrong: dict[int, str]) -> list[Record]:
    records = []
    for place, row in enumerate(rows):
        key, vote = wrong.get(place, row["gold"]), row["models"][model]["vote"]
        ballot = Ballot(order=None, reply="", vote=vote, spoiled=vote is None, model=model)
        inputs = {"options": LETTERS[: row["options"]]}
        records.append(Record(str(place), 0, inputs, key, vote, float(vote == key), ballots=[ballot], row=place))
    return records


def measure(runs: dict[str, list[Record]], wrong: dict[int, str]) -> dict[str, float]:
    hits = [suspect.row in wrong for suspect in suspects_in(runs)]
    return {
        "corrupted": len(wrong),
        "in top 10": sum(hits[:10]),
        "in top 20": sum(hits[:20]),
        "in top <corrupted>": sum(hits[: len(wrong)]),
        "listed": len(hits),
        "in whole list": sum(hits),
    }


def replay(rows: list[dict[str, Any]], seeds: int) -> dict[str, dict[str, float]]:
    """Mean counts for each model alone, and for all together."""
    trials = defaultdict(list)
    for seed in range(seeds):
        rng = random.Random(seed)
        # Ties keep the file's order, which must not decide the result.
        shuffled = rng.sample(rows, len(rows))
        wrong = corrupt(shuffled, rng)
        runs = {model: records_of(shuffled, model, wrong) for model in rows[0]["models"]}
        for model, records in runs.items():
            trials[model].append(measure({model: records}, wrong))
        trials["all together"].append(measure(runs, wrong))
    return {who: {name: fmean(each[name] for each in found) for name in found[0]} for who, found in trials.items()}


@click.command(help=__doc__)
@data_dir
@click.option("--seeds", default=20, show_default=True)
def main(data_dir: Path, seeds: int) -> None:
    for name in SETS:
        rows = read(data_dir, f"priced_{name}")
        print(f"\n{name}: a replay of {len(rows):,} questions, averaged over {seeds} seeds")
        print(pd.DataFrame(replay(rows, seeds)).T.round(1).to_string())


if __name__ == "__main__":
    main()
