import csv
import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
import pytest

import medprompt_dspy as mp
from medprompt_dspy.runs.folder import RunFolder
from tests.evaluation.runs import OLD_RUN, run
from tests.evaluation.varied import CHEAP, STRONG, varied
from tests.simulated import bank, compiled, knows, medprompt, write_bank


def test_a_loaded_run_has_the_same_report_and_running_again_keeps_its_date(server):
    program = compiled(trainset=mp.load_questions(write_bank(Path("train.jsonl"), bank(24))))
    test = write_bank(Path("test.jsonl"), bank(20, 100))
    result = mp.evaluate(program, test, out="run", repeats=2, by="topic", progress=False)
    loaded = mp.Evaluation.load("run")
    assert loaded.report() == result.report() == Path("run/report.html").read_text(encoding="utf-8")
    assert (loaded.records, loaded.date, loaded.demos) == (result.records, result.date, result.demos)
    summary = json.loads(Path("run/summary.json").read_text())
    assert [summary[key] for key in ("kind", "data", "pool")] == ["evaluation", "test.jsonl", "train.jsonl"]
    assert summary["sample"]["repeats"] == 2 and summary["cost"]["total"]["calls"] == len(server.calls)
    Path("run/summary.json").write_text(json.dumps(summary | {"date": "2020-02-03T04:05:06+00:00"}))
    again = mp.evaluate(program, test, out="run", repeats=2, by="topic", progress=False)
    assert "3 February 2020, 04:05 UTC" in again.report() and mp.Evaluation.load("run").date == again.date


def test_a_first_format_folder_keeps_every_key_and_shows_what_it_has():
    def keys(value, path=""):
        items = value.items() if isinstance(value, dict) else ()
        return {path} | {key for name, item in items for key in keys(item, f"{path}.{name}")}

    result = mp.Evaluation.load(OLD_RUN)
    assert keys(json.loads((OLD_RUN / "summary.json").read_text())) <= keys(asdict(result.summary))
    assert result.date is None and "Not recorded" in result.report()
    assert {demo["id"] for record in result.records for demo in record.demos} <= result.demos.keys()
    assert result.cost_by_model == {"openai/gpt-4.1-mini": result.cost}


def test_an_ablation_loads_as_its_whole_program_and_its_total_is_what_was_paid(server):
    ablation = mp.ablate(medprompt(), bank(8, 100), trainset=bank(60), ks=[1], out="run", progress=False)
    ablation.write(RunFolder(Path("run")))
    assert mp.Evaluation.load("run").records == ablation.whole.records
    total = ablation.summary.cost.total
    assert (total.calls, total.dollars) == (len(server.calls), pytest.approx(ablation.spent.dollars))
    assert json.loads(Path("run/summary.json").read_text())["kind"] == "ablation"
    assert "+ shuffled vote" in [text.get_text() for text in ablation.plot().legends[0].texts]
    ablation.to_pandas().to_parquet("ablation.parquet")
    assert pd.read_parquet("ablation.parquet").equals(ablation.to_pandas())


def test_a_table_with_ballots_and_mixed_columns_goes_into_parquet():
    result = varied()
    result.to_pandas().to_parquet("mixed.parquet")
    table = pd.read_parquet("mixed.parquet").set_index("id")
    assert (table.year["open"], table.year["q0"], table.label["several"]) == ("new", "2020", '["A", "B"]')
    assert table.ballots["q0"][1]["model"] == "strong"
    plain = replace(result, records=result.records[5:]).to_pandas()
    plain.to_parquet("plain.parquet")
    assert plain.year.dtype == int and list(pd.read_parquet("plain.parquet").options[0]) == plain.options[0]


def test_soft_votes_are_put_in_bands_and_each_point_of_coverage_is_exact():
    records = varied(400).records[5:]
    summary = replace(varied(0), records=records).summary
    assert len(summary.by_tally) == 6 and sum(each.questions for each in summary.by_tally.values()) == 400
    assert summary.by_tally["margin 95% to 100%"].questions == sum(each.margin >= 0.95 for each in records)
    assert len(summary.coverage) == 50 and summary.coverage[-1].coverage == 1
    for point in summary.coverage:
        scores = [each.score for each in records if each.margin >= point.margin]
        assert (point.coverage, point.error) == pytest.approx((len(scores) / 400, 1 - sum(scores) / len(scores)))
    assert summary.asked_ballots == 40


def test_whole_tallies_keep_their_names_even_as_floats():
    result = run("AAA")
    for record, tally in zip(result.records, ([3.0, 2.0], [3.0], [3, 1]), strict=True):
        record.tally = tally
    assert list(result.summary.by_tally) == ["3-0", "3-1", "3-2"]


def test_cost_by_model():
    result = varied(2)
    assert result.cost_by_model == {"cheap": CHEAP + CHEAP, "strong": STRONG + STRONG}
    assert re.search(r"strong +2 +600 +0 +1,800 +\$0.008\n", str(result))


def test_a_run_writes_its_suspect_keys_only_if_it_has_any(server):
    server.model, questions = knows, bank(4)
    mp.evaluate(medprompt(k=0), questions, out="sound", progress=False)
    questions[2] = questions[2].copy(answer="decoy one 2")
    mp.evaluate(medprompt(k=0), questions, out="flawed", progress=False)
    with Path("flawed/suspect_keys.csv").open(encoding="utf-8-sig") as file:
        assert [row["question"] for row in csv.DictReader(file)] == [questions[2].question]
    assert not Path("sound/suspect_keys.csv").exists()
