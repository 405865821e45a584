"""Every reply under way shares each forward pass. One joins as soon as it is asked for, and leaves when it ends."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch

_MOST_ROWS = 256

type Tokens = list[int]
type Steps[T] = Generator[list[Tokens], list[torch.Tensor], T]
"""Work that yields sequences, and is sent the log-probabilities of the token that follows each."""


class Read(NamedTuple):
    logprobs: torch.Tensor | None  # None if the pass ended before the sequence did.
    known: int  # Tokens that had been read before.


class Reader(Protocol):
    def read(self, sequences: Sequence[Tokens]) -> list[Read]:
        """Read as many of the first sequences as there is room for, and at least a part of one."""

    def forget(self) -> None: ...


class _Job:
    def __init__(self, steps: Steps[Any]) -> None:
        self.steps, self.result = steps, Future[Any]()
        self.wanted = deque[Tokens]()
        self.found: list[torch.Tensor] = []
        self.reused: int | None = None

    def take(self, read: Read) -> None:
        self.reused = read.known if self.reused is None else self.reused
        if read.logprobs is not None:
            self.wanted.popleft()
            self.found.append(read.logprobs)

    def advance(self) -> None:
        """If it has all that it asked for, go on to its next step."""
        with suppress(InvalidStateError):  # Its caller may leave at any moment.
            try:
                while not self.wanted:
                    self.wanted.extend(self.steps.send(self.found) if self.steps.gi_suspended else next(self.steps))  # type: ignore[attr-defined]
                    self.found = []
            except StopIteration as end:
                self.result.set_result(end.value)
            except Exception as error:
                self.result.set_exception(error)


class Scheduler:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._arrivals = reader, deque[_Job]()
        # Each thread that computes gets its own team of workers and its own heap, which is never given back.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="medprompt-local")

    def run[T](self, steps: Steps[T]) -> tuple[T, int]:
        """The result, and how many tokens of its first sequence had been read before."""
        self._arrivals.append(job := _Job(steps))
        self._thread.submit(self._serve)
        try:
            return job.result.result(), job.reused or 0
        finally:
            job.result.cancel()

    @torch.inference_mode()
    def _serve(self) -> None:
        jobs: list[_Job] = []
        while jobs or self._arrivals:
            while self._arrivals:
                jobs.append(self._arrivals.popleft())
            for job in jobs:
                job.advance()
            if jobs := [job for job in jobs if not job.result.done()]:
                self._pass(jobs)

    def _pass(self, jobs: list[_Job]) -> None:
        """The oldest go first, so if memory is short the youngest wait."""
        rows = list(islice(((job, tokens) for job in jobs for tokens in job.wanted), _MOST_ROWS))
        try:
            reads = self._reader.read([tokens for _, tokens in rows])
        except Exception as error:
            self._reader.forget()
            for job, _ in rows:
                with suppress(InvalidStateError):
                    job.result.set_exception(error)
            return
        for (job, _), read in zip(rows, reads, strict=False):
            job.take(read)
