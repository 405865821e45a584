"""Untrusted text, made fit to show."""

import re
from collections.abc import Callable
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def well_formed(value: Any) -> Any:
    """Text, or JSON that holds text, with a replacement mark for each half of an emoji. UTF-8 can't hold those."""
    return map_texts(value, lambda text: text if text.isascii() else _HALF_CHARACTER.sub("\ufffd", text))


def map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """A JSON value with each of its texts changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_texts(name, change): map_texts(item, change) for name, item in value.items()}
    return [map_texts(item, change) for item in value] if isinstance(value, list) else value


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def shorten(text: object, width: int = 80) -> str:
    line = one_line(text)
    return line if len(line) <= width else line[: width - 1] + "…"


def printable(text: str) -> str:
    """Spell out control codes, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda code: code[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def dollars(amount: float | None) -> str:
    """Cents, and under a dollar up to three significant digits, so that a small amount never reads as free."""
    if amount is None:
        return "price unknown"
    if amount >= 1:
        return f"${amount:,.2f}"
    rounded = float(f"{amount:.3g}")
    whole, _, places = f"{rounded:.9f}".partition(".")
    return f"${whole}.{places.rstrip('0'):0<2}"


def plain(text: str) -> str:
    """One line that is safe to print."""
    return printable(well_formed(one_line(text)))
