"""Logic is written once, as a coroutine, and waits through a `Mode`: by blocking, or with asyncio.

A coroutine that waits only through `SYNC` never suspends, so `finish` runs it with no event loop, and its frames
stay on the stack like those of any function.
"""

import asyncio
import contextvars
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from anyio import to_thread


def finish[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise RuntimeError("A coroutine that waits through SYNC can't suspend.")


_Job = tuple[Future[Any], Callable[[], Any]]


@cache
def _idle_threads(process: int) -> list[SimpleQueue[_Job]]:
    """The inboxes of threads that wait for work. A forked process needs its own."""
    return []


def in_thread[T](function: Callable[..., T], /, *args: Any) -> Future[T]:
    """Start `function` with the caller's DSPy settings.

    The thread is a daemon. Python waits for an executor's threads as it exits, so Ctrl-C would hang on a stalled call.
    """
    future, idle = Future[T](), _idle_threads(os.getpid())
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox, idle), daemon=True).start()
    inbox.put((future, partial(contextvars.copy_context().run, function, *args)))
    return future


def _serve(inbox: SimpleQueue[_Job], idle: list[SimpleQueue[_Job]]) -> None:
    while True:
        _settle(*inbox.get())
        idle.append(inbox)


def _settle[T](future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


@cache
def _disk_thread(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "medprompt-disk")


def on_disk_thread[T](function: Callable[..., T], /, *args: Any) -> T:
    """The caches open up to 48 files for each thread that uses them, so one thread does it for all."""
    return _disk_thread(os.getpid()).submit(function, *args).result()


class Mode:
    """Waits by blocking."""

    async def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a DSPy module or model."""
        return target(*args, **kwargs)

    async def run[T](self, function: Callable[..., T], /, *args: Any) -> T:
        """Call a function that may block."""
        return function(*args)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run a coroutine in the background, and return a handle for `join`."""
        return in_thread(finish, coroutine)

    async def join(self, handle: Any) -> Any:
        return handle.result()

    def abandon(self, handle: Any) -> None:
        """A thread can't be stopped, and its reply is stored when it comes."""


class _Asynchronous(Mode):
    async def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(target, "predictors") and not hasattr(target, "aforward"):
            # DSPy can stream only from one of AnyIO's threads.
            return await to_thread.run_sync(partial(target, *args, **kwargs), abandon_on_cancel=True)
        return await target.acall(*args, **kwargs)

    async def run[T](self, function: Callable[..., T], /, *args: Any) -> T:
        return await asyncio.to_thread(function, *args)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        task = asyncio.create_task(coroutine)
        # An abandoned task's error is nobody's concern; reading it keeps asyncio from logging it.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def join(self, handle: Any) -> Any:
        return await handle

    def abandon(self, handle: Any) -> None:
        handle.cancel()


SYNC, ASYNC = Mode(), _Asynchronous()
