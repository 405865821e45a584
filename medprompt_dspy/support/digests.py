"""Names for values and functions that are the same in every process."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from medprompt_dspy.support.pictures import as_data_uri, pictures_in
from medprompt_dspy.support.text import map_texts, well_formed


def jsonable(value: Any) -> Any:
    plain = _as_json(_with_addresses(value))
    return map_texts(plain, lambda text: as_data_uri(text) if text.isascii() else well_formed(text))


def _with_addresses(value: Any) -> Any:
    """Serializing a picture would copy it, for every record and demo that shows it."""
    if type(value) is dict:
        return {name: _with_addresses(item) for name, item in value.items()}
    if type(value) is list:
        return [_with_addresses(item) for item in value]
    return value.url if isinstance(value, dspy.Image) and pictures_in(value.url) else value


def _as_json(value: Any) -> Any:
    return to_jsonable_python(well_formed(value), fallback=_plain, inf_nan_mode="null")


def _plain(value: Any) -> Any:
    for converter in ("toDict", "tolist"):
        if hasattr(value, converter):
            return getattr(value, converter)()
    return str(value)


_encode = json.JSONEncoder(sort_keys=True, default=_as_json).encode


def digest(*values: Any) -> str:
    """Ids, seeds and the eyes-off split derive from this, so changing it breaks stored files."""
    return hashlib.sha256(_encode(values).encode()).hexdigest()[:32]


def name_of(code: Callable[..., Any]) -> str:
    code = code.func if isinstance(code, partial) else code
    return getattr(code, "__qualname__", type(code).__qualname__)
