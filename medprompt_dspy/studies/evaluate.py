"""`evaluate`: score any DSPy program, resumably.

No stored answer or score is trusted. The program answers finished questions again from the folder's replies, at no
cost, so the result is always that of today's program and metric.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dspy

from medprompt_dspy.answers.identity import copy_key
from medprompt_dspy.bootstrap.candidates import require_label
from medprompt_dspy.calls.context import ARCHIVE, ROLLOUT, Rollout, Transcript
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.models import explain
from medprompt_dspy.calls.prices import priced, total
from medprompt_dspy.calls.replies import Archive, NewRequest
from medprompt_dspy.calls.run import Handled, Run
from medprompt_dspy.errors import CalibrationError, EmbedderError, RefusedError, RunFolderError, located
from medprompt_dspy.metric import Metric, correct, score_by
from medprompt_dspy.prompts.description import describe, models_of
from medprompt_dspy.questions.load import BENCHMARK_FIELD, SOURCE_FIELD
from medprompt_dspy.retrieval.knn_demos import KNNDemos, pools_in
from medprompt_dspy.runs.folder import RunFolder, opened, was_final
from medprompt_dspy.runs.formats import standing
from medprompt_dspy.runs.records import Record, record_of
from medprompt_dspy.runs.runner import answer, answer_all
from medprompt_dspy.runs.samples import Sample, Task, as_examples, choose, require_column
from medprompt_dspy.studies.evaluation import Evaluation
from medprompt_dspy.support.digests import name_of
from medprompt_dspy.support.limits import MAX_VOTES, require_count
from medprompt_dspy.support.programs import find
from medprompt_dspy.voting.ballot import NoAnswerError


def evaluate(
    program: dspy.Module,
    questions: Any,
    *,
    metric: Metric | None = None,
    out: str | Path | None = None,
    limit: int | None = None,
    sample_seed: int = 0,
    repeats: int = 1,
    by: str | Sequence[str] = (),
    group: str | None = None,
    leave_one_out: bool = False,
    eyes_off: bool | None = None,
    final: bool = False,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Score `program`. A pool compiled with `for_inputs` is first extended, in place, to cover the questions.

    Args:
        program: Any DSPy program.
        questions: Examples, or anything that `load_questions` reads.
        metric: `metric(example, prediction)`, from 0 to 1. By default `correct`.
        out: A folder for the records, the summary and the report. Running again resumes it.
        limit: Score a sample of this size, drawn with `sample_seed`.
        repeats: Run under this many seeds, and report the spread.
        by: Columns by which to break accuracy down.
        group: A column that joins related questions. They are hidden from each other's demos, and intervals
            take each group as one unit.
        leave_one_out: Say that the pool was compiled from these very questions.
        eyes_off: Hold out a fixed 20%. By default, only for a named benchmark.
        final: Score the held-out questions too.
        num_threads: The most calls in flight, over all questions and ballots.
        max_cost: Raise `BudgetExceededError` before spending more dollars than this.
        batch: Send the calls through OpenAI's Batch API, at half price.
        progress: Show a progress bar.

    Example:
        >>> result = mp.evaluate(program, "medqa", out="runs/medqa")
        >>> result.accuracy, result.interval
    """
    require_count("repeats", repeats, 1, MAX_VOTES)
    examples, by = as_examples(questions, program), [by] if isinstance(by, str) else list(by)
    for column in by:
        require_column(examples, column)
    final = final or was_final(out)
    sample = choose(
        examples, program, limit=limit, sample_seed=sample_seed, group=group, eyes_off=eyes_off, final=final
    )
    with paid_run(num_threads, max_cost, batch, progress) as run:
        run.expect(repeats * len(sample.items))
        return score(program, sample, run, metric or correct, out, repeats=repeats, by=by, leave_one_out=leave_one_out)


Key = tuple[str, int]
Records = dict[Key, Record]


def score(
    program: dspy.Module,
    sample: Sample,
    run: Run,
    metric: Metric,
    out: str | Path | None,
    *,
    repeats: int = 1,
    by: Sequence[str] = (),
    leave_one_out: bool = False,
    label: str = "Scoring",
) -> Evaluation:
    """The caller has told the run to expect these questions."""
    check_before_paying(program, sample, metric, leave_one_out)
    settings = settings_of(program, sample, metric, repeats, leave_one_out)
    tasks = {(item.id, repeat): Task(program, item, repeat) for repeat in range(repeats) for item in sample.items}
    spent_before = run.spent
    with opened(out, settings) as folder:
        scorer = _Scorer(program, run, metric, leave_one_out, label, folder)
        done = (
            scorer.resumed(tasks, folder)
            if folder
            else {each.key: each for each in scorer.records([*tasks.values()], {})}
        )
        pools = pools_in(program)
        shown = {demo["id"] for record in done.values() for demo in record.demos}
        result = Evaluation(
            records=[done[key] for key in tasks],
            settings=settings,
            compile_cost=total(priced(pool.recipe.get("model", ""), pool.report.usage) for pool in pools),
            spent=run.spent - spent_before,
            held_out=sample.held_out,
            folder=folder and folder.path,
            left_out=[each for pool in pools for each in pool.left_out()],
            data=sources_of(item.example for item in sample.items),
            pool=sources_of(example for pool in pools for example in pool.examples.values()),
            demos={entry.id: entry.demos for pool in pools for entry in pool.entries if entry.id in shown},
        )
        result.by = {column: result.accuracy_by(column) for column in by}
        if folder:
            result.write(folder)
    return result


