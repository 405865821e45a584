"""`Comparison`: the table of several runs, on a screen and in files."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medprompt_dspy.report import charts
from medprompt_dspy.report.tables import as_html, as_latex, as_markdown, flat, plain, write_frame
from medprompt_dspy.runs.statistics import Difference, Estimate
from medprompt_dspy.studies.comparison_page import comparison_chart, comparison_page
from medprompt_dspy.studies.evaluation import Evaluation
from medprompt_dspy.studies.suspects import SuspectKeys
from medprompt_dspy.support.files import write_whole

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_ACCURACY, _DIFFERENCE, _P = "Accuracy, %", "Difference, points", "p (Holm)"
_SHARES = ("accuracy", "low", "high", "difference", "difference_low", "difference_high", "p_value", "p_holm")


@dataclass(frozen=True)
class Row:
    """One run in a comparison.

    Attributes:
        baseline: The name of the run that it is compared with. A baseline names itself.
        difference: Its accuracy minus the baseline's on the `paired` questions, with the uncorrected p-value.
        p_holm: That p-value, corrected for every difference in the table.
        key_conflicts: Shared questions that weren't paired, because the two runs have different keys for them.
        notes: What a reader must know before quoting the figures.
    """

    name: str
    data: str
    model: str
    method: str
    result: Evaluation
    baseline: str
    difference: Difference | None = None
    p_holm: float | None = None
    paired: int = 0
    key_conflicts: int = 0
    notes: tuple[str, ...] = ()

    @property
    def estimate(self) -> Estimate | None:
        """None while the run has errors, which would pass for wrong answers."""
        return None if self.result.errors else self.result.estimate


@dataclass(repr=False, eq=False)
class Comparison:
    """What `compare` returns. `rows` come test set by test set, and `left_out` tells of folders that were skipped."""

    rows: list[Row]
    left_out: list[str]

    @property
    def runs(self) -> dict[str, Evaluation]:
        return {row.name: row.result for row in self.rows}

    @property
    def notes(self) -> list[str]:
        """Every caution, with the runs that it concerns."""
        names = defaultdict(list)
        for row in self.rows:
            for note in row.notes:
                names[note].append(row.name)
        return [f"{self._who(each)}: {note}" for note, each in names.items()] + self.left_out

    @cached_property
    def suspect_keys(self) -> SuspectKeys:
        """The questions whose votes, over all the runs, agree against the key."""
        return SuspectKeys.of(self.runs)

    def to_pandas(self, *, wide: bool = False) -> "pd.DataFrame":
        """A row a run; or if `wide`, accuracies with test sets down, and models and methods across."""
        import pandas as pd

        if wide:
            return self._pivot(lambda row: row.estimate and row.estimate.value).astype(float)
        numbers = dict.fromkeys((*_SHARES, "dollars", "dollars_per_question", "compile_dollars"), float)
        return pd.DataFrame(map(_figures, self.rows)).astype(numbers)

    def to_markdown(self, *, wide: bool = False) -> str:
        return as_markdown(*self._shown(wide))

    def to_latex(self, *, wide: bool = False) -> str:
        """A `tabular` that needs the booktabs package."""
        return as_latex(*self._shown(wide))

    def to_text(self, *, wide: bool = False) -> str:
        """For a terminal."""
        table, notes = self._shown(wide)
        if wide:
            blocks = [_wide_text(table)]
        else:
            blocks = [_set_text(list(rows)) for _, rows in groupby(self.rows, lambda row: row.data)]
        return "\n\n".join([*blocks, "\n".join(map(plain, notes))])

    def save(self, path: str | os.PathLike[str], *, wide: bool = False) -> None:
        """Write a .csv of unrounded figures, a .md or .tex of the table as it is shown, or the .html page."""
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in (".csv", ".md", ".tex", ".html"):
            raise ValueError(f"A table's file must end in .csv, .md, .tex or .html, and {path.name} doesn't.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".html":
            write_whole(path, self.report().encode())
        elif suffix != ".csv":
            write_whole(path, (self.to_markdown if suffix == ".md" else self.to_latex)(wide=wide).encode())
        elif wide:
            table = flat(self.to_pandas(wide=True)).reset_index()
            write_frame(path, table.assign(notes=[self._notes_on(data) for data in table["data"]]))
        else:
            write_frame(path, self.to_pandas())

    def plot(self, path: str | Path | None = None, *, width: float = charts.PAPER_WIDTH) -> "Figure":
        """Draw accuracy against cost, `width` inches wide, and save it if `path` names an .svg, .png or .pdf file."""
        if (chart := comparison_chart(self.rows)) is None:
            raise ValueError("There is nothing to draw, because no run that calls a model is finished.")
        return chart.plot(path, width=width)

    def report(self) -> str:
        """The self-contained HTML page."""
        overview = self._pivot(lambda row: f"{row.estimate.value:.1%}" if row.estimate else "Unfinished")
        return comparison_page(self.rows, self.notes, overview, self.suspect_keys)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Put the page, the table, the chart and any suspect keys in a folder, each in all its formats."""
        folder = Path(path)
        for name in ("table.csv", "table.md", "table.tex"):
            self.save(folder / name)
        chart = comparison_chart(self.rows)
        for name in ("chart.svg", "chart.png"):
            if chart:
                chart.plot(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        self.suspect_keys.write_in(folder)
        self.save(folder / "report.html")

    def _repr_html_(self) -> str:
        return as_html(*self._shown(wide=False))

    def __repr__(self) -> str:
        return self.to_text()

    def _who(self, names: list[str]) -> str:
        for data, rows in groupby(self.rows, lambda row: row.data):
            if names[1:] and names == [row.name for row in rows]:
                return f"Every run on {data}"
        return "Every run" if len(names) == len(self.rows) > 1 else "; ".join(names)

    def _notes_on(self, data: str) -> str:
        return " ".join(Comparison([row for row in self.rows if row.data == data], []).notes)

    def _shown(self, wide: bool) -> tuple["pd.DataFrame", list[str]]:
        """The table as text, and the notes that go under it."""
        import pandas as pd

        if wide:
            table = self._pivot(lambda row: f"{100 * row.estimate.value:.1f}" if row.estimate else "unfinished")
            table = table.fillna("").rename_axis(index="Test set", columns=[None, None]).reset_index()
            return table, ["Accuracy, in percent.", *self.notes]
        legend = ["Brackets hold 95% intervals. Cost is that of answering, without compiling."]
        if tests := sum(row.difference is not None for row in self.rows):
            legend.append("Each difference is from the baseline, paired question by question.")
            legend += [f"Holm's correction is over {tests} p-values, and doesn't widen the intervals."] * (tests > 1)
        return pd.DataFrame(map(_cells, self.rows)), legend + self.notes

    def _pivot(self, cell: Callable[[Row], Any]) -> "pd.DataFrame":
        import pandas as pd

        uses = Counter((row.data, row.model, row.method) for row in self.rows)
        models: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
        for row in self.rows:
            # Runs that differ in some other way, such as the seed, must not share a cell.
            method = row.method if uses[row.data, row.model, row.method] == 1 else f"{row.method} ({row.name})"
            models[row.model][method][row.data] = cell(row)
        order = list(dict.fromkeys(method for methods in models.values() for method in methods))
        columns = {
            (model, each): methods[each] for model, methods in models.items() for each in order if each in methods
        }
        table = pd.DataFrame(columns, index=list(dict.fromkeys(row.data for row in self.rows)), dtype=object)
        return table.rename_axis(index="data", columns=["model", "method"])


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


def _cells(row: Row) -> dict[str, str]:
    accuracy, difference, p_value = "unfinished", "baseline" if row.baseline == row.name else "not paired", ""
    if estimate := row.estimate:
        accuracy = f"{100 * estimate.value:.1f} ({100 * estimate.low:.1f} to {100 * estimate.high:.1f})"
    if (change := row.difference) and row.p_holm is not None:
        difference = f"{100 * change.difference:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})"
        difference += f" on {row.paired:,}" * (row.paired < row.result.questions)
        p_value = "<0.001" if row.p_holm < 0.001 else f"{row.p_holm:.3f}"
    return {
        "Run": row.name,
        "Test set": row.data,
        "Model": row.model,
        "Method": row.method,
        "Questions": f"{row.result.questions:,}",
        _ACCURACY: accuracy,
        "Cost": row.result.cost.price,
        _DIFFERENCE: difference,
        _P: p_value,
        "Baseline": "" if row.baseline == row.name else row.baseline,
    }


def _set_text(rows: list[Row]) -> str:
    """One test set's table. Where that would wrap, each run's names go on a line above its figures."""
    heading, cells = f"Test set: {rows[0].data}", [_cells(row) for row in rows]
    names = ["Run", "Model", "Method"]
    figures = ["Questions", _ACCURACY, "Cost"]
    if rows[1:]:
        figures += [_DIFFERENCE, _P] + ["Baseline"] * (len({row.baseline for row in rows}) > 1)
    whole = _aligned([names + figures, *([each[name] for name in names + figures] for each in cells)])
    if _fits(whole):
        return "\n".join([plain(heading), *whole])
    header, *lines = _aligned([figures, *([each[name] for name in figures] for each in cells)])
    folded = [plain(heading), f"  {header}"]
    for row, line in zip(rows, lines, strict=True):
        described = f"{row.model}, {row.method}"
        folded += [plain(row.name if row.name == described else f"{row.name}: {described}"), f"  {line}"]
    return "\n".join(folded)


def _wide_text(table: "pd.DataFrame") -> str:
    """Turned on its side where the models and methods wouldn't fit across."""
    lines = [*map(list, zip(*table.columns, strict=True)), *table.to_numpy().tolist()]
    across = _aligned(lines)
    lines[0][0], lines[1][0] = "Model", "Method"
    return "\n".join(across if _fits(across) else _aligned([*map(list, zip(*lines, strict=True))]))


def _aligned(lines: list[list[str]]) -> list[str]:
    from tabulate import tabulate

    return tabulate([map(plain, line) for line in lines], tablefmt="plain", disable_numparse=True).splitlines()


def _fits(lines: list[str]) -> bool:
    return max(map(len, lines)) <= shutil.get_terminal_size((160, 24)).columns
