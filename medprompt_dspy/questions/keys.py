"""A row's key: letters, options' texts or numbers. Where one could be either, the rest of the file decides."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args

from medprompt_dspy.answers.options import LETTERS, letter_position, text_positions
from medprompt_dspy.questions.columns import RowError, cell_text, parsed_list
from medprompt_dspy.questions.options import label_of
from medprompt_dspy.support.text import one_line, shorten

KeyFormat = Literal["letter", "text", "0-based", "1-based"]
KEY_FORMATS: tuple[KeyFormat, ...] = get_args(KeyFormat)
Key = tuple[int, ...]
"""The positions of the right options, in order."""
Readings = dict[str, set[Key]]
"""For each format in which a cell makes sense, the keys that it could then be."""

_NUMBERS = {"0-based", "1-based"}
_LETTER = re.compile(r"(?i)(?:(?:option|choice|answer) ?)?[(\[]?([a-z]{1,2})[)\].]{0,2}")
_NUMBER = re.compile(r"(?i)(?:(?:option|choice) ?)?(\d{1,3})(?:[.,]0+)?")
# The surest first, since an option's own text may hold the later ones.
_SEPARATORS = tuple(map(re.compile, (r"[;；|\r\n]", r"[,，、]", r"(?i)[,，、;；|/&+]|\band\b", r"[\s,;()\[\]]")))


class AmbiguousKeyError(ValueError):
    """A fault of the whole file, so skipping rows doesn't help."""


class SeveralAnswersError(RowError):
    def __init__(self, key: object) -> None:
        super().__init__(
            f"the key has several answers ({shorten(repr(key))}), which needs --select-all (select_all=True in Python)"
        )


def readings_of(cell: Any, options: list[str], key_format: KeyFormat | None, select_all: bool) -> Readings:
    """Every way in which the cell names options."""
    parts = [cell_text(part) for part in (cell if isinstance(cell, list | tuple) else [cell])]
    if not any(parts):
        raise RowError("it has no key")
    if len(parts) > 1 and not select_all:
        raise SeveralAnswersError(cell)
    found = _together(parts, options)
    if len(parts) == 1 and (select_all or not found):
        apart = next(filter(None, (_together(split, options) for split in _splits(parts[0]))), {})
        if not select_all and any(len(key) > 1 for keys in apart.values() for key in keys):
            raise SeveralAnswersError(cell)
        # Here "1,0" is two options, and not the number one.
        found = apart | {kind: found[kind] for kind in found if kind not in _NUMBERS or not apart}
    readings = {kind: keys for kind, keys in found.items() if key_format in (None, kind)}
    if not readings:
        kinds = f"read as {key_format}, names none" if key_format else "is no letter, text or number of any"
        raise RowError(f"the key {shorten(', '.join(parts))!r} {kinds} of its {len(options)} options")
    return readings


class KeyColumn:
    """What the unambiguous rows of one column show about its format."""

    def __init__(self, rows: Iterable[Readings]) -> None:
        self._shown: set[str] = set()
        self._bases: set[str] = set()
        for readings in rows:
            kinds = {"number" if kind in _NUMBERS else kind for kind in readings}
            if len(kinds) == 1:
                self._shown |= _NUMBERS if kinds == {"number"} else kinds
            if len(readings) == 1:
                self._bases |= readings.keys() & _NUMBERS

    def narrow(self, readings: Readings, first_number: int | None) -> Readings:
        """`first_number` is what the row's options count from, which decides if the other rows don't."""
        readings = {kind: keys for kind, keys in readings.items() if kind in self._shown} or readings
        bases = self._bases or (_NUMBERS if first_number is None else {f"{first_number}-based"})
        ruled_out = _NUMBERS - bases
        return {kind: keys for kind, keys in readings.items() if kind not in ruled_out} or readings


def settle(columns: list[Readings]) -> Key:
    """The one key that all of a row's key columns allow."""
    keys = set.intersection(*(set().union(*readings.values()) for readings in columns))
    if len(keys) == 1:
        return keys.pop()
    if not keys:
        raise RowError("its key columns name different options")
    if len(columns[0]) == 1:
        raise RowError("the key is the text of several options: give the letter")
    meanings = " or ".join(
        f"option {' and '.join(LETTERS[at] for at in min(keys))} ({kind})" for kind, keys in columns[0].items()
    )
    raise AmbiguousKeyError(
        f"the key could mean {meanings}, and the other rows don't settle it. "
        f"Say which with --key-format (key_format= in Python): {', '.join(columns[0])}."
    )


def _splits(key: str) -> Iterator[list[str]]:
    """The ways to take one text as a list: "['A', 'C']", "A, C", "1 and 3", "(AC)"."""
    if isinstance(listed := parsed_list(key), list) and listed:
        yield list(map(str, listed))
    bare = key.strip("()[]{}. ")
    for text in (key, bare):
        for separator in _SEPARATORS:
            if len(parts := [part.strip() for part in separator.split(text) if part.strip()]) > 1:
                yield parts
    # In lower case only alphabetical order tells letters from a word.
    if len(bare) > 1 and bare.isalpha() and (bare.isupper() or list(bare) == sorted(bare)):
        yield list(bare)


def _together(parts: list[str], options: list[str]) -> Readings:
    """The formats in which every part names an option of its own."""
    if len(parts) == 1:
        return _readings_of_one(one_line(parts[0]), options)
    first, *rest = (_readings_of_one(one_line(part), options) for part in parts)
    readings = {}
    for kind in first:
        if all(kind in part for part in rest):
            # The two differ where a text is that of several options, which `settle` then reports.
            keys = {tuple(sorted({pick(part[kind])[0] for part in (first, *rest)})) for pick in (min, max)}
            if all(len(key) == len(parts) for key in keys):
                readings[kind] = keys
    return readings


def _readings_of_one(key: str, options: list[str]) -> Readings:
    found: dict[str, Iterable[int | None]] = {"text": text_positions(key, options)}
    if letter := _LETTER.fullmatch(key):
        found["letter"] = [letter_position(letter[1], options)]
    elif (prefix := label_of(key)) and (position := letter_position(prefix[1], options)) is not None:
        found["letter"] = {position} & {*text_positions(key[prefix.end() :], options), *found["text"]}
    if number := _NUMBER.fullmatch(key):
        found |= {"0-based": [int(number[1])], "1-based": [int(number[1]) - 1]}
    valid: Readings = {
        kind: {(at,) for at in found[kind] if at is not None and 0 <= at < len(options)} for kind in found
    }
    return {kind: keys for kind, keys in valid.items() if keys}
