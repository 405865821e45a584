"""A local model scores only the valid labels. These have random weights, so they would never write one."""

import math
from enum import Enum
from typing import Literal

import dspy
import pytest
import torch

import medprompt_dspy as mp
from tests.local.test_engine import Small
from tests.local.test_thinking import ALWAYS, model_with

ADAPTERS = [None, dspy.ChatAdapter(), dspy.JSONAdapter(), mp.PlainAdapter()]
INTENTS = ["card", "card_lost", 'say "hi" <now>', "refund"]


class Size(Enum):
    SMALL, LARGE = "s", "l"


def signature(annotation):
    return dspy.Signature({"text": (str, dspy.InputField()), "label": (annotation, dspy.OutputField())})


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Small(tmp_path_factory.mktemp("model"))


def lm_of(small):
    return mp.local_lm(small.folder, cache=False, max_tokens=6)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda adapter: type(adapter).__name__)
@pytest.mark.parametrize("reasoning", [False, True])
@pytest.mark.parametrize(
    ("annotation", "labels"),
    [(Literal[*INTENTS], INTENTS), (Size, [*Size]), (bool, [True, False]), (Literal[1, 10], [1, 10])],
)
def test_every_label_gets_a_probability_and_the_answer_is_the_likeliest(small, adapter, reasoning, annotation, labels):
    with dspy.context(lm=lm_of(small), adapter=adapter):
        prediction = mp.Medprompt(signature(annotation), k=0, votes=1, soft=True, reasoning=reasoning)(text="Hello.")
    (ballot,) = prediction.ballots
    assert list(ballot.probabilities) == labels and sum(ballot.probabilities.values()) == pytest.approx(1)
    assert prediction.label == ballot.vote == max(labels, key=ballot.probabilities.get) and ballot.usage.calls == 1


def test_the_probabilities_are_those_of_plain_passes_as_far_as_the_labels_differ(small):
    with dspy.context(lm=(lm := lm_of(small)), adapter=mp.PlainAdapter()):
        program = mp.Medprompt(signature(Literal["a", "ab", "bcd"]), k=0, votes=1, soft=True, reasoning=False)
        found = program(text="Hello.").ballots[0].probabilities
    chat = [{"role": turn["role"], "content": turn["content"]} for turn in lm.history[-1]["messages"]]
    prompt, token = small.loaded().encode(chat), small.tokenizer.convert_tokens_to_ids
    with torch.inference_mode():
        first, second = small.network(torch.tensor([[*prompt, token("a")]])).logits[0, -2:].log_softmax(-1)
    plain = [first[token("a")] + second[token("<end>")], first[token("a")] + second[token("b")], first[token("b")]]
    total = sum(map(math.exp, plain))
    assert list(found.values()) == pytest.approx([math.exp(score) / total for score in plain], abs=1e-4)


@pytest.mark.parametrize("module", [dspy.Predict, dspy.ChainOfThought])
def test_any_program_gives_valid_labels_for_each_of_its_outputs(small, module):
    with dspy.context(lm=lm_of(small)):
        program = module("text -> urgent: bool, summary, kind: Literal['bill', 'pain']")
        (answer,) = mp.predict(program, [{"text": "Hello."}], progress=False)
    assert answer.urgent in (True, False) and answer.kind in ("bill", "pain") and isinstance(answer.summary, str)


def test_labels_are_scored_only_once_the_thought_is_closed(tmp_path):
    with dspy.context(lm=(lm := lm_of(model_with(ALWAYS, tmp_path / "model")))):
        (ballot,) = mp.Medprompt(signature(bool), k=0, votes=1, soft=True, reasoning=False)(text="Hi.").ballots
    assert ballot.reply == f"<label>\n{ballot.vote}\n</label>" and ballot.forced and ballot.probabilities
    assert lm.history[-1]["usage"]["completion_tokens"] > 6


def test_the_plain_prompt_with_dspys_reasoning_and_labels_that_are_equal_as_numbers(small):
    with dspy.context(lm=lm_of(small), adapter=mp.PlainAdapter()):
        program = dspy.ChainOfThought(signature(Literal["3.1", "3.10"]))
        assert mp.predict(program, ["Hello."], progress=False)[0].label in ("3.1", "3.10")
    assert mp.PlainAdapter().parse(signature(Literal["3.1", "3.10"]), "3.10") == {"label": "3.10"}
