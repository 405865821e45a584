"""What every result's view must get right, whatever the medium."""

import csv
import io
import re
import shutil
import subprocess
from base64 import b64decode, b64encode
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import medprompt_dspy as mp
from evals.loopback import Fault
from medprompt_dspy.cli import main
from medprompt_dspy.report.pictures import Gallery
from medprompt_dspy.report.view import gain_cell
from medprompt_dspy.runs.names import method_of
from medprompt_dspy.runs.statistics import paired
from tests.evaluation.runs import OLD_RUN, large_grid, run, stored
from tests.simulated import bank, biased, medprompt, write_bank
from tests.tuning.clinic import erratic, models_at, tune

WEAK, STRONG = "A" * 9 + "B" * 21, "A" * 23 + "B" * 7


def saved_from(page):
    return {name: b64decode(data) for name, data in re.findall(r'download="(.+?)" href="data:.+?;base64,(.*?)"', page)}


def assert_the_page_saves_what_lies_in_its_folder(folder):
    page = Path(folder, "report.html").read_text(encoding="utf-8")
    saved = saved_from(page)
    assert len(saved) == page.count("<figure") + page.count('<div class="table"') and "chart.svg" in saved
    assert saved == {name: Path(folder, name).read_bytes() for name in saved}
    assert all(Path(folder, name).exists() for name in ("chart.png", "table.csv", "table.md", "table.tex"))


def test_an_ablation_opens_with_what_helped_and_links_to_its_runs(server):
    test = write_bank(Path("test.jsonl"), bank(50, 100))
    ablation = mp.ablate(medprompt(k=0), test, limit=40, votes=[3], out="a", progress=False)
    whole, _gain, helped, _others, value = ablation.view().headline
    assert "a random sample of 40 questions" in whole
    assert helped == f"Shuffled vote helped: {ablation.shapley['shuffled vote']}."
    runs = sorted(ablation.results.values(), key=lambda result: result.cost.dollars)
    top = max(runs, key=lambda result: result.accuracy)
    cheapest = next(result for result in runs if top.compare(result).p_value >= 0.05)
    assert cheapest not in (runs[0], top) and value.startswith(f"The best value is {method_of(cheapest.settings)}:")
    assert_the_page_saves_what_lies_in_its_folder("a")
    links = set(re.findall(r'<a href="(.+?)"', Path("a/report.html").read_text(encoding="utf-8")))
    assert links == {f"{name}/report.html" for name in ablation.results}
    with open("a/table.csv", encoding="utf-8-sig") as file:
        accuracies = [float(row["Accuracy (95% interval)"]) for row in csv.DictReader(file)]
    assert sorted(accuracies) == sorted(result.accuracy for result in ablation.results.values())


def test_an_unfinished_ablation_counts_each_failed_question_once(server):
    def fails_on_one(call):
        if "Case c101 " in call.question:
            raise Fault(500, "Down")
        return biased(call)

    server.model = fails_on_one
    ablation = mp.ablate(medprompt(k=0, votes=3), bank(8, 100), votes=[], out="a", progress=False)
    assert ablation.errors == ablation.summary.errors == 1 < len(ablation.results)
    assert "1 error among 8 questions" in str(ablation) and "%" not in str(ablation)
    assert "Shapley" not in ablation.report()


def test_a_tuning_says_what_paying_more_would_buy(server):
    valset = write_bank(Path("val.jsonl"), bank(130, 100))
    program = medprompt(k=0, votes=3, reasoning=False)
    tuning = tune(program, valset, limit=120, models=models_at(server, erratic), tolerance=0.3, out="t").tuning
    best = max(tuning.upgrades, key=lambda upgrade: upgrade.accuracy.value)
    assert best.plan.cost > tuning.plan.cost and best.accuracy.questions == tuning.accuracy.questions
    assert best.gain.difference == pytest.approx(best.accuracy.value - tuning.accuracy.value) and best.gain.low > 0
    assert f"would buy {best.gain}, which is a significant gain." in str(tuning)
    assert "val.jsonl" in tuning.report() and "A random sample of 120 questions" in tuning.report()
    assert_the_page_saves_what_lies_in_its_folder("t")
    older = {key: value for key, value in tuning.dump().items() if key not in ("upgrades", "data", "sample_seed")}
    assert "Tune again" in mp.Tuning.load(older).report()


def test_a_run_is_named_by_what_sets_it_apart():
    for folder, model, effort in (("r1", "r1", "low"), ("r1-2", "r1", "high"), ("other", "other", "none")):
        answers = STRONG if effort == "high" else WEAK
        stored(run(answers, model=model, options={"reasoning_effort": effort, "top_p": 1}), f"grid/bank/{folder}/m")
    comparison = mp.compare("grid", baseline="other")
    assert [row.label for row in comparison.rows] == ["other (effort=none)", "r1 (effort=low)", "r1 (effort=high)"]
    assert str(comparison).startswith("On bank.csv, r1 (effort=high) scores highest: 76.7%. That is +46.7 points")
    assert "other (effort=none, top_p=1)" in comparison.report()


