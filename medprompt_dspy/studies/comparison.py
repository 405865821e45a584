"""`compare`: what several runs say together."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medprompt_dspy.report import charts
from medprompt_dspy.report.page import Viewable, as_page, files_for_papers, files_of
from medprompt_dspy.report.text import as_latex, as_markdown, as_terminal, csv_bytes
from medprompt_dspy.report.view import (
    UNFINISHED,
    CostUnit,
    DataCell,
    DataTable,
    Section,
    Text,
    View,
    accuracy_cell,
    gain_cell,
    share_cell,
    verdict_on,
)
from medprompt_dspy.report.wording import SIGNIFICANCE, capital, counted, day
from medprompt_dspy.runs.folder import publish_comparison
from medprompt_dspy.runs.names import NEAREST_LABEL, model_of
from medprompt_dspy.runs.statistics import points
from medprompt_dspy.studies.evaluation import Evaluation
from medprompt_dspy.studies.pairing import Baseline, NamedRun, Row, Runs, gather, rows_of
from medprompt_dspy.studies.suspects import SuspectKeys
from medprompt_dspy.support.outputs import write_output

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SHARES = ("accuracy", "low", "high", "difference", "difference_low", "difference_high", "p_value", "p_holm")


@dataclass(repr=False, eq=False)
class Comparison(Viewable):
    """What `compare` returns. `rows` come test set by test set, and `left_out` tells of folders that were skipped."""

    rows: list[Row]
    left_out: list[str]
    written: dict[str, Path] = field(default_factory=dict)

    @property
    def runs(self) -> dict[str, Evaluation]:
        return {row.name: row.result for row in self.rows}

    @property
    def notes(self) -> list[str]:
        """Every caution, with the runs that it concerns."""
        concerned = defaultdict(list)
        for row in self.rows:
            for note in row.notes:
                concerned[note].append(row)
        return [f"{self._who(rows)}: {note}" for note, rows in concerned.items()] + self.left_out

    @cached_property
    def suspect_keys(self) -> SuspectKeys:
        """The questions whose votes, over all the runs, agree against the key."""
        return SuspectKeys(self.runs)

    def to_pandas(self, *, wide: bool = False) -> "pd.DataFrame":
        """A row a run; or if `wide`, accuracies with test sets down, and models and methods across."""
        import pandas as pd

        if wide:
            columns = {
                heading: {data: row.estimate and row.estimate.value for data, row in rows.items()}
                for heading, rows in self._across.items()
            }
            table = pd.DataFrame(columns, index=list(self._sets), dtype=float)
            return table.rename_axis(index="data", columns=["model", "method"])
        numbers = dict.fromkeys((*_SHARES, "dollars", "dollars_per_question", "compile_dollars"), float)
        return pd.DataFrame(map(_figures, self.rows)).astype(numbers)

    def to_markdown(self, *, wide: bool = False) -> str:
        return as_markdown(self.view(wide=wide))

    def to_latex(self, *, wide: bool = False) -> str:
        """Tables as wide as the line, which need the booktabs package."""
        return as_latex(self.view(wide=wide))

    def to_text(self, *, wide: bool = False) -> str:
        """For a terminal."""
        return as_terminal(self.view(wide=wide))

    def save(self, path: str | os.PathLike[str], *, wide: bool = False) -> None:
        """Write a .csv of unrounded figures, a .md or .tex of the table as it is shown, or the .html page."""
        path = Path(path)
        match path.suffix.lower():
            case ".html":
                write_output(path, as_page(self.view(), path.parent).encode(), "page")
            case ".csv":
                write_output(path, self._csv(wide=wide), "table")
            case ".md":
                write_output(path, self.to_markdown(wide=wide).encode(), "table")
            case ".tex":
                write_output(path, self.to_latex(wide=wide).encode(), "table")
            case _:
                raise ValueError(f"A table's file must end in .csv, .md, .tex or .html, and {path.name} doesn't.")

    def plot(self, path: str | Path | None = None, *, width: float = charts.PAPER_WIDTH) -> "Figure":
        """Draw accuracy against cost, `width` inches wide, and save it if `path` names an .svg, .png or .pdf file."""
        if (chart := self._chart()) is None:
            raise ValueError("There is nothing to draw, because no run that calls a model is finished.")
        return chart.plot(path, width=width)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Put the page, the tables, the chart and any suspect keys in a folder, each in all its formats."""
        view = self.view()
        files = files_of(view, Path(path)) | files_for_papers(view) | {"table.csv": self._csv(wide=False)}
        if len(self._sets) > 1:
            files |= files_for_papers(self.view(wide=True), "table-wide") | {"table-wide.csv": self._csv(wide=True)}
        self.written = publish_comparison(path, files | self.suspect_keys.outputs())

    def view(self, *, wide: bool = False) -> View:
        """If `wide`, its one table has only the accuracies."""
        several = len(self._sets) > 1
        sections = []
        if wide or several:
            table = replace(self._wide_table(), title=f"Accuracy, on {self._samples()}" if wide else "")
            sections.append(Section("Accuracy on each test set", [table], "Overview"))
        if chart := self._chart():
            sections.append(Section("Accuracy against cost", [chart]))
        if not wide:
            results = [Section(f"Results on {data}", [self._table(data)], data) for data in self._sets]
            sections = [*sections, *results] if several else [*results, *sections]
        dates = [row.result.date for row in self.rows if row.result.date]
        return View(
            kind="Comparison",
            title=f"{counted(len(self.rows), 'run')} on "
            + (counted(len(self._sets), "test set") if several else self.rows[0].data),
            headline=[self._conclusion(data) for data in self._sets],
            facts={
                "Models": "; ".join(dict.fromkeys(model_of(row.result.settings) for row in self.rows)),
                "Data": ", ".join(self._sets),
                "Sample": capital(self._samples()),
                "Latest run": day(max(dates, default=None)),
            },
            notes=[*(Text(note, style="note") for note in self.notes), *([] if wide else self._legend())],
            sections=sections + self.suspect_keys.sections(),
            closing=[self.suspect_keys.remark(self.written)],
        )

    @cached_property
    def _sets(self) -> dict[str, list[Row]]:
        sets = defaultdict(list)
        for row in self.rows:
            sets[row.data].append(row)
        return dict(sets)

    @cached_property
    def _across(self) -> dict[tuple[str, str], dict[str, Row]]:
        """The wide table's columns, by model and method."""
        uses = Counter((row.data, row.model, row.method) for row in self.rows)
        columns: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
        for row in self.rows:
            # Runs that differ in some other way, such as the seed, must not share a cell.
            method = row.method if uses[row.data, row.model, row.method] == 1 else f"{row.method} ({row.name})"
            columns[row.model, method][row.data] = row
        models, methods = (dict.fromkeys(part) for part in zip(*columns, strict=True))
        return {heading: columns[heading] for heading in product(models, methods) if heading in columns}

    @cached_property
    def _unit(self) -> CostUnit:
        return CostUnit.for_all([row.result.cost for row in self.rows])

    def _cost(self, row: Row) -> float:
        return self._unit.of(row.result.cost, len(row.result.records))

    def _baseline_of(self, row: Row) -> str:
        return next(other.label for other in self.rows if other.name == row.baseline)

    def _who(self, rows: list[Row]) -> str:
        if len(rows) == len(self.rows) > 1:
            return "Every run"
        if len(rows) > 1 and rows == self._sets[rows[0].data]:
            return f"Every run on {rows[0].data}"
        return "; ".join(f"{row.label} on {row.data}" if len(self._sets) > 1 else row.label for row in rows)

    def _samples(self) -> str:
        """Which questions were scored, with the test sets' names if they differ in that."""
        samples = {data: _sample_of(rows) for data, rows in self._sets.items()}
        if len(set(samples.values())) == 1:
            return _sample_of(self.rows)
        return "; ".join(f"{sample} ({data})" for data, sample in samples.items())

    def _conclusion(self, data: str) -> str:
        finished = [row for row in self._sets[data] if row.estimate]
        if not finished:
            return f"On {data}, no run is finished."
        best = max(finished, key=lambda row: (row.result.accuracy, -self._cost(row)))
        ties = sum(row.result.accuracy == best.result.accuracy for row in finished)
        rank = f"is the cheapest of {ties} that score highest" if ties > 1 else "scores highest"
        words = f"On {data}, {best.label} {rank}: {best.result.accuracy:.1%}."
        if best.difference:
            verdict = verdict_on(best.difference, best.p_holm)
            words += f" That is {points(best.difference.difference)} points on its baseline, which is {verdict}."
        return words

    def _legend(self) -> Iterator[Text]:
        words = "Brackets hold 95% intervals. Cost is that of answering, without the writing of demos."
        if tests := sum(row.difference is not None for row in self.rows):
            words += f" Each run is paired, question by question, with the baseline above it. {SIGNIFICANCE}"
        if tests > 1:
            words += (
                f" Making {tests} comparisons gives luck more chances, so each p has Holm's correction. "
                "The intervals are not widened."
            )
        yield Text(words, ["baseline", "significant", "Holm's correction"], "aside")

    def _table(self, data: str) -> DataTable:
        members, rows = self._sets[data], []
        for row in members:
            # A run that goes by the user's name for it is described, and any other is named.
            described = f"{row.model}, {row.method}"
            aside = described if row.label == row.name else row.name
            name = DataCell(row.label, aside="" if row.name.startswith(described) else aside, run=row.result.folder)
            change = DataCell("baseline" if row.baseline == row.name else "not paired", tone="soft")
            if row.difference:
                change = gain_cell(row.difference, self._baseline_of(row), row.p_holm)
            accuracy = accuracy_cell(row.estimate) if row.estimate else UNFINISHED
            rows.append((name, accuracy, change, self._unit.cell(self._cost(row))))
        tests = sum(row.difference is not None for row in self.rows)
        difference = "Difference in points (Holm's p)" if tests > 1 else "Difference in points"
        models = {row.model for row in members if row.method != NEAREST_LABEL}
        title = f"{data}, {_sample_of(members)}"
        if len(models) == 1:
            title = f"{models.pop()} on {title}"
        return DataTable("", ("Run", "Accuracy (95% interval)", difference, self._unit.name), rows, title)

    def _wide_table(self) -> DataTable:
        def cell(row: Row | None) -> DataCell:
            if row is None:
                return DataCell("")
            return replace(share_cell(row.estimate.value) if row.estimate else UNFINISHED, run=row.result.folder)

        models, methods = zip(*self._across, strict=True)
        rows = [(DataCell(data), *(cell(runs.get(data)) for runs in self._across.values())) for data in self._sets]
        return DataTable("table-wide", ("Test set", *methods), rows, groups=("", *models))

    def _chart(self) -> charts.Chart | None:
        """A panel for each test set. None if no run that calls a model is finished."""
        panels = []
        for data, members in self._sets.items():
            finished = [row for row in members if row.estimate]
            control = next((("control", row.result.accuracy) for row in finished if row.method == NEAREST_LABEL), None)
            drawn = [
                charts.Point(row.label, self._cost(row), row.result.accuracy, row.result.interval)
                for row in finished
                if row.method != NEAREST_LABEL
            ]
            if drawn:
                panels.append(charts.Panel(drawn, data, level=control))
        caption = "Each point is a finished run, and its upright bar is the 95% interval."
        return charts.accuracy_against_cost(panels, self._unit.name, self._unit.text, caption) if panels else None

    def _csv(self, *, wide: bool) -> bytes:
        if not wide:
            figures = [_figures(row) for row in self.rows]
            return csv_bytes([figures[0], *(row.values() for row in figures)])
        table = self._wide_table()
        rows = [
            (name.text, *(cell.exact.get("") for cell in cells), " ".join(Comparison(members, []).notes))
            for (name, *cells), members in zip(table.rows, self._sets.values(), strict=True)
        ]
        return csv_bytes([("data", *table.headings[1:], "notes"), *rows])


