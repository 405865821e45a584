"""`medprompt compare`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

import medprompt_dspy as mp
from medprompt_dspy.cli.setup import say, spell_out_missing_characters
from medprompt_dspy.support.text import printable

if TYPE_CHECKING:
    from medprompt_dspy.support.outputs import FileKind

_FILE = click.Path(dir_okay=False, path_type=Path)
_KINDS: dict[str, FileKind] = {
    **dict.fromkeys((".csv", ".md", ".tex"), "table"),
    **dict.fromkeys((".svg", ".png", ".pdf"), "chart"),
    ".html": "page",
}
_OUTPUTS = "a table (.csv, .md or .tex), a chart (.svg, .png or .pdf) or a page (.html)"


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...", type=click.Path(exists=True, file_okay=False))
@click.option("--baseline", multiple=True, metavar="RUN", help="A run's name, folder, method or model. Repeatable.")
@click.option("--wide", is_flag=True, help="Only accuracies: test sets down, and models and methods across.")
@click.option("--out", "files", multiple=True, type=_FILE, help=f"Also write {_OUTPUTS}. Repeatable.")
@click.option("--suspects", type=_FILE, help="Write a .csv of the questions whose votes agree against the key.")
def compare(
    folders: tuple[str, ...], baseline: tuple[str, ...], wide: bool, files: tuple[Path, ...], suspects: Path | None
) -> None:
    """Put runs in one table. DIR is a run's folder, or holds some at any depth.

    Each run is paired with a baseline on its own test set: by default the first given, or in a folder of runs a
    zero-shot one. No model is called.
    """
    if any(file.suffix.lower() not in _KINDS for file in files):
        raise click.UsageError(f"--out must name {_OUTPUTS}.")
    if suspects and suspects.suffix.lower() != ".csv":
        raise click.UsageError("--suspects must end in .csv.")
    if suspects and suspects.resolve() in [file.resolve() for file in files]:
        raise click.UsageError("--out and --suspects name the same file.")
    spell_out_missing_characters()
    try:
        from medprompt_dspy.support.outputs import require_replaceable

        for file in files:
            require_replaceable(file, _KINDS[file.suffix.lower()])
        if suspects:
            require_replaceable(suspects, "list of suspect keys")
        comparison = mp.compare(*folders, baseline=baseline)
        for file in files:
            if _KINDS[file.suffix.lower()] == "chart":
                comparison.plot(file)
            else:
                comparison.save(file, wide=wide)
            say(f"Wrote {file}", err=True)
        if suspects:
            comparison.suspect_keys.save(suspects)
            comparison.written["suspect_keys.csv"] = suspects
        say(comparison.to_text(wide=wide))
    except (mp.RunFolderError, ValueError, OSError) as error:
        if os.environ.get("MEDPROMPT_TRACEBACK"):
            raise
        raise click.ClickException(printable(str(error))) from error
    if comparison.left_out or any(run.errors for run in comparison.runs.values()):
        raise click.ClickException("Some runs are unfinished or damaged, so the table is incomplete.")
