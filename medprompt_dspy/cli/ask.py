"""`medprompt ask`."""

import json
from pathlib import Path
from typing import Any

import click

from medprompt_dspy.cli import options
from medprompt_dspy.cli.setup import Setup, command, say
from medprompt_dspy.support.text import printable

_RESULTS = ("answer", "choice", "votes", "agreement", "confidence", "abstained", "reasoning", "error")


@click.command()
@click.argument("question", required=False)
@click.option("--option", "-o", "choices", multiple=True, help="One option; give it for each.")
@click.option("--context", help="Background for the question.")
@click.option("--image", "images", multiple=True, type=options.FILE, help="A picture for the question. Repeatable.")
@click.option("--file", "source", metavar="FILE", help="Answer every question of a file; it needs no keys.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="With --file, the .csv to write.")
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
def ask(setup: Setup) -> None:
    """Answer QUESTION, or a file of questions.

    \b
    medprompt ask "Which drug reverses heparin?" -o "Vitamin K" -o Protamine \\
        --program exam.json --model openai/gpt-6-luna
    """
    from medprompt_dspy.cli.show import as_json, readable

    if bool(setup.question) == bool(setup.source):
        raise click.UsageError("Give either a question, with any options (-o), or --file.")
    if setup.source and (setup.choices or setup.context or setup.images):
        raise click.UsageError("--option, --context and --image are for one question, so not with --file.")
    if not setup.program_file and setup.k != 0:
        raise click.UsageError("Give the demos with --program FILE, or ask without any with --k 0.")
    setup.require_model()
    examples = setup.questions(setup.source, keys=False) if setup.source else [_question(setup)]
    program = setup.program(examples)
    if setup.dry_run:
        say(setup.forecast(program, examples, None, eyes_off=False))
        return
    if setup.out:
        setup.require_writable(setup.out, ".csv")
    outcomes = _answer_all(setup, program, examples)
    failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if failures and not setup.source:
        raise failures[0]
    results = [{"error": setup.explain(each)} if isinstance(each, Exception) else as_json(each) for each in outcomes]
    if setup.out:
        _write_csv(setup.out, examples, results)
        say(f"Wrote {len(results) - len(failures):,} answers to {setup.out}", err=True)
    for example, outcome, result in zip(examples, outcomes, results, strict=True):
        if setup.as_json:
            click.echo(json.dumps({"question": example.question, **result}))
        elif not setup.out:
            heading = f"\n{example.question}\n" if setup.source else ""
            say(heading + (result.get("error") or readable(outcome, details=setup.details)))
    if failures:
        raise click.ClickException(
            printable(f"{len(failures):,} questions got no answer. The first: {setup.explain(failures[0])}")
        )


def _question(setup: Setup) -> Any:
    import dspy

    from medprompt_dspy.questions.pictures import Pictures

    images = [image for file in map(Path.resolve, setup.images) for image in Pictures(file.parent).of(file.name)]
    given = {"question": setup.question, "options": list(setup.choices), "context": setup.context, "images": images}
    inputs = {name: value for name, value in given.items() if value}
    return dspy.Example(inputs).with_inputs(*inputs)


def _answer_all(setup: Setup, program: Any, examples: list[Any]) -> list[Any]:
    from medprompt_dspy.calls.gateway import paid_run
    from medprompt_dspy.runs.runner import answer, answer_all
    from medprompt_dspy.runs.samples import Task, as_examples, choose

    items = choose(as_examples(examples, program), eyes_off=False).items
    with paid_run(**setup.run_options(), progress=bool(setup.source)) as run:
        run.expect(len(items))
        tasks = [Task(program, item) for item in items]
        answers = {task.item.id: outcome for task, outcome in answer_all(tasks, run, "Answering", answer)}
    return [answers[item.id] for item in items]


def _write_csv(path: Path, examples: list[Any], results: list[dict[str, Any]]) -> None:
    from medprompt_dspy.answers.options import Lettered
    from medprompt_dspy.cli.show import as_cell, totals
    from medprompt_dspy.report.tables import write_csv

    rows = []
    for example, result in zip(examples, results, strict=True):
        theirs = {f"data_{name}" if name in _RESULTS else name: value for name, value in example.items()}
        theirs |= {"options": str(Lettered(example.options))} if "options" in example else {}
        rows.append({**theirs, **result, "votes": totals(result.get("votes", {}))})
    names = [*dict.fromkeys(name for example in examples for name in example.keys())]  # noqa: SIM118  (hides dspy_ fields)
    names = [f"data_{name}" if name in _RESULTS else name for name in names]
    names += [name for name in _RESULTS if name == "error" or any(name in result for result in results)]
    write_csv(path, [names, *([as_cell(row.get(name)) for name in names] for row in rows)])