def _sample_of(rows: Sequence[Row]) -> str:
    return " or ".join(dict.fromkeys(row.result.sample for row in rows))


def _figures(row: Row) -> dict[str, Any]:
    result, estimate, change, cost = row.result, row.estimate, row.difference, row.result.cost
    return {
        "name": row.name,
        "data": row.data,
        "model": row.model,
        "method": row.method,
        "questions": result.questions,
        "errors": result.errors,
        "accuracy": estimate and estimate.value,
        "low": estimate and estimate.low,
        "high": estimate and estimate.high,
        "baseline": row.baseline,
        "paired": row.paired,
        "key_conflicts": row.key_conflicts,
        "difference": change and change.difference,
        "difference_low": change and change.low,
        "difference_high": change and change.high,
        "p_value": change and change.p_value,
        "p_holm": row.p_holm,
        **asdict(cost),
        "dollars_per_question": cost.dollars and cost.dollars / len(result.records),
        "compile_dollars": result.compile_cost.dollars,
        "notes": " ".join(row.notes),
    }


def compare(*runs: Runs, baseline: Baseline | Sequence[Baseline] | None = None) -> Comparison:
    """One table over any runs, each paired with a baseline on its own test set. No model is called.

    Args:
        *runs: Results of `evaluate` or `ablate`, run folders, folders that hold run folders at any depth, or a
            mapping of names to any of these.
        baseline: One of the runs, or its name, folder, method or model; or a list of these. Where that picks a run
            of each model, as "zero-shot" does in a grid, each model is compared with its own. By default, a test
            set's first run, or a zero-shot run from the same folder.

    Example:
        >>> table = mp.compare("runs/luna", "runs/sol")
        >>> table.to_pandas().accuracy
    """
    return comparison_of(*gather(runs), baseline)


def comparison_of(
    named: list[NamedRun], notes: list[str], baseline: Baseline | Sequence[Baseline] | None
) -> Comparison:
    return Comparison(rows_of(named, baseline), notes)


def suspect_keys(*runs: Runs) -> SuspectKeys:
    """The questions whose votes agree against the key, strongest first. No model is called.

    Args:
        *runs: As in `compare`. Runs of several models on the same questions give the most reliable list.

    Example:
        >>> mp.suspect_keys("runs/luna", "runs/sol").save("suspects.csv")
    """
    named, notes = gather(runs)
    return SuspectKeys({run.name: run.result for run in named}, notes)
