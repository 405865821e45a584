"""Untrusted text, made fit to show."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def shorten(text: object, width: int = 80) -> str:
    line = one_line(text)
    return line if len(line) <= width else line[: width - 1] + "…"


def printable(text: str) -> str:
    """Spell out control codes, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda code: code[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
