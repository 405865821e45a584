"""Real models' recorded votes, for replay. None of them is a Medprompt run."""

import csv
import json
import random
from pathlib import Path
from typing import Any

import click
import numpy as np

SETS = {
    "MedQA, ten models": "ten_models_medqa",
    "MedMCQA, ten models": "ten_models_medmcqa",
    "MMLU, ten models": "ten_models_mmlu",
    "MedQA, InstructGPT, 30 prompts": "instructgpt_medqa",
}
data_dir = click.option("--data-dir", type=Path, required=True, help="Laid out as in docs/performance.md.")


def read(folder: Path, name: str) -> list[dict[str, Any]]:
    with (folder / "recorded" / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def read_csv(file: Path) -> list[dict[str, str]]:
    with file.open(newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


def read_prices(folder: Path) -> dict[str, dict[str, float]]:
    """Dollars a million tokens of `input` and `output`, by model."""
    return json.loads((folder / "recorded" / "prices.json").read_text(encoding="utf-8"))


def drawn(rows: list[dict[str, Any]], rng: random.Random, draws: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Each question's votes in random orders, as marks for `Plan.replay`, and the column of its key."""
    orders = [(row["gold"], rng.sample(row["votes"], len(row["votes"]))) for row in rows for _ in range(draws)]
    letters = np.array(sorted({vote for gold, votes in orders for vote in (gold, *votes) if vote}))
    marks = np.array([[vote or "" for vote in votes] for _, votes in orders])[..., None] == letters
    return marks, np.searchsorted(letters, [gold for gold, _ in orders])
