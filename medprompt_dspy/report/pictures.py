"""Pictures among a question's values. They are shown as pictures, and never as the text that encodes them."""

import re
from collections.abc import Mapping
from typing import Any

from medprompt_dspy.answers.identity import as_text, headline
from medprompt_dspy.support.pictures import DATA_URI
from medprompt_dspy.support.text import map_texts

_SAFE = re.compile(r"data:image/(?:png|jpe?g|gif|webp);base64,[A-Za-z0-9+/=\s]+")  # An SVG could hold a script.
_WITHIN_TEXT = re.compile(r"data:image/[\w.+-]+;base64,[A-Za-z0-9+/=]*")
_STAND_IN = "(picture)"


class Gallery:
    """A page's pictures, each kept once."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def add(self, value: Any) -> list[int | None]:
        """The number of each picture in `value`, or None for one that a page must not show."""
        return [
            self.numbers.setdefault(each, len(self.numbers)) if each in self.numbers or _SAFE.fullmatch(each) else None
            for each in _addresses(value)
        ]


def _addresses(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value] if value.startswith(DATA_URI) else []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [address for item in items for address in _addresses(item)]


def without_pictures(value: Any) -> Any:
    return map_texts(value, lambda text: _STAND_IN if text.startswith(DATA_URI) else _WITHIN_TEXT.sub(_STAND_IN, text))


def text_of(value: Any) -> str:
    """A value's text, which is empty if it holds nothing but pictures."""
    if isinstance(value, str) and DATA_URI not in value:
        return value
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return ", ".join(filter(None, map(text_of, value)))
    return "" if isinstance(value, str) and value.startswith(DATA_URI) else as_text(without_pictures(value))


def title_of(inputs: Mapping[str, Any]) -> str:
    """The text by which a person would know the question."""
    return headline(without_pictures({name: value for name, value in inputs.items() if text_of(value)})) or _STAND_IN
