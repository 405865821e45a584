"""Rows as examples."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import dspy

from medprompt_dspy.choices.letters import LETTERS, check_question
from medprompt_dspy.questions.columns import ROLES, Columns, Layout, find_columns, is_blank
from medprompt_dspy.questions.errors import QuestionFileError, RowError
from medprompt_dspy.questions.keys import (
    AmbiguousKeyError,
    KeyColumn,
    KeyFormat,
    Readings,
    readings_of,
    settle,
)
from medprompt_dspy.questions.options import cell_text, first_number, read_options, without_prefixes
from medprompt_dspy.questions.tables import Row
from medprompt_dspy.support.text import shorten

_NUMBERING = re.compile(r"[Qq]?\d+\.?")
_PUBMEDQA_OPTIONS = ["yes", "no", "maybe"]


class Questions(list[dspy.Example]):
    """A list of examples. `skipped` says which rows `skip_invalid` left out, and why."""

    origin = ""  # The files or hub splits behind a benchmark.

    def __init__(self, examples: Iterable[dspy.Example] = (), skipped: Iterable[str] = ()) -> None:
        super().__init__(examples)
        self.skipped = list(skipped)


class _Draft(NamedTuple):
    row: Row
    layout: Layout
    inputs: dict[str, Any]


class _Problems(dict[int, str]):
    @contextmanager
    def of(self, row: Row) -> Iterator[None]:
        try:
            yield
        except AmbiguousKeyError as error:
            raise QuestionFileError(f"row {row.number}: {error}") from error
        except ValueError as error:
            self[row.number] = f"row {row.number}: {str(error).rstrip('.')}"


def to_examples(rows: list[Row], named: Columns | None, key_format: KeyFormat | None, read_keys: bool) -> Questions:
    """The valid rows as examples, with the others in `skipped`."""
    problems = _Problems()
    drafts = _drafts(
        [row for row in rows if row.problem or not all(map(is_blank, row.cells.values()))], named, problems
    )
    keyed = read_keys and any(not is_blank(draft.row.cells[name]) for draft in drafts for name in draft.layout.keys)
    answers = _answers(drafts, key_format, problems) if keyed else {}
    examples = []
    for row, layout, inputs in drafts:
        if row.number not in problems:
            used = {layout.question, *layout.options, *ROLES, *(layout.keys if keyed else ())}
            metadata = {name: cell for name, cell in row.cells.items() if name not in used}
            answer = {"answer": answers[row.number]} if keyed else {}
            examples.append(dspy.Example({**inputs, **answer, **metadata}).with_inputs(*inputs))
    return Questions(examples, (problems[number] for number in sorted(problems)))


def _drafts(rows: list[Row], named: Columns | None, problems: _Problems) -> list[_Draft]:
    layout_of = cache(lambda header: find_columns(header, named))
    readable = [row for row in rows if not row.problem]
    if readable and not any(layout_of(tuple(row.cells)) for row in readable):
        raise QuestionFileError(
            f"{'the columns named' if named else 'a question and its options'} can't be found among the columns "
            f"{shorten(list(readable[0].cells), 200)}. Name them with --column question=NAME "
            "--column options=NAME,NAME --column answer=NAME (columns= in Python)."
        )
    drafts = []
    for row in rows:
        with problems.of(row):
            layout = layout_of(tuple(row.cells))
            if layout is None:
                raise RowError(row.problem or "it has no question or no options")
            cells = [row.cells[name] for name in layout.options]
            inputs: dict[str, Any] = {"question": cell_text(row.cells[layout.question])}
            inputs["options"] = read_options(cells) if cells else list(_PUBMEDQA_OPTIONS)
            if layout.context and (context := _context(row.cells[layout.context])):
                inputs["context"] = context
            check_question(inputs)
            drafts.append(_Draft(row, layout, inputs))
    if (
        drafts
        and "question" not in (named or ())
        and all(_NUMBERING.fullmatch(each.inputs["question"]) for each in drafts)
    ):
        raise QuestionFileError(
            f"the column {drafts[0].layout.question!r} only numbers the questions. Name their text's column with "
            "--column question=NAME (columns= in Python)."
        )
    for draft, options in zip(drafts, without_prefixes([draft.inputs["options"] for draft in drafts]), strict=True):
        draft.inputs["options"] = options
    return drafts


def _context(cell: Any) -> str:
    cell = cell.get("contexts", cell) if isinstance(cell, dict) else cell
    return "\n".join(map(cell_text, cell)) if isinstance(cell, list | tuple) else cell_text(cell)


def _answers(drafts: list[_Draft], key_format: KeyFormat | None, problems: _Problems) -> dict[int, str]:
    columns: dict[str, dict[int, Readings]] = {name: {} for draft in drafts for name in draft.layout.keys}
    errors: dict[tuple[str, int], RowError] = {}
    for row, layout, inputs in drafts:
        for name in layout.keys:
            try:
                columns[name][row.number] = readings_of(row.cells[name], inputs["options"], key_format)
            except RowError as error:
                errors[name, row.number] = error
    # A column that seldom names an option holds something else, such as an explanation.
    most = max(map(len, columns.values()))
    columns = {name: rows for name, rows in columns.items() if len(rows) >= most / 2}
    for row, layout, _ in drafts:
        with problems.of(row):
            if faults := [errors[name, row.number] for name in columns if (name, row.number) in errors]:
                raise faults[0]
            if columns.keys().isdisjoint(layout.keys):
                raise RowError("it has no key")
    row, layout, _ = drafts[0]
    counts_from = first_number(row.cells[layout.options[0]]) if len(layout.options) == 1 else layout.first_number
    formats = {name: KeyColumn(rows.values(), counts_from) for name, rows in columns.items()}
    answers = {}
    for row, _, _ in drafts:
        if row.number not in problems:
            with problems.of(row):
                read = [formats[name].narrow(rows[row.number]) for name, rows in columns.items() if row.number in rows]
                answers[row.number] = LETTERS[settle(read)]
    return answers
