"""The paper's ablation."""

import sys
from pathlib import Path
from typing import Any

import click
import dspy

import medprompt_dspy as mp
from evals import paper
from medprompt_dspy.runs.jobs import Training
from medprompt_dspy.studies.ablation import estimate_ablation


@paper.script
def main(models: list[dspy.LM], embedder: Any, data_dir: str | None, out: Path, dry_run: bool, **run: Any) -> None:
    """The ladder on MedQA, with Shapley values."""
    if len(models) > 1:
        raise click.UsageError("An ablation takes one --model.")
    dspy.configure(lm=models[0])
    train, test = (mp.load_questions("medqa", split=split, data_dir=data_dir) for split in ("train", "test"))
    program = paper.program(embedder)
    if dry_run:
        settings = {"ks": [], "batch": run["batch"], **paper.sampling(run)}
        print(estimate_ablation(program, test, trainset=train, training=Training(), **settings))
        return
    result = mp.ablate(program, test, trainset=train, ks=[], out=out / "ablation", **run)
    print(result)
    for row, score in zip(result.ladder, paper.PUBLISHED_LADDER, strict=True):
        if beside := paper.published(score, result.whole):
            print(f"{row.step:<24}{row.accuracy.value:.1%}{beside}")
    sys.exit(bool(result.errors))


if __name__ == "__main__":
    main()
