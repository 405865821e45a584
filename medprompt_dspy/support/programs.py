"""DSPy programs: finding their parts, copying them, and the base of our modules."""

import re
import tempfile
import warnings
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import dspy
from pydantic_core import from_json, to_json

from medprompt_dspy.dspy_compat import NeverCompiled, get_dependency_versions, unmark_compiled
from medprompt_dspy.errors import SavedProgramError
from medprompt_dspy.support.files import replacing
from medprompt_dspy.support.outputs import keep_copy, require_replaceable, write_output
from medprompt_dspy.support.pictures import is_picture_field, require_pictures
from medprompt_dspy.support.state import State, reading_saved_program

_MAY_HOLD_USERS_WORK = re.compile(rb'"source": ?"(?:edited|user)"|"status": ?"removed"|"tuning": ?\{')


def find[M](program: dspy.Module, kind: type[M]) -> dict[str, M]:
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


def copy_of[P: dspy.Module](module: P) -> P:
    """A deep copy that keeps the callbacks and the very models, both of which DSPy's own loses."""
    if not isinstance(module, dspy.Module):
        raise TypeError(f"Expected a dspy.Module, such as dspy.Predict(...), not {module!r}.")
    copied, originals = module.deepcopy(), find(module, dspy.Module)
    for name, part in find(copied, dspy.Module).items():
        original = originals.get(name, part)
        # A part marked compiled would vanish from `save` and `set_lm`.
        unmark_compiled(part)
        part.callbacks = list(original.callbacks)
        if isinstance(part, dspy.Predict):
            part.lm = original.lm
    return copied


class Wrapper(NeverCompiled):
    """A module around another one."""

    module: Any

    def save(self, path: str | Path, save_program: bool = False, modules_to_serialize: Any = None) -> None:
        """Save as DSPy does, except that a failure leaves the old file whole, and a .json replaces only a program."""
        path = Path(path)
        if save_program and not path.suffix:
            path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path) as drafts:
                super().save(Path(drafts) / "program", True, modules_to_serialize)
                for written in (Path(drafts) / "program").iterdir():
                    written.replace(path / written.name)
        elif path.suffix == ".json" and not save_program:
            require_replaceable(path, "saved program")
            saved = self.as_json()
            if path.exists() and (work := users_work_in(path.read_bytes())) and work - users_work_in(saved):
                message = f"{path} had edited demos or a tuning that this program lacks, so it is kept as"
                warnings.warn(f"{message} {keep_copy(path).name}.", stacklevel=2)
            write_output(path, saved, "saved program")
        else:
            with replacing(path) as draft:
                super().save(draft, save_program, modules_to_serialize)

    def as_json(self) -> bytes:
        """What `save` writes to a .json file."""
        return to_json({**self.dump_state(), "metadata": {"dependency_versions": get_dependency_versions()}})

    def load_state(self, state: dict[str, Any], *, allow_unsafe_lm_state: bool = False) -> None:
        """Load into a copy first, as DSPy does, so that a bad state changes nothing. But decode each pool only once."""
        trial = dict(self.deepcopy().named_parameters())
        for name, parameter in trial.items():
            with reading_saved_program():
                saved = state[name]
            parameter.load_state(saved)
        for name, parameter in self.named_parameters():
            if isinstance(parameter, State):
                for setting, value in trial[name]:
                    setattr(parameter, setting, value)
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


def users_work_in(saved: bytes) -> set[str]:
    """What compiling would not make again: the ids of the demos that the user changed, and any tuning."""
    if not _MAY_HOLD_USERS_WORK.search(saved):
        return set()
    work = set()
    for part in from_json(saved).values():
        if isinstance(part, dict):
            entries = part.get("pool", {}).get("entries", ())
            work |= {entry["id"] for entry in entries if _is_the_users(entry)}
            if part.get("tuning"):
                work.add("tuning")
    return work


def _is_the_users(entry: dict[str, Any]) -> bool:
    return entry.get("source") in ("edited", "user") or entry.get("status") == "removed"


def question_in(program: dspy.Module, inputs: dict[str, Any], positional: tuple[Any, ...] = ()) -> dict[str, Any]:
    """The inputs that reach the model, without DSPy's per-call settings or fields that the signature ignores."""
    if positional:
        raise TypeError(f"{type(program).__name__} takes its inputs by name, as in program(question=..., options=...).")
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
    for name, value in inputs.items():
        annotation = fields[name].annotation if name in fields else None
        if annotation is not str and name != "options":
            require_pictures(name, value, annotation)
    return {name: value for name, value in inputs.items() if name in fields or is_picture_field(name, value)}


def innermost(module: dspy.Module) -> dspy.Module:
    while isinstance(module, Wrapper):
        module = module.module
    return module
