"""The example programs and the paper's scripts, each run as a user runs it."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import medprompt_dspy as mp
from medprompt_dspy.questions.benchmarks import OTHER_SUBJECTS
from tests.conftest import KEY, ROOT
from tests.simulated import bank, knows, write_bank

MODEL = "openai/gpt-6-luna"
SAMPLES = [*mp.load_questions("samples", split="train"), *mp.load_questions("samples")]


def scholar(call):
    """Knows the bundled questions, and gives a fitting value for each other signature."""
    if not call.options:
        values = {"needs_scratch_pad": "True", "intent": "refill", "word problem": "1,000"}
        return call.formatted(next((value for cue, value in values.items() if cue in call.system), "nerve"), "Why.")
    for sample in SAMPLES:
        if sample.question in call.turns[-1]:
            right = sample.options["ABCD".index(sample.answer)]
            return call.formatted({text: letter for letter, text in call.options.items()}.get(right, "A"), "Known.")
    return (
        knows(call)
        if "D" in call.options
        else call.formatted({v: k for k, v in call.options.items()}.get("yes", "A"), "Why.")
    )


@pytest.fixture
def python(server, monkeypatch):
    server.model = scholar
    for name, value in {
        "OPENAI_BASE_URL": server.url,
        "OPENAI_API_KEY": KEY,
        "PYTHONPATH": ROOT,
        "HF_DATASETS_CACHE": "datasets",
    }.items():
        monkeypatch.setenv(name, str(value))

    def run(*arguments):
        finished = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    return run


@pytest.fixture
def data():
    """Made-up rows in the layouts of the official files."""
    papers = {
        str(n): {"QUESTION": f"Does {n} work?", "CONTEXTS": [f"Trial {n}."], "final_decision": "yes"} for n in range(20)
    }
    Path("ori_pqal.json").write_text(json.dumps(papers))
    Path("test_ground_truth.json").write_text(json.dumps(dict.fromkeys(list(papers)[:10], "yes")))
    for split, start in (("train", 0), ("test", 100)):
        write_bank(Path(f"phrases_no_exclude_{split}.jsonl"), bank(10, start))
        sums = ({"question": f"Add {n} and {1000 - n}.", "answer": "Add.\n#### 1,000"} for n in range(start, start + 8))
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, sums)))
    for split, start in (("dev", 0), ("val", 10), ("test", 100)):
        Path(split).mkdir()
        for number, subject in enumerate(OTHER_SUBJECTS):
            questions = bank(4, 1000 * number + start)
            with Path(f"{split}/{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([each.question, *each.options, each.answer] for each in questions)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("medical_exam", (), "Accuracy 100.0%"),
        ("pubmedqa", (".",), "Accuracy 100.0%"),
        ("retrieve_then_answer", (), "Accuracy 100.0%"),
        ("gsm8k", ("train.jsonl", "test.jsonl"), "Accuracy 100.0%"),
        ("intents", (), "Intent: refill"),
        ("gepa_on_top", (), "Tuned minus untuned: +0.0"),
        ("medprompt_plus", (), "30 calls"),
    ],
)
def test_each_program_runs_on_public_names(python, data, name, arguments, expected):
    file = ROOT / "programs" / f"{name}.py"
    assert expected in python(file, MODEL, *arguments)
    assert (
        set(re.findall(r"\bmp\.(\w+)", file.read_text())) <= set(mp.__all__)
        and "from medprompt_dspy" not in file.read_text()
    )


@pytest.mark.real
def test_the_tuning_program_runs(python, data):
    files = ("phrases_no_exclude_train.jsonl", "phrases_no_exclude_test.jsonl", "samples")
    said = python(ROOT / "programs" / "cheapest_as_good.py", *files, MODEL, "openai/gpt-6-sol")
    assert "Nothing beat the best single model" in said and "Accuracy 100.0%" in said


@pytest.mark.parametrize(("script", "arguments"), [("multimedqa", ["medqa"]), ("ablation", [])])
def test_published_scores_stand_only_beside_whole_set_runs(python, data, server, script, arguments):
    line = ("-m", f"evals.{script}", "--model", MODEL, "--data-dir", ".", *arguments)
    assert "published" not in python(*line) + python(*line, "--final", "--limit", 3, "--out", "sample")
    assert "GPT-4 as published: 90.2%" in python(*line, "--final")
    assert all(text.endswith("?") for text in server.embedded) and server.calls[0].body["temperature"] > 0


@pytest.mark.parametrize("script", [["multimedqa", "medqa"], ["ablation"], ["out_of_domain"]])
def test_a_dry_run_of_a_table_calls_nothing(python, data, server, script):
    printed = python("-m", f"evals.{script[0]}", *script[1:], "--model", MODEL, "--data-dir", ".", "--dry-run")
    assert "expected:" in printed and not (server.calls or server.embedded or Path("runs").exists())


@pytest.mark.real
def test_a_table_on_an_open_model_sends_openai_nothing(python, data, server):
    line = ("--model", "Qwen/Qwen3-8B", "--api-base", server.url, "--effort", "low", "--data-dir", ".")
    assert "100.0%" in python("-m", "evals.multimedqa", "medqa", *line)
    assert not server.embedded and all(KEY not in str(call.headers) for call in server.calls)
    assert {call.body["reasoning_effort"] for call in server.calls} == {"low"}


@pytest.mark.real
def test_the_bulk_program_saves_calls(python, server):
    Path("messages.csv").write_text("message\n" + "".join(f"Renew my pills {n}.\n" for n in range(600)))
    assert "times fewer calls" in python(ROOT / "programs" / "bulk.py", MODEL, "messages.csv")
    assert len(server.calls) < 300 and Path("runs/messages/answers.csv").read_text().count("refill") == 600


def test_the_out_of_domain_table(python, data):
    printed = python("-m", "evals.out_of_domain", "--model", MODEL, "--data-dir", ".", "--final")
    table = mp.compare("runs/paper/out-of-domain").to_pandas(wide=True)
    assert printed.count("Difference in points") == 6 and table.shape == (6, 2) and (table == 1).all(axis=None)


@pytest.mark.real
def test_the_notebook_runs_with_no_key():
    notebook = nbformat.read(ROOT / "programs" / "tour.ipynb", as_version=4)
    assert all(cell.outputs for cell in notebook.cells[2:] if cell.cell_type == "code")
    setup = notebook.cells[1]
    setup.source = setup.source.replace("1.7B", "135M").replace("max_tokens=96", "max_tokens=16")
    assert "135M" in setup.source
    nbclient.NotebookClient(notebook, timeout=900).execute()
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert all(part in shown for part in ("Compiling: 100%", "demos, nearest last", "Accuracy", "The ladder"))
    assert "Warning" not in shown
