"""The `demo` command: one plain call beside Medprompt, on all of the bundled test questions."""

import re
from pathlib import Path
from typing import Any

import click

import medprompt_dspy as mp
from medprompt_dspy.cli import options
from medprompt_dspy.cli.options import GroupedCommand
from medprompt_dspy.cli.setup import Setup, command, say

_MODEL = "local/HuggingFaceTB/SmolLM2-1.7B-Instruct"
_LOCAL_MAX_TOKENS = 96
_DEMOS = 3


@click.command(cls=GroupedCommand, main=["model_names", "effort", "out"])
@click.option("--out", type=Path, help="The folder for the report.  [default: runs/demo/MODEL]")
@options.model(_MODEL)
@command
def demo(setup: Setup, out: Path | None) -> None:
    """See the method at work on a few questions. It needs no key, and downloads a model of 3.4 GB."""
    import dspy

    from medprompt_dspy.answers.options import Lettered
    from medprompt_dspy.cli.show import readable

    lm = _model_of(setup)
    out = out or Path("runs", "demo", re.sub(r"[^\w.-]+", "-", lm.model.rstrip("/").rpartition("/")[2]))
    train, test = mp.load_questions("samples", split="train"), mp.load_questions("samples")
    with dspy.context(lm=lm):
        say(f"First, {lm.model} answers {len(test)} model-written questions with one plain call each.")
        plain = mp.evaluate(mp.Medprompt(k=0, votes=1, reasoning=False), test, out=out / "plain")
        say(f"\nNow it reasons about {len(train)} others, unaided. What reaches the right answer becomes a demo.")
        student = mp.Medprompt(k=_DEMOS, embedder=setup.embedding_model())
        program = setup.teleprompter().compile(student, trainset=train)
        say(f"\nMedprompt shows it the {_DEMOS} nearest demos, and votes over shuffled options.")
        whole = mp.evaluate(program, test, out=out / "medprompt")
        first = test[0]
        say(f"\nThe first question in full\n\n{first.question}\n{Lettered(first.options)}")
        say(f"{readable(program(**first.inputs()), first.options, details=True)}\nKey:    {first.answer}\n")
    say(_side_by_side(plain, whole))
    say(f"\n{len(test)} easy questions can't tell two methods apart. The README has a larger measurement.")
    if plain.summary.forced_ballots or whole.summary.forced_ballots:
        say("A forced ballot is one on which the model had to be made to state an answer.")
    say(f"This is a research tool, not for clinical decisions.\nOpen the report: {whole.written['report.html']}")


def _model_of(setup: Setup) -> Any:
    from medprompt_dspy.calls.models import is_local
    from medprompt_dspy.local.engine import bytes_to_download

    if len(setup.lms) > 1:
        raise click.UsageError("The demo takes one --model. Compare several with `medprompt eval`.")
    if is_local(setup.lms[0]):
        setup.force_answer, setup.max_tokens = True, setup.max_tokens or _LOCAL_MAX_TOKENS
        setup.choose_models()
        if size := bytes_to_download(setup.lms[0]):
            say(f"The model is a download of {size / 1e9:.1f} GB, which is needed only once.")
    return setup.lms[0]


def _side_by_side(plain: mp.Evaluation, whole: mp.Evaluation) -> str:
    from tabulate import tabulate

    from medprompt_dspy.answers.options import POSITIONS

    def option(record: mp.Record, letter: str | None) -> str:
        return record.inputs["options"][POSITIONS[letter]] if letter else "No answer"

    def said(record: mp.Record) -> str:
        return option(record, record.answer) + ("" if record.score else " (wrong)")

    rows = [
        [ours.inputs["question"], option(ours, ours.label), said(theirs), said(ours)]
        for theirs, ours in zip(plain.records, whole.records, strict=True)
    ]
    scores = [f"{sum(record.score for record in run.records):g} of {run.questions}" for run in (plain, whole)]
    headings = ["Question", "Key", "One plain call", "Medprompt"]
    return tabulate([*rows, ["Right", "", *scores]], headings, maxcolwidths=[34, None, None, None])
