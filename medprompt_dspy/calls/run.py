"""One paid run: its calls in flight, its progress, and what stops it."""

import contextvars
import copy
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import dspy
from dspy import lm15
from tqdm import tqdm

from medprompt_dspy.calls.batch import BatchQueue, Deferred
from medprompt_dspy.calls.budget import Account, Budget, Claim
from medprompt_dspy.calls.faults import Fault, fault_of
from medprompt_dspy.calls.models import Route
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.calls.replies import Reply, last_answer, require_writable
from medprompt_dspy.concurrency import in_thread
from medprompt_dspy.errors import BudgetExceededError, CacheError, UnreadableRunError
from medprompt_dspy.support.limits import MAX_THREADS, require_count
from medprompt_dspy.support.text import printable

_FEWEST_FAILURES_TO_GIVE_UP = 16
_UNREADABLE_BEFORE_GIVING_UP = 100


class Handled(NamedTuple):
    """A result, with any error that it reports. A run stops for such errors as it does for raised ones."""

    result: Any
    error: Exception | None


class _Halted(BaseException):
    """Unwinds a worker once the run has stopped. No Exception, so a program's own handler can't make it an answer."""


@dataclass
class _State:
    """What a run and all its parts share."""

    stopped_by: BaseException | None = None
    failures_in_a_row: int = 0
    unreadable: set[str] = field(default_factory=set)
    any_readable: bool = False
    cache_checked: bool = False
    bar: Any = None


