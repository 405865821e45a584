"""What each row asks and answers: a draft of its inputs, then its label, which may depend on the other rows."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from medprompt_dspy.answers.options import LETTERS, check_question, without_repeated_options
from medprompt_dspy.errors import QuestionFileError
from medprompt_dspy.questions.columns import (
    IMAGE_NAME,
    INDEX_NAME,
    Columns,
    Layout,
    RowError,
    cell_text,
    find_columns,
    is_blank,
    plain,
    without_hint,
)
from medprompt_dspy.questions.keys import (
    AmbiguousKeyError,
    Key,
    KeyColumn,
    KeyFormat,
    Readings,
    SeveralAnswersError,
    readings_of,
    settle,
)
from medprompt_dspy.questions.options import Options, among_distractors, read_options, unlettered, unpacked
from medprompt_dspy.questions.pictures import Pictures, could_be_picture
from medprompt_dspy.questions.records import SourceRow
from medprompt_dspy.support.text import shorten

_NUMBERING = re.compile(r"[Qq]?\d+\.?")

_WORKED = re.compile(r"(?s)(?P<working>.*)^#### *(?P<number>-?[\d,]*\.?\d+)", re.MULTILINE)
_LETTERS = re.compile(r"\(?[A-Ja-j]\)?\.?(?:[,; ]+\(?[A-Ja-j]\)?)*")
_IN_A_SERIES = re.compile(r"(.+?)(?:[a-f]|\d)")


@dataclass(frozen=True)
class Reading:
    """How to read a bank's rows. `folder` is where its pictures are."""

    source: str
    named: Columns | None = None
    key_format: KeyFormat | None = None
    keys: bool = True
    select_all: bool = False
    folder: Path | None = None


class Draft(NamedTuple):
    row: SourceRow
    layout: Layout
    inputs: dict[str, Any]
    options: Options


class Labels(NamedTuple):
    columns: list[str]
    fields: dict[int, dict[str, Any]]  # By row.


class Problems(dict[int, str]):
    """Why each invalid row is invalid, by its number."""

    @contextmanager
    def of(self, row: SourceRow) -> Iterator[None]:
        try:
            yield
        except AmbiguousKeyError as error:
            raise QuestionFileError(f"row {row.number}: {error}") from error
        except ValueError as error:
            self[row.number] = f"row {row.number}: {str(error).rstrip('.')}"


def read_drafts(rows: list[SourceRow], reading: Reading, problems: Problems) -> list[Draft]:
    pictures = Pictures(reading.folder)
    drafts = []
    for row, layout in zip(rows, _layouts(rows, reading.named), strict=True):
        with problems.of(row):
            if layout is None:
                raise RowError(row.problem or "it has no question or no options")
            drafts.append(_draft(row, layout, pictures))
    are_numbers = all(_NUMBERING.fullmatch(draft.inputs["question"]) for draft in drafts)
    if drafts and are_numbers and "question" not in (reading.named or ()):
        raise QuestionFileError(
            f"the column {drafts[0].layout.question!r} only numbers the questions. Name their text's column with "
            "--column question=NAME (columns= in Python)."
        )
    choices = [draft.inputs for draft in drafts if "options" in draft.inputs]
    for inputs, options in zip(choices, unlettered([inputs["options"] for inputs in choices]), strict=True):
        inputs["options"] = options
        inputs["question"] = without_repeated_options(inputs["question"], options) or inputs["question"]
    return drafts


def read_labels(drafts: list[Draft], reading: Reading, problems: Problems) -> Labels | None:
    """Each row's answer, or None if the bank has no keys."""
    columns = list(dict.fromkeys(name for draft in drafts for name in draft.layout.keys))
    has_key_column = any(not is_blank(row.cells[name]) for row, layout, _, _ in drafts for name in layout.keys)
    if not (has_key_column or any(draft.options.marked for draft in drafts)):
        return None
    fields: dict[int, dict[str, Any]] = {}
    if drafts[0].layout.kind == "open":
        if reading.select_all:
            raise QuestionFileError("--select-all (select_all=True) needs questions with options.")
        for row, layout, _, _ in drafts:
            with problems.of(row):
                fields[row.number] = _open_answer(row.cells[layout.keys[0]] if layout.keys else None)
        return Labels(columns, fields)
    keys = {draft.row.number: draft.options.marked for draft in drafts}
    if has_key_column and (keyed := [draft for draft in drafts if draft.layout.kind != "distractors"]):
        columns, read = _column_keys(keyed, reading, problems)
        keys |= read
    for row, _, inputs, options in drafts:
        if row.number not in problems:
            with problems.of(row):
                key = keys[row.number]
                if not key:
                    raise RowError("it has no key")
                if options.marked not in ((), key):
                    raise RowError("its key isn't the option that is marked as correct")
                if len(key) > 1 and not reading.select_all:
                    raise SeveralAnswersError([inputs["options"][at] for at in key])
                letters = [LETTERS[at] for at in key]
                fields[row.number] = {"answer": letters if reading.select_all else letters[0]}
    return Labels(columns if has_key_column else [], fields)


def _draft(row: SourceRow, layout: Layout, pictures: Pictures) -> Draft:
    inputs: dict[str, Any] = {"question": cell_text(row.cells[layout.question])}
    if not inputs["question"]:
        raise RowError("the question is empty")
    if layout.kind == "options":
        options = read_options([row.cells[name] for name in layout.options], layout.first_number)
    elif layout.kind == "distractors":
        right, wrong = ({name: row.cells[name] for name in names} for names in (layout.keys, layout.distractors))
        options = among_distractors(inputs["question"], right, wrong)
    else:
        options = Options(["yes", "no", "maybe"] if layout.kind == "yes/no/maybe" else [])
    if layout.kind != "open":
        inputs["options"] = options.texts
    if context := "\n\n".join(filter(None, (_context(row.cells[name]) for name in layout.context))):
        inputs["context"] = context
    if images := [picture for name in layout.images for picture in pictures.of(row.cells[name])]:
        inputs["images"] = images
    check_question(inputs)
    return Draft(row, layout, inputs, options)


