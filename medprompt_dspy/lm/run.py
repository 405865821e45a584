"""One paid run: its calls in flight, its budget, and what stops it."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import dspy
from dspy import lm15
from tqdm import tqdm

from medprompt_dspy.lm.batch import BatchQueue, Deferred
from medprompt_dspy.lm.route import Route
from medprompt_dspy.lm.scope import current, noted, within
from medprompt_dspy.lm.usage import Reply, Usage, priced, prompt_tokens
from medprompt_dspy.support.limits import MAX_THREADS, require_count
from medprompt_dspy.support.steps import in_thread

T = TypeVar("T")
R = TypeVar("R")

_HOPELESS = (
    dspy.LMAuthError,
    dspy.LMBillingError,
    dspy.LMConfigurationError,
    dspy.LMUnsupportedModelError,
    dspy.LMUnsupportedFeatureError,
    ImportError,
)
_FAILURES_BEFORE_GIVING_UP = 8
_FIRST_GUESS_OUTPUT_TOKENS = 400

# A run counts its cut-off replies. DSPy's warning for each would bury the progress bar.
logging.getLogger("dspy.clients.lm").addFilter(lambda line: not (current().run and "truncated" in str(line.msg)))


class BudgetExceededError(RuntimeError):
    """The next call could have taken the run past `max_cost`."""


class _Halted(BaseException):
    """Unwinds a worker once the run has stopped. No Exception, so a program's own handler can't make it an answer."""


class Run:
    def __init__(self, num_threads: int, max_cost: float | None, batch: bool, progress: bool) -> None:
        require_count("num_threads", num_threads, 1, MAX_THREADS)
        if max_cost is not None and not max_cost >= 0:
            raise ValueError(f"max_cost must be zero or more dollars, not {max_cost!r}.")
        self.num_threads, self.max_cost, self.progress = num_threads, max_cost, progress
        self.batch = BatchQueue() if batch else None
        self.spent = Usage()
        self.replies: dict[str, Reply] = {}
        self._slots = threading.Semaphore(num_threads)
        self._lock = threading.Lock()
        self._reserved = 0.0
        self._longest_output = 0
        self._unreachable = 0
        self._stopped_by: BaseException | None = None

    def admit(self, route: Route, request: lm15.Request) -> float:
        """Wait for a free slot, and set aside what the call may cost."""
        self._slots.acquire()
        with self._lock:
            try:
                if self._stopped_by is None:
                    return self._reserve(route, request)
            except (BudgetExceededError, ValueError) as error:
                self._stopped_by = error
        self._slots.release()
        raise _Halted

    def release(self, reserved: float, usage: Usage | None, error: Exception | None) -> None:
        with self._lock:
            self._reserved -= reserved
            if usage:
                self._charge(usage)
            self._unreachable = self._unreachable + 1 if isinstance(error, dspy.LMTransportError) else 0
            no_such_model = getattr(error, "status", None) == 404
            if isinstance(error, _HOPELESS) or no_such_model or self._unreachable >= _FAILURES_BEFORE_GIVING_UP:
                self._stopped_by = self._stopped_by or error
        self._slots.release()

    def _charge(self, usage: Usage) -> None:
        self._longest_output = max(self._longest_output, usage.output_tokens)
        self.spent += usage

    def _reserve(self, route: Route, request: lm15.Request) -> float:
        if self.max_cost is None:
            return 0.0
        output = self._longest_output or request.config.max_tokens or _FIRST_GUESS_OUTPUT_TOKENS
        cost = priced(route, prompt_tokens(request.system, request.messages), 0, output, batch=bool(self.batch))
        if cost is None or self.spent.dollars is None:
            raise ValueError(f"max_cost can't be kept: what a call to {request.model} costs isn't known.")
        if self.spent.dollars + self._reserved + cost > self.max_cost:
            raise BudgetExceededError(
                f"Stopped before passing the budget of ${self.max_cost:g}. Run it again to go on from here."
            )
        self._reserved += cost
        return cost

    def map(
        self, work: Callable[[T], R], items: Sequence[T], label: str
    ) -> Iterator[tuple[T, R | Exception, list[Any]]]:
        """Yield each item, as it finishes, with its result or error and the log of what it did."""
        with tqdm(total=len(items), desc=label, unit="q", disable=not (self.progress and items)) as bar:
            while items:
                deferred = []
                for item, outcome, log in self._in_threads(work, items):
                    if isinstance(outcome, Deferred):
                        deferred.append(item)
                    elif not isinstance(outcome, BaseException) or (
                        isinstance(outcome, Exception) and not self._stopped_by
                    ):
                        yield item, outcome, log
                        bar.set_postfix_str(f"{self.spent.calls:,} calls, {self.spent.price}", refresh=False)
                        bar.update()
                if self._stopped_by:
                    raise self._stopped_by
                if deferred and self.batch:
                    self.batch.flush(self._reserve, self._charge, bar.set_postfix_str)
                    self._reserved = 0.0
                items = deferred

    def _in_threads(
        self, work: Callable[[T], R], items: Sequence[T]
    ) -> Iterator[tuple[T, R | BaseException, list[Any]]]:
        waiting = iter(list(items))
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def worker() -> None:
            for item in waiting:
                if self._stopped_by:
                    break
                log: list[Any] = []
                outcome: R | BaseException
                try:
                    with within(log=log, settings={"trace": [], "disable_history": True}):
                        outcome = work(item)
                except BaseException as error:
                    outcome = error
                    if not isinstance(error, Exception | Deferred | _Halted):
                        self.stop(error)
                # Ballots still in flight are paid for, so they belong in the item's log.
                wait(noted(log, Future))
                finished.put((item, outcome, log))
            finished.put(None)

        workers = [in_thread(worker) for _ in range(min(self.num_threads, len(items)))]
        for _ in workers:
            while (result := finished.get()) is not None:
                if isinstance(self._stopped_by, dspy.LMError):
                    return
                yield result

    def stop(self, reason: BaseException) -> None:
        self._stopped_by = self._stopped_by or reason


@contextmanager
def paid_run(num_threads: int, max_cost: float | None, batch: bool, progress: bool) -> Iterator[Run]:
    """Start a run, or join the one under way, whose limits then hold."""
    if run := current().run:
        yield run
        return
    run = Run(num_threads, max_cost, batch, progress)
    try:
        with within(run=run):
            yield run
    finally:
        # After Ctrl-C in a notebook the workers live on, and must not go on spending.
        run.stop(RuntimeError("The run has ended."))
