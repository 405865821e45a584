import csv
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import medprompt_dspy as mp
from evals.loopback import Fault
from medprompt_dspy.cli import main
from tests.calls.test_gateway import HOPELESS, always, flaky
from tests.conftest import KEY
from tests.simulated import bank, biased, knows, outcomes, write_bank


@pytest.fixture(autouse=True)
def files(isolated):
    write_bank(Path("train.jsonl"), bank(40))
    write_bank(Path("test.jsonl"), bank(15, 100))


def test_compile_then_ask(cli, server):
    server.model = knows
    assert "40 kept" in cli("compile", "train.jsonl", "--out", "exam.json", "-k", 3, "--cache-dir", "kept").stderr
    ask = ("ask", "Which?", "-o", "decoy", "-o", "true one", "--program", "exam.json", "--cache-dir", "kept")
    assert "Answer: B. true one" in cli(*ask).stdout
    answer = json.loads(cli(*ask, "--json").stdout)
    assert (answer["answer"], answer["votes"], len(answer["demos"]), len(server.calls)) == ("B", {"B": 3}, 3, 43)
    assert not Path("cache").exists() and Path("kept/dspy/medprompt/embeddings").is_dir()
    assert not any(KEY.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_bulk_answers_are_safe_in_a_spreadsheet_and_a_terminal(cli, server):
    server.model = lambda call: call.formatted("A", "=cmd|calc\x1b[2J")
    Path("new.csv").write_text("question,a,b,@note\n=1+1,-x,+y,ok;=2\n")
    cli("ask", "--file", "new.csv", "--k", 0, "--votes", 1, "--out", "answers.csv")
    with Path("answers.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["question"], row["answer"], row["choice"], row["'@note"]) == ("'=1+1", "A", "'-x", "ok;'=2")
    assert row["reasoning"].startswith("'=")
    assert "\\x1b[2J" in cli("ask", "--file", "new.csv", "--k", 0).stdout


def test_eval_compiles_only_what_it_needs_and_exits_non_zero_on_errors(cli, server):
    def fails_on_one(call):
        if "c100 " in call.turns[-1]:
            raise Fault(500)
        return knows(call)

    write_bank(Path("train.jsonl"), bank(300, 1000))
    line = ("eval", "test.jsonl", "--train", "train.jsonl", "--out", "run", "--by", "topic")
    server.model = fails_on_one
    assert "Unfinished: 1 error among" in cli(*line, status=1).stdout
    server.model = knows
    assert "\n  heart " in cli(*line).stdout.partition("Accuracy by topic")[2]
    result = mp.Evaluation.load("run")
    assert (result.accuracy, result.questions) == (1, 15) and result.compile_cost.calls <= 75


def test_ablate_and_leave_one_out(cli):
    printed = cli(
        "ablate", "train.jsonl", "--leave-one-out", "--group", "topic", "--limit", 5, "--sweep-k", "2", "--out", "run"
    ).stdout
    _title, heading, first, *_ = printed.partition("other demos and votes")[2].splitlines()
    assert "+ shuffled vote" in printed and "3 votes" in heading and first.startswith("  2 demos ")


@pytest.mark.parametrize(
    "line",
    [
        ("compile", "train.jsonl", "--out", "a.json"),
        ("eval", "test.jsonl", "--train", "train.jsonl"),
        ("ablate", "test.jsonl", "--train", "train.jsonl"),
    ],
)
def test_a_dry_run_calls_nothing(cli, server, line):
    assert "$" in cli(*line, "--dry-run").stdout
    assert not server.calls and not server.embedded


def test_max_cost_has_its_own_exit_status(cli):
    cap = ("--max-cost", 0.001, "--price", "openai/words=0,0")
    assert "budget" in cli("compile", "train.jsonl", "--out", "a.json", *cap, status=3).stderr


@pytest.mark.parametrize("fault", [fault for fault, _ in HOPELESS])
def test_a_hopeless_error_is_one_line_without_the_key(cli, server, fault):
    server.model = always(fault)
    stderr = cli("eval", "test.jsonl", "--train", "train.jsonl", "--out", "run", status=1).stderr
    assert stderr.splitlines()[-1].startswith("Error: ") and "Traceback" not in stderr and KEY not in stderr
    assert len(server.calls) <= 8
    server.model = knows
    cli("eval", "test.jsonl", "--k", 0, "--out", "run")


def test_faults_change_no_answer(cli, server):
    line = (
        "eval",
        "test.jsonl",
        "--train",
        "train.jsonl",
        "--lm-option",
        "timeout=1",
        "--lm-option",
        "cache=false",
        "--threads",
        32,
    )
    cli(*line, "--out", "clean")
    server.model = flaky(biased)
    cli(*line, "--out", "faulty")
    assert sorted(outcomes(mp.Evaluation.load("faulty"))) == sorted(outcomes(mp.Evaluation.load("clean")))


@pytest.mark.parametrize(
    ("line", "after", "how"),
    [
        (("compile", "train.jsonl"), 20, signal.SIGKILL),
        (("compile", "train.jsonl"), 10, signal.SIGINT),
        (("eval", "test.jsonl", "--train", "train.jsonl"), 15, signal.SIGINT),
        (("eval", "test.jsonl", "--train", "train.jsonl"), 70, signal.SIGKILL),
    ],
)
def test_after_an_interruption_only_calls_in_flight_are_paid_again(cli, server, line, after, how):
    def result(out):
        return Path(out).read_bytes() if line[0] == "compile" else sorted(outcomes(mp.Evaluation.load(out)))

    cli(*line, "--out", "clean.json", "--cache-dir", "other")
    needed, reached, stopped = len(server.calls), threading.Event(), threading.Event()
    server.reset()

    def holds(call):
        if len(server.calls) > after:
            reached.set()
            stopped.wait()
        return biased(call)

    server.model = holds
    with cli(*line, "--out", "resumed.json", "--threads", 4, wait=False) as process:
        try:
            assert reached.wait(60)
            process.send_signal(how)
            assert "Traceback" not in process.communicate(timeout=20)[1]
        finally:
            process.kill()
            stopped.set()
    cli(*line, "--out", "resumed.json")
    assert result("resumed.json") == result("clean.json") and len(server.calls) <= needed + 8


def test_with_api_base_a_hosted_embedder_needs_its_own_endpoint(cli, server):
    line = (
        "compile",
        "train.jsonl",
        "--out",
        "a.json",
        "--model",
        "served",
        "--api-base",
        server.url,
        "--embedder",
        "words",
    )
    assert "--embedder-api-base" in cli(*line, connect=False, status=2).stderr
    cli(
        *line,
        "--embedder-api-base",
        server.url,
        "--temperature",
        0.2,
        "--max-tokens",
        99,
        "--lm-option",
        "top_p=0.5",
        connect=False,
    )
    call = server.calls[0]
    assert (call.path, call.body["model"], call.body["temperature"], call.body["top_p"]) == (
        "/v1/chat/completions",
        "served",
        0.2,
        0.5,
    )
    assert KEY not in str(call.headers)


def test_a_bad_row_is_found_before_any_call_or_skipped(cli, server):
    Path("bank.csv").write_text('question,a,b,answer\nOne?,true x,y,A\nTwo?,x,y,"A,B"\n')
    line = ("eval", "bank.csv", "--k", 0, "--out", "run")
    assert "bank.csv: row 3" in cli(*line, status=1).stderr and not server.calls
    assert "left out row 3" in cli(*line, "--skip-invalid").stderr


def test_the_demo_on_a_named_model(cli):
    printed = cli("demo").stdout
    parts = ("model-written", "Demos, nearest last", 'votes "', "Votes:", "One plain call", "not for clinical")
    assert all(part in printed for part in parts)
    assert all(sample.question[:20] in printed for sample in mp.load_questions("samples"))
    assert Path(printed.rpartition("Open the report: ")[2].strip()).is_file()


def test_help_imports_no_heavy_library():
    code = "import sys, medprompt_dspy.cli; print({'dspy', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


@pytest.mark.parametrize("name", ["demo", "compile", "ask", "eval", "ablate", "tune"])
def test_help_starts_with_a_few_options_and_lists_every_one_once(name):
    command = main.commands[name]
    printed = CliRunner().invoke(main, [name, "--help"]).output
    first = printed.partition("Main options:\n")[2].partition("\n\n")[0]
    assert "--model" in first and len(re.findall("^  -", first, re.MULTILINE)) <= 10
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", printed, re.MULTILINE)
    flags = [max(option.opts, key=len) for option in command.params if isinstance(option, click.Option)]
    assert sorted(listed) == sorted([*flags, "--help"])
