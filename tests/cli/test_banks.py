"""Banks of every kind, through the command."""

import csv
import json
from pathlib import Path

from PIL import Image

import medprompt_dspy as mp
from tests.simulated import bank, knows, write_bank


def write_rows(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def read_csv(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_select_all_is_known_from_a_saved_program(cli, server):
    def picks_all(call):
        return call.formatted(", ".join(key for key, text in call.options.items() if "true" in text), "Both.")

    server.model = picks_all
    options = ["true x", "decoy", "true y"]
    write_rows("bank.jsonl", ({"question": f"Which for {n}?", "options": options, "answer": "A, C"} for n in range(6)))
    assert "6 kept" in cli("compile", "bank.jsonl", "--select-all", "--out", "all.json").stderr
    asked = cli("ask", "Which?", "-o", "true x", "-o", "decoy", "-o", "true y", "--program", "all.json").stdout
    assert "Answer: A. true x; C. true y" in asked
    assert "Accuracy 100.0%" in cli("eval", "bank.jsonl", "--program", "all.json", "--out", "run").stdout
    cli("ask", "--file", "bank.jsonl", "--k", 0, "--select-all", "--out", "answers.csv")
    assert read_csv("answers.csv")[0]["answer"] == "A; C"


def test_given_rationales_cost_nothing_and_options_can_stay_in_place(cli, server):
    write_bank(Path("train.jsonl"), bank(6))
    line = ("compile", "train.jsonl", "--out", "own.json", "--rationales", "explanation", "--no-shuffle")
    assert "train.jsonl: Read the question from 'question'" in cli(*line).stderr and not server.calls
    cli("ask", "Which?", "-o", "x", "-o", "y", "-o", "z", "--program", "own.json")
    assert all("GIVEAWAY" in call.prompt and call.options["A"] == "x" for call in server.calls)


def test_the_validation_split(cli):
    for split, count, start in (("train", 6, 0), ("test", 2, 100), ("dev", 3, 200)):
        write_bank(Path(f"phrases_no_exclude_{split}.jsonl"), bank(count, start))
    cli("eval", "medqa", "--data-dir", ".", "--split", "validation", "--out", "run")
    result = mp.Evaluation.load("run")
    assert (result.data, result.pool, result.questions) == ("medqa (validation)", "medqa (train)", 3)
    line = ("eval", "phrases_no_exclude_dev.jsonl", "--k", 0, "--split", "validation", "--dry-run")
    assert "is a file" in cli(*line, status=2).stderr


def test_columns_are_split_at_commas_or_left_empty(cli, server):
    Path("bank.csv").write_text("Q,right,w1,w2,c1,c2,image\nWhich?,true x,y,z,First.,Second.,missing.png\n")
    named = ("question=Q", "answer=right", "distractors=w1,w2", "context=c1,c2", "images=")
    cli("eval", "bank.csv", "--k", 0, "--out", "run", *(f"--column={each}" for each in named))
    assert len(server.calls[0].options) == 3 and "First.\n\nSecond." in server.calls[0].prompt


def test_numbers_without_options(cli, server):
    server.model = lambda call: call.formatted("1,000 apples", "Add.")
    write_rows("sums.jsonl", ({"question": f"Add {n} and {1000 - n}.", "answer": "Sum.\n#### 1000"} for n in range(6)))
    named = ("--column", "question=question", "--column", "answer=answer")
    assert "6 kept" in cli("compile", "sums.jsonl", *named, "--out", "sums.json").stderr
    assert "Answer: 1000\n" in cli("ask", "Add 999 and 1.", "--program", "sums.json").stdout
    assert "Accuracy 100.0%" in cli("eval", "sums.jsonl", *named, "--program", "sums.json", "--out", "run").stdout
    assert "+ reasoning" in cli("ablate", "sums.jsonl", *named, "--leave-one-out", "--out", "steps").stdout
    assert {call.system.count("a number") for call in server.calls} == {1}
    assert "has options" in cli("ask", "Which?", "-o", "x", "-o", "y", "--program", "sums.json", status=2).stderr


def test_labels_without_options(cli, server):
    server.model = lambda call: "Lost card."
    labels = ("lost_card", "top_up")
    write_rows("intents.jsonl", ({"text": f"Message {n}", "category": labels[n % 2]} for n in range(8)))
    named = ("--column", "question=text", "--column", "answer=category")
    cli("compile", "intents.jsonl", *named, "--no-reasoning", "--out", "intents.json")
    Path("new.csv").write_text("text\nWhere is it?\n")
    cli("ask", "--file", "new.csv", "--column", "question=text", "--program", "intents.json", "--out", "answers.csv")
    assert read_csv("answers.csv")[0]["answer"] == "Lost card"
    cli("eval", "intents.jsonl", *named, "--leave-one-out", "--no-reasoning", "--zero-shot", "--out", "grid")
    assert mp.compare("grid").to_pandas().accuracy.tolist() == [0.5, 0.5]
    assert all("one of: lost_card; top_up" in call.system for call in server.calls)


def test_pictures_reach_the_model_and_never_the_terminal(cli, server):
    server.model = knows
    for number in range(3):
        Image.new("RGB", (8, 8), (80 * number, 0, 0)).save(f"{number}.png")
    write_rows("bank.jsonl", ({**each.toDict(), "image": f"{n}.png"} for n, each in enumerate(bank(3))))
    cli("compile", "bank.jsonl", "--out", "seeing.json")
    one = ("ask", "Which?", "-o", "x", "-o", "true y", "--image", "0.png", "--program", "seeing.json")
    printed = cli(*one, "--json").stdout + cli(*one, "--details").stdout
    assert max(json.dumps(call.body).count("data:image/png") for call in server.calls) == 4
    cli("ask", "--file", "bank.jsonl", "--program", "seeing.json", "--out", "answers.csv")
    assert "base64" not in printed + Path("answers.csv").read_text()
    assert read_csv("answers.csv")[0]["image"] == "0.png"
    assert "isn't a PNG" in cli("ask", "Which?", "--k", 0, "--image", "bank.jsonl", status=1).stderr