def settings_of(
    program: dspy.Module, sample: Sample, metric: Metric, repeats: int, leave_one_out: bool
) -> dict[str, Any]:
    own = {"metric": name_of(metric), "repeats": repeats, "leave_one_out": leave_one_out}
    return describe(program) | sample.settings | own


@dataclass
class _Scorer:
    program: dspy.Module
    run: Run
    metric: Metric
    leave_one_out: bool
    label: str
    folder: RunFolder | None

    def resumed(self, tasks: dict[Key, Task], folder: RunFolder) -> Records:
        done = {record.key: record for record in folder.records() if record.error is None}
        finished = [(done[key], task.item) for key, task in tasks.items() if key in done]
        kept = {record.key: record for record in standing(finished, self.program, self.metric)}
        self.run.expect(-len(kept))
        again = [task for key, task in tasks.items() if key in done and key not in kept]
        again.sort(key=lambda task: not done[task.item.id, task.repeat].had_every_reply)
        done |= kept
        folder.restore_demos(self.program)
        with folder.archive() as archive, dspy.context(**ARCHIVE.to(archive)):
            # One with every reply goes first and alone, so that another program is refused before it pays for more.
            for some in (again[:1], again[1:]):
                done |= {record.key: record for record in self.records(some, done)}
            folder.rewrite(done.values())
            for record in self.records([task for key, task in tasks.items() if key not in done], {}):
                done[record.key] = record
                folder.append(record)
        return done

    def records(self, tasks: list[Task], before: Records) -> Iterator[Record]:
        if not tasks:
            return
        try:
            outcomes = answer_all(tasks, self.run, self.label, partial(self._record, before))
        finally:
            # The pools are extended by now. No record may reach the folder before the demos that it rests on.
            if self.folder:
                self.folder.keep_demos(self.program)
        for _, outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome.result

    def _record(self, before: Records, task: Task) -> Handled:
        earlier, archive = before.get((task.item.id, task.repeat)), ARCHIVE.get()
        closed = (
            ARCHIVE.to(Archive(archive.replies, is_closed=True))
            if archive and earlier and earlier.had_every_reply
            else {}
        )
        transcript, judging, prediction, error, score = Transcript(), Transcript(), None, None, 0.0
        try:
            with transcript.recording(**closed):
                prediction = answer(task)
        except NewRequest as request:
            raise RunFolderError(
                f"The folder holds a run of another program: for a finished question, this one sends {request} a "
                "request that the run never made, so its model, prompt or demos have changed. Choose another folder."
            ) from None
        except (CalibrationError, EmbedderError):
            raise
        except Exception as raised:
            error = raised
        else:
            try:
                with judging.recording(**ROLLOUT.to(Rollout(asked={}))):
                    score = score_by(self.metric, task.item.example, prediction)
            except dspy.LMError as raised:
                error = (
                    RuntimeError(f"The metric's call failed: {raised}") if isinstance(raised, RefusedError) else raised
                )
        record = record_of(task, prediction, transcript, leave_one_out=self.leave_one_out)
        record.score, record.metric_usage, record.refused = score, judging.usage, isinstance(error, RefusedError)
        record.unanswered = isinstance(error, NoAnswerError | dspy.AdapterParseError | RefusedError)
        if error and not record.unanswered:
            record.error = f"{type(error).__name__}: {explain(error, *models_of(task.program))}"
        elif not record.refused:
            transcript.note_reading(readable=not error)
        return Handled(record, error)


def sources_of(examples: Iterable[dspy.Example]) -> str:
    return ", ".join(sorted({each.get(BENCHMARK_FIELD) or each.get(SOURCE_FIELD) for each in examples} - {None}))


def require_labels(program: dspy.Module, sample: Sample, metric: Metric) -> None:
    for number, item in enumerate(sample.items if metric is correct else (), 1):
        with located(f"Question {number}"):
            require_label(program, item.example)


def check_before_paying(program: dspy.Module, sample: Sample, metric: Metric, leave_one_out: bool) -> None:
    if program.predictors() and None in models_of(program):
        raise ValueError("No model is set: call dspy.configure(lm=dspy.LM(...)) first.")
    require_labels(program, sample, metric)
    for knn in find(program, KNNDemos).values():
        knn.require_pool()
        if knn.k and sample.settings["benchmark"] and not leave_one_out:
            pooled = {entry.id for entry in knn.pool.entries}
            if sum(copy_key(item.inputs) in pooled for item in sample.items) > len(sample.items) / 2:
                raise ValueError(
                    "The pool was compiled from this benchmark's test questions. Compile on "
                    'load_questions(name, split="train"), or pass leave_one_out=True.'
                )
