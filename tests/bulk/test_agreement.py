"""The pool answers where it safely can."""

from itertools import combinations
from pathlib import Path

import dspy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import medprompt_dspy as mp
from evals.bulk import KINDS, trial
from evals.loopback import Fault
from medprompt_dspy.studies.agreement import _passing, tolerated
from tests.bulk.test_predict import Topic, notes, predict, reads_topic, written
from tests.simulated import TOPICS, bank, knows, medprompt, words, write_bank


@given(
    st.lists(st.booleans(), min_size=4, max_size=11), st.integers(0, 3), st.integers(1, 4), st.sampled_from([0.6, 0.9])
)
def test_over_every_possible_sample_the_promise_is_broken_no_more_than_it_may_be(wrong, allowed, size, probability):
    wrong, most = np.array(wrong), tolerated(len(wrong), size, allowed, probability)
    broken = []
    for drawn in map(np.array, combinations(range(len(wrong)), size)):
        standing = np.setdiff1d(np.arange(_passing(drawn, ~wrong[drawn], most, len(wrong))), drawn)
        broken.append(wrong[standing].sum() > allowed)
    assert np.mean(broken) <= 1 - probability + 1e-9


def test_the_test_is_no_stricter_than_it_must_be():
    # At least 47 of 1,000 rows must be drawn to miss 61 errors less than one time in twenty.
    assert [tolerated(1_000, sampled, 60, 0.95) for sampled in (46, 47, 1_000)] == [-1, 0, 1_000]


@pytest.mark.parametrize("kind", KINDS)
def test_the_promise_holds_on_awkward_items(kind):
    agreed, asked = np.array([trial(kind, seed, 600) for seed in range(10)]).T
    assert np.sum(agreed < 0.95) <= 1 and agreed.min() > 0.92
    assert asked.mean() > 0.97 if kind == "all unlike" else asked.mean() < 0.8


def with_pool(items, program=None, **settings):
    return predict(items, program, **{"agreement": 0.95, "embedder": words, **settings})


def test_the_pool_answers_most_items_and_the_result_says_who_answered_and_what_is_promised(server):
    server.model, items = reads_topic, notes(900)
    answers = with_pool(items, out="run")
    asked = {call.question.split("Note ")[1].split()[0] for call in server.calls}
    assert len(asked) == len(server.calls) == answers.answered_by["program"] < 300
    assert answers.saving == 900 / len(asked) and [answer.topic for answer in answers] == [
        TOPICS[n % 8] for n in range(900)
    ]
    assert all(row["answered_by"] == ("program" if row["id"] in asked else "pool") for row in written())
    assert set(answers.promise.labels) == set(TOPICS) and "says nothing of whether they are right" in str(answers)
    assert with_pool(items, out="run").to_pandas().equals(answers.to_pandas()) and len(server.calls) == len(asked)
    with pytest.raises(mp.RunFolderError, match="seed"):
        with_pool(items, out="run", seed=1)


def test_a_capped_run_gives_no_untested_guess_and_ends_as_an_uncapped_one_does(server):
    server.model, items = reads_topic, notes(600)
    with pytest.raises(mp.BudgetExceededError) as stop:
        with_pool(items, out="run", max_cost=0.01)
    assert stop.value.predictions.answered_by == {"program": len(server.calls)}
    resumed, calls = with_pool(items, out="run"), len(server.calls)
    assert resumed.to_pandas().equals(with_pool(items).to_pandas()) and calls == resumed.answered_by["program"]


def test_a_rare_labels_loss_shows():
    class Rule(dspy.Module):
        def forward(self, text):
            return dspy.Prediction(kind="rare" if int(text.split()[1]) % 43 == 0 else "usual")

    answers = with_pool(notes(3_000), Rule())
    rare = answers.promise.labels["rare"]
    assert rare.changed > 0 == answers.promise.labels["usual"].changed
    assert ["rare", str(rare.sampled), str(rare.changed)] in [line.split()[:3] for line in str(answers).splitlines()]


@pytest.mark.parametrize("count", [1, 2, 10])
def test_a_few_items_are_all_the_programs(server, count):
    server.model = reads_topic
    assert with_pool(notes(count)).answered_by == {"program": count} and len(server.calls) == count


def test_a_letter_from_the_pool_has_its_own_items_option(server):
    server.model = lambda call: call.formatted("D" if "D" in call.options else "A", "Why.")
    items = [each.inputs() for each in bank(400)]
    items[7] = dspy.Example(question=items[7].question, options=["x", "y"]).with_inputs("question", "options")
    answers = with_pool(items, medprompt(k=0, votes=1))
    assert answers.answered_by["pool"] > 100 and (answers[7].choice, answers[7].answered_by) == ("x", "program")
    assert all(
        answer.choice == item.options["ABCD".index(answer.answer)] for answer, item in zip(answers, items, strict=True)
    )


def test_what_cannot_be_counted_or_compared_is_refused_before_paying(server):
    pictured = [dspy.Example(text=dspy.Image("data:image/png;base64,iVBORw0KGgo=")).with_inputs("text")]
    for settings, cause in (
        ({"program": dspy.Predict("text -> summary")}, "'summary' may be anything"),
        ({"program": dspy.ChainOfThought("text -> urgent: bool, dose: float")}, "'dose' may be anything"),
        ({"agreement": 95}, "between 0 and 1"),
        ({"probability": 1}, "probability"),
        ({"items": pictured, "program": dspy.Predict(Topic.with_updated_fields("text", dspy.Image))}, "pictures"),
    ):
        with pytest.raises(ValueError, match=cause):
            with_pool(**{"items": notes(5), "out": "run"} | settings)
    assert not (server.calls or Path("run").exists())


def test_the_command_is_never_dearer_on_an_exam(cli, server):
    server.model = knows
    write_bank(Path("new.jsonl"), bank(120))
    cli("ask", "--file", "new.jsonl", "--k", 0, "--votes", 1, "--agreement", 0.95, "--out", "run")
    assert len(server.calls) <= 120 and sum(row["answer"] == row["data_answer"] for row in written()) >= 114


def test_an_item_that_failed_once_is_asked_again_alone(server):
    def fails_first(call):
        if call is server.calls[0]:
            raise Fault(400, "Not now.")
        return reads_topic(call)

    server.model = fails_first
    first = with_pool(notes(600), out="run")
    assert len(first.errors) == 1 and "all but at most 30 of the answers" in str(first)
    for calls in (1, 0):
        again = with_pool(notes(600), out="run")
        assert (again.spent.calls, again.errors, again.answered_by["pool"]) == (calls, {}, first.answered_by["pool"])


def test_an_output_with_a_name_that_a_vote_uses_is_counted(server):
    server.model = reads_topic
    answers = with_pool(notes(400), dspy.Predict(f"text -> choice: Literal{list(TOPICS)}"))
    assert answers.answered_by["pool"] and [answer.choice for answer in answers] == [TOPICS[n % 8] for n in range(400)]


def test_a_stopped_rerun_leaves_the_pools_answers_in_the_file(server):
    def embed(texts):
        if Path("run/answers.csv").exists():
            raise KeyboardInterrupt
        return words(texts)

    server.model = reads_topic
    with_pool(notes(300), out="run", embedder=embed)
    with pytest.raises(KeyboardInterrupt):
        with_pool(notes(300), out="run", embedder=embed)
    assert all(row["topic"] for row in written())
