"""`medprompt eval` and `medprompt ablate`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

import medprompt_dspy as mp
from medprompt_dspy.cli import options
from medprompt_dspy.cli.setup import Setup, command, say
from medprompt_dspy.support.text import printable

if TYPE_CHECKING:
    from medprompt_dspy.studies.grid import Cell

_SAMPLING = ("limit", "sample_seed", "group", "eyes_off", "final")
_AGAIN = "The same command tries them again."
_shared = options.together(
    click.option("--train", metavar="FILE", help="Compile the demos that are needed from this file or benchmark."),
    options.program,
    click.option("--leave-one-out", is_flag=True, help="Take the demos from TEST, hiding each question from its own."),
    click.option("--out", type=options.FOLDER, help="The run's folder. Running again resumes it."),
    options.split,
    click.option("--limit", type=click.IntRange(1), help="Score a seeded sample of this many questions."),
    click.option("--sample-seed", type=int, help="Decides that sample.  [default: 0]"),
    click.option(
        "--group",
        metavar="COLUMN",
        help="Questions with the same value here are hidden from each other's demos, and intervals allow for them.",
    ),
    click.option("--eyes-off/--no-eyes-off", default=None, help="Hold out a fixed 20%.  [default: for benchmarks]"),
    click.option("--final", is_flag=True, help="Score the held-out questions too."),
    options.model(),
    options.settings,
    options.panel,
    options.compiling,
    options.spending,
    options.reading,
)


@click.command("eval")
@click.argument("tests", nargs=-1, required=True, metavar="TEST...")
@_shared
@click.option("--zero-shot", is_flag=True, help="Also score one plain direct call to each model, as its baseline.")
@click.option("--repeats", type=click.IntRange(1), help="Run under this many seeds.")
@click.option("--by", multiple=True, metavar="COLUMN", help="Accuracy by subgroup.")
@command
def evaluate(setup: Setup) -> None:
    """Score Medprompt on each TEST, a file or a benchmark's name.

    Several test sets or models, or --zero-shot, make a grid: one table, one budget and one folder.
    """
    from medprompt_dspy.studies.grid import cells_of, holds_grid

    tests = _tests(setup, setup.tests, several_models=True)
    cells = cells_of(tests, None if tests[0].program.models else setup.lms, zero_shot=setup.zero_shot)
    if setup.dry_run:
        _forecast(setup, cells)
    elif len(cells) > 1 or holds_grid(setup.out):
        _run_grid(setup, cells)
    else:
        settings = _run_options(setup) | setup.given("repeats", "by")
        _finish(setup, mp.evaluate(_prepared(setup, cells[0]), cells[0].questions, **settings))


@click.command()
@click.argument("test")
@_shared
@click.option("--sweep-k", callback=options.numbers, metavar="N,N", help="Other values of k.  [default: 1,3]")
@click.option("--sweep-votes", callback=options.numbers, metavar="N,N", help="Other numbers of votes.  [default: 1,3]")
@command
def ablate(setup: Setup) -> None:
    """Measure what each technique adds on TEST, a file or a benchmark's name."""
    from medprompt_dspy.studies.variants import Plan

    (test,) = _tests(setup, [setup.test], several_models=False)
    plan = Plan(test.program, setup.sweep_k, setup.sweep_votes)
    if setup.dry_run:
        forecast = partial(setup.forecast, questions=test.questions, trainset=test.trainset, **setup.given(*_SAMPLING))
        say(plan.forecast(test.program, forecast))
        return
    sweeps = {"ks": setup.sweep_k, "votes": setup.sweep_votes}
    _finish(setup, mp.ablate(_prepared(setup, test), test.questions, **sweeps, **_run_options(setup)))


def _tests(setup: Setup, sources: list[str], *, several_models: bool) -> list["Cell"]:
    """Each test set, with its pool and the program that fits them."""
    from medprompt_dspy.studies.grid import Cell

    setup.require_model()
    if not (setup.out or setup.dry_run):
        raise click.UsageError("Name the run's folder with --out.")
    if setup.train and (setup.program_file or setup.leave_one_out):
        raise click.UsageError("--train goes with neither --program nor --leave-one-out.")
    banks = {source: setup.labelled(source, **setup.given("split")) for source in sources}
    if len({"options" in bank[0] for bank in banks.values()}) > 1:
        raise click.UsageError("Some test sets have options and some don't. Score each kind with a command of its own.")
    compiles, tests = not setup.program_file and setup.k != 0, []
    if setup.k == 0 and (setup.train or setup.rationales):
        say("With --k 0 there are no demos, so --train and --rationales do nothing.", err=True)
    shared = _pool(setup, setup.train) if compiles and setup.train else None
    for source, questions in banks.items():
        if setup.split == "validation" and not questions.origin:
            raise click.UsageError(f"--split is for benchmarks, and {source} is a file, which is read whole.")
        if compiles and not (shared or setup.leave_one_out or questions.origin):
            raise click.UsageError(
                f"Say where the demos for {source} come from: --train FILE, --program FILE, --leave-one-out or --k 0."
            )
        pool = (shared or (questions if setup.leave_one_out else _pool(setup, source))) if compiles else None
        program = setup.program(questions, pool, several_models=several_models)
        tests.append(Cell(program, questions, pool, setup.leave_one_out))
    return tests


def _pool(setup: Setup, source: str) -> Any:
    trainset = setup.labelled(source, split="train")
    say(f"Pool: {len(trainset):,} questions from {trainset.origin or source}", err=True)
    return trainset


def _prepared(setup: Setup, cell: "Cell") -> Any:
    return cell.with_pool(setup.compiler()).program


def _forecast(setup: Setup, cells: list["Cell"]) -> None:
    from medprompt_dspy.prompts.description import describe
    from medprompt_dspy.runs.names import method_of

    forecasts = [
        setup.forecast(each.program, each.questions, each.trainset, **setup.given(*_SAMPLING)) for each in cells
    ]
    if len(cells) > 1:
        for cell, forecast in zip(cells, forecasts, strict=True):
            expected = forecast.expected
            say(f"{cell}, {method_of(describe(cell.program))}: {expected.calls:,} calls, {expected.price}")
    say(sum(forecasts[1:], forecasts[0]))


def _run_grid(setup: Setup, cells: list["Cell"]) -> None:
    from medprompt_dspy.calls.gateway import paid_run
    from medprompt_dspy.studies.grid import Grid

    with paid_run(**setup.run_options(), progress=True) as run:
        grid = Grid(setup.out, run, mp.correct, setup.repeats or 1, setup.by, setup.given(*_SAMPLING))  # type: ignore[arg-type]
        comparison = grid.complete(cells, setup.compiler())
    say(f"{comparison}\nSpent just now: {run.spent}\nReport: {setup.out / 'report.html'}")
    if setup.by:
        say("The figures for --by are in each run's own report.")
    failed = [
        f"{place}: {result.errors:,}, such as {next(filter(None, (record.error for record in result.records)))}"
        for place, result in grid.results.items()
        if result.errors
    ]
    if failed:
        raise click.ClickException(printable("\n  ".join([f"Some questions ended in an error. {_AGAIN}", *failed])))


def _run_options(setup: Setup) -> dict[str, Any]:
    return setup.given("out", "leave_one_out", *_SAMPLING) | setup.run_options()


def _finish(setup: Setup, result: Any) -> None:
    say(f"{result}\nReport: {setup.out / 'report.html'}")
    if result.errors:
        raise click.ClickException(f"{result.errors:,} questions ended in an error. {_AGAIN}")
