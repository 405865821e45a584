"""A row's options, however they were laid out."""

import ast
import json
import re
from functools import partial
from typing import Any

from medprompt_dspy.choices.letters import LETTERS, POSITIONS
from medprompt_dspy.questions.columns import is_blank
from medprompt_dspy.questions.errors import RowError
from medprompt_dspy.questions.excel import Unreadable

PREFIX = re.compile(r"\(?([A-Za-z]{1,2})(\)\.?|[:：、．]|\.(?=\s|[^\x00-\x7f])|\s-(?=\s))\s*(?=\S)")
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(\s+(?=["']))?""")


def cell_text(cell: Any) -> str:
    if isinstance(cell, Unreadable):
        raise RowError(cell)
    if isinstance(cell, list | tuple | dict):
        raise RowError("a cell holds a list where text is expected")
    text = "" if is_blank(cell) else str(cell).strip()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("it holds half of a Unicode character, which no model can be sent") from None
    return text


def read_options(cells: list[Any]) -> list[str]:
    texts = [cell_text(cell) for cell in (_unpacked(cells[0]) if len(cells) == 1 else cells)]
    while texts and not texts[-1]:
        texts.pop()
    if "" in texts[: len(LETTERS)]:
        raise RowError(f"option {LETTERS[texts.index('')]} is empty, though a later one isn't")
    letters = [match[1].upper() for match in map(PREFIX.match, texts) if match and match[2].startswith(")")]
    if len(set(letters)) == len(texts) and letters != list(LETTERS[: len(texts)]):
        raise RowError(f"its options are lettered {', '.join(letters)}, out of order or with a gap")
    return texts


def first_number(cell: Any) -> int | None:
    """What a mapping's options count from, if it numbers them."""
    labels = list(map(str, cell.get("label", cell))) if isinstance(cell, dict) else []
    return min(map(int, labels)) if labels and all(map(str.isdecimal, labels)) else None


def _unpacked(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        cell = _parsed(cell.strip())
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        return cell["text"]
    if isinstance(cell, list | tuple):
        if not all(isinstance(each, dict) and ("text" in each or "value" in each) for each in cell):
            return list(cell)
        pairs = [(each.get("label", each.get("key")), each.get("text", each.get("value"))) for each in cell]
        if len({label for label, _ in pairs}) < len(pairs):
            return [text for _, text in pairs]
        cell = dict(pairs)
    if not isinstance(cell, dict):
        return [cell]
    labels = {str(label).strip(" ().").upper(): text for label, text in cell.items()}
    if all(label.isdigit() for label in labels):
        return [labels[label] for label in sorted(labels, key=int)]
    if unknown := labels.keys() - POSITIONS.keys():
        raise RowError(f"an option is labelled {min(unknown)!r}, which is no letter")
    return [labels.get(letter) for letter in LETTERS[: max(map(POSITIONS.__getitem__, labels)) + 1]]


def _parsed(text: str) -> Any:
    """Options in one cell: a JSON or Python list, one a line, between bars, or each after its "A)"."""
    if text[:1] + text[-1:] in ("[]", "{}"):
        # NumPy prints a list without commas, and Python would join its items.
        source = _QUOTED.sub(lambda item: item[1] + "," * bool(item[2]), text)
        for parse in (partial(json.loads, parse_float=str), ast.literal_eval):
            try:
                return parse(source)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    opening = PREFIX.match(text)
    if not (opening and opening[1] in "Aa"):
        return [part for part in re.split(r"[\r\n]" if re.search(r"[\r\n]", text) else r"\|", text) if part.strip()]
    # Each option runs to the next letter in turn, whatever line breaks or bars it holds.
    parts, marker = [], opening[0].rstrip()
    for letter in LETTERS[1:26]:
        following = marker.replace(opening[1], letter if opening[1] == "A" else letter.lower())
        first, *rest = re.split(rf"(?:[,;|]?\s|\|)(?={re.escape(following)})", text, maxsplit=1)
        if not rest:
            break
        parts.append(first.rstrip(" |"))
        text = rest[0]
    if not parts or re.search(r"[\r\n]\s*\(?[A-Za-z][.)] ", text):
        return [part for part in re.split(r"[\r\n|]", "\n".join([*parts, text])) if part.strip()]
    return [*parts, text]


def without_prefixes(rows: list[list[str]]) -> list[list[str]]:
    """Drop "A)" and the like where they letter a row's options in order."""
    found = [[PREFIX.match(option) for option in options] for options in rows]
    lettered = [[match and match[1].upper() for match in matches] == list(LETTERS[: len(matches)]) for matches in found]
    is_the_style = sum(lettered) > max(1, len(rows) / 2)

    def bare(options: list[str], matches: list[Any]) -> list[str]:
        texts = [option[match.end() :] for option, match in zip(options, matches, strict=True)]
        # A. fumigatus, B. cereus, C. difficile.
        are_species = all(match[2] == "." for match in matches) and all(text.split()[0].islower() for text in texts)
        # A - positive, B - positive.
        are_groups = "-" in matches[0][2]
        return (
            options
            if ((are_species or are_groups) and not is_the_style) or (are_groups and len(set(texts)) < len(texts))
            else texts
        )

    each_row = zip(rows, found, lettered, strict=True)
    return [bare(options, matches) if prefixed else options for options, matches, prefixed in each_row]