def _context(cell: Any) -> str:
    cell = cell.get("contexts", cell) if isinstance(cell, dict) else cell
    return "\n".join(map(cell_text, cell)) if isinstance(cell, list | tuple) else cell_text(cell)


def _layouts(rows: list[SourceRow], named: Columns | None) -> list[Layout | None]:
    """Each row's layout. Records needn't all have the same fields."""
    names = {name for row in rows for name in row.cells}
    unusable = set()
    for name in names:
        is_usable = could_be_picture if IMAGE_NAME.fullmatch(without_hint(name)) else _is_filled
        if not any(is_usable(row.cells.get(name)) for row in rows):
            unusable.add(name)
    layout_of = cache(lambda header: find_columns(header, named, unusable))
    layouts = [layout_of(tuple(row.cells)) for row in rows]
    readable = [row for row in rows if not row.problem]
    if readable and not any(layouts):
        raise QuestionFileError(
            f"{'the columns named' if named else 'a question and its options'} can't be found among the columns "
            f"{shorten(list(readable[0].cells), 200)}. Name them with --column question=NAME "
            "--column options=NAME,NAME --column answer=NAME (columns= in Python). "
            "If there are no options, name the question and the answer."
        )
    if any(layout and layout.kind != "open" for layout in layouts):
        return [layout if layout and layout.kind != "open" else None for layout in layouts]
    if "options" not in (named or ()):
        _require_no_options([(row, layout) for row, layout in zip(rows, layouts, strict=True) if layout])
    return layouts


def _is_filled(cell: Any) -> bool:
    return bool(cell) if isinstance(cell, list | tuple) else not is_blank(cell)


def _require_no_options(rows: list[tuple[SourceRow, Layout]]) -> None:
    """Raise if these look like multiple-choice questions whose options have names that we don't know."""
    others = [_other_cells(row, layout) for row, layout in rows]
    names = list(dict.fromkeys(name for cells in others for name in cells))
    series = Counter(match[1] for name in names if (match := _IN_A_SERIES.fullmatch(plain(name))))
    keys = [(row.cells[layout.keys[0]], cells) for (row, layout), cells in zip(rows, others, strict=True)]
    pointing = [_points_at_an_option(key, cells) for key, cells in keys if not is_blank(key)]
    if sum(pointing) > len(pointing) / 2 or max(series.values(), default=0) > 1:
        where = f" They may be among {', '.join(map(repr, names))}." if names else ""
        raise QuestionFileError(
            f"it looks like multiple choice, but its options can't be found.{where} Name them with --column "
            "options=NAME,NAME, or say that there are none with --column options= (columns={'options': []} in Python)."
        )


def _other_cells(row: SourceRow, layout: Layout) -> dict[str, Any]:
    used = {layout.question, *layout.keys, *layout.context, *layout.images}
    return {name: cell for name, cell in row.cells.items() if name not in used and not is_blank(cell)}


def _points_at_an_option(key: Any, cells: dict[str, Any]) -> bool:
    if _LETTERS.fullmatch(str(key).strip()):
        return True
    texts = [str(text).strip() for cell in cells.values() for text in _items(cell)]
    try:
        return len(texts) > 1 and bool(readings_of(key, texts, None, select_all=True))
    except RowError:
        return False


def _items(cell: Any) -> list[Any]:
    try:
        items = unpacked(cell)
    except RowError:
        return [cell]
    return re.split(r"[;,]", cell) if len(items) == 1 and isinstance(cell, str) else items


def _open_answer(cell: Any) -> dict[str, str]:
    """The `answer`. Of a worked solution that ends in "#### 18" it is the number, and the rest is the `solution`."""
    text = cell_text(cell)
    if not text:
        raise RowError("it has no key")
    if worked := _WORKED.fullmatch(text):
        return {"answer": worked["number"].replace(",", ""), "solution": worked["working"].strip()}
    return {"answer": text}


def _column_keys(drafts: list[Draft], reading: Reading, problems: Problems) -> tuple[list[str], dict[int, Key]]:
    """The columns that hold keys, and each row's key."""
    columns: dict[str, dict[int, Readings]] = {name: {} for draft in drafts for name in draft.layout.keys}
    errors: dict[tuple[str, int], RowError] = {}
    for row, layout, inputs, _ in drafts:
        for name in layout.keys:
            try:
                readings = readings_of(row.cells[name], inputs["options"], reading.key_format, reading.select_all)
                columns[name][row.number] = readings
            except RowError as error:
                errors[name, row.number] = error
    # A column that seldom names an option holds something else, such as an explanation.
    most = max(map(len, columns.values()), default=0)
    columns = {name: rows for name, rows in columns.items() if len(rows) >= most / 2}
    formats = {name: KeyColumn(rows.values()) for name, rows in columns.items()}
    indexes = {name for name in columns if INDEX_NAME.fullmatch(plain(name))}
    keys = {}
    for row, _, _, options in drafts:
        with problems.of(row):
            if faults := [errors[name, row.number] for name in columns if (name, row.number) in errors]:
                raise faults[0]
            read = [
                formats[name].narrow(rows[row.number], None if name in indexes else options.first_number)
                for name, rows in columns.items()
                if row.number in rows
            ]
            if read:
                keys[row.number] = settle(read)
    return list(columns), keys
