"""The runner: it checks every job before paying, writes the demos that they need, answers them, and resumes them.

No stored answer or score is trusted. The program answers finished questions again from the folder's replies, at no
cost, so the result is always that of today's program and metric.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest
from typing import Any, NamedTuple, Self

import dspy
from dspy.utils import BaseCallback

from medprompt_dspy.answers.identity import copy_key
from medprompt_dspy.bootstrap.candidates import require_label
from medprompt_dspy.bootstrap.on_demand import Need, Query, embed_pools, extend
from medprompt_dspy.bootstrap.writer import PoolWriter
from medprompt_dspy.calls.batch import check_batchable
from medprompt_dspy.calls.budget import Account
from medprompt_dspy.calls.context import ARCHIVE, HIDDEN, ROLLOUT, RUN, Rollout, Transcript
from medprompt_dspy.calls.gateway import spending_as
from medprompt_dspy.calls.models import explain, is_local, require_effort, route_of
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.calls.replies import Archive, NewRequest
from medprompt_dspy.calls.run import Handled, Run
from medprompt_dspy.errors import CalibrationError, EmbedderError, RefusedError, RunFolderError, located
from medprompt_dspy.local.engine import unload_models
from medprompt_dspy.metric import correct, score_by
from medprompt_dspy.prompts.description import is_described, models_of, runs_own_code
from medprompt_dspy.prompts.predictor import adopt
from medprompt_dspy.retrieval.embedders import embedder_route
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.retrieval.knn_demos import KNNDemos, pools_in
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.runs.folder import RunFolder, opened
from medprompt_dspy.runs.jobs import Answer, Job
from medprompt_dspy.runs.records import Record, record_of
from medprompt_dspy.runs.samples import Item
from medprompt_dspy.support.pictures import pictures_in
from medprompt_dspy.support.programs import find
from medprompt_dspy.voting.ballot import NoAnswerError
from medprompt_dspy.voting.shuffle_vote import ShuffleVote

_STRAYED = (
    "The program calls a model from a thread of its own, where calls escape the cost, max_cost and group. "
    "Use dspy.Parallel, or pool.submit(contextvars.copy_context().run, function, ...)."
)


class Finished(NamedTuple):
    """A job's records, in its items' order. Jobs that were answered together have no `spent` of their own."""

    job: Job
    records: list[Record]
    folder: RunFolder | None
    spent: Usage


def complete(jobs: Sequence[Job], run: Run, *, together: bool = False) -> Generator[Finished]:
    """Yield each job as it is finished, while its folder is still locked.

    They are answered in turn, so that each can use the replies of those before it, unless they are wanted `together`
    or share the rounds of a batch run.
    """
    for job in jobs:
        with _naming([job]):
            check(job, run)
    run.expect(sum(job.repeats * len(job.sample.items) for job in jobs))
    for_demos, embedding = account_for_demos([job.program for job in jobs]), Account(None)
    with spending_as(run.under(for_demos).under(embedding)):
        embed_pools([job.program for job in jobs], progress=run.progress)
    groups = [jobs] if together or run.batch else [[job] for job in jobs]
    accounts = [Account(None) for _ in groups]
    accounts[0].spent = embedding.spent

    # One question goes first to each later model, so that a wrong name or key doesn't show only after hours.
    for place in _with_new_models(groups):
        with _naming(groups[place]), _Sitting.at(groups[place][0], run) as sitting:
            run.expect(len(first := sitting.unanswered()[:1]))
            _answer(first, run.under(accounts[place]), for_demos)

    for group, account, following in zip(groups, accounts, [*groups[1:], None], strict=True):
        with _naming(group), ExitStack() as stack:
            sittings = [stack.enter_context(_Sitting.at(job, run)) for job in group]
            _finish(sittings, run.under(account), for_demos)
            for sitting in sittings:
                yield sitting.finished(account.spent if len(group) == 1 else Usage())
        if following and _models_of(following) != _models_of(group) and any(map(is_local, _models_of(group))):
            unload_models()


def check(job: Job, run: Run) -> None:
    """All that can be known before paying."""
    program, items = job.program, job.sample.items
    if program.predictors() and None in models_of(program):
        raise ValueError("No model is set: call dspy.configure(lm=dspy.LM(...)) first.")
    for number, item in enumerate(items if job.metric is correct else (), 1):
        with located(f"Question {number}"):
            require_label(program, item.example)
    for knn in find(program, KNNDemos).values():
        knn.require_pool()
        if knn.k and not runs_own_code(program):
            knn.embedding.require_readable(knn.search_text(item.inputs) for item in items)
        if knn.k and job.sample.settings["benchmark"] and not job.leave_one_out:
            _require_other_questions(knn.pool, items)
        if run.batch and not knn.pool.is_embedded and isinstance(knn.pool.writer, PoolWriter):
            check_batchable(knn.pool.writer.author.program, knn.pool.writer.author.models)
    if run.batch and job.models:
        check_batchable(program, [*job.models])
    # A module of the user's may never call the models that it seems to have.
    for lm in () if runs_own_code(program) else job.models:
        require_effort(lm)
        run.budget.require_price(route_of(lm))
        if is_local(lm) and any(pictures_in(item.inputs.get("images")) for item in items):
            raise ValueError(f"The questions have pictures, and {lm.model} reads only text.")
    for embedding in _embeddings_of(program):
        if embedding.is_hosted:
            run.budget.require_price(embedder_route(embedding.embedder))
    if job.out:
        RunFolder(job.out).require_room_for("run", job.settings)


def write_demos(jobs: Sequence[Job], run: Run) -> None:
    """Embed the jobs' pools, and extend them in place to cover their items. `complete` does this by itself."""
    with spending_as(run.under(account_for_demos([job.program for job in jobs]))) as part:
        embed_pools([job.program for job in jobs], progress=run.progress)
        extend([_need(job.program, job.sample.items, None) for job in jobs], part)