class Run:
    def __init__(self, num_threads: int, max_cost: float | None, batch: bool, progress: bool) -> None:
        require_count("num_threads", num_threads, 1, MAX_THREADS)
        self.num_threads, self.progress = num_threads, progress
        self.expects_failures = False  # Then no streak of them stops it.
        self.batch = BatchQueue() if batch else None
        self.replies: dict[str, bytes] = {}  # With the cache off, a run still pays only once for each reply and vector.
        self.vectors: dict[str, bytes] = {}
        self.checked = WeakSet[dspy.Module]()  # The modules whose calibration holds.
        self.budget = Budget(max_cost)
        self._slots = threading.Semaphore(num_threads)
        self._state = _State()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After Ctrl-C in a notebook the workers live on, and must not go on spending.
        self.stop(RuntimeError("The run has ended."))
        if self._state.bar is not None:
            self._state.bar.close()
        if isinstance(error, _Halted) and self.stopped_by:
            raise self.stopped_by from None

    def under(self, account: Account) -> Self:
        """A part of this run, whose spending also goes to `account` and is held to its cap."""
        part = copy.copy(self)
        part.budget = self.budget.under(account)
        return part

    def forget(self) -> None:
        """Free the memory of what no later call will ask for again."""
        self.replies.clear()
        self.vectors.clear()

    @property
    def spent(self) -> Usage:
        return self.budget.accounts[-1].spent

    @property
    def stopped_by(self) -> BaseException | None:
        return self._state.stopped_by

    def stop(self, reason: BaseException) -> None:
        self._state.stopped_by = self.stopped_by or reason

    def require_running(self) -> None:
        if self.stopped_by:
            raise _Halted

    def require_cache(self) -> None:
        try:
            if not self._state.cache_checked:
                require_writable()
        except CacheError as error:
            self.stop(error)
        self._state.cache_checked = True
        self.require_running()

    def admit(self, route: Route, request: lm15.Request) -> Claim:
        """Wait for a free slot, and hold what the call may cost. A local model is fastest with all calls at once."""
        if not route.is_local:
            self._slots.acquire()
        try:
            claim = self.budget.hold(route, request)
        except (BudgetExceededError, ValueError) as error:
            self.stop(error)
            self._free_slot(route)
            raise _Halted from None
        if self.stopped_by:
            self.release(claim, None)
            raise _Halted
        return claim

    def release(self, claim: Claim, usage: Usage | None, *, timed_out: bool = False) -> None:
        self.budget.release(claim, usage, timed_out=timed_out)
        self._free_slot(claim.route)

    def _free_slot(self, route: Route) -> None:
        if not route.is_local:
            self._slots.release()

    def note_reading(self, replies: list[Reply], *, readable: bool) -> None:
        """Stop a run whose replies never hold an answer."""
        if replies and not self._state.any_readable:
            self._state.any_readable = readable
            self._state.unreadable.update(reply.key for reply in replies)
            if not readable and (count := len(self._state.unreadable)) >= _UNREADABLE_BEFORE_GIVING_UP:
                trouble = (last_answer(replies) or replies[-1]).trouble
                self.stop(UnreadableRunError(f"None of {count} replies held an answer. {trouble}"))

    def expect(self, steps: int) -> None:
        """Lengthen the run's one progress bar by items that `map` will be given."""
        if self._state.bar is None and steps > 0:
            self._state.bar = tqdm(total=steps, unit="q", disable=not self.progress)
        elif steps:
            self._state.bar.total += steps

    def map[T, R](self, work: Callable[[T], R], items: Sequence[T], label: str) -> Iterator[tuple[T, R | Exception]]:
        """Yield each item, as it finishes, with its result or error. Call `expect` first."""
        while items:
            self._state.bar.set_description_str(printable(label))
            deferred = []
            for item, outcome in self._in_threads(work, items):
                self._watch(error := outcome.error if isinstance(outcome, Handled) else outcome)
                if isinstance(outcome, Deferred):
                    deferred.append(item)
                elif not (self.stopped_by and isinstance(error, BaseException)):
                    yield item, outcome
                    self._state.bar.set_postfix_str(self._status, refresh=False)
                    self._state.bar.update()
            if self.stopped_by:
                raise self.stopped_by
            if deferred and self.batch:
                self.batch.flush(self.budget, self._state.bar.set_postfix_str)
            items = deferred

    def _watch(self, outcome: Any) -> None:
        """Stop a run in which nothing works. Failures finish last, so a streak must be longer than the workers."""
        fault = fault_of(outcome)
        failed = fault not in (None, Fault.REFUSED, Fault.OVERFLOW) and not self.expects_failures
        self._state.failures_in_a_row = self._state.failures_in_a_row + 1 if failed else 0
        too_many = self._state.failures_in_a_row > max(self.num_threads, _FEWEST_FAILURES_TO_GIVE_UP)
        fatal = isinstance(outcome, BaseException) and not isinstance(outcome, Exception | Deferred | _Halted)
        if too_many or fatal or fault is Fault.HOPELESS or isinstance(outcome, CacheError | BudgetExceededError):
            self.stop(outcome)

    def _in_threads[T, R](self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, Any]]:
        waiting, finished = deque(items), queue.SimpleQueue[tuple[T, Any]]()

        def attempt(item: T) -> Any:
            try:
                self.require_running()
                return work(item)
            except BaseException as error:
                return error

        def worker() -> None:
            with suppress(IndexError):
                while True:
                    item = waiting.popleft()
                    finished.put((item, contextvars.copy_context().run(attempt, item)))

        try:
            with dspy.context(trace=None, disable_history=True):
                for _ in items[: self.num_threads]:
                    in_thread(worker)
            for _ in items:
                yield self._next(finished)
                if isinstance(self.stopped_by, dspy.LMError):
                    return
        finally:
            waiting.clear()

    def _next(self, finished: queue.SimpleQueue[Any]) -> Any:
        """Wait in short spells: Ctrl-C may be delivered to a worker, and then doesn't wake this thread."""
        while True:
            with suppress(queue.Empty):
                return finished.get(timeout=0.1)
            # A slow server still shows its calls going by.
            if self.progress and self._state.bar.postfix != (status := self._status):
                self._state.bar.set_postfix_str(status)

    @property
    def _status(self) -> str:
        spent = self.budget.accounts[0].spent
        return f"{spent.calls:,} calls, {spent.price}"
