"""The paper's MultiMedQA table."""

from pathlib import Path
from typing import Any

import click

from evals import paper


@paper.script
@click.option("--k", default=5)
@click.option("--votes", default=5)
@click.option("--zero-shot", is_flag=True, help="Also score one plain direct call to each model.")
@click.argument("sets", nargs=-1, type=click.Choice(list(paper.PUBLISHED)))
def main(out: Path, k: int, votes: int, sets: list[str], embedder: Any, **run: Any) -> None:
    """Medprompt on the nine MultiMedQA sets, or on SETS."""
    paper.table(paper.program(embedder, k=k, votes=votes), sets or list(paper.PUBLISHED), out=out / "multimedqa", **run)


if __name__ == "__main__":
    main()
