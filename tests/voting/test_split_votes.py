"""Voting on each output, and on each field of an object."""

import dataclasses
import json
import random
from pathlib import Path

import dspy
import pydantic
import pytest

import medprompt_dspy as mp
from medprompt_dspy.calls.context import ROLLOUT
from tests.conftest import lm_at
from tests.simulated import compiled, medprompt

SIGNATURE = "text -> intent, urgent: bool"
PROSE = [f"The customer explains at some length what went wrong, take {number}." for number in range(5)]


class Scripted(dspy.Module):
    """Its nth ballot has the nth value of each output."""

    def __init__(self, **outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, text):
        turn = ROLLOUT.get().key[2]
        dspy.settings.trace.append(turn)
        return dspy.Prediction({name: values[turn] for name, values in self.outputs.items()})


def vote(outputs, **settings):
    """The prediction, and the ballots that it left in the trace."""
    with dspy.context(trace=[]):
        return mp.ShuffleVote(Scripted(**outputs), **settings)(text="x"), dspy.settings.trace


def by_field(objects):
    return vote({"answer": objects}, consensus="each")[0]


def test_each_output_is_voted_on_until_all_are_settled():
    outputs = {"reasoning": PROSE, "intent": ["other", *["refund"] * 4], "urgent": [True] * 5}
    prediction, trace = vote(outputs)
    assert (prediction.intent, prediction.urgent, prediction.agreement) == ("refund", True, 0.75)
    assert prediction.votes_by_field == {"intent": {"other": 1, "refund": 3}, "urgent": {True: 4}}
    assert (prediction.votes, prediction.reasoning, trace) == ({True: 4}, PROSE[1], [1])
    assert "intent (refund: 3, other: 1)" in prediction._repr_html_()
    assert mp.correct(dspy.Example(intent="refund", urgent=True), prediction)
    assert not mp.correct(dspy.Example(intent="other", urgent=True), prediction)


@pytest.mark.parametrize(("last", "settings"), [("answer", {}), ("urgent", {"field": "urgent"})])
def test_a_named_output_is_voted_on_alone(last, settings):
    prediction, _ = vote({"intent": ["other", *["refund"] * 4], last: [True] * 5}, **settings)
    assert (prediction.intent, prediction.votes, "votes_by_field" in prediction) == ("other", {True: 3}, False)


def test_winners_that_no_ballot_gave_together_teach_an_optimizer_nothing():
    outputs = {"reasoning": PROSE, "first": "xaa", "second": "bxb", "third": "ccx"}
    prediction, trace = vote(outputs, votes=3)
    assert (prediction.first, prediction.second, prediction.third, trace) == ("a", "b", "c", [])
    assert prediction.reasoning.startswith("No single ballot")


@pytest.mark.parametrize("names", [("intent", "summary"), ("summary", "intent")])
def test_free_text_comes_from_a_winning_ballot_and_is_not_waited_for(names):
    values = {"intent": ["other", *["refund"] * 4], "summary": PROSE}
    prediction, _ = vote({name: values[name] for name in names})
    assert (prediction.intent, prediction.summary, len(prediction.ballots)) == ("refund", PROSE[1], 4)
    assert prediction.agreement == 0.75


def test_free_text_with_a_consensus_of_its_own_leaves_the_other_outputs_to_the_majority():
    outputs = {"urgent": [False, False, True, True, True], "summary": PROSE}
    nearest_is_first = lambda texts: [[1, 0] if "0" in text else [1, (-1) ** int(text[-2])] for text in texts]  # noqa: E731
    prediction, _ = vote(outputs, consensus="embedding", embedder=nearest_is_first)
    assert (prediction.urgent, prediction.summary) == (True, PROSE[0])


class Dose(pydantic.BaseModel):
    drug: str
    milligrams: int = pydantic.Field(alias="mg")
    route: str


@dataclasses.dataclass
class Order:
    drug: str
    mg: int
    route: str


@pytest.mark.parametrize("kind", [Dose, Order, dict])
def test_each_field_of_an_object_is_voted_on_by_itself(kind):
    right = {"drug": "aspirin", "mg": 75, "route": "oral"}
    slips = [{"drug": "heparin"}, {"mg": 750}, {"route": "rectal"}]
    objects = [kind(**right | slip) for slip in slips]
    assert vote({"answer": objects}, votes=3)[0].answer == objects[0]
    prediction, _ = vote({"answer": objects}, votes=3, consensus="each")
    assert (prediction.answer, prediction.agreement) == (kind(**right), pytest.approx(2 / 3))
    assert prediction.votes_by_field["answer.drug"] == {"heparin": 1, "aspirin": 2}


