"""Reasoning efforts, and replies that hold only thinking. What each model takes is from its maker's docs."""

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault as Sends
from medprompt_dspy.calls.models import facts_of, route_of
from medprompt_dspy.dspy_compat import build_request
from tests.calls.test_gateway import always
from tests.conftest import lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt

SONNET, SERVED = "anthropic/claude-sonnet-5", "hosted_vllm/served"
WARFARIN = {"question": "Which needs monitoring?", "options": ["Aspirin", "Heparin", "Warfarin", "Clopidogrel"]}


@pytest.mark.parametrize(
    ("model", "options", "thinks"),
    [
        (SONNET, {}, True),
        (SONNET, {"reasoning_effort": "none"}, False),
        (SONNET, {"thinking": {"type": "disabled"}}, False),
        ("anthropic/claude-sonnet-5-5", {}, True),
        ("anthropic/claude-sonnet-5-5", {"reasoning_effort": "none"}, False),
        ("anthropic/claude-opus-5-5", {}, True),
        ("anthropic/claude-opus-5-20990101", {}, True),
        ("openrouter/anthropic/claude-sonnet-5", {"reasoning_effort": "none"}, False),
        ("openrouter/anthropic/claude-opus-5.5", {}, True),
        ("anthropic/claude-haiku-4-5", {}, False),
        ("anthropic/claude-haiku-4-5", {"thinking": {"type": "enabled", "budget_tokens": 2_000}}, True),
        ("gemini/gemini-2.5-flash", {"reasoning_effort": "none"}, False),
        ("gemini/gemini-3.5-flash", {"reasoning_effort": "none"}, True),
        ("hosted_vllm/openai/gpt-oss-20b", {}, True),
        ("openai/gpt-6-luna", {}, True),
        ("openai/gpt-6-luna", {"reasoning_effort": "none"}, False),
        ("openai/gpt-5.4", {}, False),
        (SERVED, {"reasoning_effort": "none"}, False),
    ],
)
def test_whether_a_model_thinks(model, options, thinks):
    lm = dspy.LM(model, **options)
    assert facts_of(route_of(lm)).thinks(build_request(lm, "-").config) is thinks


@pytest.mark.parametrize(
    ("model", "options", "sent"),
    [
        (SONNET, {"reasoning_effort": "none"}, {"type": "disabled"}),
        (SONNET, {"thinking": {"type": "disabled"}}, {"type": "disabled"}),
        (SONNET, {}, None),
        ("anthropic/claude-opus-5", {"reasoning_effort": "none"}, {"type": "disabled"}),
        ("anthropic/claude-haiku-5-5", {"reasoning_effort": "none"}, {"type": "disabled"}),
        ("anthropic/claude-sonnet-5-5", {"reasoning_effort": "none"}, {"type": "between_tools"}),
        ("anthropic/claude-sonnet-4-5", {"reasoning_effort": "none"}, None),
    ],
)
def test_claude_is_told_not_to_think_and_keeps_its_cache_marks(server, model, options, sent):
    server.model = lambda call: call.formatted(knows(call)[-3], "Long thought. " * 200)
    program = compiled(trainset=bank(6))
    server.reset()
    program(**ASKED, lm=lm_at(server, model, **options))
    assert [call.body.get("thinking") for call in server.calls] == [sent] * 3
    assert all(str(call.body).count("cache_control") == 2 for call in server.calls)


def test_what_was_measured_while_claude_still_thought_is_not_carried_on(server, monkeypatch):
    server.model = knows
    program = medprompt(k=0, votes=1, models=[lm_at(server, SONNET, reasoning_effort="none")])
    with monkeypatch.context() as without_switch:
        without_switch.setattr("medprompt_dspy.calls.models.off_switch_for", lambda *_: None)
        mp.evaluate(program, bank(2), out="run", progress=False)
        mp.calibrate(program, bank(12), max_error=0.5, progress=False).save("program.json")
    program.load("program.json")
    with pytest.raises(mp.CalibrationError, match="model"):
        program(**ASKED)
    program.calibration = None
    with pytest.raises(mp.RunFolderError, match="thinking"):
        mp.evaluate(program, bank(2), out="run", progress=False)


def test_a_cached_reply_that_thought_is_not_passed_off_as_one_that_did_not(server):
    content = [{"type": "thinking", "thinking": "", "signature": "s"}, {"type": "text", "text": "[A]"}]
    thought = {"content": content, "stop_reason": "end_turn", "usage": {"input_tokens": 9, "output_tokens": 900}}
    program, lm = medprompt(k=0, votes=1), lm_at(server, SONNET, reasoning_effort="none", cache=True)
    server.model = always(Sends(200, body=thought))
    assert program(**WARFARIN, lm=lm).answer == "A"
    server.model = lambda call: "[C]"
    assert [program(**WARFARIN, lm=lm).answer for _ in range(2)] == ["C", "C"] and len(server.calls) == 2