class _Task(NamedTuple):
    sitting: _Sitting
    item: Item
    repeat: int

    @property
    def key(self) -> tuple[str, int]:
        return self.item.id, self.repeat


class _Sitting:
    """A job that is under way, with its folder open. `records` starts with what the folder has finished."""

    def __init__(self, job: Job, folder: RunFolder | None, archive: Archive | None) -> None:
        self.job, self.folder, self.archive = job, folder, archive
        stored = folder.records(with_pictures=False) if folder else []
        self.records = {record.key: record for record in stored if record.error is None}
        self.tasks = [_Task(self, item, repeat) for repeat in range(job.repeats) for item in job.sample.items]

    @classmethod
    @contextmanager
    def at(cls, job: Job, run: Run) -> Iterator[Self]:
        with opened(job.out, "run", job.settings if job.out else None, job) as folder:
            if folder is None:
                yield cls(job, None, None)
                return
            folder.restore_demos(job.program)
            with folder.recording(), folder.archive() as archive:
                run.replies.update(archive.replies.items())  # With the cache off, later jobs can use them too.
                yield cls(job, folder, archive)

    def unanswered(self) -> list[_Task]:
        return [task for task in self.tasks if task.key not in self.records]

    def to_repeat(self) -> list[_Task]:
        """The finished tasks, those that had every reply first. A record that kept no replies stands if it can."""
        may_stand = is_described(self.job.program, self.job.metric)
        had_every_reply = {key: record.had_every_reply for key, record in self.records.items()}
        finished = [task for task in self.tasks if task.key in self.records]
        tasks = [task for task in finished if had_every_reply[task.key] is not None or not may_stand]
        return sorted(tasks, key=lambda task: not had_every_reply[task.key])

    def keep(self, record: Record) -> None:
        if self.folder and record.key not in self.records:
            self.folder.append(record)
        self.records[record.key] = record

    def finished(self, spent: Usage) -> Finished:
        return Finished(self.job, [self.records[task.key] for task in self.tasks], self.folder, spent)


def _finish(sittings: Sequence[_Sitting], run: Run, for_demos: Account) -> None:
    repeated, new = [sitting.to_repeat() for sitting in sittings], [sitting.unanswered() for sitting in sittings]
    run.expect(sum(map(len, repeated + new)) - sum(len(sitting.tasks) for sitting in sittings))
    # One goes first and alone, so that another program is refused before it pays for more.
    _answer([task for tasks in repeated for task in tasks[:1]], run, for_demos)
    _answer([task for tasks in repeated for task in tasks[1:]], run, for_demos)
    for sitting in sittings:
        if sitting.folder:
            sitting.folder.rewrite(sitting.records.values())
    # The jobs take turns, so that the calls in flight are spread over their models.
    _answer([task for task in chain(*zip_longest(*new)) if task], run, for_demos)


def _answer(tasks: Sequence[_Task], run: Run, for_demos: Account) -> None:
    if not tasks:
        return
    items: dict[_Sitting, dict[str, Item]] = defaultdict(dict)
    for sitting, item, _ in tasks:
        items[sitting][item.id] = item
    try:
        with spending_as(run.under(for_demos)) as part:
            extend([_need(sitting.job.program, own.values(), sitting.archive) for sitting, own in items.items()], part)
    finally:
        # No record may reach the folder before the demos that it rests on.
        for sitting in items:
            if sitting.folder:
                sitting.folder.keep_demos(sitting.job.program)

    watch, turns = _StrayWatch(), {(task.sitting, task.repeat) for task in tasks}
    programs = {(sitting, repeat): _ready(sitting.job.program, repeat, watch) for sitting, repeat in turns}

    def work(task: _Task) -> Handled:
        answer = _ask(programs[task.sitting, task.repeat], task)
        if watch.strayed:
            run.stop(RuntimeError(_STRAYED))
            run.require_running()
        if task.sitting.job.watch:
            task.sitting.job.watch(answer)
        # A transcript holds whole requests, pictures and all, so none waits in the queue of results.
        return Handled(answer.record, answer.error)

    with spending_as(run):
        for task, outcome in run.map(work, tasks, tasks[0].sitting.job.label):
            if isinstance(outcome, Exception):
                raise outcome
            task.sitting.keep(outcome.result)