class Range(pydantic.BaseModel):
    low: int
    high: int

    @pydantic.model_validator(mode="after")
    def in_order(self):
        assert self.low < self.high
        return self


class Doubled(pydantic.BaseModel):
    low: int
    high: int

    @pydantic.field_validator("high")
    @classmethod
    def doubled(cls, high):
        return 2 * high


@pytest.mark.parametrize("kind", [Range, Doubled])
def test_an_object_that_validation_refuses_or_changes_is_voted_on_whole(kind):
    objects = [kind(low=low, high=high) for low, high in [(5, 9), (5, 8), (1, 3), (2, 3), (5, 7)]]
    prediction = by_field(objects)
    assert (prediction.answer, prediction.agreement) == (objects[0], 0.2)


class Note(pydantic.BaseModel):
    signs: list[str]
    readings: list[int]
    range: Range | None
    summary: str


def test_nested_objects_lists_and_absent_values():
    signs = [["cough", "rash"], ["fever", "cough"], ["fever"], ["cough", "fever"], ["cough"]]
    ranges = [None, None, Range(low=1, high=5), Range(low=2, high=6), Range(low=2, high=5)]
    notes = [
        Note(signs=named, readings=[7, 7, 1], range=span, summary=summary)
        for named, span, summary in zip(signs, ranges, PROSE, strict=True)
    ]
    prediction = by_field(notes)
    wanted = Note(signs=["cough", "fever"], readings=[7, 7, 1], range=Range(low=2, high=5), summary=PROSE[3])
    assert prediction.answer == wanted
    for change, is_right in (({"signs": ["fever", "cough"]}, True), ({"readings": [1, 7, 7]}, False)):
        assert mp.correct(dspy.Example(answer=wanted.model_dump() | change), prediction) == is_right
    assert by_field([notes[0], None, None, None, notes[0]]).answer is None


@pytest.mark.parametrize("consensus", ["majority", "each"])
def test_stopping_early_changes_no_winner(consensus):
    rng = random.Random(0)
    for _ in range(60):
        orders = [Order(rng.choice("ab"), rng.choice([1, 2, 3]), "oral") for _ in range(5)]
        outputs = {"intent": rng.choices("aab", k=5), "order": [rng.choice([None, order, order]) for order in orders]}
        early, full = (vote(outputs, consensus=consensus, stop_early=stops)[0] for stops in (True, False))
        assert (early.intent, early.order) == (full.intent, full.order)


@pytest.fixture
def panel(server):
    """The first model takes every text for "other"."""

    def model(call):
        intent = "other" if "nano" in call.body["model"] else "refund"
        return f"<reasoning>Because.</reasoning><intent>{intent}</intent><urgent>true</urgent>"

    server.model = model
    return [lm_at(server, "openai/gpt-4.1-nano"), lm_at(server, "openai/gpt-4.1")]


def texts(count, **labels):
    return [dspy.Example(text=f"text w{number}", **labels).with_inputs("text") for number in range(count)]


def test_a_calibration_and_a_record_go_by_the_closest_output(panel):
    program, labelled = medprompt(SIGNATURE, k=0, models=panel), texts(3, intent="refund", urgent=True)
    careful = mp.calibrate(program, labelled, max_error=0.9, progress=False)
    result = mp.evaluate(careful, labelled, out="run", progress=False)
    assert (careful.calibration.margins, result.accuracy, result.records[0].tally) == ([0], 1, [2, 2])
    careful.save("saved.json")
    saved = json.loads(Path("saved.json").read_text())
    del saved["voting"]["calibration"]["rules"]  # As release 0.2.0 wrote it.
    Path("saved.json").write_text(json.dumps(saved))
    careful.load("saved.json")
    assert careful(text="x").intent == "other"


def test_compiling_and_optimizing_keep_only_what_is_right_in_every_output(panel):
    labelled = texts(3, intent="refund", urgent=True)
    assert len(compiled(medprompt(SIGNATURE, models=panel[::-1]), labelled).pool) == 3
    optimizer = dspy.BootstrapFewShot(metric=mp.correct, max_labeled_demos=0)
    optimized = optimizer.compile(medprompt(SIGNATURE, k=0, models=panel), trainset=labelled)
    assert [demo.intent for demo in optimized.predictor.demos] == ["refund"] * 3


def test_tuning_counts_one_output_or_refuses_before_paying(server, panel):
    program = medprompt(SIGNATURE, k=0, votes=1)
    with pytest.raises(ValueError, match="several have labels"):
        mp.tune(program, valset=texts(12, intent="refund", urgent=True), models=panel, progress=False)
    assert not server.calls
    tuned = mp.tune(program, valset=texts(12, urgent=True), models=panel, progress=False)
    assert tuned(text="x").urgent and "votes_by_field" not in tuned(text="x")
