"""The commands that measure: `eval`, `ablate` and `tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import medprompt_dspy as mp
from medprompt_dspy.cli import options
from medprompt_dspy.cli.options import GroupedCommand
from medprompt_dspy.cli.setup import Setup, command, say
from medprompt_dspy.support.text import printable

if TYPE_CHECKING:
    from medprompt_dspy.studies.grid import Cell, Grid

_MAIN = ("model_names", "effort", "out", "train", "leave_one_out", "zero_shot", "limit", "max_cost", "dry_run")
_SAMPLING = ("limit", "sample_seed", "group", "eyes_off", "final")
_AGAIN = "The same command tries them again."
_scoring = options.together(
    options.train,
    options.program,
    click.option("--leave-one-out", is_flag=True, help="Take the demos from TEST, hiding each question from its own."),
    click.option("--out", type=options.FOLDER, help="The run's folder. Running again resumes it."),
    options.split,
    options.sample,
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
# The tuner chooses the vote's other settings itself, so it has no options for them.
_ceiling = options.together(
    click.option("--k", "-k", type=int, help="The most demos to try.  [default: 5]"),
    click.option("--votes", type=int, help="The most ballots to try for a model.  [default: 5]"),
    click.option("--reasoning/--no-reasoning", default=None, help="Try ballots that reason too.  [default: on]"),
    click.option("--shuffle/--no-shuffle", default=None, help="Reorder the options for each ballot.  [default: on]"),
    click.option("--seed", type=int, help="Decides the shuffles.  [default: 0]"),
)


@click.command("eval", cls=GroupedCommand, main=_MAIN)
@click.argument("tests", nargs=-1, required=True, metavar="TEST...")
@_scoring
@click.option("--zero-shot", is_flag=True, help="Also score one plain direct call to each model, as its baseline.")
@click.option("--repeats", type=click.IntRange(1), default=1, help="Run under this many seeds.")
@click.option("--by", multiple=True, metavar="COLUMN", help="Accuracy by subgroup.")
@command
def evaluate(setup: Setup, tests: list[str], out: Path | None, zero_shot: bool, repeats: int, by: list[str]) -> None:
    """Score Medprompt on each TEST, a file or a benchmark's name.

    Several test sets or models, or --zero-shot, make a grid: one table, one budget and one folder.

    \b
    medprompt eval bank.csv --leave-one-out --zero-shot \\
        --model openai/gpt-6-luna --effort none --max-cost 2 --out runs/bank
    """
    from medprompt_dspy.runs.folder import RunFolder
    from medprompt_dspy.studies.grid import Grid, cells_of

    _require_out(setup, out)
    banks = _tests(setup, tests, several_models=True)
    cells = cells_of(banks, None if banks[0].program.models else setup.lms, zero_shot=zero_shot)
    if out and not setup.dry_run and len(cells) == 1 and RunFolder(out).holds != "grid":
        _finish(mp.evaluate(**_arguments(setup, cells[0]), out=out, repeats=repeats, by=by), out)
        return
    sampling: Any = setup.given(*_SAMPLING)
    grid = Grid(cells, setup.training(), sampling, repeats=repeats, by=by)
    if out and not setup.dry_run:
        _complete(grid, setup, out)
    else:
        _forecast(grid, setup)


@click.command(cls=GroupedCommand, main=_MAIN)
@click.argument("test")
@_scoring
@click.option("--sweep-k", callback=options.numbers, metavar="N,N", help="Other values of k.  [default: 1,3]")
@click.option("--sweep-votes", callback=options.numbers, metavar="N,N", help="Other numbers of votes.  [default: 1,3]")
@command
def ablate(setup: Setup, test: str, out: Path | None, sweep_k: list[int] | None, sweep_votes: list[int] | None) -> None:
    """Measure what each technique adds on TEST, a file or a benchmark's name."""
    from medprompt_dspy.runs.jobs import Training
    from medprompt_dspy.studies.ablation import estimate_ablation

    _require_out(setup, out)
    (cell,) = _tests(setup, [test], several_models=False)
    if out and not setup.dry_run:
        _finish(mp.ablate(**_arguments(setup, cell), out=out, ks=sweep_k, votes=sweep_votes), out)
        return
    settings: dict[str, Any] = {"ks": sweep_k, "votes": sweep_votes, "batch": setup.batch} | setup.given(*_SAMPLING)
    training = setup.training() if cell.trainset else Training()
    say(estimate_ablation(cell.program, cell.questions, trainset=cell.trainset, training=training, **settings))


