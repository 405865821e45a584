import contextlib
import itertools
import json
from typing import Literal

import dspy
import pydantic
import pytest

import medprompt_dspy as mp
from tests.simulated import compiled, medprompt, words


def in_turn(*answers):
    turns = itertools.cycle(answers)
    return lambda call: call.formatted(next(turns), "Because.")


def test_numbers_vote_by_value(server):
    server.model = in_turn("1,000", "7", "1000.0", "7", "$1000")
    prediction = medprompt("question -> total", k=0, stop_early=False)(question="How many?")
    assert sorted(prediction.votes.values()) == [2, 3]
    assert mp.correct(dspy.Example(question="How many?", total=1000), prediction)


def test_rh_positive_is_not_rh_negative(server):
    server.model = in_turn("Rh+", "Rh-", "Rh-")
    assert medprompt("note -> group", k=0, votes=3)(note="x").votes == {"Rh+": 1, "Rh-": 2}


class Dose(pydantic.BaseModel):
    drug: str
    milligrams: int


class Extract(dspy.Signature):
    note: str = dspy.InputField()
    dose: Dose = dspy.OutputField()


def test_structured_values_compile_vote_and_save(server, tmp_path):
    drugs = itertools.cycle(["Aspirin", "aspirin"])
    server.model = lambda call: json.dumps({"reasoning": "r", "dose": {"drug": next(drugs), "milligrams": 75}})
    train = [
        dspy.Example(note=f"note {n}", dose=Dose(drug="ASPIRIN", milligrams=75 + n % 2)).with_inputs("note")
        for n in range(6)
    ]
    with dspy.context(adapter=dspy.JSONAdapter()):
        compiled(medprompt(Extract), train).save(tmp_path / "saved.json")
        loaded = medprompt(Extract)
        loaded.load(tmp_path / "saved.json")
        prediction = loaded(note="another")
    assert (prediction.dose.milligrams, list(prediction.votes.values()), len(prediction.demos)) == (75, [3], 3)


def test_the_user_names_the_field_and_the_equality_and_labels_follow(server):
    def same_initial(first, second):
        return first[0] == second[0]

    server.model = in_turn("apple", "avocado", "banana")
    prediction = medprompt("text -> fruit, note", k=0, votes=3, stop_early=False, field="fruit", equal=same_initial)(
        text="x"
    )
    assert prediction.fruit[0] == "a"
    assert mp.correct(dspy.Example(fruit="apricot", note="other"), prediction)


def test_free_text_by_the_answer_nearest_the_others(server):
    server.model = in_turn("rest and fluids", "surgery now", "rest fluids and ice", "fluids and ice")
    assert medprompt("case -> advice", k=0, votes=4, consensus="embedding")(case="x").advice == "rest fluids and ice"


def test_free_text_by_the_models_choice(server):
    writes = in_turn("rest", "rest", "surgery")

    def model(call):
        chosen = [letter for letter, text in call.options.items() if text.startswith("surgery")]
        return f"Answer: {chosen[0]}" if chosen else writes(call)

    server.model = model
    assert medprompt("case -> advice", k=0, votes=3, consensus="model")(case="x").advice == "surgery"


class Triage(dspy.Signature):
    text: str = dspy.InputField()
    urgency: Literal["see_today", "can_wait"] = dspy.OutputField()


@pytest.mark.parametrize(
    ("signature", "reply", "value"),
    [(Triage, "See today", "see_today"), ("text -> count: int", "1,200", 1200), ("text -> sick: bool", "true", True)],
)
@pytest.mark.parametrize("reasoning", [True, False])
def test_the_plain_prompt_serves_other_signatures_on_request(server, signature, reply, value, reasoning):
    server.model = in_turn(reply)
    with dspy.context(adapter=mp.PlainAdapter()):
        assert medprompt(signature, k=0, reasoning=reasoning)(text="x").votes == {value: 3}


def test_a_custom_metric_overrides_the_label_match(server):
    server.model = in_turn("close enough")
    train = [dspy.Example(text=f"text {n}", intent="exact").with_inputs("text") for n in range(4)]
    student = mp.Medprompt("text -> intent", embedder=words)
    assert len(compiled(student, train, metric=lambda example, prediction, trace=None: "1" in example.text).pool) == 1


def test_an_output_is_never_hidden_by_the_votes_own_fields():
    with pytest.raises(ValueError, match="'agreement' would hide"):
        medprompt("first, second -> agreement")


def test_every_labelled_output_must_be_right_and_the_voted_one_must_have_a_label(server):
    server.model = in_turn("true")
    train = [
        dspy.Example(text=f"t{n}", intent=["true", "other"][n % 2], urgent=True).with_inputs("text") for n in range(4)
    ]
    with pytest.raises(ValueError, match="field="):
        compiled(medprompt("text -> intent, certainty: float"), train)
    assert not server.calls
    assert len(compiled(medprompt("text -> intent, urgent: bool"), train).pool) == 2


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        (r"The answer is \boxed{18}.", 18),
        ("Therefore, the answer is 18 dollars. I hope the answer is useful.", 18),
        ("Therefore, the answer is 18 million.", None),
        ("The answer is 18 or 19.", None),
        ("So the answer isn't known.", None),
        pytest.param("The answer is " + "[" * 10**6, None, id="a megabyte of brackets"),
    ],
)
def test_the_plain_prompt_reads_one_number_or_none(reply, value):
    signature = dspy.Signature("question -> reasoning, total: int")
    with contextlib.nullcontext() if value else pytest.raises(dspy.AdapterParseError):
        assert mp.PlainAdapter().parse(signature, reply)["total"] == value
