"""A row's options, however they were laid out."""

import re
from typing import Any, NamedTuple

from medprompt_dspy.answers.identity import fold
from medprompt_dspy.answers.options import BARE_LABEL, LETTERS, POSITIONS, without_prefixes
from medprompt_dspy.answers.orders import free_positions
from medprompt_dspy.questions.columns import RowError, cell_text, parsed_list, plain, without_hint
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.text import shorten

_PREFIX = re.compile(r"\(?([A-Za-z]{1,2})(\)\.?|[:：、．]|\.(?=\s|[^\x00-\x7f])|\s-(?=\s))\s*(?=\S)")

# The fields of an option that is an object.
_TEXT_FIELDS = ("text", "value", "content", "option", "choice", "answer")
_LABEL_FIELDS = ("label", "key", "letter")
_MARK_FIELDS = ("correct", "iscorrect")


class Options(NamedTuple):
    texts: list[str]
    first_number: int | None = None  # What they count from, if they are numbered.
    marked: tuple[int, ...] = ()  # The right ones, where the options themselves say so.


class MisletteredError(RowError):
    def __init__(self, letters: list[str]) -> None:
        super().__init__(f"its options are lettered {', '.join(letters)}, out of order or with a gap")


def label_of(text: str) -> re.Match[str] | None:
    """The "A) " or "A " that opens `text`. Its groups are the letter and the mark after it."""
    return _PREFIX.match(text) or BARE_LABEL.match(text)


def read_options(cells: list[Any], first_number: int | None) -> Options:
    """Options from a cell each, or from one cell that holds them all."""
    if len(cells) == 1:
        cells, first_number = _in_order(cells[0])
    objects = {at: fields for at, cell in enumerate(cells) if isinstance(cell, dict) and (fields := _fields(cell))}
    texts = [cell_text(_first(objects[at], _TEXT_FIELDS) if at in objects else cell) for at, cell in enumerate(cells)]
    while texts and not texts[-1]:
        texts.pop()
    if "" in texts[: len(LETTERS)]:
        raise RowError(f"option {LETTERS[texts.index('')]} is empty, though a later one isn't")
    letters = [match[1].upper() for match in map(_PREFIX.match, texts) if match and match[2].startswith(")")]
    if len(set(letters)) == len(texts) and letters != list(LETTERS[: len(texts)]):
        raise MisletteredError(letters)
    marked = tuple(at for at, fields in objects.items() if at < len(texts) and _is_marked(fields))
    return Options(texts, first_number, marked)


def among_distractors(question: str, right: dict[str, Any], wrong: dict[str, Any]) -> Options:
    """Right and wrong answers, by column, in an order that their texts seed, so that the key's place says nothing."""
    right_texts, wrong_texts = _answers_in(right), _answers_in(wrong)
    if not right_texts:
        raise RowError("it has no right answer")
    if both := set(right_texts) & set(wrong_texts):
        raise RowError(f"{shorten(min(both))!r} is both a right and a wrong answer")
    texts = sorted([*right_texts, *wrong_texts], key=lambda text: digest(fold(question), fold(text)))
    # "None of the above" belongs at the end.
    movable = {texts[at] for at in free_positions(texts)}
    texts.sort(key=lambda text: text not in movable)
    return Options(texts, marked=tuple(at for at, text in enumerate(texts) if text in right_texts))


def unpacked(cell: Any) -> list[Any]:
    """The options in one cell."""
    return [_first(fields, _TEXT_FIELDS) if (fields := _fields(option)) else option for option in _in_order(cell)[0]]


def letters_most_rows(rows: list[list[str]]) -> bool:
    """One row can't tell "A. aspirin" from "A. fumigatus", nor "A Spleen" from "A band", but a whole bank can."""
    return sum(all(_own_prefixes(options)) for options in rows) > max(1, len(rows) / 2)


