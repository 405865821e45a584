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
from medprompt_dspy.report import charts
from medprompt_dspy.report.charts import Point, accuracy_against_cost
from tests.conftest import ROOT
from tests.evaluation.runs import OLD_RUN, run
from tests.evaluation.varied import varied

POINTS = [Point("cheap", 0.1, 0.7, (0.65, 0.75)), Point("dear", 4, 0.8, (0.76, 0.84))]


def texts_in(file):
    return [each.text for each in ElementTree.parse(file).findall(".//{*}text")]


@pytest.mark.parametrize("width", [3.4, 6.5])
@pytest.mark.parametrize("count", [1, 5, 16, 30])
def test_every_point_is_named_and_no_label_covers_another(count, width):
    rng = random.Random(count)
    names = [f"a model, method {number}" for number in range(count)]
    points = [Point(name, rng.choice([0.1, 1, 1.1, 9]), round(rng.uniform(0.7, 0.8), 2)) for name in names]
    figure = accuracy_against_cost(points).plot(width=width)
    labels = figure.axes[0].texts
    boxes = [each.get_window_extent() for each in labels]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    shown = {each.get_text() for each in labels}
    assert all(name in shown or {str(at), f"{at}: {name}"} <= shown for at, name in enumerate(names, 1))


def test_a_reference_never_stretches_the_axis():
    alone = accuracy_against_cost(POINTS).plot().axes[0]
    for level, where in ((0.25, "below this chart"), (0.72, "the dashed line"), (0.99, "above this chart")):
        axes = accuracy_against_cost(POINTS, line=["cheap", "dear"], reference=("Control", level)).plot().axes[0]
        assert (axes.get_xlim(), axes.get_ylim()) == (alone.get_xlim(), alone.get_ylim())
        assert axes.texts[-1].get_text() == f"Control: {level:.1%} ({where})"


def test_names_stay_text_whatever_the_users_settings():
    names = [r"$\frac{1}$ and $x^2$", "<b>&amp;</b>", "模型_a", "bell\a"]
    points = [Point(name, at, 0.2 * at) for at, name in enumerate(names)]
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        accuracy_against_cost(points[:2]).plot().savefig("own.svg")
        html = accuracy_against_cost(points).html()
        assert matplotlib.rcParams["text.usetex"]
    assert set(names[:2]) <= set(texts_in("own.svg"))
    assert "模型_a" in html and "<b>" not in html and "http" not in html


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


@pytest.mark.parametrize(("dollars", "unit"), [(0.5, charts.DOLLARS), (None, charts.TOKENS), (0, charts.TOKENS)])
def test_cost_is_in_tokens_when_dollars_would_mislead(dollars, unit):
    assert charts.costs_of([(Usage(1, 10, dollars=dollars), 2), (Usage(1, 30), 2)])[1] == unit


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
    tables = {"report.html", "table.csv", "table.md", "table.tex"}
    assert set(os.listdir("out")) == tables | {"chart.svg", "chart.png", "suspect_keys.csv"}
    assert {"one", "two"} <= set(texts_in("out/chart.svg"))
    unfinished = run("AA")
    unfinished.records[0].error = "Down"
    mp.compare(unfinished).write("out")
    assert set(os.listdir("out")) == tables and ">Unfinished<" in Path("out/report.html").read_text()
    for each in (unfinished, mp.compare(unfinished)):
        with pytest.raises(ValueError, match="finished"):
            each.plot()


def test_the_command_writes_a_chart_and_a_page(cli):
    cli("compare", OLD_RUN, "--out", "chart.svg", "--out", "chart.png", "--out", "page.html", connect=False)
    assert "Accuracy" in texts_in("chart.svg") and Path("chart.png").exists() and Path("page.html").exists()