def _ask(program: dspy.Module, task: _Task) -> Answer:
    (sitting, item, repeat), job = task, task.sitting.job
    stored = ARCHIVE.to(sitting.archive) if sitting.archive else {}
    settings = stored | HIDDEN.to(item.hidden)
    # A vote has its seed to tell the repeats apart.
    settings |= ROLLOUT.to(
        Rollout(("repeat", repeat) if repeat and not isinstance(program, ShuffleVote) else (), asked={})
    )
    if sitting.archive and (earlier := sitting.records.get(task.key)) and earlier.had_every_reply:
        settings |= ARCHIVE.to(sitting.archive._replace(is_closed=True))

    transcript, judging, prediction, error, score = Transcript(), Transcript(), None, None, 0.0
    try:
        with transcript.recording(**settings):
            prediction = program(**item.inputs)
    except NewRequest as request:
        raise RunFolderError(
            f"The folder holds a run of another program: for a finished question, this one sends {request} a "
            "request that the run never made. Its model, prompt or demos have changed, or an earlier release ended "
            "its vote sooner. Choose another folder, which costs nothing for the replies that are in the cache."
        ) from None
    except CalibrationError, EmbedderError:
        raise
    except Exception as raised:
        error = raised
    if job.metric and not error:
        try:
            with judging.recording(**stored, **ROLLOUT.to(Rollout(asked={}))):
                score = score_by(job.metric, item.example, prediction)
        except RefusedError as refusal:
            error = RuntimeError(f"The metric's call failed: {refusal}")
        except dspy.LMError as raised:
            error = raised

    record = record_of(program, item, repeat, prediction, transcript, leave_one_out=job.leave_one_out)
    record.score, record.metric_usage, record.refused = score, judging.usage, isinstance(error, RefusedError)
    record.unanswered = isinstance(error, NoAnswerError | dspy.AdapterParseError | RefusedError)
    if error and not record.unanswered:
        record.error = f"{type(error).__name__}: {explain(error, *models_of(program))}"
    elif not record.refused:
        transcript.note_reading(readable=not error)
    return Answer(record, prediction, error, transcript, judging)


class _StrayWatch(BaseCallback):
    """Notices a predictor that runs in a thread which DSPy's settings didn't follow. A callback can't raise."""

    strayed = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        # A calibration's own trial call has no run, but does have its stored replies.
        if not (RUN.get() or ARCHIVE.get()):
            self.strayed = True


def _ready(program: dspy.Module, repeat: int, watch: _StrayWatch) -> dspy.Module:
    copied = adopt(program)
    for vote in find(copied, ShuffleVote).values():
        vote.seed += repeat
    for predictor in find(copied, dspy.Predict).values() if runs_own_code(program) else ():
        predictor.callbacks.append(watch)
    return copied


def _need(program: dspy.Module, items: Iterable[Item], archive: Archive | None) -> Need:
    return Need(program, [Query(item.inputs, item.hidden) for item in items], archive)


def account_for_demos(programs: Iterable[dspy.Module]) -> Account:
    """A teleprompter's own cap holds for whatever is left of its work."""
    pools = (pool for program in programs for pool in pools_in(program) if pool.has_untried or not pool.is_embedded)
    return Account(
        min((pool.max_cost for pool in pools if pool.max_cost is not None), default=None), "the teleprompter's budget"
    )


def _require_other_questions(pool: Pool, items: Sequence[Item]) -> None:
    pooled = {entry.id for entry in pool.entries}
    if sum(copy_key(item.inputs) in pooled for item in items) > len(items) / 2:
        raise ValueError(
            "The pool was compiled from this benchmark's test questions. Compile on "
            'load_questions(name, split="train"), or pass leave_one_out=True.'
        )


def _embeddings_of(program: dspy.Module) -> list[Embedding]:
    for_demos = [knn.embedding for knn in find(program, KNNDemos).values() if knn.k]
    votes = find(program, ShuffleVote).values()
    return for_demos + [vote.voting.embedding for vote in votes if vote.consensus == "embedding"]


def _models_of(jobs: Sequence[Job]) -> list[dspy.BaseLM]:
    return [lm for job in jobs for lm in job.models]


def _with_new_models(groups: Sequence[Sequence[Job]]) -> Iterator[int]:
    """The places of the groups that are the first to use some hosted or served model."""
    seen = set(_models_of(groups[0]))
    for place, models in enumerate(map(_models_of, groups)):
        if not seen.issuperset(models) and not any(map(is_local, models)):
            yield place
        seen.update(models)


@contextmanager
def _naming(jobs: Sequence[Job]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if len(jobs) == 1 and jobs[0].name:
            error.add_note(f"This stopped the work at {jobs[0].name}.")
        raise
