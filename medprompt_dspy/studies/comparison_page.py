"""A comparison's chart and page."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from medprompt_dspy.report import charts
from medprompt_dspy.report.page import render
from medprompt_dspy.report.pictures import Gallery
from medprompt_dspy.runs.names import NEAREST_LABEL
from medprompt_dspy.studies.listing import suspect_listing
from medprompt_dspy.studies.suspects import SuspectKeys

if TYPE_CHECKING:
    import pandas as pd

    from medprompt_dspy.studies.comparison import Row


def comparison_chart(rows: Sequence["Row"]) -> charts.Chart | None:
    """Accuracy against cost, with a panel for each test set. None if no run that calls a model is finished."""
    finished = [row for row in rows if row.estimate]
    controls = {row.data: ("Control", row.result.accuracy) for row in finished if row.method == NEAREST_LABEL}
    drawn = [row for row in finished if row.method != NEAREST_LABEL]
    costs, unit = charts.costs_of([(row.result.cost, len(row.result.records)) for row in drawn])
    cost_of = {row.name: cost for row, cost in zip(drawn, costs, strict=True)}
    panels, labels = {}, _short_names(drawn)
    for data, members in _by_set(drawn).items():
        points = [
            charts.Point(labels[row.name], cost_of[row.name], row.result.accuracy, row.result.interval)
            for row in members
        ]
        panels[data] = charts.accuracy_against_cost(points, unit=unit, reference=controls.get(data))
    return charts.stacked(panels) if panels else None


def comparison_page(
    rows: Sequence["Row"], notes: Sequence[str], overview: "pd.DataFrame", suspects: SuspectKeys
) -> str:
    """`overview` has each accuracy as text, with test sets down, and models and methods across."""
    chart = comparison_chart(rows)
    # A page has more room down than across.
    overview = overview.T if len(overview) <= len(overview.columns) else overview
    return render(
        "comparison.html",
        rows=rows,
        sets=_by_set(rows),
        overview=overview.fillna("").to_dict("split"),
        notes=notes,
        short=_short_names(rows),
        chart=chart and chart.html(),
        suspects=suspects,
        listing=suspect_listing(suspects, Gallery()),
    )


def _by_set(rows: Sequence["Row"]) -> dict[str, list["Row"]]:
    sets = defaultdict(list)
    for row in rows:
        sets[row.data].append(row)
    return dict(sets)


def _short_names(rows: Sequence["Row"]) -> dict[str, str]:
    """The names without the folders, or the provider, that those of a test set all start with.

    Every set loses as many, so that one with a single model still names it.
    """
    sets = [[row.name.split("/")[:-1] for row in members] for members in _by_set(rows).values()]
    shared = ([*takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))] for folders in sets)
    depth = min(map(len, shared), default=0)
    return {row.name: row.name.split("/", depth)[-1] or row.name for row in rows}
