"""`evaluate_grid`: models and methods against test sets, under one budget and in one folder.

Each run has a folder at <test set>/<model>/<method>, and the comparison is at the top.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import dspy

from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.description import models_of
from medprompt_dspy.questions.benchmarks import benchmark_named
from medprompt_dspy.questions.load import BENCHMARK_FIELD, load_questions
from medprompt_dspy.runs.folder import RunFolder, holds_results, opened, was_final
from medprompt_dspy.runs.jobs import Job, Training
from medprompt_dspy.runs.names import ZERO_SHOT, method_of
from medprompt_dspy.runs.samples import SampleOptions, as_examples, choose, require_column, sources_of
from medprompt_dspy.studies.comparison import Comparison, comparison_of
from medprompt_dspy.studies.evaluation import Evaluation, columns_in, evaluations
from medprompt_dspy.studies.pairing import gather
from medprompt_dspy.support.digests import digest, jsonable, name_of
from medprompt_dspy.support.programs import copy_of
from medprompt_dspy.voting.plan import Models

_STALE = "Your metric may have changed since it was scored. Include its model and test set to score it again."
_LONGEST_NAME = 80
_KEPT_BY_WINDOWS = re.compile(r"(?i)(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)")


def evaluate_grid(
    program: Medprompt,
    tests: Sequence[Any],
    *,
    out: str | Path,
    models: Sequence[dspy.BaseLM] | None = None,
    zero_shot: bool = False,
    trainset: Any = None,
    data_dir: str | os.PathLike[str] | None = None,
    teleprompter: BootstrapVerifiedCoT | None = None,
    teacher: dspy.BaseLM | None = None,
    rationales: str | None = None,
    metric: Metric | None = None,
    repeats: int = 1,
    by: str | Sequence[str] = (),
    leave_one_out: bool = False,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
    **sampling: Unpack[SampleOptions],
) -> Comparison:
    """Score `program` with each model on each test set, and return the table of every run that `out` then holds.

    Args:
        program: A `Medprompt`. Unless it is compiled, each model writes the demos that it needs.
        tests: A list of test sets, each as `evaluate` takes its questions.
        out: The folder. Running again resumes it, and other models or test sets extend it.
        models: By default the configured model, or the program's panel.
        zero_shot: Also score one plain direct call to each model, as its baseline.
        trainset: The pool for every test set. By default each benchmark has its own.
        data_dir: As in `load_questions`.
        teleprompter: Compiles the pools, if you want other settings than the usual ones.
        teacher, rationales: As in `BootstrapVerifiedCoT.compile`.
        leave_one_out: Take each test set's demos from its other questions.
        metric, repeats, by, num_threads, max_cost, batch, progress: As in `evaluate`, for the whole grid.
        **sampling: limit, sample_seed, group, eyes_off and final, as in `evaluate`.

    Example:
        >>> print(mp.evaluate_grid(mp.Medprompt(), ["medqa", "pubmedqa"], models=[a, b], zero_shot=True, out="runs"))
    """
    training = Training(teleprompter, teacher, rationales)
    cells = cells_for(program, tests, models, zero_shot, trainset, data_dir, leave_one_out=leave_one_out)
    grid = Grid(cells, training, sampling, metric, repeats, columns_in(by))
    return grid.complete(Path(out), num_threads=num_threads, max_cost=max_cost, batch=batch, progress=progress)


def cells_for(
    program: Medprompt,
    tests: Sequence[Any],
    models: Sequence[dspy.BaseLM] | None,
    zero_shot: bool,
    trainset: Any = None,
    data_dir: str | os.PathLike[str] | None = None,
    *,
    leave_one_out: bool = False,
) -> list[Cell]:
    """The cells of `evaluate_grid`, with their questions read."""
    if not isinstance(program, Medprompt):
        raise TypeError("evaluate_grid needs an mp.Medprompt. Score another with mp.evaluate, and use mp.compare.")
    if not (isinstance(tests, list | tuple) and tests) or isinstance(tests[0], dspy.Example | dict):
        raise TypeError('tests must be a list of test sets, such as ["medqa"] or [questions].')
    if trainset is not None and (leave_one_out or program.pool.entries):
        raise ValueError("trainset goes with neither a compiled program nor leave_one_out.")

    def read(source: Any, split: str) -> list[dspy.Example]:
        is_named = isinstance(source, str | os.PathLike)
        return as_examples(load_questions(source, split=split, data_dir=data_dir) if is_named else source, program)

    def test_of(source: Any) -> Cell:
        questions, pool = read(source, "test"), shared
        if program.k and not program.pool.entries and pool is None:
            benchmark = questions[0].get(BENCHMARK_FIELD) or benchmark_named(source)
            if not (benchmark or leave_one_out):
                raise ValueError("Say where the demos come from: trainset, a compiled program, leave_one_out or k=0.")
            pool = questions if leave_one_out else read(benchmark, "train")
        return Cell(program, questions, pool, leave_one_out)

    shared = read(trainset, "train") if program.k and trainset is not None else None
    return cells_of([test_of(source) for source in tests], Models(models), zero_shot=zero_shot)


class Cell(NamedTuple):
    """One program, which holds its model, on one test set. Its demos are yet to be written if it has a `trainset`."""

    program: Medprompt
    questions: Sequence[dspy.Example]
    trainset: Sequence[dspy.Example] | None = None
    leave_one_out: bool = False

    @property
    def data(self) -> str:
        return sources_of(self.questions) or "questions"

    @property
    def models(self) -> list[dspy.BaseLM]:
        return [lm for lm in models_of(self.program) if lm]

    def __str__(self) -> str:
        return f"{' + '.join(lm.model for lm in self.models)} on {self.data}"


def cells_of(tests: Sequence[Cell], models: Sequence[dspy.BaseLM] | None, *, zero_shot: bool) -> list[Cell]:
    """Each test on each model, or with no `models` on its program's own. A model's cells come together."""
    if models and any(test.program.models for test in tests):
        raise ValueError("The program is a panel with models= of its own, so the grid takes no others.")
    if not (models or all(test.models for test in tests)):
        raise ValueError("No model is set: pass models=, or call dspy.configure(lm=dspy.LM(...)) first.")
    cells = []
    for lm in models or tests[0].models:
        for test in tests:
            program = test.program
            if zero_shot and (program.k or program.reasoning or program.votes > 1 or program.models):
                cells.append(Cell(_on(lm, _plainest(program)), test.questions))
            if not program.models:
                cells.append(test._replace(program=_on(lm, program)))
    return cells + [test._replace(program=copy_of(test.program)) for test in tests if test.program.models]


@dataclass
class Grid:
    """Cells, and how they are scored. Once it is completed, `results` has their runs and `spent` their cost."""

    cells: Sequence[Cell]
    training: Training
    sampling: SampleOptions
    metric: Metric | None = None
    repeats: int = 1
    by: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.results: list[Evaluation] = []
        self.spent = Usage()
        self.jobs = [self._job(cell) for cell in self.cells]

    def complete(
        self, out: Path, *, num_threads: int, max_cost: float | None, batch: bool, progress: bool
    ) -> Comparison:
        with paid_run(num_threads, max_cost, batch, progress) as run, opened(out, "grid") as folder:
            jobs = self._placed_in(out)
            try:
                self.results.extend(evaluations(jobs, run, self.by))
            except Exception as error:
                _discard_empty_runs(jobs)
                if folder and not holds_results(out):
                    folder.discard()
                with suppress(RunFolderError, ValueError, OSError):
                    self._write_comparison(out)
                    error.add_note(f"The runs that are finished are in {out / 'report.html'}.")
                raise
            self.spent = run.spent
            return self._write_comparison(out)

    def _job(self, cell: Cell) -> Job:
        try:
            program = self.training.stocked(cell.program, cell.trainset, self.metric) if cell.trainset else cell.program
            examples = as_examples(cell.questions, program)
            for column in self.by:
                require_column(examples, column)
            sample = choose(examples, program, **self.sampling)
        except Exception as error:
            error.add_note(f"This stopped the work at {cell}.")
            raise
        return Job(program, sample, self.metric or correct, None, self.repeats, cell.leave_one_out, name=str(cell))

    def _placed_in(self, out: Path) -> list[Job]:
        """Each job with its folder. Cells that come to the same run share one."""
        places = _places(out, [(cell.data, job.settings) for cell, job in zip(self.cells, self.jobs, strict=True)])
        jobs: dict[Path, Job] = {}
        for cell, job, place in zip(self.cells, self.jobs, places, strict=True):
            _require_no_other_version(out, place, {item.id for item in job.sample.items}, places)
            if was_final(place):
                final = self.sampling | SampleOptions(final=True)
                job = replace(job, sample=choose(as_examples(cell.questions, job.program), job.program, **final))
            jobs.setdefault(place, job)
        numbered_jobs = enumerate(jobs.items(), 1)
        return [replace(job, out=place, label=f"Run {number} of {len(jobs)}") for number, (place, job) in numbered_jobs]

    def _write_comparison(self, out: Path) -> Comparison:
        runs, notes = gather([out])
        scored = {result.folder.resolve() for result in self.results if result.folder}
        stale = [run for run in runs if run.folder not in scored and run.result.settings["metric"] != name_of(correct)]
        runs = [run for run in runs if run not in stale]
        notes += [f"Left out {run.name}. {_STALE}" for run in stale]
        if not runs:
            raise ValueError(" ".join(notes))
        try:
            comparison = comparison_of(runs, notes, ZERO_SHOT)
        except ValueError:  # There is no zero-shot run, or it isn't clear which is a model's own.
            comparison = comparison_of(runs, notes, None)
        comparison.write(out)
        return comparison


def _on(lm: dspy.BaseLM, program: Medprompt) -> Medprompt:
    own = copy_of(program)
    own.set_lm(lm)
    return own


def _plainest(program: Medprompt) -> Medprompt:
    """One direct call. It takes no other setting from `program`, so it is the same run beside any of them."""
    signature = program.predictor.signature
    return Medprompt(signature, reasoning=False, k=0, votes=1, field=program.field, equal=program.equal)


def _runs_in(out: Path) -> list[RunFolder]:
    folders = (RunFolder(file.parent) for file in sorted(out.glob("*/*/*/settings.json")))
    return [folder for folder in folders if folder.holds == "run" and holds_results(folder.path)]


def _places(out: Path, runs: Sequence[tuple[str, dict[str, Any]]]) -> list[Path]:
    """A folder for each run, given its test set's name and its settings. What the grid holds keeps its names."""
    levels: list[dict[str, str]] = [{}, {}, {}]
    for folder in _runs_in(out):
        for names, identity, name in zip(levels, _identify(folder.settings()), folder.path.parts[-3:], strict=True):
            names.setdefault(identity, name)
    found = []
    for data, settings in runs:
        models = "+".join(model["name"].rstrip("/").rpartition("/")[2] for model in settings["models"])
        # With no dot, a test set can't take the name of one of the comparison's files.
        stem, method = Path(data).stem.replace(".", "-"), method_of(settings).lower().replace("k=", "k")
        # Only a second kind of Medprompt needs its settings in its name.
        methods = ["medprompt", method] if method.startswith("medprompt") else [method]
        found.append(
            out.joinpath(
                *map(_name_in, levels, _identify(jsonable(settings)), ([stem], [models], methods), strict=True)
            )
        )
    return found