@click.command(cls=GroupedCommand, main=[*_MAIN, "tolerance", "cost_per_question"])
@click.argument("validation")
@options.together(options.train, options.program, options.sample)
@click.option(
    "--out",
    "-o",
    type=click.Path(path_type=Path),
    help="A folder for the tuned program and its report, or a .json file for the program.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1, max_open=True),
    help="The accuracy that may be given up, where 0.01 is one point.  [default: 0.01]",
)
@click.option(
    "--cost-per-question",
    type=click.FloatRange(0),
    metavar="DOLLARS",
    help="Instead, find the most accurate plan within this.",
)
@click.option("--skip-pooled", is_flag=True, help="Leave out the validation questions that are in the pool.")
@click.option("--teacher", metavar="MODEL", help="The model that writes the demos.  [default: the first --model]")
@options.together(options.model(), _ceiling, options.spending, options.reading)
@command
def tune(
    setup: Setup,
    validation: str,
    out: Path | None,
    tolerance: float | None,
    cost_per_question: float | None,
    skip_pooled: bool,
) -> None:
    """Find the cheapest vote that is as good as the best --model.

    VALIDATION is a file of labelled questions, or a benchmark's name, which means its validation split.
    """
    from medprompt_dspy.cli.signatures import pool_to_keep
    from medprompt_dspy.support.outputs import write_output

    _require_out(setup, out)
    if setup.train and setup.program_file:
        raise click.UsageError("--train doesn't go with --program.")
    if tolerance is not None and cost_per_question is not None:
        raise click.UsageError("--tolerance and --cost-per-question are two goals: give one.")
    valset = setup.labelled(validation, split="validation")
    source = setup.train or (validation if valset.origin and not setup.program_file else None)
    trainset = setup.labelled(source, split="train") if source and setup.k != 0 else None
    program = setup.program(valset, trainset, several_models=True)
    if program.k and not (trainset or setup.program_file):
        raise click.UsageError("Say where the demos come from: --train FILE, --program FILE or --k 0.")
    settings: dict[str, Any] = {"models": setup.lms, "trainset": trainset, "skip_pooled": skip_pooled}
    settings |= {"teacher": setup.teacher_lm} | setup.given("limit", "sample_seed")
    if setup.dry_run or not out:
        say(mp.estimate_tuning(program, valset, **settings, batch=setup.batch))
        return
    settings |= {"cost_per_question": cost_per_question} if tolerance is None else {"tolerance": tolerance}
    is_file = out.suffix == ".json"
    saved, report = (out, out.with_suffix(".html")) if is_file else (out / "program.json", out / "report.html")
    if is_file:
        setup.require_writable(saved, ".json", "saved program", validation)
        setup.require_writable(report, ".html", "page")
        pool_to_keep(saved, None)
    tuned = mp.tune(program, valset, **settings, **setup.run_options(), out=None if is_file else out)
    if is_file:
        tuned.save(saved)
        write_output(report, tuned.tuning.report().encode(), "page")
    else:
        saved = _newest(saved)
    say(f"{tuned.tuning}\nSpent just now: {tuned.tuning.spent}\nReport: {report if is_file else _newest(report)}")
    say(f"Saved to {saved}. To use it, give `ask` or `eval` --program {saved} and the same --model options.")


def _require_out(setup: Setup, out: Path | None) -> None:
    setup.require_model()
    if not (out or setup.dry_run):
        raise click.UsageError("Name a folder for the results with --out.")


def _tests(setup: Setup, sources: list[str], *, several_models: bool) -> list[Cell]:
    """Each test set, with its pool and the program that fits them."""
    from medprompt_dspy.studies.grid import Cell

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


def _arguments(setup: Setup, cell: Cell) -> dict[str, Any]:
    """Those that `evaluate` and `ablate` both take."""
    training = setup.training()._asdict() if cell.trainset else {}
    return cell._asdict() | training | setup.given(*_SAMPLING) | setup.run_options()


def _forecast(grid: Grid, setup: Setup) -> None:
    from medprompt_dspy.runs.forecast import forecast
    from medprompt_dspy.runs.names import method_of

    for job in grid.jobs if len(grid.jobs) > 1 else ():
        expected = forecast([job], batch=setup.batch).expected
        say(f"{job.name}, {method_of(job.settings)}: {expected.calls:,} calls, {expected.price}")
    say(forecast(grid.jobs, batch=setup.batch))


def _complete(grid: Grid, setup: Setup, out: Path) -> None:
    comparison = grid.complete(out, **setup.run_options(), progress=True)
    say(f"{comparison}\nSpent just now: {grid.spent}\nReport: {_newest(out / 'report.html')}")
    if grid.by:
        say("The figures for --by are in each run's own report.")
    failed = [
        f"{result.folder}: {result.errors:,}, such as {next(record.error for record in result.records if record.error)}"
        for result in grid.results
        if result.errors
    ]
    if failed:
        raise click.ClickException(printable("\n  ".join([f"Some questions ended in an error. {_AGAIN}", *failed])))


def _finish(result: Any, out: Path) -> None:
    say(f"{result}\nReport: {_newest(out / 'report.html')}")
    if result.errors:
        raise click.ClickException(f"{result.errors:,} questions ended in an error. {_AGAIN}")


def _newest(output: Path) -> Path:
    from medprompt_dspy.support.outputs import OutputFolder

    return OutputFolder(output.parent).place_of(output.name)
