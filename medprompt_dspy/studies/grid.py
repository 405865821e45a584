"""`evaluate_grid`: models and methods against test sets, under one budget and in one folder."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

import dspy

from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.batch import check_batchable
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.models import is_local, route_of
from medprompt_dspy.calls.run import Run
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.local.engine import unload_models
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.description import models_of
from medprompt_dspy.questions.benchmarks import benchmark_named
from medprompt_dspy.questions.load import BENCHMARK_FIELD, load_questions
from medprompt_dspy.runs.folder import RunFolder, holds_results, locked, was_final
from medprompt_dspy.runs.names import ZERO_SHOT, method_of
from medprompt_dspy.runs.runner import answer_ahead
from medprompt_dspy.runs.samples import Sample, Sampling, Task, as_examples, choose, require_column
from medprompt_dspy.studies.compare import comparison_of, gather
from medprompt_dspy.studies.comparison import Comparison
from medprompt_dspy.studies.evaluate import check_before_paying, require_labels, score, settings_of, sources_of
from medprompt_dspy.studies.evaluation import Evaluation
from medprompt_dspy.support.digests import digest, jsonable, name_of
from medprompt_dspy.support.limits import MAX_VOTES, require_count
from medprompt_dspy.support.programs import copy_of
from medprompt_dspy.voting.plan import Models

Compile = Callable[..., Medprompt]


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
        return [*filter(None, models_of(self.program))]

    def with_pool(self, compile_: Compile) -> Self:
        """With its pool embedded and untried: the run writes the demos that it needs."""
        if self.trainset is None:
            return self
        return self._replace(program=compile_(self.program, trainset=self.trainset, for_inputs=[]))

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


def _on(lm: dspy.BaseLM, program: Medprompt) -> Medprompt:
    own = copy_of(program)
    own.set_lm(lm)
    return own


def _plainest(program: Medprompt) -> Medprompt:
    """One direct call. It takes no other setting from `program`, so it is the same run beside any of them."""
    signature = program.predictor.signature
    return Medprompt(signature, reasoning=False, k=0, votes=1, field=program.field, equal=program.equal)


_STALE = "Your metric may have changed since it was scored. Include its model and test set to score it again."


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
    **sampling: Unpack[Sampling],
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
    cells = cells_of([*map(test_of, tests)], Models(models), zero_shot=zero_shot)
    teleprompter = teleprompter or BootstrapVerifiedCoT(metric, seed=program.seed, progress=progress)
    compile_ = partial(teleprompter.compile, teacher=teacher, rationales=rationales)
    with paid_run(num_threads, max_cost, batch, progress) as run:
        grid = Grid(Path(out), run, metric or correct, repeats, [by] if isinstance(by, str) else by, sampling)
        return grid.complete(cells, compile_)


class _Job(NamedTuple):
    """A cell that is ready to run."""

    cell: Cell
    sample: Sample
    place: Path


class Grid:
    """One sitting at a grid's folder. `results` holds the runs that it has scored, by their folders."""

    def __init__(
        self, out: Path, run: Run, metric: Metric, repeats: int, by: Sequence[str], sampling: Sampling
    ) -> None:
        require_count("repeats", repeats, 1, MAX_VOTES)
        self.out, self.run, self.metric, self.repeats, self.by, self.sampling = out, run, metric, repeats, by, sampling
        self.results: dict[Path, Evaluation] = {}

    def complete(self, cells: Sequence[Cell], compile_: Compile) -> Comparison:
        for cell in cells:
            with _naming(cell):
                self._check(cell)
        with locked(self.out):
            require_own(self.out)
            jobs = self._placed([_with_pool(cell, compile_) for cell in cells])
            try:
                self._score(jobs)
            except Exception as error:
                for job in jobs:
                    discard_if_empty(job.place)
                with suppress(RunFolderError, ValueError, OSError):
                    self._write_comparison()
                    error.add_note(f"The runs that are finished are in {self.out / 'report.html'}.")
                raise
            return self._write_comparison()

    def _check(self, cell: Cell) -> None:
        """What can be known before a pool is embedded, which may itself cost money."""
        examples = as_examples(cell.questions, cell.program)
        for column in self.by:
            require_column(examples, column)
        require_labels(cell.program, choose(examples, **self.sampling), self.metric)
        if self.run.batch:
            check_batchable(cell.program, [*cell.models])
        for lm in cell.models:
            self.run.budget.require_price(route_of(lm))
            if is_local(lm) and any("images" in example for example in examples):
                raise ValueError(f"The questions have pictures, and {lm.model} reads only text.")

    def _placed(self, cells: list[Cell]) -> list[_Job]:
        """Give each cell its folder, and refuse one that holds a run with other settings."""
        wanted = [self._settings(cell, self._sample(cell, final=False)) for cell in cells]
        folders = places(self.out, [(cell.data, each) for cell, each in zip(cells, wanted, strict=True)])
        moved = None
        if holds_one_run(self.out):
            held = RunFolder(self.out).settings()
            pairs = zip(folders, map(identify, wanted), strict=True)
            moved = next((place for place, identity in pairs if identity == identify(held)), None)
            if moved is None or "ablation" in held:
                raise RunFolderError(
                    f"{self.out} holds a run that isn't part of this grid. Include its test set and its model, with "
                    "the same settings, or choose another folder."
                )
        jobs: dict[Path, _Job] = {}
        for cell, place in zip(cells, folders, strict=True):
            present = self.out if place == moved else place
            sample = self._sample(cell, final=was_final(present))
            with _naming(cell):
                check_before_paying(cell.program, sample, self.metric, cell.leave_one_out)
            if present.is_dir() and holds_results(present):
                RunFolder(present).require_settings(self._settings(cell, sample))
            require_no_other_version(self.out, place, {item.id for item in sample.items}, folders)
            jobs.setdefault(place, _Job(cell, sample, place))
        make_room(self.out, moved)
        return list(jobs.values())

    def _sample(self, cell: Cell, *, final: bool) -> Sample:
        sampling = self.sampling.copy()
        sampling["final"] = final or sampling.get("final", False)
        return choose(as_examples(cell.questions, cell.program), cell.program, **sampling)

    def _settings(self, cell: Cell, sample: Sample) -> dict[str, Any]:
        return jsonable(settings_of(cell.program, sample, self.metric, self.repeats, cell.leave_one_out))

    def _score(self, jobs: list[_Job]) -> None:
        self.run.expect(self.repeats * sum(len(job.sample.items) for job in jobs))
        by_model = [list(own) for _, own in groupby(jobs, lambda job: [*map(id, job.cell.models)])]
        if self.run.batch:
            answer_ahead([task for job in jobs for task in self._unanswered(job)], self.run, "Batching")
        else:
            # One question of each later model goes first, so that a wrong name or key doesn't show only after hours.
            for first, *_ in by_model[1:]:
                if not any(map(is_local, first.cell.models)):
                    with _naming(first.cell):
                        answer_ahead(self._unanswered(first)[:1], self.run, "Trying each model")
        for own, following in zip(by_model, [*by_model[1:], None], strict=True):
            for cell, sample, place in own:
                with _naming(cell):
                    self.results[place] = score(
                        cell.program,
                        sample,
                        self.run,
                        self.metric,
                        place,
                        repeats=self.repeats,
                        by=self.by,
                        leave_one_out=cell.leave_one_out,
                        label=f"Run {len(self.results) + 1} of {len(jobs)}",
                    )
            if following and any(map(is_local, own[0].cell.models)):
                unload_models()

    def _unanswered(self, job: _Job) -> list[Task]:
        """The questions that the job's folder has no answer for. Its pool gets the demos that the folder holds."""
        folder, program = RunFolder(job.place), job.cell.program
        folder.restore_demos(program)
        done = {(record.id, record.repeat) for record in folder.records() if record.error is None}
        tasks = (Task(program, item, repeat) for repeat in range(self.repeats) for item in job.sample.items)
        return [task for task in tasks if (task.item.id, task.repeat) not in done]

    def _write_comparison(self) -> Comparison:
        runs, notes = gather([self.out])
        scored = {place.resolve() for place in self.results}
        stale = [run for run in runs if run.folder not in scored and run.result.settings["metric"] != name_of(correct)]
        runs = [run for run in runs if run not in stale]
        notes += [f"Left out {run.name}. {_STALE}" for run in stale]
        if not runs:
            raise ValueError(" ".join(notes))
        try:
            comparison = comparison_of(runs, notes, ZERO_SHOT)
        except ValueError:  # There is no zero-shot run, or it isn't clear which is a model's own.
            comparison = comparison_of(runs, notes, None)
        comparison.write(self.out)
        return comparison