def test_one_name_on_two_servers_is_two_models():
    runs = []
    for server, answers in (("a:80#1", WEAK), ("a:80#2", STRONG), ("b:80#3", WEAK)):
        for k, votes in ((0, 1), (5, 5)):
            runs.append(run(answers, k=k, votes=votes))
            runs[-1].settings["models"][0]["server"] = server
    table = mp.compare(runs, baseline="zero-shot").to_pandas()
    assert list(table.model.unique()) == ["m (at a:80#1)", "m (at a:80#2)", "m (at b:80)"]
    assert list(table.difference.dropna()) == [0, 0, 0]


def test_a_verdict_agrees_with_the_interval_as_it_is_shown():
    for gained in range(26):
        for lost in range(26):
            cell = gain_cell(paired([1] * gained + [-1] * lost + [0] * (100 - gained - lost), range(100)), "it")
            low, high = map(float, cell.detail.partition(",")[0].split(" to "))
            assert ("not significant" in cell.aside) == (low <= 0 <= high), cell
    alone = paired([1] * 6 + [0] * 94, range(100))
    assert alone.low > 0 and "significant alone, but not" in gain_cell(alone, "it", corrected=0.2).aside


@pytest.mark.parametrize(("price", "unit"), [(0.01, "Cost of 1,000 questions"), (None, "Tokens a question")])
def test_cost_has_one_unit_on_a_page(price, unit):
    second = run(STRONG, model="n")
    second.records[0].usage = replace(second.records[0].usage, dollars=price)
    comparison = mp.compare(run(WEAK), second)
    assert unit in str(comparison) and comparison.plot().axes[0].get_xlabel() == unit
    assert set(re.findall(r"\$[\d.]+", str(comparison))) == ({"$10.00"} if price else set())


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
@pytest.mark.parametrize("wide", [False, True])
def test_the_latex_fits_an_ordinary_article(wide):
    comparison = large_grid()
    comparison.save("table.tex", wide=wide)
    Path("a.tex").write_text(r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}")
    log = subprocess.run(["pdflatex", "-interaction=nonstopmode", "a"], capture_output=True, text=True, check=True)
    assert "Overfull" not in log.stdout
    text = subprocess.run(["pdftotext", "a.pdf", "-"], capture_output=True, text=True, check=True).stdout
    assert sorted(re.findall(r"\d+\.\d%", text)) == sorted(f"{row.result.accuracy:.1%}" for row in comparison.rows)


def test_the_terminal_says_where_the_suspects_are_listed():
    result = stored(run("AAB"), "run")
    assert f"1 of 3 keys is suspect. The list is in {Path('run/suspect_keys.csv')}" in str(result)
    assert f"The list is in {Path('run/suspect_keys.csv')}" in str(mp.Evaluation.load("run"))
    Path("run/suspect_keys.csv").write_text("my notes")
    with pytest.warns(UserWarning, match="is yours or was edited"):
        again = stored(run("ABB"), "run")
    assert "suspect_keys.new.csv" in str(again) and Path("run/suspect_keys.csv").read_text() == "my notes"


ENDS = ("csv", "md", "tex", "html", "svg", "png", "pdf")
OUTPUTS = [("--suspects", "s.csv"), *(("--out", f"o.{end}") for end in ENDS)]


def compare(*options):
    return CliRunner().invoke(main, ["compare", str(OLD_RUN), *options])


@pytest.mark.parametrize(("option", "name"), OUTPUTS)
def test_a_named_file_replaces_only_an_earlier_output_of_its_kind(option, name):
    Path(name).write_text("question,answer\nWhy?,A\n")
    refused = compare("--out", "first.md", option, name)
    assert refused.exit_code == 1 and "won't be replaced" in refused.output
    assert Path(name).read_text() == "question,answer\nWhy?,A\n" and not Path("first.md").exists()
    Path(name).unlink()
    assert [compare(option, name, *more).exit_code for more in ([], ["--wide"], [])] == [0, 0, 0]


def test_a_table_and_a_list_of_suspects_do_not_replace_each_other():
    assert compare("--out", "t.csv", "--suspects", "s.csv").exit_code == 0
    assert compare("--out", "s.csv").exit_code == compare("--suspects", "t.csv").exit_code == 1


def address_of(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def test_pictures_share_a_fixed_room(monkeypatch):
    monkeypatch.setattr("medprompt_dspy.report.pictures._ALL_PICTURES", 100_000)
    rng = np.random.default_rng(0)
    noise = [address_of(rng.integers(0, 256, (300, 300, 3), dtype=np.uint8)) for _ in range(4)]
    deep_grey = address_of(rng.integers(30_000, 35_000, (300, 300), dtype=np.uint16))
    addresses = [*noise, deep_grey, noise[0], noise[0][:50_000]]
    gallery = Gallery(addresses)
    assert gallery.add(addresses) == [0, 1, 2, 3, 4, 0, 5]
    *shown, damaged = (picture["source"] for picture in gallery.pictures)
    assert damaged is None and sum(map(len, shown)) <= 100_000
    for source in shown:
        picture = Image.open(io.BytesIO(b64decode(source.partition(",")[2])))
        assert picture.width >= 100 and np.mean(picture) == pytest.approx(127, abs=4)
