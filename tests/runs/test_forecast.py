"""The forecast against the bill of the simulated server."""

from typing import Literal

import dspy
import pytest

import medprompt_dspy as mp
from tests.conftest import lm_at
from tests.simulated import bank, knows, medprompt, right_letter

INTENTS = tuple(f"card_payment_of_kind_{number}_not_recognised" for number in range(77))


class Intent(dspy.Signature):
    text: str = dspy.InputField()
    intent: Literal[INTENTS] = dspy.OutputField()


def messages(count, start=0):
    return [
        dspy.Example(text=f"Message {number} is about my card.", intent=INTENTS[0]).with_inputs("text")
        for number in range(start, start + count)
    ]


def read(usage):
    return usage.fresh_tokens + usage.cached_tokens


@pytest.mark.parametrize("adapter", [None, dspy.ChatAdapter(), mp.PlainAdapter()])
@pytest.mark.parametrize("reasoning", [True, False])
def test_the_forecast_counts_what_the_signature_and_the_adapter_put_in_the_prompt(server, adapter, reasoning):
    server.model = lambda call: call.formatted(INTENTS[0], "x" * 760)
    program = medprompt(Intent, reasoning=reasoning, k=3, votes=2, stop_early=False)
    with dspy.context(adapter=adapter):
        forecast = mp.estimate(program, messages(8, 100), trainset=messages(3))
        assert not server.calls and not dspy.settings.lm.history
        spent = mp.evaluate(program, messages(8, 100), trainset=messages(3), progress=False).spent
    assert read(spent) > 16 * 700
    assert read(forecast.expected) == pytest.approx(read(spent), rel=0.05)
    assert read(forecast.high) > read(spent) and forecast.high.dollars > spent.dollars


def test_a_predictors_own_demos_and_settings_are_counted(server):
    server.model = knows
    program = medprompt(k=0, votes=1)
    program.predictor.demos = [example.copy(reasoning="Long thought. " * 100) for example in bank(3, 50)]
    program.predictor.config = {"n": 2, "max_tokens": 30}
    forecast, spent = mp.estimate(program, bank(4)).expected, mp.evaluate(program, bank(4), progress=False).spent
    assert (forecast.calls, forecast.output_tokens) == (spent.calls, 8 * 30)
    assert read(forecast) == pytest.approx(read(spent), rel=0.05)


def test_inputs_keep_their_types(server):
    class Chat(dspy.Signature):
        history: dspy.History = dspy.InputField()
        text: str = dspy.InputField()
        intent: str = dspy.OutputField()

    history = dspy.History(messages=[{"text": "word " * 800, "intent": "greeting"}])
    train = [example.copy(history=history).with_inputs("history", "text") for example in messages(2)]
    assert mp.estimate(medprompt(Chat), trainset=train).compile.fresh_tokens == pytest.approx(2_300, rel=0.1)


def test_labels_show_how_long_the_answers_are(server):
    notes = [dspy.Example(note="A note.", summary="word " * 800).with_inputs("note")]
    forecast = mp.estimate(medprompt("note -> summary", k=0, votes=1, reasoning=False), notes)
    assert forecast.expected.output_tokens == pytest.approx(1_000, rel=0.01)


def test_the_high_figure_covers_direct_ballots_that_explain_themselves(server):
    server.model = lambda call: "It fits. " * 89 + f"The answer is [{right_letter(call)}]."
    program = medprompt(k=0, reasoning=False, stop_early=False)
    spent = mp.evaluate(program, bank(4), progress=False).spent
    assert spent.output_tokens > 200 * spent.calls
    assert spent.dollars < mp.estimate(program, bank(4)).high.dollars


def test_each_prompt_is_priced_for_its_own_length(server):
    server.model = lambda call: f"[{right_letter(call)}]"
    test = [
        example.copy(context="word" * tokens).with_inputs("question", "options", "context")
        for example, tokens in zip(bank(3), (100, 98_000, 104_000), strict=True)
    ]
    program = medprompt(k=0, votes=1, reasoning=False)
    with dspy.context(lm=lm_at(server, "anthropic/claude-haiku-5-5")):
        forecast, spent = mp.estimate(program, test), mp.evaluate(program, test, progress=False).spent
    assert spent.dollars == pytest.approx(98_000 * 0.1e-6 + 104_000 * 0.5e-6, rel=0.01)
    assert forecast.expected.dollars == pytest.approx(spent.dollars, rel=0.05)
