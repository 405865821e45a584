"""Real models' recorded votes, for replay. None of them is a Medprompt run."""

import json
import random
from pathlib import Path
from typing import Any

import click

from medprompt_dspy.voting.tally import StopRule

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


def drawn(row: dict[str, Any], rng: random.Random) -> list[str | None]:
    return rng.sample(row["votes"], len(row["votes"]))


def until_stop(votes: list[str | None], rule: StopRule) -> list[str | None]:
    cast = 0
    while more := rule.sure_to_be_needed(votes[:cast]):
        cast += more
    return votes[:cast]