def _identify(settings: dict[str, Any]) -> tuple[str, str, str]:
    """A run's test set, model and method. The tier changes a model's price, and not its replies."""
    models = [model | {"options": model["options"] | {"service_tier": None}} for model in settings["models"]]
    return settings["data_hash"], digest(models), method_of(settings)


def _name_in(names: dict[str, str], identity: str, wanted: list[str]) -> str:
    """The first of `wanted` that is free, or else the last with a number."""
    if identity not in names:
        # Some file systems ignore case.
        taken, safe = {name.casefold() for name in names.values()}, [*map(_safe, wanted)]
        candidates = chain(safe, (f"{safe[-1]}-{number}" for number in count(2)))
        names[identity] = next(name for name in candidates if name.casefold() not in taken)
    return names[identity]


def _safe(text: str) -> str:
    name = re.sub(r"[^\w.+]+", "-", text).encode()[:_LONGEST_NAME].decode(errors="ignore").strip("-.") or "run"
    return f"_{name}" if _KEPT_BY_WINDOWS.match(name) else name


def _require_no_other_version(out: Path, place: Path, questions: set[str], places: Sequence[Path]) -> None:
    """A corrected file has another hash, and its runs would be paired with those on its old keys."""
    if place.parents[1].exists():
        return
    name, named_now = place.parts[-3], {other.parts[-3] for other in places}
    for folder in _runs_in(out):
        other = folder.path.parts[-3]
        if other not in named_now and re.fullmatch(rf"{re.escape(other)}-\d+", name):
            held = {record.id for record in folder.records(with_pictures=False)}
            if 2 * len(held & questions) > max(len(held), len(questions)):
                raise RunFolderError(f"{out} holds runs on another version of {other}. Choose another folder.")


def _discard_empty_runs(jobs: Sequence[Job]) -> None:
    """A run that never got a result, say for a misspelt model, would otherwise be listed as unfinished for ever."""
    for place in (job.out for job in jobs if job.out and job.out.is_dir() and not holds_results(job.out)):
        (place / ".lock").unlink(missing_ok=True)
        RunFolder(place).discard()
        for parent in place.parents[:2]:
            with suppress(OSError):
                parent.rmdir()
