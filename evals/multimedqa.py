"""The paper's MultiMedQA table."""

import sys
from pathlib import Path
from typing import Any

import click

import medprompt_dspy as mp
from evals import paper


@paper.script
@click.option("--k", default=5)
@click.option("--votes", default=5)
@click.argument("names", nargs=-1, type=click.Choice(list(paper.PUBLISHED)))
def main(model: str, data_dir: str | None, out: Path, k: int, votes: int, names: list[str], **run: Any) -> None:
    """Medprompt on the nine MultiMedQA sets, or on NAMES."""
    errors = 0
    for name in names or paper.PUBLISHED:
        program, test = paper.prepare(name, model, data_dir, k=k, votes=votes)
        result = mp.evaluate(program, test, out=out / f"{name}-k{k}-votes{votes}", **run)
        score = paper.PUBLISHED_BY_SETTINGS.get((k, votes), {}).get(name)
        print(f"{name:<28}{paper.describe(result)}{paper.published(score, result)}")
        errors += result.errors
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()