def _with_pool(cell: Cell, compile_: Compile) -> Cell:
    with _naming(cell):
        return cell.with_pool(compile_)


@contextmanager
def _naming(cell: Cell) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This stopped the grid at {cell}.")
        raise


_LONGEST_NAME = 80
_KEPT_BY_WINDOWS = re.compile(r"(?i)(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)")


def holds_grid(out: Path) -> bool:
    return not holds_one_run(out) and any(_runs_in(out))


def holds_one_run(out: Path) -> bool:
    return (out / "settings.json").exists() and holds_results(out)


def places(out: Path, runs: Sequence[tuple[str, dict[str, Any]]]) -> list[Path]:
    """A folder for each run, given its test set's name and its settings. What the grid holds keeps its names."""
    levels: list[dict[str, str]] = [{}, {}, {}]
    for folder in _runs_in(out):
        for names, identity, name in zip(
            levels, identify(RunFolder(folder).settings()), folder.parts[-3:], strict=True
        ):
            names.setdefault(identity, name)
    found = []
    for data, settings in runs:
        models = "+".join(model["name"].rstrip("/").rpartition("/")[2] for model in settings["models"])
        # With no dot, a test set can't take the name of one of the comparison's files.
        stem, method = Path(data).stem.replace(".", "-"), method_of(settings).lower().replace("k=", "k")
        # Only a second kind of Medprompt needs its settings in its name.
        wanted = [stem], [models], ["medprompt"] * method.startswith("medprompt") + [method]
        found.append(out.joinpath(*map(_name_in, levels, identify(settings), wanted)))
    return found


