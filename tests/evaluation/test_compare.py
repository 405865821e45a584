import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

import medprompt_dspy as mp
from medprompt_dspy.cli import main
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.runs.statistics import holm
from tests.conftest import ROOT
from tests.evaluation.runs import OLD_RUN, run
from tests.simulated import bank, compiled, medprompt

WEAK, STRONG, MIDDLING = "A" * 10 + "B" * 10, "A" * 18 + "B" * 2, "A" * 13 + "B" * 7
AWKWARD = "=1+1 | <b>x</b> *y* \\input{z} $5_a$ [1]\n\x1b[2J"


def table(*runs, **options):
    return mp.compare(*runs, **options).to_pandas().set_index("name")


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_run_is_paired_with_the_first_and_corrected_by_holm():
    weak, strong = run(WEAK, k=0, votes=1), run(STRONG)
    rows = table({"weak": weak, "strong": strong, "middling": run(MIDDLING, k=1, votes=3)})
    assert list(rows.method) == ["zero-shot", "Medprompt k=5, 5 votes", "Medprompt k=1, 3 votes"]
    assert list(rows.accuracy) == [0.5, 0.9, 0.65]
    assert (rows.low["strong"], rows.high["strong"]) == strong.interval
    assert rows.difference["strong"] == strong.compare(weak).difference == pytest.approx(0.4)
    assert list(rows.p_holm[1:]) == pytest.approx([2 * stats.binomtest(0, 8).pvalue, stats.binomtest(0, 3).pvalue])
    assert list(rows.dollars_per_question) == pytest.approx([0.01] * 3)
    assert pd.isna(rows.difference["weak"])


def test_the_method_tells_of_reasoning_where_the_settings_do():
    runs = [run(WEAK, k=k, votes=1, reasoning=reasoning) for k in (0, 3) for reasoning in (False, True)]
    methods = ["zero-shot", "zero-shot with reasoning", "Medprompt k=3, no reasoning", "Medprompt k=3"]
    assert list(table(runs).method) == methods


def test_holms_values_never_fall_and_stop_at_one():
    assert holm([0.04, 0.01, 0.03, 0.6, 0.7]) == pytest.approx([0.12, 0.05, 0.12, 1, 1])


def test_only_shared_questions_are_paired_and_the_table_says_so():
    comparison = mp.compare({"a": run(WEAK), "b": run("A" * 20, start=5)})
    assert (comparison.rows[1].paired, comparison.rows[1].difference.difference) == (15, pytest.approx(10 / 15))
    for text in (str(comparison), comparison.to_markdown(wide=True), comparison.to_latex(), comparison._repr_html_()):
        assert "Shares 15 of its 20 questions" in text


def test_samples_of_one_set_that_share_nothing_are_not_paired():
    comparison = mp.compare(run("AB", data_hash="same"), run("AA", start=9, data_hash="same"))
    assert comparison.rows[1].difference is None
    assert "Shares 0 of" in str(comparison)


def test_sets_that_merely_overlap_or_share_a_name_stay_apart():
    rows = table({"a": run(WEAK), "b": run(STRONG, start=15)})
    assert list(rows.data) == ["bank.csv", "bank.csv (2)"]
    assert list(rows.baseline) == ["a", "b"]


def test_a_question_with_two_keys_and_a_changed_metric_are_told_of():
    mended = run(WEAK, data="mended.csv", metric="lenient")
    mended.records[-1].label, mended.records[-1].score = "B", 1.0
    row = table({"old": run(WEAK), "mended": mended}).loc["mended"]
    assert (row.paired, row.key_conflicts, row.difference) == (19, 1, 0)
    assert "keys differ" in row.notes
    assert "another metric" in row.notes


