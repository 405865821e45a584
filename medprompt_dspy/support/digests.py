"""Names for values and functions that are the same in every process."""

import hashlib
import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python


def jsonable(value: Any) -> Any:
    return to_jsonable_python(value, fallback=_plain, inf_nan_mode="null")


def _plain(value: Any) -> Any:
    for converter in ("toDict", "tolist"):
        if hasattr(value, converter):
            return getattr(value, converter)()
    return str(value)


_encode = json.JSONEncoder(sort_keys=True, default=jsonable).encode


def digest(*values: Any) -> str:
    """Ids, seeds and the eyes-off split derive from this, so changing it breaks stored files."""
    return hashlib.sha256(_encode(values).encode()).hexdigest()[:32]


def name_of(code: Callable[..., Any]) -> str:
    return getattr(code, "__qualname__", type(code).__qualname__)


def version_of(code: Callable[..., Any]) -> str:
    """A user's function or class by name and source, so that an edit counts as another setting."""
    if isinstance(code, partial):
        return f"{version_of(code.func)}#{digest(code.args, code.keywords)[:8]}"
    if code.__module__.partition(".")[0] in ("medprompt_dspy", "dspy"):
        return name_of(code)
    try:
        return f"{name_of(code)}#{digest(inspect.getsource(code))[:8]}"
    except (OSError, TypeError):
        return name_of(code)
