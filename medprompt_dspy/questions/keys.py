"""A row's key: a letter, an option's text or a number. Where one could be either, the rest of the file decides."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from medprompt_dspy.choices.letters import LETTERS, letter_position, text_positions
from medprompt_dspy.questions.errors import RowError
from medprompt_dspy.questions.options import PREFIX, cell_text
from medprompt_dspy.support.text import one_line, shorten

KeyFormat = Literal["letter", "text", "0-based", "1-based"]
KEY_FORMATS: tuple[KeyFormat, ...] = ("letter", "text", "0-based", "1-based")
Readings = dict[str, set[int]]

_NUMBERS = {"0-based", "1-based"}
_LETTER = re.compile(r"(?i)(?:(?:option|choice|answer) ?)?[(\[]?([a-z]{1,2})[)\].]{0,2}")
_NUMBER = re.compile(r"(?i)(?:(?:option|choice) ?)?(\d{1,3})(?:[.,]0+)?")
_SEVERAL = re.compile(
    r"(?i)(?:[a-z]|\d{1,2})(?: ?(?:[,;/&+|、 ]|,? ?and|or) ?(?:[a-z]|\d{1,2})){1,20}|(?-i:[A-J]{2,6})"
)


class AmbiguousKeyError(ValueError):
    """A fault of the whole file, so skipping rows doesn't help."""


class SeveralAnswersError(RowError):
    def __init__(self, key: object) -> None:
        super().__init__(f"the key {shorten(repr(key))} has several answers, and a question must have one")


def readings_of(cell: Any, options: list[str], key_format: KeyFormat | None) -> Readings:
    """Every way in which the cell names an option."""
    if isinstance(cell, list | tuple):
        if len(cell) > 1:
            raise SeveralAnswersError(cell)
        cell = cell[0] if cell else None
    key = one_line(cell_text(cell))
    found: dict[str, Iterable[int | None]] = {"text": text_positions(key, options)}
    if letter := _LETTER.fullmatch(key):
        found["letter"] = [letter_position(letter[1], options)]
    elif (prefix := PREFIX.match(key)) and (position := letter_position(prefix[1], options)) is not None:
        found["letter"] = {position} & {*text_positions(key[prefix.end() :], options), *found["text"]}
    if number := _NUMBER.fullmatch(key):
        found |= {"0-based": [int(number[1])], "1-based": [int(number[1]) - 1]}
    valid = {kind: {at for at in found[kind] if at is not None and 0 <= at < len(options)} for kind in found}
    readings = {kind: positions for kind, positions in valid.items() if positions and key_format in (None, kind)}
    if not key:
        raise RowError("it has no key")
    if not any(valid.values()) and _SEVERAL.fullmatch(key):
        raise SeveralAnswersError(key)
    if not readings:
        kinds = f"read as {key_format}, names none" if key_format else "is no letter, text or number of any"
        raise RowError(f"the key {shorten(key)!r} {kinds} of its {len(options)} options")
    return readings


class KeyColumn:
    """What the unambiguous rows of one column show about its format."""

    def __init__(self, rows: Iterable[Readings], first_number: int | None) -> None:
        self._shown: set[str] = set()
        self._bases: set[str] = set()
        for readings in rows:
            kinds = {"number" if kind in _NUMBERS else kind for kind in readings}
            if len(kinds) == 1:
                self._shown |= _NUMBERS if kinds == {"number"} else kinds
            if len(readings) == 1:
                self._bases |= readings.keys() & _NUMBERS
        if not self._bases and first_number is not None:
            self._bases = {f"{first_number}-based"}

    def narrow(self, readings: Readings) -> Readings:
        readings = {kind: at for kind, at in readings.items() if kind in self._shown} or readings
        ruled_out = _NUMBERS - self._bases if self._bases else set()
        return {kind: at for kind, at in readings.items() if kind not in ruled_out} or readings


def settle(columns: list[Readings]) -> int:
    """The one option that all of a row's key columns allow."""
    positions = set.intersection(*(set().union(*readings.values()) for readings in columns))
    if len(positions) == 1:
        return positions.pop()
    if not positions:
        raise RowError("its key columns name different options")
    if len(columns[0]) == 1:
        raise RowError("the key is the text of several options: give the letter")
    meanings = " or ".join(f"option {LETTERS[min(at)]} ({kind})" for kind, at in columns[0].items())
    raise AmbiguousKeyError(
        f"the key could mean {meanings}, and the other rows don't settle it. "
        f"Say which with --key-format (key_format= in Python): {', '.join(columns[0])}."
    )
