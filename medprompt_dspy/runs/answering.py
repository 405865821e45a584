"""Putting questions to programs: each pool is extended to cover them, and then they are answered."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import dspy
from dspy.utils import BaseCallback

from medprompt_dspy.bootstrap.on_demand import Need, Query, extend
from medprompt_dspy.calls.batch import check_batchable
from medprompt_dspy.calls.context import ARCHIVE, HIDDEN, ROLLOUT, RUN, Rollout
from medprompt_dspy.calls.run import Run
from medprompt_dspy.prompts.description import models_of, runs_own_code
from medprompt_dspy.prompts.predictor import adopt
from medprompt_dspy.runs.samples import Item
from medprompt_dspy.support.programs import find
from medprompt_dspy.voting.shuffle_vote import ShuffleVote

R = TypeVar("R")
_STRAYED = (
    "The program calls a model from a thread of its own, where calls escape the cost, max_cost and group. "
    "Use dspy.Parallel, or pool.submit(contextvars.copy_context().run, function, ...)."
)


class Task(NamedTuple):
    program: dspy.Module
    item: Item
    repeat: int = 0


class _StrayWatch(BaseCallback):
    """Notices a predictor that runs in a thread which DSPy's settings didn't follow. A callback can't raise."""

    strayed = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if not (RUN.get() or ARCHIVE.get()):
            self.strayed = True


def answer_all(
    tasks: Sequence[Task], run: Run, label: str, work: Callable[[Task], R]
) -> Iterator[tuple[Task, R | Exception]]:
    """Yield each task with what came of `work`, which calls `answer`. The caller has told the run to expect them."""
    queries: dict[dspy.Module, dict[str, Query]] = {}
    for program, item, _ in tasks:
        queries.setdefault(program, {})[item.id] = Query(item.inputs, item.hidden)
    for program in queries:
        if run.batch and program.predictors():
            check_batchable(program, models_of(program))
    extend([Need(program, [*own.values()]) for program, own in queries.items()], run)

    ready, watch = {}, _StrayWatch()
    for program, repeat in {(task.program, task.repeat) for task in tasks}:
        ready[program, repeat] = copied = adopt(program)
        for vote in find(copied, ShuffleVote).values():
            vote.seed += repeat
        for predictor in find(copied, dspy.Predict).values() if runs_own_code(program) else ():
            predictor.callbacks.append(watch)

    def work_on_the_copy(task: Task) -> R:
        result = work(task._replace(program=ready[task.program, task.repeat]))
        if watch.strayed:
            run.stop(RuntimeError(_STRAYED))
            run.require_running()
        return result

    return run.map(work_on_the_copy, tasks, label)


def answer(task: Task) -> Any:
    program, item, repeat = task
    rollout = Rollout(("repeat", repeat) if repeat and not isinstance(program, ShuffleVote) else (), asked={})
    with dspy.context(**HIDDEN.to(item.hidden), **ROLLOUT.to(rollout)):
        return program(**item.inputs)
