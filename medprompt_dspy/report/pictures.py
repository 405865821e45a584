"""Pictures among a question's values. They are shown as pictures, and never as the text that encodes them."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any, ClassVar

from medprompt_dspy.answers.identity import as_text, headline
from medprompt_dspy.support.pictures import DATA_URI, picture_size, reduced, scaled
from medprompt_dspy.support.text import map_texts

_SAFE = re.compile(r"data:image/(?:png|jpe?g|gif|webp);base64,[A-Za-z0-9+/=\s]+")  # An SVG could hold a script.
_WITHIN_TEXT = re.compile(r"data:image/[\w.+-]+;base64,[A-Za-z0-9+/=]*")
_STAND_IN = "(picture)"
_ALL_PICTURES, _LEAST_EACH = 10_000_000, 8_192  # Characters of a page.
_WIDEST = 1_200  # Pixels.
_Copies = dict[tuple[bytes, int], str | None]  # Reduced pictures, by the original's digest and their room.


class Gallery:
    """A page's pictures, each kept once. They share a fixed room, and one that needs more than its share is reduced."""

    _latest: ClassVar[_Copies] = {}  # The runs of a grid or an ablation mostly have the same pictures.

    def __init__(self, values: Iterable[Any]) -> None:
        count = len({hash(address) for value in values for address in _addresses(value)})
        share = max(_LEAST_EACH, _ALL_PICTURES // max(1, count))
        self._room = 2 ** (share.bit_length() - 1)  # So that a few more pictures seldom change it.
        self._numbers: dict[bytes, int] = {}
        self._copies: _Copies = {}
        self._earlier, Gallery._latest = Gallery._latest, self._copies
        self.pictures: list[dict[str, Any]] = []

    def add(self, value: Any) -> list[int]:
        """The place in `pictures` of each picture in `value`."""
        return [self._number(address) for address in _addresses(value)]

    def _number(self, address: str) -> int:
        digest = sha256(address.encode()).digest()
        if digest not in self._numbers:
            self._numbers[digest] = len(self.pictures)
            source, key = address if _SAFE.fullmatch(address) else None, (digest, self._room)
            if is_large := source is not None and len(address) > self._room:
                source = self._copies[key] = self._earlier.get(key) or _reduced(address, self._room)
            self.pictures.append({"source": source, "reduced": is_large})
        return self._numbers[digest]


def _reduced(address: str, room: int) -> str | None:
    """The picture in at most so many characters, or None if it can't be read."""
    with suppress(ValueError):
        if size := picture_size(address):
            return reduced(address, scaled(size, min(_WIDEST, 4 * room**0.5) / max(size)), room, for_page=True)
    return None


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
