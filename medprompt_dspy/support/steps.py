"""Logic written once, as a generator of steps, and driven either with threads or with asyncio."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Step(NamedTuple):
    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


Steps = Generator[Step, Any, T]


def drive(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = step.run()
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as finished:
        return finished.value


async def adrive(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = await step.arun()
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as finished:
        return finished.value


def blocking(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Step:
    bound = partial(function, *args, **kwargs)
    return Step(bound, partial(asyncio.to_thread, bound))


def call(module: Any, inputs: dict[str, Any]) -> Step:
    if not hasattr(module, "aforward"):
        return blocking(module, **inputs)
    return Step(partial(module, **inputs), partial(module.acall, **inputs))


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Run with the caller's DSPy settings, on a daemon thread so that Ctrl-C never waits for a stalled call."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


def spawn(steps: Steps[Any]) -> Step:
    """Start `steps` in the background. The step's result is a handle for `join`."""

    async def as_task() -> asyncio.Task[Any]:
        task = asyncio.create_task(adrive(steps))
        # An abandoned task's error is nobody's concern; reading it keeps asyncio from logging it.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    return Step(partial(in_thread, partial(drive, steps)), as_task)


def join(handle: Any) -> Step:
    return Step(handle.result, lambda: handle)
