import os
import random
import subprocess
import sys
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

import medprompt_dspy as mp
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.report.charts import Panel, Point, accuracy_against_cost
from medprompt_dspy.report.view import CostUnit
from medprompt_dspy.support.outputs import MANIFEST
from medprompt_dspy.support.text import dollars
from tests.conftest import ROOT
from tests.evaluation.runs import OLD_RUN, run
from tests.evaluation.varied import varied

POINTS = [Point("cheap", 0.1, 0.7, (0.65, 0.75)), Point("dear", 4, 0.8, (0.76, 0.84))]


def chart_of(points, **panel):
    return accuracy_against_cost([Panel(points, **panel)], "Cost", dollars, "")


def texts_in(file):
    return [each.text for each in ElementTree.parse(file).findall(".//{*}text")]


@pytest.mark.parametrize("width", [3.4, 6.5])
@pytest.mark.parametrize("count", [1, 5, 16, 30])
def test_every_point_has_a_look_of_its_own_and_a_line_in_the_legend(count, width):
    rng = random.Random(count)
    names = [f"a model, method {number}" for number in range(count)]
    points = [Point(name, rng.choice([0.1, 1, 1.1, 9]), round(rng.uniform(0.7, 0.8), 2)) for name in names]
    figure = chart_of(points).plot(width=width)
    figure.draw_without_rendering()
    legend = figure.legends[0]
    boxes = [text.get_window_extent() for text in legend.texts] + [figure.axes[0].get_tightbbox()]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    named = {look(dot): text.get_text() for dot, text in zip(legend.legend_handles, legend.texts, strict=True)}
    drawn = [(named[look(dot)], *dot.get_xydata()[0]) for dot in figure.axes[0].lines if dot.get_marker() != "None"]
    assert drawn == [point[:3] for point in points]


def look(dot):
    return dot.get_marker(), dot.get_markerfacecolor()


def test_a_reference_never_stretches_the_axis():
    alone = chart_of(POINTS).plot().axes[0]
    for level, where in ((0.25, " (below the chart)"), (0.72, ""), (0.99, " (above the chart)")):
        figure = chart_of(POINTS, line=POINTS, level=("Control", level)).plot()
        assert (figure.axes[0].get_xlim(), figure.axes[0].get_ylim()) == (alone.get_xlim(), alone.get_ylim())
        assert figure.legends[0].texts[-1].get_text() == f"Control: {level:.1%}{where}"


def test_names_stay_text_whatever_the_users_settings():
    names = [r"$\frac{1}$ and $x^2$", "<b>&amp;</b>", "模型_a", "bell\a", "_hidden"]
    points = [Point(name, at, 0.2 * at) for at, name in enumerate(names)]
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        chart_of(points[:2]).plot().savefig("own.svg")
        html = chart_of(points).inline()
        assert matplotlib.rcParams["text.usetex"]
    assert set(names[:2]) <= set(texts_in("own.svg"))
    assert "模型_a" in html and "_hidden" in html and "<b>" not in html and "http" not in html


def test_files_and_the_notebook():
    result = varied()
    for name, start in (("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("new/a.svg", b"<?xml")):
        figure = result.plot(name)
        assert Path(name).read_bytes().startswith(start)
    assert "all questions (65)" in texts_in("new/a.svg") and figure._repr_png_()[0].startswith(b"\x89PNG")
    assert result.plot(chart="coverage").axes[0].get_ylabel() == "Error among them"
    with pytest.raises(ValueError, match="must end in"):
        result.plot("a.docx")
    with pytest.raises(ValueError, match="no votes"):
        run("AB").plot(chart="coverage")


@pytest.mark.parametrize(("price", "cost"), [(0.5, "$250.00"), (None, "5"), (0, "5")])
def test_cost_is_in_tokens_when_dollars_would_mislead(price, cost):
    usage = Usage(1, 10, dollars=price)
    unit = CostUnit.for_all([usage, Usage(1, 30)])
    assert unit.text(unit.of(usage, 2)) == cost


def test_a_small_amount_never_reads_as_free():
    amounts = [0, 0.0000123456, 0.004, 0.1, 0.12345, 0.9999, 1234.567]
    assert list(map(dollars, amounts)) == ["$0.00", "$0.0000123", "$0.004", "$0.10", "$0.123", "$1.00", "$1,234.57"]


def test_a_small_report_loads_no_matplotlib_and_a_chart_no_pyplot():
    script = f"""
import sys, medprompt_dspy as mp
result = mp.Evaluation.load({str(OLD_RUN)!r})
result.report()
assert "matplotlib" not in sys.modules
result.plot("chart.png")
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "PYTHONPATH": str(ROOT)})


def test_a_comparison_writes_its_folder_and_leaves_nothing_stale():
    mp.compare({"one": run("AABB"), "two": run("AAAB", model="n")}).write("out")
    tables = {MANIFEST, "report.html", "table.csv", "table.md", "table.tex"}
    assert set(os.listdir("out")) - {".lock"} == tables | {"chart.svg", "chart.png", "suspect_keys.csv"}
    assert {"one", "two"} <= set(texts_in("out/chart.svg"))
    unfinished = run("AA")
    unfinished.records[0].error = "Down"
    mp.compare(unfinished).write("out")
    assert set(os.listdir("out")) - {".lock"} == tables and ">Unfinished<" in Path("out/report.html").read_text()
    for each in (unfinished, mp.compare(unfinished)):
        with pytest.raises(ValueError, match="finished"):
            each.plot()


def test_the_command_writes_a_chart_and_a_page(cli):
    cli("compare", OLD_RUN, "--out", "chart.svg", "--out", "chart.png", "--out", "page.html", connect=False)
    assert "Accuracy" in texts_in("chart.svg") and Path("chart.png").exists() and Path("page.html").exists()
