"""Several models, methods and test sets in one folder, from Python and from the command."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from tests.calls.batch_server import BatchServer
from tests.conftest import KEY, lm_at
from tests.simulated import bank, knows, medprompt, words, write_bank

MINI, NANO = "openai/gpt-4.1-mini", "openai/gpt-4.1-nano"


@pytest.fixture(autouse=True)
def files(isolated):
    for name, count, start in (("train", 12, 0), ("one", 4, 100), ("two", 4, 200)):
        write_bank(Path(f"{name}.jsonl"), bank(count, start))


def grid(server, tests=("one.jsonl", "two.jsonl"), models=(MINI, NANO), program=None, **settings):
    lms = [lm_at(server, each) if isinstance(each, str) else each for each in models]
    settings = {"trainset": "train.jsonl", "out": "grid", "progress": False, **settings}
    return mp.evaluate_grid(program or medprompt(), list(tests), models=lms, **settings)


def folders(out="grid"):
    return sorted(file.parent.relative_to(out).as_posix() for file in Path(out).rglob("summary.json"))


def test_each_model_writes_its_demos_and_is_paired_with_its_own_zero_shot(server):
    server.model = lambda call: knows(call).replace("The sign", call.body["model"])
    table = grid(server, zero_shot=True)
    assert len(table.rows) == 8 and "two/gpt-4.1-nano/medprompt" in folders()
    assert all(row.baseline == f"{row.name.rpartition('/')[0]}/zero-shot" for row in table.rows)
    assert [row.method == "zero-shot" for row in table.rows] == [True, False] * 4
    assert not any("nano fits" in call.prompt for call in server.calls if "mini" in call.body["model"])
    assert sum("step by step" not in call.system and len(call.turns) == 1 for call in server.calls) == 16
    assert all(Path("grid", name).exists() for name in ("report.html", "table.csv", "table.tex", "chart.svg"))
    server.reset()
    assert len(grid(server, zero_shot=True).rows) == 8 and not server.calls
    grid(server, ["one.jsonl"], [MINI], medprompt(votes=3))
    assert "one/gpt-4.1-mini/medprompt-k5-3-votes" in folders()


def test_a_single_run_is_never_moved_and_a_grid_beside_it_pays_for_nothing_twice(cli, server):
    cli("eval", "one.jsonl", "--train", "train.jsonl", "--out", "single")
    server.reset()
    refused = cli("eval", "one.jsonl", "--train", "train.jsonl", "--out", "single", "--model", NANO, status=1)
    assert "holds a single run" in refused.stderr and folders("single") == ["."]
    line = ("--train", "train.jsonl", "--out", "grid")
    finished = cli("eval", "one.jsonl", *line, "--model", NANO)
    assert {call.body["model"] for call in server.calls} == {"gpt-4.1-nano"}
    assert "Difference in points" in finished.stdout
    assert finished.stderr.count("  0%|          | 0/8 [00:00<?, ?q/s]") == 1
    cli("eval", "two.jsonl", *line)
    assert folders() == [f"{each}/medprompt" for each in ("one/gpt-4.1-mini", "one/gpt-4.1-nano", "two/gpt-4.1-mini")]
    with Path("grid/table.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 3


def test_trying_a_model_first_costs_no_extra_call(server):
    grid(server, tests=["one.jsonl"])
    assert max(Counter((call.body["model"], call.prompt) for call in server.calls).values()) == 1


def test_folder_names_are_safe_distinct_and_kept(server):
    Path("other").mkdir()
    write_bank(Path("other/ONE.jsonl"), bank(2, 300))
    warm, odd = lm_at(server, MINI, temperature=1), lm_at(server, "hosted_vllm/a/..")
    plain = {"program": medprompt(k=0, votes=1, reasoning=False), "trainset": None}
    grid(server, ["one.jsonl", "other/ONE.jsonl"], [MINI, warm, odd], zero_shot=True, **plain)
    models = ("gpt-4.1-mini", "gpt-4.1-mini-2", "run")
    assert set(folders()) == {f"{data}/{model}/zero-shot" for data in ("one", "ONE-2") for model in models}
    server.reset()
    assert len(grid(server, ["other/ONE.jsonl"], [warm], **plain).rows) == 6 and not server.calls


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tests": ["one.jsonl", "missing.csv"]}, "neither a file"),
        ({"tests": ["one.jsonl", "samples"], "by": "topic"}, "no column 'topic'"),
        ({"models": [MINI, "hosted_vllm/mine"], "max_cost": 1}, "costs isn't known"),
        ({"models": [MINI, "hosted_vllm/mine"], "batch": True}, "need an openai/ model"),
        ({"trainset": None}, "where the demos come from"),
        ({"out": "."}, "aren't from a run"),
    ],
)
def test_a_fault_anywhere_is_found_before_any_call(server, disk_cache, settings, cause):
    models = [lm_at(server, name, cache=True) for name in settings.get("models", [MINI])]
    with pytest.raises(Exception, match=cause):
        grid(server, **settings | {"models": models})
    assert not server.calls


def test_other_settings_in_a_later_cell_are_found_before_any_call(server):
    grid(server, models=[NANO])
    mp.evaluate(medprompt(k=0), "one.jsonl", out="single", progress=False)
    server.reset()
    with pytest.raises(mp.RunFolderError, match="limit"):
        grid(server, limit=2)
    with pytest.raises(mp.RunFolderError, match="holds a single run"):
        grid(server, out="single")
    assert not server.calls and folders("single") == ["."]


def test_one_budget_covers_the_grid_and_finished_runs_are_tabled(server):
    whole = grid(server, out="whole").to_pandas()
    needed = whole.dollars.sum() + whole.compile_dollars.sum()
    with pytest.raises(mp.BudgetExceededError) as stopped:
        grid(server, max_cost=0.7 * needed)
    assert "report.html" in stopped.value.__notes__[-1] and 0 < len(folders()) < 4
    assert grid(server).to_pandas().accuracy.tolist() == whole.accuracy.tolist()


def test_a_misspelt_model_stops_the_grid_at_once_and_leaves_no_folder(cli, server):
    def strict(call):
        if call.body["model"] == "gpt-typo":
            raise Fault(404, "The model does not exist", "model_not_found")
        return knows(call)

    server.model = strict
    stderr = cli("eval", "one.jsonl", "--k", 0, "--model", "openai/gpt-typo", "--out", "grid", status=1).stderr
    assert "openai/gpt-typo on one.jsonl" in stderr.splitlines()[-1]
    assert {call.body["model"] for call in server.calls} == {"gpt-typo"} and not list(Path("grid").glob("[!.]*"))


def test_a_question_that_fails_is_named_and_the_rest_finish(cli, server):
    def fails_on_one(call):
        if "c100 " in call.turns[-1]:
            raise Fault(400, "Unlucky")
        return knows(call)

    server.model = fails_on_one
    finished = cli("eval", "one.jsonl", "two.jsonl", "--k", 0, "--out", "grid", status=1)
    assert "Unfinished" in finished.stdout and "100.0" in finished.stdout
    assert "grid/one/gpt-4.1-mini" in finished.stderr.splitlines()[-1] and "Unlucky" in finished.stderr


def test_a_dry_run_sums_the_grid(cli, server):
    line = ("eval", "one.jsonl", "two.jsonl", "--k", 0, "--model", NANO, "--zero-shot", "--dry-run", "--no-stop-early")
    printed = cli(*line).stdout
    assert printed.count(": 20 calls") == printed.count("zero-shot: 4 calls") == 4 and "expected:  96 calls" in printed
    assert not server.calls


def test_benchmarks_get_their_own_pools(server):
    for split, start in (("dev", 0), ("val", 10), ("test", 100)):
        Path(split).mkdir()
        for shift, subject in ((0, "anatomy"), (1000, "philosophy")):
            with Path(f"{split}/{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([e.question, *e.options, e.answer] for e in bank(4, start + shift))
    table = grid(server, ["anatomy", "philosophy"], [MINI], trainset=None, data_dir=".")
    assert [row.result.pool for row in table.rows] == ["mmlu_anatomy (train)", "mmlu_philosophy (train)"]


def test_a_batch_grid_shares_its_rounds_among_sets_and_methods(disk_cache):
    with BatchServer(knows, words) as server:
        table = grid(server, models=[lm_at(server, cache=True)], zero_shot=True, batch=True)
    # One round writes the demos, and one casts the ballots, which all agree.
    assert len(server.batches) == 2 and table.to_pandas().accuracy.tolist() == [1] * 4


def test_a_panel_is_one_column_beside_each_model_alone(cli):
    cli("eval", "one.jsonl", "--k", 0, "--model", NANO, "--panel", "--zero-shot", "--out", "grid")
    assert [Path(each).parent.name for each in folders()] == [
        "gpt-4.1-mini+gpt-4.1-nano",
        "gpt-4.1-mini",
        "gpt-4.1-nano",
    ]


def test_a_shared_option_goes_to_the_models_that_take_it(cli, server):
    models = ("--model", "openai/gpt-6-luna", "--model", "openai/gpt-6-luna,effort=high")
    line = ("eval", "one.jsonl", "--k", 0, "--votes", 1, *models, "--effort", "low", "--out", "grid")
    assert f"--effort doesn't apply to {MINI}" in cli(*line).stderr
    efforts = {(call.body["model"], call.body.get("reasoning_effort")) for call in server.calls}
    assert efforts == {("gpt-4.1-mini", None), ("gpt-6-luna", "low"), ("gpt-6-luna", "high")}
    assert not any(KEY in json.dumps(json.loads(file.read_text())) for file in Path("grid").rglob("*.json"))


def test_a_corrected_file_is_not_set_beside_its_old_runs(server):
    grid(server, ["one.jsonl"], [MINI], zero_shot=True)
    first, *rest = bank(4, 100)
    write_bank(Path("one.jsonl"), [first.copy(answer="A" if first.answer != "A" else "B"), *rest])
    with pytest.raises(mp.RunFolderError, match="another version of one"):
        grid(server, ["one.jsonl"], [MINI], zero_shot=True)
    write_bank(Path("one.jsonl"), bank(4, 300))
    assert len(grid(server, ["one.jsonl"], [MINI]).rows) == 3


def test_a_table_tells_of_copies_and_unanswered_questions(server):
    server.model = lambda call: knows(call) if "step by step" in call.system else "Pass."
    notes = " ".join(grid(server, ["train.jsonl"], [MINI], zero_shot=True).notes)
    assert "12 of 12 questions got no readable answer" in notes and "12 of 12 questions have a near-copy" in notes


def test_a_panel_is_compared_with_the_best_of_its_models(server):
    server.model = lambda call: knows(call) if "nano" in call.body["model"] else call.formatted("A", "A guess.")
    panel = medprompt(k=0, models=[lm_at(server, MINI), lm_at(server, NANO)])
    table = grid(server, ["one.jsonl"], [], panel, zero_shot=True, trainset=None)
    assert [row.baseline for row in table.rows if " + " in row.model] == ["one/gpt-4.1-nano/zero-shot"]
    assert [*mp.ablate(panel, "one.jsonl", progress=False).shapley][-1] == "vote of all models"


def test_no_command_overwrites_what_it_was_not_asked_to(cli, server):
    Path("bank.json").write_text(json.dumps([dict(each.items()) for each in bank(12)]))
    Path("notes.html").write_text("Mine.")
    before = Path("bank.json").read_text()
    for line in (
        ["compile", "bank.json", "--out", "bank.json"],
        ["compile", "train.jsonl", "--out", "bank.json"],
        ["tune", "bank.json", "--k", 0, "--out", "bank.json"],
        ["tune", "bank.json", "--k", 0, "--out", "notes.json"],
    ):
        assert re.search("would overwrite|won't be replaced", cli(*line, status=2).stderr)
    assert (Path("bank.json").read_text(), Path("notes.html").read_text(), server.calls) == (before, "Mine.", [])


def test_a_price_for_no_model_is_refused(cli):
    assert "--price names mini" in cli("eval", "one.jsonl", "--k", 0, "--price", "mini=1,1", status=2).stderr
