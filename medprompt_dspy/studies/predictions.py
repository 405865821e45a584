"""`Predictions`: a program's answers to items that have no labels, and who gave each."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import dspy

from medprompt_dspy.answers.identity import as_text, headline
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.report.page import Viewable, files_of
from medprompt_dspy.report.text import csv_bytes
from medprompt_dspy.report.view import DataCell, DataTable, Section, Text, View, count_cell, share_cell
from medprompt_dspy.report.wording import counted
from medprompt_dspy.runs.folder import RunFolder
from medprompt_dspy.runs.items import Items
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.pictures import pictures_in
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.prediction import totals_text

if TYPE_CHECKING:
    import pandas as pd

ANSWERS = "answers.csv"
_FIRST_COLUMNS = ("answer", "choice")
_NOT_REACHED = "The run stopped before this item was answered."
_MOST_NAMED = 5


class LabelCheck(NamedTuple):
    """Of the sampled rows to which the program gave one answer, how many the pool would have given another."""

    sampled: int
    changed: int


@dataclass(frozen=True)
class Promise:
    """With `probability`, at least the share `agreement` of the rows have the program's own answer.

    That is, at most `most_changed` rows have another.
    """

    agreement: float
    probability: float
    most_changed: int
    labels: dict[str, LabelCheck]


@dataclass(repr=False, eq=False)
class Predictions(Viewable, Sequence[dspy.Prediction | None]):
    """What `predict` returns: a prediction for each row in its order, or None where there is none.

    Each prediction's `answered_by` is "program" or "pool".
    """

    _items: Items
    _outputs: list[dict[str, Any] | None]  # For each distinct item.
    _failures: dict[int, str]
    spent: Usage
    promise: Promise | None = None
    _details: Collection[str] = ()  # The outputs that no table has room for.
    written: dict[str, Path] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._items.rows)

    @overload
    def __getitem__(self, row: int) -> dspy.Prediction | None: ...

    @overload
    def __getitem__(self, row: slice) -> list[dspy.Prediction | None]: ...

    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self[number] for number in range(len(self))[row]]
        outputs = self._outputs[self._items.places[row]]
        return None if outputs is None else dspy.Prediction(outputs)

    @property
    def errors(self) -> dict[int, str]:
        """Why each row that failed did, by its index."""
        places = enumerate(self._items.places.tolist())
        return {row: self._failures[place] for row, place in places if place in self._failures}

    @property
    def answered_by(self) -> Counter[str]:
        """How many rows the program and the pool each answered."""
        answers = (self._outputs[place] for place in self._items.places.tolist())
        return Counter(outputs["answered_by"] for outputs in answers if outputs)

    @property
    def saving(self) -> float:
        """How many times fewer items the program was asked about than there are. Copies count once."""
        by_pool = sum(outputs["answered_by"] == "pool" for outputs in self._outputs if outputs)
        return len(self._outputs) / (len(self._outputs) - by_pool)

    def to_pandas(self) -> "pd.DataFrame":
        """The items' columns, the outputs, `answered_by` and `error`. Where names clash, yours starts with `data_`."""
        import pandas as pd

        header, *rows = self._table()
        return pd.DataFrame(rows, self._items.index, header)

    def as_csv(self) -> bytes:
        return csv_bytes(map(_cell, row) for row in self._table())

    def write(self, folder: RunFolder) -> None:
        self.written = folder.publish({ANSWERS: self.as_csv()} | files_of(self.view()))

    def _table(self) -> Iterator[list[Any]]:
        given = dict.fromkeys(
            name for outputs in self._outputs if outputs for name in outputs if name not in self._details
        )
        given.pop("answered_by", None)
        ours = sorted(given, key=lambda name: (name == "reasoning", name not in _FIRST_COLUMNS))
        theirs = dict.fromkeys(name for row in self._items.rows for name in row)
        taken, header = {*ours, "answered_by", "error"}, []
        for name in theirs:
            heading = name
            while heading in taken or (heading != name and heading in theirs):
                heading = f"data_{heading}"
            header.append(heading)
        yield [*header, *("program_error" if name == "error" else name for name in ours), "answered_by", "error"]
        for row, place in zip(self._items.rows, self._items.places.tolist(), strict=True):
            outputs = self._outputs[place] or {}
            error = None if outputs else self._failures.get(place, _NOT_REACHED)
            yield [*map(row.get, theirs), *map(outputs.get, ours), outputs.get("answered_by"), error]

    def view(self) -> View:
        answered, errors = self.answered_by, self.errors
        conclusion = [f"Answered {answered.total():,} of {counted(len(self), 'item')}."]
        if copies := len(self) - len(self._outputs):
            conclusion.append(f"Of the items, {copies:,} were copies of another, and cost nothing.")
        if left := len(self) - answered.total() - len(errors):
            conclusion.append(f"The run stopped with {left:,} to go. Run it again to go on from here.")
        sections = []
        if self.promise:
            conclusion += self._promise_in_words(self.promise, answered)
            sections = [_label_section(self.promise.labels)] if answered["pool"] else []
        notes = [Text(self._failure(row, errors[row]), style="note") for row in list(errors)[:_MOST_NAMED]]
        if len(errors) > _MOST_NAMED:
            notes.append(Text(f"In all, {len(errors):,} items failed. The column `error` says why.", style="note"))
        closing = [f"Spent just now: {self.spent}"]
        if self.written:
            closing.append(f"The answers are in {self.written[ANSWERS]}")
        title = f"Answers to {counted(len(self), 'item')}"
        return View("Predictions", title, conclusion, notes=notes, sections=sections, closing=closing)

    def _failure(self, row: int, error: str) -> str:
        return (
            f"Item {row + 1:,}, {shorten(headline(self._items.inputs[self._items.places[row]]), 60)!r}, failed. {error}"
        )

    def _promise_in_words(self, promise: Promise, answered: Mapping[str, int]) -> list[str]:
        if not answered["pool"]:
            return ["The pool's guesses didn't pass the test, so every answer is the program's own."]
        bound = f"at least {100 * promise.agreement:g}% of the answers are those"
        if answered["program"] + answered["pool"] < len(self):
            bound = f"all but at most {promise.most_changed:,} of the answers are those"
        return [
            f"The program answered {answered['program']:,} and the pool {answered['pool']:,}, "
            f"which makes {self.saving:.1f} times fewer calls in all.",
            f"With probability {100 * promise.probability:g}%, {bound} that the program would have given. That is "
            "agreement, and says nothing of whether they are right.",
        ]


