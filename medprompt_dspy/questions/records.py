"""Records as numbered rows: those of JSON, of a table in memory, and of Aiken text."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from medprompt_dspy.answers.options import LETTERS
from medprompt_dspy.errors import QuestionFileError
from medprompt_dspy.questions.columns import CONTEXT_NAMES, QUESTION_NAMES, VAGUE_CONTEXT, Columns, find_columns, plain
from medprompt_dspy.support.limits import MAX_FILE_BYTES, MAX_NESTING
from medprompt_dspy.support.text import shorten

_OPENING_LINES = 50
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"

_AIKEN_OPTION = re.compile(r"(?:\(?([A-Za-z])\)|([A-Za-z])\.(?=\s|$))\s*(.*)")
_AIKEN_KEY = re.compile(r"(?i)(?:correct\s+)?answers?\s*[:：]\s*(.*)")


class SourceRow(NamedTuple):
    number: int
    cells: dict[str, Any]
    problem: str | None = None
    unnamed: Mapping[int, Any] = MappingProxyType({})  # Filled cells that have no header, by their places from 1.

    @property
    def every_cell(self) -> dict[str, Any]:
        return self.cells | {f"column {at}": cell for at, cell in self.unnamed.items()} if self.unnamed else self.cells


def from_records(records: Iterable[Any]) -> list[SourceRow]:
    return [_row(number, record) for number, record in enumerate(records, 1)]


def from_table(table: Any) -> list[SourceRow]:
    """The rows of a DataFrame, a `datasets.Dataset` or a list of dicts."""
    if hasattr(table, "iloc"):
        records = table.convert_dtypes().astype(object).where(table.notna(), None).to_dict("records")
        table = (
            {name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in row.items()} for row in records
        )
    elif isinstance(table, dict):
        raise QuestionFileError(f"it holds several splits ({', '.join(table)}): pass one of them.")
    elif hasattr(table, "features"):
        # A class label is stored as its index, and stands for its name.
        features = table.features or {}
        classes = {name: feature.names for name, feature in features.items() if hasattr(feature, "names")}
        # Decoding a picture would open whatever path or URL it names.
        stored = table.decode(False) if hasattr(table, "decode") else table.to_list()
        table = (
            row | {name: names[row[name]] if row[name] >= 0 else None for name, names in classes.items()}
            for row in stored
        )
    return from_records(table)


def from_json(text: str, named: Columns | None) -> list[SourceRow]:
    decoder = json.JSONDecoder(parse_float=_TypedNumber)
    lines = [(number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    if not lines:
        return []
    try:
        whole = decoder.decode(text)
    except RecursionError:
        raise QuestionFileError(f"{_TOO_DEEP}.") from None
    except json.JSONDecodeError as error:
        if not any(line.startswith("{") and line.rstrip().endswith("}") for _, line in lines[:_OPENING_LINES]):
            raise QuestionFileError(f"line {error.lineno} isn't valid JSON: {error.msg}.") from error
        return [_json_line(decoder, number, line) for number, line in lines]
    if isinstance(whole, dict):
        return from_records(_records_in(whole, named))
    return from_records(whole if isinstance(whole, list) else [whole])


def from_aiken(text: str) -> list[SourceRow]:
    """A row for each question, numbered by its first line. There are none if the text isn't Aiken."""
    blocks: list[_AikenQuestion] = []
    after_blank = True
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if not line:
            after_blank = True
            continue
        block = blocks[-1] if blocks and blocks[-1].key is None else None
        key, option = _AIKEN_KEY.fullmatch(line), _AIKEN_OPTION.fullmatch(line)
        letter = (option[1] or option[2]).upper() if option else ""
        if block and key:
            block.key = key[1]
        elif block and option and (block.options or letter == "A"):
            block.letters.append(letter)
            block.options.append(option[3])
        elif block and not (block.options or after_blank):
            block.stem.append(line)
        else:
            # Stray text gets a row of its own, so that a title or an explanation never joins a question.
            blocks.append(_AikenQuestion(number, [line]))
        after_blank = False
    return [block.row() for block in blocks] if any(len(block.options) > 1 for block in blocks) else []


def check_unpacked_size(sizes: Iterable[int]) -> None:
    """Raise if the parts of a compressed file would be too large once they are read."""
    if sum(sizes) > MAX_FILE_BYTES:
        raise QuestionFileError(f"it unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes.")


def _row(number: int, record: Any, brackets: int | None = None) -> SourceRow:
    """`brackets`, the count of those in the record's text, spares most records the walk that finds their depth."""
    if not isinstance(record, dict):
        return SourceRow(number, {}, "it isn't an object with named fields")
    if (brackets is None or brackets > MAX_NESTING) and _is_too_deep(record):
        return SourceRow(number, {}, _TOO_DEEP)
    return SourceRow(number, _flattened({str(name): value for name, value in record.items()}))


def _is_too_deep(record: dict[Any, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_NESTING):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return False
    return True


def _flattened(cells: dict[str, Any]) -> dict[str, Any]:
    """Where the question is an object, its stem takes its place and its other fields become columns."""
    for name in [name for name, cell in cells.items() if isinstance(cell, dict) and plain(name) in QUESTION_NAMES]:
        fields = {str(field): value for field, value in cells[name].items()}
        stems = [field for field in fields if plain(field) in (*QUESTION_NAMES, "text")]
        if len(stems) == 1:
            cells[name] = fields.pop(stems[0])
            cells |= {f"{name}.{field}" if field in cells else field: value for field, value in fields.items()}
    return cells


def _records_in(whole: dict[str, Any], named: Columns | None) -> list[Any]:
    """The records of one JSON object: a table by columns, records by their ids, a wrapped list, or itself."""
    values = list(whole.values())
    has_header = find_columns(list(whole), named) is not None
    if values and all(isinstance(value, dict) for value in values):
        ids = dict.fromkeys(key for value in values for key in value)
        if all(map(str.isdecimal, ids)) or (has_header and all(value.keys() == ids.keys() for value in values)):
            whole = {key: {name: column.get(key) for name, column in whole.items()} for key in ids}
        return [{"id": key, **record} for key, record in whole.items()]
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if has_header or len(lists) != 1:
        return [whole]
    names = (*CONTEXT_NAMES, VAGUE_CONTEXT)
    passage = {name: value for name, value in whole.items() if plain(name) in names and isinstance(value, str)}
    return [passage | record if isinstance(record, dict) else record for record in lists[0]]


def _json_line(decoder: json.JSONDecoder, number: int, line: str) -> SourceRow:
    try:
        return _row(number, decoder.decode(line), line.count("{") + line.count("["))
    except json.JSONDecodeError as error:
        return SourceRow(number, {}, f"it isn't valid JSON ({error.msg})")
    except RecursionError:
        return SourceRow(number, {}, _TOO_DEEP)


class _TypedNumber(float):
    """A JSON number that still reads as written: 1.50, not 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


@dataclass
class _AikenQuestion:
    line: int
    stem: list[str] = field(default_factory=list)
    letters: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    key: str | None = None

    def row(self) -> SourceRow:
        stem = "\n".join(self.stem)
        if not self.options:
            return SourceRow(
                self.line, {}, f"no options follow {shorten(stem or self.key)!r}, each on one line from 'A)'"
            )
        if self.letters != list(LETTERS[: len(self.letters)]):
            return SourceRow(
                self.line, {}, f"its options are lettered {', '.join(self.letters)}, out of order or with a gap"
            )
        return SourceRow(self.line, {"question": stem, "options": self.options, "answer": self.key})
