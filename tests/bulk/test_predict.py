"""`predict` and `ask --file`: reading items, failures, the cap and resuming."""

import csv
import re
import threading
from pathlib import Path
from typing import Literal

import dspy
import pandas as pd
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from tests.calls.batch_server import BatchServer
from tests.conftest import lm_at
from tests.simulated import TOPICS, bank, compiled, knows, words


class Topic(dspy.Signature):
    text: str = dspy.InputField()
    topic: Literal[*TOPICS] = dspy.OutputField()


def notes(count):
    return [{"id": n, "text": f"Note {n} on the {(t := TOPICS[n % 8])}, the {t} alone: {t}."} for n in range(count)]


def reads_topic(call):
    return call.formatted(re.search(r"on the (\w+)", call.question)[1], "It says so.")


def predict(items, program=None, **settings):
    return mp.predict(program or dspy.Predict(Topic), items, progress=False, **settings)


def written(path="run/answers.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def topics(server):
    server.model = reads_topic


@pytest.mark.parametrize(
    "kind", ["dicts", "examples", "marked", "generator", "frame", "csv", "jsonl", "xlsx", "parquet"]
)
def test_items_come_in_any_form_and_keep_their_order_and_columns(server, kind):
    frame = pd.DataFrame(rows := notes(5))
    frame.to_csv("notes.csv", index=False, sep=";")
    frame.to_json("notes.jsonl", orient="records", lines=True)
    frame.to_excel("notes.xlsx", index=False)
    frame.to_parquet("notes.parquet")
    examples = [dspy.Example(row) for row in rows]
    given = {"dicts": rows, "examples": examples, "generator": iter(rows), "frame": frame}
    answers = predict((given | {"marked": [each.with_inputs("text") for each in examples]}).get(kind, f"notes.{kind}"))
    assert [answer.topic for answer in answers] == list(TOPICS[:5]) and answers[-1].topic == answers[3:][1].topic
    assert list(answers.to_pandas()) == ["id", "text", "topic", "answered_by", "error"]
    assert (
        answers.spent.calls == 5 and "Answered 5 of 5 items." in str(answers) and "<id>" not in server.calls[0].prompt
    )


def test_a_module_of_the_users_own_names_its_inputs():
    class Twice(dspy.Module):
        def forward(self, word, times=2):
            return word * times

    assert [answer.answer for answer in predict([{"word": "a", "id": 1}, {"word": "b", "times": 3}], Twice())] == [
        "aa",
        "bbb",
    ]


def test_bad_input_is_refused_before_paying(server):
    Path("notes.csv").write_text("body\nHello\n")
    for items, cause in (([], "no items"), ([{"body": "Hi"}], "no column 'text'"), ("notes.csv", "'text'")):
        with pytest.raises(ValueError, match=cause):
            predict(items)
    assert not server.calls


def test_a_failed_item_is_marked_and_named_and_is_asked_again_next_time(server):
    def fails(call):
        if "Note 1 " in call.question:
            raise Fault(400, "Not this one.")
        return "Hm." if "Note 2 " in call.question else reads_topic(call)

    server.model, items = fails, [*notes(4), {"text": " "}, notes(1)[0]]
    answers = predict(items, out="run")
    assert [answer is None for answer in answers] == [False, True, True, False, True, False]
    assert list(answers.errors) == [1, 2, 4] and "nothing in its text" in answers.errors[4]
    assert re.search(r"Item 2, 'Note 1 .*Not this one", str(answers)) and "Not this one" in written()[1]["error"]
    assert sum("Note 0 " in call.question for call in server.calls) == 1
    server.reset()
    server.model = reads_topic
    assert predict(items, out="run")[1].topic == "lung" and len(server.calls) == 1


def test_a_capped_run_delivers_what_it_paid_for_and_goes_on_from_there(server, monkeypatch):
    monkeypatch.setattr("medprompt_dspy.studies.sheet._AT_ONCE", 7)
    with pytest.raises(mp.BudgetExceededError) as stop:
        predict(notes(60), out="run", max_cost=0.003)
    paid, partial = len(server.calls), stop.value.predictions
    assert 0 < paid < 60 and partial.answered_by["program"] == paid and f"{60 - paid} to go" in str(partial)
    with pytest.raises(mp.BudgetExceededError):
        predict(notes(60), out="run", max_cost=0)
    assert sum(bool(row["topic"]) for row in written()) == paid == len(server.calls) and len(written()) == 60
    assert predict(notes(60), out="run").spent.calls == 60 - paid and all(row["topic"] for row in written())


def test_a_folder_takes_no_other_items_or_program_and_keeps_edited_answers(server):
    class Own(dspy.Module):
        def __init__(self, opening):
            self.opening, self.ask = opening, dspy.Predict(Topic)

        def forward(self, text):
            return self.ask(text=self.opening + text)

    predict(notes(3), Own(""), out="run")
    before = written()
    for items, program in ((notes(4), Own("")), (notes(3), dspy.Predict(Topic)), (notes(3), Own("Hi. "))):
        with pytest.raises(mp.RunFolderError):
            predict(items, program, out="run")
    assert written() == before and len(server.calls) == 3
    Path("run/answers.csv").write_text("Mine.")
    predict(notes(3), Own(""), out="run")
    assert Path("run/answers.csv").read_text() == "Mine."


def test_a_vote_keeps_its_ballots_only_if_asked_and_demos_written_on_the_way_are_not_paid_twice(server):
    server.model = knows
    items = [{"question": each.question, "options": each.options} for each in bank(6, 100)]
    program = compiled(for_inputs=bank(1, 100))
    answers = predict(items, program.deepcopy(), out="run")
    assert (
        answers[0].choice == "true sign 100"
        and answers[0].votes == {answers[0].answer: 3}
        and "ballots" not in answers[0]
    )
    again = predict(items, program.deepcopy(), out="run", details=True)
    assert again.spent.calls == 0 and len(again[0].ballots) == 3


def test_replies_are_on_disk_and_not_in_memory(server, disk_cache):
    with dspy.context(lm=lm_at(server, cache=True)):
        assert [predict(notes(5)).spent.calls for _ in range(2)] == [5, 0]
    assert not dspy.cache.memory_cache


def test_in_a_batch_job(disk_cache):
    with BatchServer(reads_topic, words) as service, dspy.context(lm=lm_at(service, cache=True)):
        assert [answer.topic for answer in predict(notes(8), batch=True, out="run")] == list(TOPICS)


@pytest.mark.parametrize(("out", "file"), [("answers.csv", "answers.csv"), ("run", "run/answers.csv")])
def test_a_capped_command_writes_its_answers_with_every_column_of_the_file(cli, server, out, file):
    server.model = knows
    lines = (f"Which is {n}?,decoy,true {n},mine,x{n},last\n" for n in range(60))
    Path("new.csv").write_text("Stem,A,B,answer,,data_answer\n" + "".join(lines))
    line = ("ask", "--file", "new.csv", "--k", 0, "--votes", 1, "--out", out)
    said = cli(*line, "--max-cost", 0.001, status=3).stderr
    first, paid = written(file)[0], len(server.calls)
    assert (
        0 < sum(bool(row["answer"]) for row in written(file)) == paid < 60 and f"Spent just now: {paid} calls" in said
    )
    theirs = {"Stem": "Which is 0?", "A": "decoy", "B": "true 0", "data_data_answer": "mine", "column 5": "x0"}
    assert (theirs | {"data_answer": "last", "answer": "B", "votes": "B: 1"}).items() <= first.items()
    cli(*line)
    assert all(row["answer"] for row in written(file)) and len(server.calls) == 60


@pytest.mark.parametrize("kind", ["texts", "series", "columns", "tabs", "index"])
def test_a_single_column_and_a_frames_index(kind):
    frame = pd.DataFrame(notes(3)).set_index("id").sort_index(ascending=False)
    frame.rename_axis(None).to_csv("notes.tsv", sep="\t")
    texts = frame.text.tolist()
    given = {"texts": texts, "series": frame.text, "columns": {"text": texts}, "tabs": "notes.tsv", "index": frame}
    table = predict(given[kind], out="run").to_pandas()
    assert table.text.tolist() == texts and table.topic.tolist() == ["liver", "lung", "heart"]
    assert table.index.tolist() == ([2, 1, 0] if kind in ("series", "index") else [0, 1, 2])
    assert written()[0].get("id") == ("2" if kind == "index" else None)


def test_a_blank_cell_leaves_an_input_its_default_and_an_output_may_have_any_name():
    class Greet(dspy.Module):
        def forward(self, opening="Hello", name="you"):
            return dspy.Prediction(demos=f"{opening} {name}")

    Path("names.csv").write_text("id,name\n1,Ann\n2,\n")
    assert predict("names.csv", Greet()).to_pandas().demos[0] == "Hello Ann"
    items = [{"opening": "Hi", "name": float("nan")}]
    assert predict(items, Greet(), out="run")[0].demos == "Hi you" and written()[0]["name"] == ""


def test_items_that_always_fail_never_keep_a_resumed_run_from_the_rest(server):
    def fails(call):
        if int(re.search(r"Note (\d+)", call.question)[1]) % 3 == 0:
            raise Fault(400, "Not this one.")
        return reads_topic(call)

    server.model = fails
    with pytest.raises(mp.BudgetExceededError) as stop:
        predict(notes(120), out="run", max_cost=0.005)
    assert len(stop.value.predictions.errors) > 17
    answers = predict(notes(120), out="run")
    assert (answers.answered_by["program"], len(answers.errors)) == (80, 40)


def test_a_call_that_outlives_a_stopped_run_leaves_its_folder_able_to_resume(server):
    release = threading.Event()

    def slow(call):
        if "Note 0 " in call.question:
            while len(server.calls) < 2:
                pass
            raise Fault(401, "Bad key.")
        release.wait()
        return reads_topic(call)

    server.model, before = slow, set(threading.enumerate())
    with pytest.raises(dspy.LMError):
        predict(notes(2), out="run")
    release.set()
    for worker in set(threading.enumerate()) - before:
        worker.join(1)
    server.model = reads_topic
    assert predict(notes(2), out="run").answered_by == {"program": 2}