def _label_section(labels: Mapping[str, LabelCheck]) -> Section:
    meaning = Text(
        "The promise is about all the answers together, so a rare label can lose much more than its share. This table "
        "takes the random sample by the program's own answer, and counts the rows that the pool would have changed. "
        "A label that the sample missed is unchecked."
    )
    harmed = {label: check for label, check in labels.items() if check.changed}
    rows = [
        (label, *check) for label, check in sorted(harmed.items(), key=lambda pair: pair[1].sampled / pair[1].changed)
    ]
    if unharmed := [check.sampled for check in labels.values() if check.sampled and not check.changed]:
        rows.append((f"({counted(len(unharmed), 'label')} with none changed)", sum(unharmed), 0))
    cells = [
        (DataCell(label), count_cell(sampled), count_cell(changed), share_cell(1 - changed / sampled))
        for label, sampled, changed in rows
    ]
    if missed := [label for label, check in labels.items() if not check.sampled]:
        name = DataCell(f"({counted(len(missed), 'label')} not sampled)", aside=shorten(", ".join(missed), 60))
        cells.append((name, count_cell(0), count_cell(0), DataCell("Unknown", tone="soft")))
    columns = ("The program's answer", "Sampled", "Changed by the pool", "Kept")
    return Section("Labels", [meaning, DataTable("table-labels", columns, cells, "How each label fared in the sample")])


def _cell(value: Any) -> Any:
    """For a spreadsheet, which has no room for a picture's data."""
    if type(value) is str and not value.startswith("data:"):
        return value
    if isinstance(value, bytes):
        return counted(len(value), "byte")
    if count := len(pictures_in(value)):
        return counted(count, "picture")
    plain = jsonable(value)
    if plain is None or isinstance(plain, str | int | float):
        return plain
    if isinstance(plain, list) and all(isinstance(member, str) for member in plain):
        return "; ".join(plain)
    return totals_text(value) if isinstance(value, Votes) else as_text(plain)


class Votes(dict[Any, float]):
    """A vote's count, which a spreadsheet shows in words."""
