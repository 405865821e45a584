from dataclasses import replace

import pandas as pd
import pytest

import medprompt_dspy as mp
from evals.suspect_keys import replay
from medprompt_dspy.studies.suspects import suspects_in
from tests.evaluation.runs import OLD_RUN, record, run


def ids(runs):
    return [suspect.record.id for suspect in suspects_in(runs)]


def with_ballots(made, **changes):
    made.ballots = [replace(ballot, **changes) for ballot in made.ballots]
    return made


def test_only_a_majority_against_the_key_is_listed_and_the_strongest_comes_first():
    votes = ["AAA", "BBBAA", "BBB", "BBCCA", "B", "BBBBB", "BA"]
    records = [record(number, each) for number, each in enumerate(votes)]
    assert ids({"run": records}) == ["q5", "q2", "q4", "q1"]
    weakest = suspects_in({"run": records})[-1]
    assert (weakest.row, weakest.key, weakest.answer) == (3, "A", "B")
    assert weakest.evidence == "3 of 5 votes; the key got 2"


def test_two_models_that_agree_outrank_many_votes_of_one():
    runs = {"m": [record(0, "B" * 9), record(1, "B"), record(2, "B")], "n": [record(1, "B"), record(2, "A")]}
    assert ids(runs) == ["q1", "q0"]
    assert suspects_in(runs)[0].evidence == "2 of 2 votes and 2 of 2 models; the key got none"


def test_a_reply_that_runs_of_one_model_share_counts_once():
    runs = {name: [with_ballots(record(0, votes), model="m")] for name, votes in {"one": "B", "three": "BBB"}.items()}
    (suspect,) = suspects_in(runs)
    assert (suspect.total_votes, suspect.models) == (3, ("m",))


def test_weights_and_probabilities_count():
    unsure, sure = ({"A": share, "B": 1 - share} for share in (0.4, 0.05))
    soft = [with_ballots(record(0, "B"), probabilities=unsure), with_ballots(record(1, "B"), probabilities=sure)]
    assert ids({"run": soft}) == ["q1", "q0"]
    assert ids({"light": [record(0, "A")], "heavy": [with_ballots(record(0, "B"), weight=3)]}) == ["q0"]


def test_answers_of_any_kind_are_compared_as_the_vote_compares_them():
    several = record(0, [["A", "C"], ["A", "C"], ["A"]], key=["A"])
    number = record(1, ["1,000", 1000, "7"], key="7", inputs={"question": "How many?"})
    accepted = record(2, ["heart attack"] * 3, key="infarct", inputs={"question": "What?"}, score=1.0)
    also = record(2, ["stroke", "heart attack", "stroke"], key="infarct", inputs={"question": "What?"})
    first, second = suspects_in({"m": [several, number, accepted], "n": [also]})
    assert (first.spelt_out(first.answer), first.votes) == ("A. one; C. three", 2)
    assert (second.record.id, second.votes) == ("q1", 2)


def test_errors_and_spoiled_ballots_cast_no_vote_and_a_plain_answer_casts_one():
    spoiled = record(0, ["B", None, None])
    spoiled.ballots[1:] = [replace(ballot, spoiled=True) for ballot in spoiled.ballots[1:]]
    records = [spoiled, record(1, "BBB", error="Timeout"), record(2, "B", ballots=[]), record(3, "B", key=None)]
    assert [(each.record.id, each.total_votes) for each in suspects_in({"run": records})] == [("q0", 1), ("q2", 1)]


def test_each_of_two_keys_for_a_question_is_judged_apart():
    (suspect,) = suspects_in({"old": [record(0, "BBB")], "mended": [record(0, "BBB", key="B")]})
    assert (suspect.run, suspect.key) == ("old", "A")


def test_the_reasoning_comes_with_its_lettering_and_stays_text():
    result = run("AB")
    reply = "=SUM(1) <script> is why the second option is the right one: [C]\x1b[2J"
    with_ballots(result.records[1], order=(2, 0, 1), reply=reply)
    found = mp.suspect_keys(result)
    assert "C as shown is your B" in found[0].lettering
    assert "bank.csv, row 3" in str(found)
    assert "\x1b" not in str(found)
    assert "<script>" not in found._repr_html_()
    found.save("suspects.csv")
    (row,) = pd.read_csv("suspects.csv").itertuples()
    assert (row.row, row.key_text, row.answer_text, row.reasoning[:5]) == (3, "A. one", "B. two", "'=SUM")
    with pytest.raises(ValueError, match=r"must end in \.csv"):
        found.save("suspects.md")


def test_an_empty_list_prints_and_saves():
    found = mp.suspect_keys(run("AA"))
    assert "0 of 2 questions" in str(found)
    assert "0 of 2 questions" in found._repr_html_()
    found.save("none.csv")
    assert "reasoning" in pd.read_csv("none.csv")
    assert mp.suspect_keys(OLD_RUN).questions == 3


def test_the_replay_finds_every_wrong_key_when_the_models_are_always_right():
    sound = {"options": 4, "gold": "C", "verdict": "ok", "votes": ["C", "C"]}
    rows = [sound] * 97 + [sound | {"gold": "A", "verdict": "wrong_groundtruth"}] * 3
    assert set(replay(rows, seeds=2)[2].values()) == {3}