@pytest.mark.parametrize(
    ("model", "effort"),
    [
        ("anthropic/claude-opus-5-5", "none"),
        ("openrouter/anthropic/claude-sonnet-5.5", "none"),
        ("gemini/gemini-3.7-flash", "none"),
        ("gemini/gemini-3.8-flash", "minimal"),
        ("openai/gpt-6-astra", "none"),
        ("openai/gpt-6-luna", "minimal"),
        ("openai/gpt-5-pro", "low"),
        ("openai/o4-mini", "none"),
        ("openai/gpt-4.1-nano", "high"),
        ("xai/grok-4.6", "none"),
        ("groq/openai/gpt-oss-120b", "none"),
        ("ollama_chat/gpt-oss:20b", "none"),
    ],
)
def test_an_effort_that_a_model_lacks_is_refused_before_any_model_is_paid(server, model, effort):
    lm = lm_at(server, model, reasoning_effort=effort)
    panel = medprompt(k=0, models=[dspy.settings.lm, lm])
    for attempt in (
        lambda: mp.evaluate(panel, bank(2), progress=False),
        lambda: mp.estimate(panel, bank(2)),
        lambda: medprompt(k=0)(**ASKED, lm=lm),
        lambda: compiled(teacher=lm),
    ):
        with pytest.raises(dspy.LMUnsupportedFeatureError, match=f"no reasoning effort '{effort}'"):
            attempt()
    assert not server.calls


def test_a_model_that_always_thinks_has_room_to_in_a_follow_up(server):
    server.model = lambda call: knows(call) if call.follows_up else "Hard to say."
    medprompt(k=0, votes=1)(**ASKED, lm=lm_at(server, "anthropic/claude-opus-5-5", max_tokens=9_000))
    assert [call.body["max_tokens"] for call in server.calls] == [9_000, 9_000]


def only_thinks(thinking, finish_reason="stop"):
    def model(call):
        if call.follows_up:
            return "[B]"
        message = {"role": "assistant", "content": None, "reasoning_content": thinking}
        raise Sends(200, body={"model": "m", "choices": [{"message": message, "finish_reason": finish_reason}]})

    return model


@pytest.mark.parametrize(
    ("thinking", "answer", "calls"),
    [
        ("It needs INR checks.\nTherefore, the answer is [C].", "C", 1),
        ("It needs INR checks. [C]", "C", 1),
        ("It needs INR checks.\n**Answer: C**", "C", 1),
        ("I think the answer is [A]. Let me check the others first.", "B", 2),
        ("Hmm. So the answer is [A]?", "B", 2),
        ("It needs INR checks.", "B", 2),
    ],
)
def test_only_an_answer_that_ends_the_thinking_is_read_and_otherwise_the_model_is_asked(
    server, thinking, answer, calls
):
    server.model = only_thinks(thinking)
    prediction = medprompt(k=0, votes=1)(**WARFARIN, lm=lm_at(server, SERVED))
    assert (prediction.answer, len(server.calls)) == (answer, calls)
    assert prediction.reasoning == ("It needs INR checks." if calls == 1 else thinking)
    assert calls == 1 or server.calls[-1].turns[-2] == thinking


def test_fields_that_end_the_thinking_are_read(server):
    server.model = only_thinks("Money back.\n<reasoning>\nThey want money.\n</reasoning>\n<intent>\nrefund\n</intent>")
    assert medprompt("text -> intent", k=0, votes=1)(text="Pay me.", lm=lm_at(server, SERVED)).intent == "refund"


HIDDEN_THINKING = {
    "status": "completed",
    "output": [{"type": "reasoning", "summary": []}],
    "usage": {"input_tokens": 9, "output_tokens": 900, "output_tokens_details": {"reasoning_tokens": 900}},
}


@pytest.mark.parametrize(
    ("model", "replies"),
    [
        (SERVED, only_thinks("So the answer is [A].", "length")),
        ("openai/gpt-6-luna", always(Sends(200, body=HIDDEN_THINKING))),
    ],
)
def test_thinking_that_was_cut_off_or_hidden_is_no_answer_and_is_asked_for_once_more(server, model, replies):
    server.model = replies
    with dspy.context(lm=lm_at(server, model, cache=True)):
        for _ in range(2):
            result = mp.evaluate(medprompt(k=0, votes=1), bank(1), progress=False)
            assert result.records[0].unanswered and len(server.calls) == 2