def test_groups_known_to_either_run_widen_the_difference():
    grouped = run(STRONG)
    for place, record in enumerate(grouped.records):
        record.group = str(place // 10)
    assert table(run(WEAK), run(STRONG)).p_value.iloc[1] < 0.01
    assert table(run(WEAK), grouped).p_value.iloc[1] == table(grouped, run(WEAK)).p_value.iloc[1] > 0.5


def test_a_run_with_errors_has_no_accuracy_and_no_difference():
    broken = run(STRONG, model="other")
    broken.records[-1].error = "Timeout"
    for comparison in (mp.compare(run(WEAK), broken), mp.compare(broken, run(WEAK))):
        assert comparison.to_pandas().difference.isna().all()
        assert comparison.to_pandas().accuracy.dropna().tolist() == [0.5]
        assert comparison.to_pandas(wide=True)["other"].isna().all(axis=None)
        for text in (str(comparison), comparison.to_text(wide=True), comparison.to_latex(wide=True)):
            assert "Unfinished" in text
            assert "90.0" not in text


@pytest.fixture
def grid():
    return {
        f"{data}/{model}/{method}": run(answers, start=start, data=data, model=model, k=k, votes=votes)
        for data, start in (("x", 0), ("y", 100))
        for model in ("m", "n")
        for method, answers, k, votes in (("medprompt", STRONG, 5, 5), ("zero-shot", WEAK, 0, 1))
    }


def test_a_baseline_is_picked_by_result_name_or_method(grid):
    assert set(table(grid).baseline) == {"x/m/medprompt", "y/m/medprompt"}
    assert set(table(grid, baseline=grid["x/n/zero-shot"]).baseline) == {"x/n/zero-shot", "y/m/medprompt"}
    assert set(table(grid, baseline="n/zero-shot").baseline) == {"x/n/zero-shot", "y/n/zero-shot"}
    for name, baseline in table(grid, baseline="zero-shot").baseline.items():
        assert baseline == name.replace("medprompt", "zero-shot")
    with pytest.raises(ValueError, match="could be 'x/m/medprompt' or 'x/m/zero-shot'"):
        mp.compare(grid, baseline="m")
    with pytest.raises(ValueError, match="'best' is none of the runs"):
        mp.compare(grid, baseline="best")


def test_the_wide_table_has_sets_down_and_gives_every_run_a_cell(grid):
    comparison = mp.compare(grid)
    wide = comparison.to_pandas(wide=True)
    assert list(wide.index) == ["x", "y"]
    assert wide["n", "zero-shot"].tolist() == [0.5, 0.5]
    assert re.search(r"\\multicolumn\{2\}\S+\{\\raggedright m\}", comparison.to_latex(wide=True))
    twins = mp.compare(run(WEAK), run(STRONG), run(MIDDLING, options={"temperature": 1})).to_pandas(wide=True)
    assert twins.iloc[0].tolist() == [0.5, 0.9, 0.65]
    assert twins.columns[2][0] == "m (temperature=1)"


def test_a_narrow_terminal_gets_lines_that_fit(grid, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for wide in (False, True):
        _headline, *tables, _notes = mp.compare(grid).to_text(wide=wide).split("\n\n")
        assert max(len(line) for table in tables for line in table.splitlines()) <= 80


def test_names_stay_text_in_every_format():
    comparison = mp.compare({"a": run(STRONG), AWKWARD: run(WEAK, model=AWKWARD)})
    comparison.save("new/table.csv")
    row = read_csv("new/table.csv")[1]
    assert (row["name"][:2], row["difference"]) == ("'=", "-0.4")
    comparison.save("wide.csv", wide=True)
    assert list(read_csv("wide.csv")[0])[2].startswith("'=")
    for wide in (False, True):
        assert r"\| \<b\>x\</b\> \*y\* \\input{z} \$5\_a\$ \[1\]" in comparison.to_markdown(wide=wide)
        assert r"\textbackslash{}input\{z\} \$5\_a\$ {[}1{]}" in comparison.to_latex(wide=wide).replace(
            r"\allowbreak{}", ""
        )
        assert "\x1b" not in comparison.to_text(wide=wide)
    assert "<b>" not in comparison._repr_html_()


def test_bad_arguments_name_the_cause():
    Path("empty").mkdir()
    for given, error, message in [
        ((), ValueError, "at least one run"),
        ((3,), TypeError, "not int"),
        (("missing",), RunFolderError, "missing doesn't exist"),
        (("empty",), RunFolderError, "no run in empty"),
        ((OLD_RUN / "summary.json",), RunFolderError, "is a file"),
    ]:
        with pytest.raises(error, match=message):
            mp.compare(*given)
    with pytest.raises(ValueError, match=r"\.csv, \.md, \.tex or \.html"):
        mp.compare(run(WEAK)).save("table.xlsx")


def test_an_old_folder_is_read_once_however_often_it_is_named():
    (row,) = mp.compare(OLD_RUN, [OLD_RUN.parent]).rows
    assert (row.model, row.method, row.estimate.questions) == ("openai/gpt-4.1-mini", "Medprompt k=2, 5 votes", 3)


def test_an_ablation_is_compared_with_its_zero_shot_run(server):
    ablation = mp.ablate(
        medprompt(k=2, votes=3), bank(4, 100), trainset=bank(8), ks=[], votes=[], out="ablation", progress=False
    )
    for source in ("ablation", ablation):
        rows = table(source)
        assert set(rows.baseline) == {"zero-shot"}
        assert rows.accuracy.to_dict() == {name: each.accuracy for name, each in ablation.results.items()}
        assert rows.method["2-random"].startswith("Medprompt k=2 random")
        assert rows.model["nearest-label"] == "no model"


def test_the_command_tabulates_a_grid_and_tells_of_an_unfinished_run(server):
    for name, start in (("x", 100), ("y", 200)):
        questions = bank(6, start)
        questions[0].answer = "B" if questions[0].answer == "A" else "A"
        mp.evaluate(compiled(), questions, out=f"grid/{name}/m/medprompt", progress=False)
        mp.evaluate(medprompt(k=0, votes=1), questions, out=f"grid/{name}/m/zero-shot", progress=False)
    line = ["compare", "grid", "--out", "t.csv", "--out", "t.md", "--out", "t.tex", "--suspects", "s.csv"]
    finished = CliRunner().invoke(main, line)
    assert finished.exit_code == 0, finished.output
    assert [row["baseline"] for row in read_csv("t.csv")] == ["x/m/zero-shot"] * 2 + ["y/m/zero-shot"] * 2
    assert "x/m/medprompt" in Path("t.md").read_text()
    assert r"\toprule" in Path("t.tex").read_text()
    assert any(row["answer_text"].endswith(("true sign 100", "true sign 200")) for row in read_csv("s.csv"))

    shutil.copytree("grid/x/m/medprompt", "grid/x/m/stopped", ignore=shutil.ignore_patterns("summary.json"))
    for arguments, status, message in [
        (["grid", "--wide"], 1, "Left out x/m/stopped"),
        (["grid/x/m/stopped"], 1, "is unfinished"),
        (["grid/y", "--baseline", "grid/y/m/medprompt"], 0, "baseline"),
        (["grid", "--out", "t.doc"], 2, "must name a table"),
        (["grid", "--out", "t.csv", "--suspects", "t.csv"], 2, "same file"),
    ]:
        finished = CliRunner().invoke(main, ["compare", *arguments])
        assert (finished.exit_code, message in finished.output) == (status, True), finished.output


def test_the_commands_module_imports_no_heavy_library():
    code = "import sys, medprompt_dspy.cli.compare; assert not {'dspy', 'pandas', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_two_results_are_not_paired_across_errors_or_keys():
    unfinished, rekeyed = run(WEAK), run(WEAK)
    unfinished.records[0].error, rekeyed.records[0].label = "The server failed.", "D"
    for other, cause in ((unfinished, "Unfinished"), (rekeyed, "1 differ")):
        with pytest.raises(ValueError, match=cause):
            run(STRONG).compare(other)
