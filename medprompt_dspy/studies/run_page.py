"""The pages of a run and of an ablation."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from medprompt_dspy.report import charts
from medprompt_dspy.report.page import render
from medprompt_dspy.report.wording import counted
from medprompt_dspy.runs.records import Record
from medprompt_dspy.studies.listing import listing, selects_several
from medprompt_dspy.studies.summary import AblationSummary, Summary
from medprompt_dspy.studies.suspects import SuspectKeys

# With less than this, the table says all that a chart could, and Matplotlib needn't be loaded.
_CHART_FROM_QUESTIONS, _CHART_FROM_POINTS = 50, 3
_COVERAGE_ROWS = 6


def run_page(summary: Summary, records: Sequence[Record], demos: Mapping[str, Any], suspects: SuspectKeys) -> str:
    return render("run.html", **_values(summary, records, demos, suspects))


def ablation_page(
    summary: AblationSummary,
    records: Sequence[Record],
    demos: Mapping[str, Any],
    suspects: SuspectKeys,
    chart: charts.Chart,
) -> str:
    rows = summary.configurations
    costs, unit = charts.costs_of([(row.cost, row.accuracy.questions) for row in rows])
    return render(
        "ablation.html",
        cost_chart=chart.html(),
        cheapest_first=sorted(zip(costs, rows, strict=True), key=lambda each: each[0]),
        priced=unit == charts.DOLLARS,
        others_cost=summary.cost.total - summary.cost.compile - summary.cost.metric - summary.cost.configuration,
        **_values(summary, records, demos, suspects),
    )


def _values(
    summary: Summary, records: Sequence[Record], demos: Mapping[str, Any], suspects: SuspectKeys
) -> dict[str, Any]:
    curve = summary.coverage
    worth_drawing = summary.questions >= _CHART_FROM_QUESTIONS and len(curve) >= _CHART_FROM_POINTS
    rows = sorted({round(step * (len(curve) - 1) / (_COVERAGE_ROWS - 1)) for step in range(_COVERAGE_ROWS)})
    named = [each["name"] for each in summary.settings["models"] if each["name"]]
    return {
        "s": summary,
        "models": list(dict.fromkeys([*named, *summary.cost.by_model])),
        "method": _method(summary.settings),
        "several": any(map(selects_several, records)),
        "sample": _sample(summary),
        "pool": _pool(summary),
        "settings": json.dumps({**summary.settings, "versions": summary.versions}, indent=2, ensure_ascii=False),
        "coverage": [curve[row] for row in rows] if len(curve) > 1 else [],
        "coverage_chart": charts.error_against_coverage(curve).html(small=True) if worth_drawing else None,
        "suspects": suspects,
        "listing": listing(records, demos, suspects),
    }


def _method(settings: Mapping[str, Any]) -> str:
    parts = [counted(each["k"], "demo") if each["k"] else "no demos" for each in settings["demos"]]
    for voting in settings["voting"]:
        ballots = counted(voting["votes"], "soft ballot" if voting.get("soft") else "ballot")
        parts.append(
            f"up to {ballots}" if voting["votes"] > 1 and (voting["stop_early"] or voting["lead"]) else ballots
        )
    return f"{settings['program']}, with {' and '.join(parts)}" if parts else settings["program"]


def _sample(summary: Summary) -> str:
    sample, questions = summary.sample, counted(summary.questions, "question")
    if sample.limit and summary.questions >= sample.limit:
        text = f"A random sample of {questions}, drawn with seed {sample.seed}"
    else:
        text = f"Every eyes-on question, {summary.questions:,} in all" if summary.held_out else f"All {questions}"
    text += f", each asked under {sample.repeats} seeds" * (sample.repeats > 1)
    return text + (f", grouped by {sample.group}" if sample.group else "")


def _pool(summary: Summary) -> str:
    size = sum(each["pool_questions"] for each in summary.settings["demos"] if each["k"])
    if not size:
        return "None"
    source = f" from {summary.pool}" if summary.pool else ""
    return counted(size, "question") + source + ", each hidden from its own demos" * summary.sample.leave_one_out