def identify(settings: dict[str, Any]) -> tuple[str, str, str]:
    """A run's test set, model and method. The tier changes a model's price, and not its replies."""
    models = [each | {"options": each["options"] | {"service_tier": None}} for each in settings["models"]]
    return settings["data_hash"], digest(models), method_of(settings)


def require_own(out: Path) -> None:
    """The comparison's files would overwrite any others of their names."""
    if holds_results(out) and not (holds_grid(out) or holds_one_run(out)):
        raise RunFolderError(f"{out} holds files that aren't from a run. Choose an empty folder.")


def require_no_other_version(out: Path, place: Path, questions: set[str], places: Sequence[Path]) -> None:
    """A corrected file has another hash, and its runs would be paired with those on its old keys."""
    if place.parents[1].exists():
        return
    name, named_now = place.parts[-3], {each.parts[-3] for each in places}
    for folder in _runs_in(out):
        other = folder.parts[-3]
        if other not in named_now and re.fullmatch(rf"{re.escape(other)}-\d+", name):
            held = {record.id for record in RunFolder(folder).records()}
            if 2 * len(held & questions) > max(len(held), len(questions)):
                raise RunFolderError(f"{out} holds runs on another version of {other}. Choose another folder.")


def make_room(out: Path, place: Path | None) -> None:
    """Move the single run that `out` holds to its place. If there is none, clear what a run with no result left."""
    if place is None:
        for name in ("settings.json", "records.jsonl", "replies.jsonl"):
            (out / name).unlink(missing_ok=True)
        return
    moving = out / ".moving"
    moving.mkdir(exist_ok=True)
    for entry in [each for each in out.iterdir() if not each.name.startswith(".")]:
        entry.rename(moving / entry.name)
    place.parent.mkdir(parents=True, exist_ok=True)
    moving.rename(place)


def discard_if_empty(place: Path) -> None:
    """A run that never got a result, say for a misspelt model, would otherwise be listed as unfinished for ever."""
    for folder in (place, *place.parents[:2]):
        if folder.is_dir() and not holds_results(folder):
            shutil.rmtree(folder)


def _runs_in(out: Path) -> Iterator[Path]:
    return (file.parent for file in sorted(out.glob("*/*/*/settings.json")) if holds_results(file.parent))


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
