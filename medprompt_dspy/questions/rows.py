"""What each row asks and answers: a draft of its inputs, then its label, which may depend on the other rows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from medprompt_dspy.answers.options import LETTERS, check_question, split_off_options, without_repeated_options
from medprompt_dspy.errors import QuestionFileError
from medprompt_dspy.questions.columns import (
    INDEX_NAME,
    Columns,
    Layout,
    RowError,
    cell_text,
    is_blank,
    is_filled,
    plain,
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
from medprompt_dspy.questions.layouts import layouts_of, require_sure_context
from medprompt_dspy.questions.options import Options, among_distractors, letters_most_rows, read_options, unlettered
from medprompt_dspy.questions.pictures import Pictures
from medprompt_dspy.questions.records import SourceRow

_NUMBERING = re.compile(r"[Qq]?\d+\.?")

_WORKED = re.compile(r"(?s)(?P<working>.*)^#### *(?P<number>-?[\d,]*\.?\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Reading:
    """How to read a bank's rows. `folder` is where its pictures are, and `is_known` marks a benchmark."""

    source: str
    named: Columns | None = None
    key_format: KeyFormat | None = None
    keys: bool = True
    select_all: bool = False
    folder: Path | None = None
    is_known: bool = False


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
    for row, layout in zip(rows, layouts_of(rows, reading.named), strict=True):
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
    if not (reading.is_known or "context" in (reading.named or ())):
        require_sure_context([(draft.row, draft.layout) for draft in drafts])
    choices = [draft for draft in drafts if draft.layout.kind not in ("open", "in the question")]
    is_the_style = letters_most_rows([draft.inputs["options"] for draft in choices])
    for row, _, inputs, _ in choices:
        with problems.of(row):
            inputs["options"] = unlettered(inputs["options"], is_the_style)
            inputs["question"] = without_repeated_options(inputs["question"], inputs["options"])
    return [draft for draft in drafts if draft.row.number not in problems]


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
    elif layout.kind == "in the question":
        inputs["question"], texts = split_off_options(inputs["question"])
        if not texts:
            raise RowError("its question lists no options in turn from A, as the others do")
        options = Options(texts)
    else:
        options = Options(["yes", "no", "maybe"] if layout.kind == "yes/no/maybe" else [])
    if layout.kind != "open":
        inputs["options"] = options.texts
    if context := "\n\n".join(filter(None, (_context(row.cells[name]) for name in layout.context))):
        inputs["context"] = context
    text = "\n".join([context, inputs["question"], *options.texts])
    if images := pictures.of_row({name: row.cells[name] for name in layout.images}, text):
        inputs["images"] = images
    check_question(inputs)
    return Draft(row, layout, inputs, options)


def _context(cell: Any) -> str:
    cell = cell.get("contexts", cell) if isinstance(cell, dict) else cell
    return "\n".join(map(cell_text, cell)) if isinstance(cell, list | tuple) else cell_text(cell)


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
            if not is_filled(row.cells[name]):
                continue  # Another column may have this row's key.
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
