"""A module's settings: checked whenever they are set, and saved with a format version."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationError

from medprompt_dspy.dspy_compat import Parameter
from medprompt_dspy.errors import EmbedderError, SavedProgramError

PROGRAM_FORMAT = 3


class State(BaseModel, Parameter, validate_assignment=True, arbitrary_types_allowed=True, strict=True):
    """DSPy saves a nested module's state only through an attribute of this kind."""

    section: ClassVar[str]  # Its heading in a program's description.

    def __init__(self, **settings: Any) -> None:
        with _in_plain_words():
            super().__init__(**settings)

    def __setattr__(self, name: str, value: Any) -> None:
        with _in_plain_words():
            super().__setattr__(name, value)

    def describe(self) -> dict[str, Any]:
        raise NotImplementedError

    def dump(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return {"format": PROGRAM_FORMAT, **self.dump()}

    def load_state(self, state: dict[str, Any]) -> None:
        with reading_saved_program():
            if state["format"] > PROGRAM_FORMAT:
                raise SavedProgramError(
                    f"The saved program has format {state['format']}, newer than the {PROGRAM_FORMAT} that this "
                    "release reads. Upgrade medprompt_dspy."
                )
            self.restore(state)

    def reset(self) -> None:
        """Optimizers reset every parameter before they start, and the pool must survive that."""


@contextmanager
def reading_saved_program() -> Iterator[None]:
    try:
        yield
    except SavedProgramError, EmbedderError:
        raise
    except KeyError as error:
        raise SavedProgramError(
            f"The saved program has no {error}: it is damaged, or was saved from a program of another shape."
        ) from error
    except (TypeError, ValueError, AttributeError) as error:
        raise SavedProgramError(f"The saved program is damaged: {error}") from error


@contextmanager
def _in_plain_words() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        rule = problem["msg"].partition(" should ")[2]
        raise ValueError(f"{problem['loc'][0]} must {rule}, not {problem['input']!r}.") from None


class Setting[T]:
    """A module's attribute that is really the one at a dotted path inside it."""

    def __init__(self, path: str) -> None:
        owner, _, self._name = path.rpartition(".")
        self._owner = attrgetter(owner)

    def __get__(self, module: Any, kind: Any = None) -> T:
        return getattr(self._owner(module), self._name)

    def __set__(self, module: Any, value: T) -> None:
        setattr(self._owner(module), self._name, value)
