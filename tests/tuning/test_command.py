"""`medprompt tune`."""

from pathlib import Path

import pytest

from tests.simulated import bank, write_bank
from tests.tuning.clinic import STRONG, needs_demos


@pytest.fixture
def banks(server):
    server.model = needs_demos
    for name, examples in {"train": bank(16), "val": bank(12, 100), "test": bank(4, 500)}.items():
        write_bank(Path(f"{name}.jsonl"), examples)


def test_it_estimates_stops_at_the_budget_resumes_and_saves_a_program_that_eval_runs(cli, server, banks):
    line = ("tune", "val.jsonl", "--train", "train.jsonl", "--model", STRONG, "--k", 1, "--votes", 1)
    assert "8 voters on 12 validation questions" in cli(*line, "--dry-run").stdout
    assert not server.calls and not server.embedded
    cli(*line, "--out", "tuned", "--max-cost", 0.005, "--price", "openai/words=0,0", status=3)
    said = cli(*line, "--out", "tuned").stdout
    assert "Use one call to openai/gpt-4.1-mini (1 demo, no reasoning)" in said and Path("tuned/report.html").exists()
    assert len({(call.body["model"], call.prompt) for call in server.calls}) == len(server.calls)
    server.reset()
    assert "Spent just now: no calls" in cli(*line, "--out", "one.json").stdout and Path("one.html").exists()
    scored = cli("eval", "test.jsonl", "--program", "one.json", "--model", STRONG, "--out", "run").stdout
    assert "100.0%" in scored and len(server.calls) == 4


def test_it_asks_where_the_demos_come_from(cli, server, banks):
    assert "--k 0" in cli("tune", "val.jsonl", "--out", "tuned", status=2).stderr and not server.calls