def unlettered(options: list[str], is_the_style: bool) -> list[str]:
    """The options without "A)" and the like, where those letters are the options' own places."""
    prefixes = _own_prefixes(options)
    if is_the_style and not all(prefixes):
        letters = [label[1].upper() for label in map(label_of, options) if label]
        # With one letter left out, a key would name the option after its own.
        if letters == sorted(set(letters) & set(LETTERS[: len(options) + 1])) and len(letters) == len(options):
            raise MisletteredError(letters)
    # A stray label stays as typed. The vote drops it when it shuffles.
    if sum(map(bool, prefixes)) <= len(options) / 2:
        return options
    texts = [option.removeprefix(prefix) for option, prefix in zip(options, prefixes, strict=True)]
    marks = [prefix[1:].strip() for prefix in prefixes]
    # "A - positive, B - positive" are blood groups, and "A cells, B cells" are cells.
    are_groups = marks[0] in ("-", "") and len(set(texts)) < len(texts)
    is_sure = is_the_style or not any(mark in (".", "-", "") for mark in marks)
    if all(prefixes) and is_sure and not are_groups:
        return texts
    return texts if without_prefixes(options) == texts else options


def _answers_in(cells: dict[str, Any]) -> list[str]:
    """A column holds one answer, or a list of them if its name is a plural or the cell is a list."""
    answers: list[Any] = []
    for name, cell in cells.items():
        if isinstance(cell, str) and without_hint(name).endswith("s"):
            listed = unpacked(cell)
            answers += listed if len(listed) != 1 or parsed_list(cell.strip()) else cell.split(";")
        else:
            answers += cell if isinstance(cell, list | tuple) else [cell]
    return [text for text in map(cell_text, answers) if text]


def _fields(option: Any) -> dict[str, Any]:
    """An option's fields by their plain names, if it is an object that has a text."""
    if not isinstance(option, dict):
        return {}
    fields = {plain(str(name)): value for name, value in option.items()}
    return {} if fields.keys().isdisjoint(_TEXT_FIELDS) else fields


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _is_marked(fields: dict[str, Any]) -> bool:
    return str(_first(fields, _MARK_FIELDS)).lower() in ("true", "1", "yes")


def _in_order(cell: Any) -> tuple[list[Any], int | None]:
    """One cell's options in the order of their labels, and what those count from if they are numbers."""
    if isinstance(cell, str):
        cell = _parsed(cell_text(cell))
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        labels = list(map(str, cell.get("label") or ()))
        if sorted(labels) != list(LETTERS[: len(cell["text"])]):
            return cell["text"], min(map(int, labels)) if labels and all(map(str.isdecimal, labels)) else None
        cell = [{"label": label, "text": text} for label, text in zip(labels, cell["text"], strict=True)]
    if isinstance(cell, list | tuple):
        labels = [_first(_fields(option), _LABEL_FIELDS) for option in cell]
        if None in labels or len(set(map(str, labels))) < len(labels):
            return list(cell), None
        cell = dict(zip(map(str, labels), cell, strict=True))
    if not isinstance(cell, dict):
        return [cell], None
    by_label = {str(label).strip(" ().").upper(): option for label, option in cell.items()}
    if all(map(str.isdecimal, by_label)):
        return [by_label[label] for label in sorted(by_label, key=int)], min(map(int, by_label), default=None)
    if unknown := by_label.keys() - POSITIONS.keys():
        raise RowError(f"an option is labelled {min(unknown)!r}, which is no letter")
    return [by_label.get(letter) for letter in LETTERS[: max(map(POSITIONS.__getitem__, by_label)) + 1]], None


def _parsed(text: str) -> Any:
    """Options in one cell: a JSON or Python list, one a line, between bars, or each after its "A)"."""
    if (listed := parsed_list(text)) is not None:
        return listed
    if lines := _escaped_lines(text):
        return lines
    opening = _PREFIX.match(text)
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


def _escaped_lines(text: str) -> list[str]:
    """The lines of a cell whose breaks were saved as a backslash and an n, unless those may be LaTeX's."""
    lines = [line.strip() for line in re.split(r"(?:\\r)?\\n", text) if line.strip()]
    is_plain = not (_PREFIX.match(text) or re.search(r"[$|\\\r\n]", "".join(lines)))
    return lines if len(lines) > 1 and (is_plain or all(_own_prefixes(lines))) else []


def _own_prefixes(options: list[str]) -> list[str]:
    """Each option's label, or "" where it has none that is the letter of its place."""
    labels = enumerate(map(label_of, options))
    return [label[0] if label and POSITIONS.get(label[1].upper()) == at else "" for at, label in labels]
