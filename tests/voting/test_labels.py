"""Probabilities for labels: reading them from a hosted model's tokens, and what they make possible."""

import json
import math
import re
from enum import Enum
from typing import Literal

import dspy
import pytest
from dspy import lm15

import medprompt_dspy as mp
from medprompt_dspy.answers.labels import label_probabilities
from tests.tuning.clinic import case_of, models_at, tune

INTENTS = ["card", "card_lost", "card_arrival", "refund", "top_up"]


class Route(dspy.Signature):
    text: str = dspy.InputField()
    intent: Literal[*INTENTS] = dspy.OutputField()


class Size(Enum):
    SMALL, LARGE = "small", "large"


def read(chosen, *tokens, labels=INTENTS):
    """Each token is a text, or its rivals with the chosen one first."""
    scored = []
    for token in tokens:
        rivals = {token: 1} if isinstance(token, str) else token
        top = [lm15.TopLogprob(text, math.log(share)) for text, share in rivals.items()]
        scored.append(lm15.TokenLogprob(top[0].token, top[0].logprob, top=top))
    found = label_probabilities(scored, "".join(each.token for each in scored), "intent", labels, labels.index(chosen))
    return dict(zip(labels, found, strict=False))


def test_labels_that_share_their_first_tokens_are_told_apart_where_they_part():
    tokens = {"card": 0.8, "ref": 0.2}, {"_": 0.75, "\n": 0.25}, {"lost": 0.5, "arr": 0.5}
    expected = {"card": 0.2, "card_lost": 0.3, "card_arrival": 0.3, "refund": 0.2, "top_up": 0}
    assert read("card_lost", "<intent>\n", *tokens, "\n</intent>") == pytest.approx(expected)


def test_a_rival_is_shared_by_the_labels_that_it_begins_and_what_is_left_by_the_others():
    expected = {"card": 0.1, "card_lost": 0.1, "card_arrival": 0.1, "refund": 0.6, "top_up": 0.1}
    assert read("refund", {"ref": 0.5, " Ref": 0.1, "card": 0.3}, "und") == pytest.approx(expected)


def test_a_label_that_begins_others_ends_where_its_reply_goes_on():
    found = read("card", '{"intent":', {' "card': 0.9, ' "top': 0.1}, {'"}': 0.5, "_lost": 0.4})
    assert found == pytest.approx({"card": 0.45, "card_lost": 0.36, "card_arrival": 0.09, "refund": 0, "top_up": 0.1})


def test_only_the_stated_value_counts_and_not_a_mention_or_another_output():
    mention, stated = {" refund": 0.5, " card": 0.5}, {"refund": 0.9, "top": 0.1}
    opening = "<think>The answer is", mention, "</think><reasoning>A", mention, "</reasoning><intent>"
    assert read("refund", *opening, stated, "</intent><other>", mention, "</other>")["refund"] == pytest.approx(0.9)
    assert read("refund", "It is no", mention, ".") == {}


def test_words_that_are_no_label_never_outvote_the_chosen_one_and_zeros_are_no_probabilities():
    found = read("True", {"True": 0.2, "Well": 0.7}, labels=["True", "False"])
    assert 0.5 < found["True"] < 0.51
    assert read("refund", "refund") == {}


@pytest.mark.parametrize("labels", [["<18", "18-65", ">65"], ["A", "a", "b"], ["-1", "1", "10"], ["是", "否", "不明"]])
def test_labels_of_any_spelling(labels):
    found = read(labels[0], "The answer is", {f" {labels[0]}": 0.7, f" {labels[2]}": 0.3}, ".", labels=labels)
    assert list(found.values()) == pytest.approx([0.7, 0, 0.3])


def stating(call, label, rivals):
    text = call.formatted(label, f"Is it {label}? Maybe.")
    before, _, after = text.rpartition(label)
    call.logprobs = [*((word, {word: 0.9}) for word in re.findall(r"\W+|\w+", before)), (label, rivals), (after, {})]
    return text


