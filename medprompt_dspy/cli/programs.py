"""The commands that make a program and use it: `compile` and `ask`."""

import json
from pathlib import Path
from typing import Any

import click

from medprompt_dspy.cli import options
from medprompt_dspy.cli.options import GroupedCommand
from medprompt_dspy.cli.setup import Setup, command, say
from medprompt_dspy.support.text import printable

_FILE_TO_WRITE = click.Path(dir_okay=False, path_type=Path)


@click.command("compile", cls=GroupedCommand, main=["out", "model_names", "effort", "limit", "max_cost", "dry_run"])
@click.argument("train")
@click.option(
    "--out",
    "-o",
    required=True,
    type=_FILE_TO_WRITE,
    help="The .json file to write. If it holds a program already, your edits to its demos are kept.",
)
@click.option("--for-inputs", metavar="FILE", help="Write only the demos that these questions need.")
@click.option("--limit", type=click.IntRange(1), help="Compile a seeded sample of this many questions.")
@options.together(
    options.model(), options.settings, options.panel, options.compiling, options.spending, options.reading
)
@command
def compile_pool(setup: Setup, out: Path, for_inputs: str | None) -> None:
    """Write a pool of verified demos from TRAIN, a file or a benchmark's name."""
    import dspy

    from medprompt_dspy.cli.signatures import pool_to_keep
    from medprompt_dspy.questions.columns import is_blank
    from medprompt_dspy.runs.samples import choose, require_column

    trainset = setup.labelled(str(setup.train), split="train")
    wanted = setup.questions(for_inputs, keys=False) if for_inputs else None
    program = setup.program(trainset, wanted)
    trainset = [item.example for item in choose(trainset, limit=setup.limit).items]
    if setup.rationales:
        require_column(trainset, setup.rationales)
    if program.reasoning and any(is_blank(example.get(setup.rationales)) for example in trainset):
        setup.require_model()
    setup.require_writable(out, ".json", "saved program", for_inputs)
    program.pool = pool_to_keep(out, program)
    if setup.dry_run:
        say(setup.forecast(program, wanted, trainset))
        return
    teleprompter, failure = setup.teleprompter(), None
    try:
        compiled = teleprompter.compile(
            program, trainset=trainset, for_inputs=wanted, teacher=setup.teacher_lm, rationales=setup.rationales
        )
    except dspy.LMError as error:
        compiled, failure = getattr(error, "program", None), error
        if not (compiled and compiled.pool and compiled.pool.report.failed) or (
            compiled.pool.has_untried and not wanted
        ):
            raise
    compiled.save(out)
    for question in dict.fromkeys(compiled.pool.report.conflicting):
        say(f"Left out, because its copies have different keys: {question}")
    for question in compiled.pool.left_out():
        say(f"Left out, {question}")
    say(f"Compiling cost: {compiled.pool.report.usage}\nSpent just now: {teleprompter.spent}")
    say(f"Saved {len(compiled.pool):,} demos to {out}")
    if failure:
        raise failure


@click.command(
    cls=GroupedCommand, main=["choices", "source", "out", "program_file", "model_names", "effort", "details"]
)
@click.argument("question", required=False)
@click.option("--option", "-o", "choices", multiple=True, help="One option; give it for each.")
@click.option("--context", help="Background for the question.")
@click.option("--image", "images", multiple=True, type=options.FILE, help="A picture for the question. Repeatable.")
@click.option("--file", "source", metavar="FILE", help="Answer every question of a file; it needs no keys.")
@click.option("--out", type=_FILE_TO_WRITE, help="With --file, the .csv to write.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one line a question.")
@click.option("--details", is_flag=True, help="Show the demos and the ballots.")
@options.together(
    options.program,
    options.model(),
    options.settings,
    options.reasoning,
    options.panel,
    options.spending,
    options.reading,
)
@command
def ask(
    setup: Setup,
    question: str | None,
    choices: tuple[str, ...],
    context: str | None,
    images: tuple[Path, ...],
    source: str | None,
    out: Path | None,
    as_json: bool,
    details: bool,
) -> None:
    """Answer QUESTION, or a file of questions.

    \b
    medprompt ask "Which drug reverses heparin?" -o "Vitamin K" -o Protamine \\
        --program exam.json --model openai/gpt-6-luna
    """
    from medprompt_dspy.cli import show
    from medprompt_dspy.studies.predictions import predict
    from medprompt_dspy.support.outputs import write_output

    if bool(question) == bool(source):
        raise click.UsageError("Give either a question, with any options (-o), or --file.")
    if source and (choices or context or images):
        raise click.UsageError("--option, --context and --image are for one question, so not with --file.")
    if not setup.program_file and setup.k != 0:
        raise click.UsageError("Give the demos with --program FILE, or ask without any with --k 0.")
    setup.require_model()
    examples = setup.questions(source, keys=False) if source else [_example(question, choices, context, images)]
    program = setup.program(examples)
    if setup.dry_run:
        say(setup.forecast(program, examples, None))
        return
    if out:
        setup.require_writable(out, ".csv", "file of answers", source)
    outcomes = predict(program, examples, **setup.run_options(), progress=bool(source)).outcomes
    failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if failures and not source:
        raise failures[0]
    results = [
        {"error": setup.explain(outcome)} if isinstance(outcome, Exception) else show.as_json(outcome)
        for outcome in outcomes
    ]
    if out:
        write_output(out, show.as_csv(examples, results), "file of answers")
        say(f"Wrote {len(results) - len(failures):,} answers to {out}", err=True)
    for example, outcome, result in zip(examples, outcomes, results, strict=True):
        if as_json:
            click.echo(json.dumps({"question": example.question, **result}))
        elif not out:
            heading = f"\n{example.question}\n" if source else ""
            say(heading + (result.get("error") or show.readable(outcome, example.get("options"), details=details)))
    if failures:
        raise click.ClickException(
            printable(f"{len(failures):,} questions got no answer. The first: {setup.explain(failures[0])}")
        )


def _example(question: str | None, choices: tuple[str, ...], context: str | None, files: tuple[Path, ...]) -> Any:
    import dspy

    from medprompt_dspy.questions.pictures import Pictures

    images = [image for file in map(Path.resolve, files) for image in Pictures(file.parent).of(file.name)]
    given = {"question": question, "options": list(choices), "context": context, "images": images}
    inputs = {name: value for name, value in given.items() if value}
    return dspy.Example(inputs).with_inputs(*inputs)
