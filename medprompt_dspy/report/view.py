"""A view: what a result has to show, as plain data. Every text in it is only text, whoever wrote it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.report.charts import Chart
from medprompt_dspy.report.listing import Doubt, QuestionList
from medprompt_dspy.runs.statistics import SIGNIFICANT_BELOW, Difference, Estimate, p_text, points
from medprompt_dspy.support.text import dollars


@dataclass(frozen=True)
class DataCell:
    """A name or a figure in a table.

    Attributes:
        detail: What always follows the text, such as its interval.
        aside: What goes beneath it where there is room.
        exact: Its unrounded figures for a CSV file, by what each adds to the column's heading.
        bar: The two ends of a bar and the place of a dot, as shares.
        run: The folder of the run that it links to.
    """

    text: str
    detail: str = ""
    aside: str = ""
    exact: Mapping[str, float | None] = field(default_factory=dict)
    bar: tuple[float, float, float] | None = None
    run: Path | None = None
    tone: Literal["", "soft", "telling", "alarming", "part", "total"] = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.detail})" if self.detail else self.text


UNFINISHED = DataCell("Unfinished", tone="alarming")


def count_cell(number: int) -> DataCell:
    return DataCell(f"{number:,}", exact={"": number})


def share_cell(share: float, bar: tuple[float, float, float] | None = None) -> DataCell:
    return DataCell(f"{share:.1%}", exact={"": share}, bar=bar)


def money_cell(amount: float | None) -> DataCell:
    return DataCell(dollars(amount), exact={"": amount})


def accuracy_cell(estimate: Estimate, *, bar: bool = True) -> DataCell:
    value, low, high = estimate.value, estimate.low, estimate.high
    exact = {"": value, "low": low, "high": high}
    interval = f"{100 * low:.1f} to {100 * high:.1f}"
    return DataCell(f"{value:.1%}", interval, exact=exact, bar=(low, high, value) if bar else None)


def gain_cell(change: Difference, against: str, corrected: float | None = None) -> DataCell:
    """A difference in points. `corrected` is a p-value that takes the place of its own."""
    p_value = change.p_value if corrected is None else corrected
    return DataCell(
        points(change.difference),
        f"{points(change.low)} to {points(change.high)}, {p_text(p_value)}",
        f"Against {against}, that is {verdict_on(change, corrected)}.",
        {"": change.difference, "low": change.low, "high": change.high, "p": p_value},
        tone="telling" if p_value < SIGNIFICANT_BELOW else "",
    )


def verdict_on(change: Difference, corrected: float | None = None) -> str:
    """Words that agree with the interval, which a correction doesn't widen."""
    if change.p_value >= SIGNIFICANT_BELOW:
        return "not significant"
    if corrected is not None and corrected >= SIGNIFICANT_BELOW:
        return "significant alone, but not among so many comparisons"
    return "a significant gain" if change.difference > 0 else "a significant loss"


class CostUnit(NamedTuple):
    """The one unit in which a view sets runs' costs side by side."""

    in_dollars: bool = True

    @classmethod
    def for_all(cls, usages: Sequence[Usage]) -> Self:
        """Dollars, unless a price is unknown or all are free."""
        prices = [usage.dollars for usage in usages]
        return cls(None not in prices and any(prices))

    @property
    def name(self) -> str:
        return "Cost of 1,000 questions" if self.in_dollars else "Tokens a question"

    def of(self, usage: Usage, answers: int) -> float:
        if self.in_dollars:
            return 1000 * (usage.dollars or 0) / answers
        return (usage.fresh_tokens + usage.cached_tokens + usage.output_tokens) / answers

    def text(self, cost: float) -> str:
        return dollars(cost) if self.in_dollars else f"{cost:,.0f}"

    def words(self, cost: float) -> str:
        return self.text(cost) + (" for 1,000 questions" if self.in_dollars else " tokens a question")

    def cell(self, cost: float) -> DataCell:
        return DataCell(self.text(cost), exact={"": cost})


@dataclass(frozen=True)
class DataTable:
    """Each row starts with its name.

    Attributes:
        file: Its name in a folder, without the suffix. Empty if another file holds its figures.
        title: What it is called in media that have no sections. A table with none is only on the page.
        groups: A heading above each column's own.
    """

    file: str
    columns: Sequence[str]
    rows: Sequence[Sequence[DataCell]]
    title: str = ""
    groups: Sequence[str] = ()

    @property
    def headings(self) -> list[str]:
        """Each column's heading, with its group's."""
        groups = self.groups or [""] * len(self.columns)
        return [f"{group}: {name}" if group else name for group, name in zip(groups, self.columns, strict=True)]

    def split(self, widths: Sequence[int], room: int) -> Iterator[Self]:
        """As few tables as hold all the columns in this room, each with the rows' names."""
        parts = [[0]]
        for column in range(1, len(self.columns)):
            if parts[-1][1:] and sum(widths[kept] for kept in parts[-1]) + widths[column] > room:
                parts.append([0])
            parts[-1].append(column)
        for part in parts:
            columns, groups = ([line[at] for at in part if line] for line in (self.columns, self.groups))
            yield replace(self, columns=columns, groups=groups, rows=[[row[at] for at in part] for row in self.rows])


class Text(NamedTuple):
    """A paragraph, or something else that `style` names. The `terms` are those that it defines."""

    words: str
    terms: Sequence[str] = ()
    style: Literal["", "note", "aside", "item", "heading", "folded"] = ""


class Tile(NamedTuple):
    """One of the few figures at the top of a page."""

    name: str
    figure: DataCell
    remark: str = ""


class SuspectList(NamedTuple):
    """Suspect keys, of which a terminal shows the first `printed`."""

    doubts: Sequence[Doubt]
    printed: int = 0


Block = Text | DataTable | Chart | SuspectList | QuestionList


class Section(NamedTuple):
    """`short` is its name in the bar at the top of a page."""

    title: str
    blocks: Sequence[Block]
    short: str = ""


@dataclass(frozen=True)
class View:
    """A page shows all of it but the `closing`. Other media show the headline, the notes and the titled tables.

    Attributes:
        headline: The conclusion, in a few sentences.
        notes: What a reader must know before quoting the figures.
        closing: What is true only of this sitting, such as what it spent.
    """

    kind: str
    title: str
    headline: Sequence[str]
    facts: Mapping[str, str] = field(default_factory=dict)
    tiles: Sequence[Tile] = ()
    notes: Sequence[Text] = ()
    sections: Sequence[Section] = ()
    closing: Sequence[str] = ()

    def blocks(self, kind: type) -> list[Any]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, kind)]

    @property
    def main_tables(self) -> list[DataTable]:
        return [table for table in self.blocks(DataTable) if table.title]