@pytest.mark.parametrize("adapter", [None, dspy.ChatAdapter(), dspy.JSONAdapter(), mp.PlainAdapter()])
@pytest.mark.parametrize(
    ("annotation", "spellings", "labels"),
    [
        (Literal["yes_please", "no"], ["yes_please", "no"], None),
        (Size, ["small", "large"], [*Size]),
        (bool, ["True", "False"], [True, False]),
    ],
)
def test_each_type_of_label_under_each_adapter(server, adapter, annotation, spellings, labels):
    server.model = lambda call: stating(call, spellings[0], dict(zip(spellings, (0.7, 0.3), strict=True)))
    signature = dspy.Signature({"text": (str, dspy.InputField()), "label": (annotation, dspy.OutputField())})
    program, labels = mp.Medprompt(signature, k=0, votes=1, soft=True), labels or spellings
    with dspy.context(adapter=adapter):
        prediction = program(text="Hello.")
        mp.evaluate(program, [dspy.Example(text="Hi.", label=labels[1]).with_inputs("text")], out="run", progress=False)
    assert prediction.ballots[0].probabilities == pytest.approx(dict(zip(labels, (0.7, 0.3), strict=True)))
    assert (
        prediction.label == labels[0]
        and "70% sure" in prediction._repr_html_()
        and json.dumps(prediction.toDict(), default=str)
    )
    stored = mp.Evaluation.load("run")
    assert stored.records[0].margin == pytest.approx(0.4) and len(stored.suspect_keys) == 1


def messages(count, start=0):
    cases = range(start, start + count)
    return [dspy.Example(text=f"Case c{n} w{n * 7}", intent=INTENTS[3 + n % 2]).with_inputs("text") for n in cases]


def cheap_doubts(call):
    right, wrong = INTENTS[3 + case_of(call) % 2], INTENTS[4 - case_of(call) % 2]
    if "nano" in call.body["model"] and case_of(call) % 5 == 0:
        return stating(call, wrong, {wrong: 0.5, right: 0.4})
    return stating(call, right, {right: 0.99 - case_of(call) % 7 / 1e3})


def router(**settings):
    return mp.Medprompt(Route, k=0, reasoning=False, **settings)


def test_a_cascade_sends_only_the_doubtful_items_to_its_strong_model(server):
    cascade = router(models=models_at(server, cheap_doubts), weights=[1, 2], votes=2, soft=True, lead=0.8)
    assert mp.evaluate(cascade, messages(30), progress=False).accuracy == 1 and len(server.calls) == 36


def test_tuning_finds_the_cascade_and_a_plan_that_was_measured_without_probabilities_asks_for_none(server):
    models = models_at(server, cheap_doubts)
    tuned = tune(router(votes=2), messages(120), models=models)
    server.reset()
    assert mp.evaluate(tuned, messages(50, 200), progress=False).accuracy == 1
    assert sum("nano" not in call.body["model"] for call in server.calls) == 10
    state, earlier = tuned.dump_state(), router(models=models)
    earlier.load_state(state)
    assert earlier(text="Case c1").ballots[0].probabilities
    del state["voting"]["soft_labels"]
    earlier.load_state(state)
    assert not earlier(text="Case c1").ballots[0].probabilities and "top_logprobs" not in server.calls[-1].body


def test_a_calibrated_classifier_abstains_where_it_doubts(server):
    with dspy.context(lm=models_at(server, cheap_doubts)[0]):
        careful = mp.calibrate(router(votes=1, soft=True), messages(200), max_error=0.1, progress=False)
        assert [careful(text=f"Case c{number}").abstained for number in (5, 6)] == [True, False]


def test_probabilities_are_asked_for_only_where_there_are_labels_and_belong_to_the_last_output(server):
    server.model = lambda call: stating(call, "True", {"True": 0.6, "False": 0.4})
    mp.Medprompt("text -> answer", k=0, votes=1, soft=True)(text="Hi.")
    assert "top_logprobs" not in server.calls[0].body
    votes = mp.Medprompt("text -> a: bool, b: bool", k=0, votes=1, soft=True)(text="Hi.").votes_by_field
    assert votes == {"a": {True: 1}, "b": pytest.approx({True: 0.6, False: 0.4})}


def test_a_program_that_changes_the_answer_gets_no_probabilities(server):
    class Contrary(dspy.Module):
        def __init__(self):
            self.ask = dspy.Predict("text -> flag: bool")

        def forward(self, text):
            return dspy.Prediction(flag=not self.ask(text=text).flag)

    server.model = lambda call: stating(call, "True", {"True": 0.9, "False": 0.1})
    assert mp.ShuffleVote(Contrary(), votes=1, soft=True)(text="Hi.").votes == {False: 1}
