"""The errors of our own. A provider's errors keep DSPy's types."""

from collections.abc import Iterator
from contextlib import contextmanager

import dspy


class RefusedError(dspy.LMInvalidRequestError):
    """The provider's content filter won't take this question, however often it is sent."""


class EmbedderError(ValueError):
    """The embedder returned something unusable, or isn't the one that built the pool."""


class BudgetExceededError(RuntimeError):
    """The next call could have taken the run past `max_cost`."""


class CacheError(OSError):
    """Replies can't be written to the cache, so a run would pay for them and keep nothing."""


class UnreadableRunError(RuntimeError):
    """A run was stopped because none of its replies held an answer."""


class SavedProgramError(ValueError):
    """A saved program is damaged, too new, or from a program of another shape."""


class PoolError(RuntimeError):
    """The pool can't give this input its nearest demos."""


class CalibrationError(RuntimeError):
    """The program has changed since it was calibrated."""


class RunFolderError(RuntimeError):
    """The folder belongs to other settings or another process, or is damaged."""


class OutputError(ValueError):
    """An output can't be written where it was asked for, or would replace a file that isn't an earlier one."""


class QuestionFileError(ValueError):
    """A file of questions can't be read. The message names the file, the row and the cause."""


@contextmanager
def located(where: str, kind: type[ValueError] = ValueError) -> Iterator[None]:
    """Have a `ValueError` say where its cause is."""
    try:
        yield
    except ValueError as error:
        raise kind(f"{where}: {error}") from error
