"""Zero-shot, random demos and nearest demos on Banking77, with a local model."""

import csv
from pathlib import Path
from typing import Literal

import click
import dspy

import medprompt_dspy as mp


def read(path: Path) -> list[dspy.Example]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [dspy.Example(text=row["text"], intent=row["category"]).with_inputs("text") for row in rows]


@click.command(help=__doc__)
@click.option("--data-dir", type=Path, required=True, help="Holds banking77/train.csv and test.csv.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--limit", default=200)
@click.option("--out", default="runs/banking77")
def main(data_dir: Path, model: str, limit: int, out: str) -> None:
    train, test = read(data_dir / "banking77/train.csv"), read(data_dir / "banking77/test.csv")

    class Classify(dspy.Signature):
        """Classify the bank customer's message."""

        text: str = dspy.InputField()
        # Listing the intents gives zero-shot its chance.
        intent: Literal[*sorted({example.intent for example in train})] = dspy.OutputField()

    dspy.configure(lm=mp.local_lm(model, max_tokens=20), adapter=mp.PlainAdapter())
    program = mp.Medprompt(Classify, reasoning=False, votes=1)
    print(mp.ablate(program, test, trainset=train, limit=limit, ks=[], out=out))


if __name__ == "__main__":
    main()
