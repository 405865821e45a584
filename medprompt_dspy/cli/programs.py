"""The commands that make a program and use it: `compile` and `ask`."""

import json
from pathlib import Path
from typing import Any

import click

import medprompt_dspy as mp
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
    cls=GroupedCommand,
    main=["choices", "source", "out", "agreement", "program_file", "model_names", "effort", "details"],
)
@click.argument("question", required=False)
@click.option("--option", "-o", "choices", multiple=True, help="One option; give it for each.")
@click.option("--context", help="Background for the question.")
@click.option("--image", "images", multiple=True, type=options.FILE, help="A picture for the question. Repeatable.")
@click.option("--file", "source", metavar="FILE", help="Answer every question of a file; it needs no keys.")
@click.option("--out", type=Path, help="With --file, a .csv file to write, or a folder that running again resumes.")
@click.option(
    "--agreement",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="With --file, save calls by letting similar items' answers stand in, so that this share stays the same.",
)
@click.option("--probability", default=0.95, show_default=True, help="With which --agreement must hold.")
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
    agreement: float | None,
    probability: float,
    as_json: bool,
    details: bool,
) -> None:
    """Answer QUESTION, or a file of questions.

    \b
    medprompt ask "Which drug reverses heparin?" -o "Vitamin K" -o Protamine \\
        --program exam.json --model openai/gpt-6-luna
    """
    if bool(question) == bool(source):
        raise click.UsageError("Give either a question, with any options (-o), or --file.")
    if source and (choices or context or images):
        raise click.UsageError("--option, --context and --image are for one question, so not with --file.")
    if agreement and not source:
        raise click.UsageError("--agreement needs --file.")
    if not setup.program_file and setup.k != 0:
        raise click.UsageError("Give the demos with --program FILE, or ask without any with --k 0.")
    setup.require_model()
    examples = setup.questions(source, keys=False) if source else [_example(question, choices, context, images)]
    program = setup.program(examples)
    if setup.dry_run:
        say(setup.forecast(program, examples, None))
        return
    file = out if out and out.suffix[1:].isalpha() and not out.is_dir() else None
    if file:
        setup.require_writable(file, ".csv", "file of answers", source)
    prints = as_json or not out
    settings = {"agreement": agreement, "probability": probability, "details": prints, **setup.run_options()}

    def deliver(answers: mp.Predictions, *, is_finished: bool) -> None:
        from medprompt_dspy.support.outputs import write_output

        # A stopped run that has paid for nothing new may hold fewer answers than the file.
        if file and answers.answered_by and (is_finished or answers.spent.calls or not file.exists()):
            write_output(file, answers.as_csv(), "file of answers")
            answers.written["answers.csv"] = file
        if prints:
            _print(answers, examples, as_json=as_json, details=details, is_file=bool(source), soft=program.soft)
        if source:
            say(f"\n{answers}", err=True)

    try:
        answers = mp.predict(program, examples, out=None if file else out, progress=bool(source), **settings)
    except BaseException as error:
        if source and hasattr(error, "predictions"):
            deliver(error.predictions, is_finished=False)
        raise
    if not source and answers.errors:
        raise click.ClickException(printable(answers.errors[0].partition(": ")[2]))
    deliver(answers, is_finished=True)
    if answers.errors:
        raise click.ClickException(f"{len(answers.errors):,} questions got no answer.")


def _print(answers: mp.Predictions, examples: Any, *, as_json: bool, details: bool, is_file: bool, soft: bool) -> None:
    from medprompt_dspy.cli import show

    errors = answers.errors
    for row, (example, answer) in enumerate(zip(examples, answers, strict=True)):
        if answer is None and row not in errors:
            continue
        if as_json:
            result = {"error": errors[row]} if answer is None else show.as_json(answer)
            click.echo(json.dumps({"question": example.question, **result}))
            continue
        if is_file:
            say(f"\n{example.question}")
        say(
            errors[row] if answer is None else show.readable(answer, example.get("options"), details=details, soft=soft)
        )


def _example(question: str | None, choices: tuple[str, ...], context: str | None, files: tuple[Path, ...]) -> Any:
    import dspy

    from medprompt_dspy.questions.pictures import Pictures

    images = [image for file in map(Path.resolve, files) for image in Pictures(file.parent).of(file.name)]
    given = {"question": question, "options": list(choices), "context": context, "images": images}
    inputs = {name: value for name, value in given.items() if value}
    return dspy.Example(inputs).with_inputs(*inputs)
