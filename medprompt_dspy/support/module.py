"""What our DSPy modules share: one body for sync and async, checked settings, and safe files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

import dspy
from dspy.predict.parameter import Parameter
from dspy.utils.saving import get_dependency_versions
from pydantic_core import from_json, to_json

from medprompt_dspy.support.files import replacing, write_whole
from medprompt_dspy.support.steps import Steps, adrive, drive

PROGRAM_FORMAT = 1
M = TypeVar("M")


class SavedProgramError(ValueError):
    """A saved program is damaged, too new, or from a program of another shape."""


class State(Parameter):
    """A module's settings. DSPy saves a nested module's state only through an attribute of this kind."""

    def dump(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def check(self, name: str, value: Any) -> None:
        """Raise if `value` can't be the setting `name`."""

    def __setattr__(self, name: str, value: Any) -> None:
        self.check(name, value)
        super().__setattr__(name, value)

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
    except SavedProgramError:
        raise
    except KeyError as error:
        raise SavedProgramError(
            f"The saved program has no {error}: it is damaged, or was saved from a program of another shape."
        ) from error
    except (TypeError, ValueError, AttributeError) as error:
        raise SavedProgramError(f"The saved program is damaged: {error}") from error


def delegate(path: str) -> Any:
    """A property that reads and writes the attribute at a dotted path."""
    *owners, name = path.split(".")
    return property(
        lambda self: getattr(reduce(getattr, owners, self), name),
        lambda self, value: setattr(reduce(getattr, owners, self), name, value),
    )


def find(program: dspy.Module, kind: type[M]) -> dict[str, M]:
    """Every module of this kind in `program`, itself included, by the names of DSPy's `named_sub_modules`.

    That one also walks each module's history, which takes seconds once a program has been in use.
    """
    parts, seen = [("self", program)], {id(program)}
    for name, part in parts:
        if isinstance(part, dspy.Module):
            children = [(f"{name}.{key}", value) for key, value in vars(part).items() if key != "history"]
        else:
            pairs = part.items() if isinstance(part, dict) else enumerate(part)
            children = [(f"{name}[{key}]", value) for key, value in pairs]
        for child_name, child in children:
            if isinstance(child, (dspy.Module, list, tuple, dict)) and id(child) not in seen:
                seen.add(id(child))
                parts.append((child_name, child))
    return {name: part for name, part in parts if isinstance(part, kind)}


class Wrapper(dspy.Module):
    """A module around another one."""

    module: dspy.Module
    # Optimizers set this, and a nested module that has it is left out of saved files, pool and all.
    _compiled = property(lambda self: False, lambda self, value: None)

    def steps(self, inputs: dict[str, Any]) -> Steps[Any]:
        raise NotImplementedError

    def forward(self, **inputs: Any) -> Any:
        return drive(self.steps(inputs))

    async def aforward(self, **inputs: Any) -> Any:
        return await adrive(self.steps(inputs))

    def save(self, path: str | Path, save_program: bool = False, modules_to_serialize: Any = None) -> None:
        """Save as DSPy does, except that a failure leaves the old file whole."""
        path = Path(path)
        if save_program and not path.suffix:
            path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path) as drafts:
                super().save(Path(drafts) / "program", True, modules_to_serialize)
                for written in (Path(drafts) / "program").iterdir():
                    written.replace(path / written.name)
        elif path.suffix == ".json" and not save_program:
            metadata = {"dependency_versions": get_dependency_versions()}
            write_whole(path, to_json({**self.dump_state(), "metadata": metadata}))
        else:
            with replacing(path) as draft:
                super().save(draft, save_program, modules_to_serialize)

    def load_state(self, state: dict[str, Any], *, allow_unsafe_lm_state: bool = False) -> None:
        """Load into a copy first, as DSPy does, so that a bad state changes nothing. But decode each pool only once."""
        trial = dict(self.deepcopy().named_parameters())
        for name, parameter in trial.items():
            with reading_saved_program():
                saved = state[name]
            parameter.load_state(saved)
        for name, parameter in self.named_parameters():
            if isinstance(parameter, State):
                parameter.__dict__ = vars(trial[name])
            else:
                parameter.load_state(state[name])

    def load(self, path: str | Path, allow_pickle: bool = False, allow_unsafe_lm_state: bool = False) -> None:
        """Load a saved pool and settings. The model stays the caller's, and no call is made."""
        if Path(path).suffix != ".json":
            super().load(path, allow_pickle, allow_unsafe_lm_state)
            return
        try:
            with reading_saved_program():
                state = from_json(Path(path).read_bytes())
            self.load_state(state)
        except SavedProgramError as error:
            raise SavedProgramError(f"{path}: {error}") from error


def question_in(program: dspy.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs that reach the model, without DSPy's per-call settings or fields that the signature ignores."""
    predictor = innermost(program)
    if not isinstance(predictor, dspy.Predict):
        return {name: value for name, value in inputs.items() if name not in ("config", "lm")}
    fields = dspy.ensure_signature(inputs.get("signature", predictor.signature)).input_fields
    required = (
        name for name, field in fields.items() if field.is_required() and NoneType not in get_args(field.annotation)
    )
    if missing := [name for name in required if name not in inputs]:
        raise ValueError(
            f"The input {missing[0]!r} is missing: the signature takes {list(fields)}, not {list(inputs)}."
        )
    return {name: value for name, value in inputs.items() if name in fields}


def innermost(module: dspy.Module) -> dspy.Module:
    while isinstance(module, Wrapper):
        module = module.module
    return module
