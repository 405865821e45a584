"""Banking77 on a real local model: what demos add, and its labels' probabilities through calibrate and predict."""

import random
from pathlib import Path
from typing import Any, Literal

import click
import dspy
import numpy as np

import medprompt_dspy as mp
from evals import recorded


def read(data_dir: Path, split: str) -> list[dspy.Example]:
    rows = recorded.read_csv(data_dir / f"banking77/{split}.csv")
    return [dspy.Example(text=row["text"], intent=row["category"]).with_inputs("text") for row in rows]


def classifier(model: str, train: list[dspy.Example], **settings: Any) -> mp.Medprompt:
    class Classify(dspy.Signature):
        """Classify the bank customer's message."""

        text: str = dspy.InputField()
        # Listing the intents gives zero-shot its chance.
        intent: Literal[*sorted({example.intent for example in train})] = dspy.OutputField()

    dspy.configure(lm=mp.local_lm(model), adapter=mp.PlainAdapter())
    return mp.Medprompt(Classify, reasoning=False, votes=1, **settings)


@click.command(help=__doc__)
@recorded.data_dir
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--limit", default=300, help="The messages to answer, and as many others to calibrate on.")
@click.option("--max-error", default=0.1)
@click.option("--out", type=Path, default="runs/banking77")
def main(data_dir: Path, model: str, limit: int, max_error: float, out: Path) -> None:
    train, drawn = read(data_dir, "train"), random.Random(0).sample(read(data_dir, "test"), 2 * limit)
    validation, test = drawn[:limit], drawn[limit:]
    print("No demos:", mp.evaluate(classifier(model, train, k=0), test, out=out / "zero-shot").estimate, flush=True)

    program = mp.BootstrapVerifiedCoT().compile(classifier(model, train, soft=True), trainset=train)
    careful = mp.calibrate(program, validation, max_error=max_error, skip_pooled=True)
    answers = mp.predict(careful, [example.inputs() for example in test], out=out / "answers")
    print(careful.calibration, answers, sep="\n")
    table, keys = answers.to_pandas(), np.array([example.intent for example in test])
    right, kept = table.intent == keys, ~table.abstained.astype(bool)
    nearest = [program.neighbours(text=example.text)[-1].intent for example in test]
    print(f"Five nearest demos: {right.mean():.1%}. The nearest message's label alone: {np.mean(nearest == keys):.1%}.")
    print(f"It answered {kept.mean():.1%}, with an error of {1 - right[kept].mean():.1%} among those.")


if __name__ == "__main__":
    main()
