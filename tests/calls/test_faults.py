"""Each provider's signals, in the bodies that its docs and its users' reports show."""

import asyncio
import threading
import time

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault as Sends
from medprompt_dspy.calls import sending
from medprompt_dspy.calls.faults import Fault, fault_of
from medprompt_dspy.calls.models import route_of
from medprompt_dspy.calls.pace import Turn
from medprompt_dspy.concurrency import SYNC
from tests.calls.test_gateway import always
from tests.conftest import lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt

OPENAI, CLAUDE, GEMINI = "openai/gpt-6-luna", "anthropic/claude-haiku-4-5", "gemini/gemini-2.5-flash"
ROUTER, SERVED = "openrouter/openai/gpt-6-luna", "hosted_vllm/served"


def openai(message, code=None):
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def anthropic(kind, message):
    return {"type": "error", "error": {"type": kind, "message": message}}


def gemini(status, message, *details):
    return {"error": {"message": message, "status": status, "details": details}}


def chat(content, finish_reason):
    return {"model": "m", "choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


def claude(stop_reason):
    return {"model": "m", "content": [], "stop_reason": stop_reason, "usage": {"input_tokens": 9, "output_tokens": 0}}


TOKENS_A_MINUTE = anthropic("rate_limit_error", "This would exceed the rate limit of 20,000 input tokens per minute.")
QUOTA = "Quota exceeded for metric: generativelanguage.googleapis.com/input_token_count, limit: 250000"
RETRY_IN = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "45s"}
FOR_TODAY = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"}]}
CROWDED = {"error": {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}}
FLAT = {"object": "error", "message": "This model's maximum context length is 4096 tokens.", "code": 400}
SIGNALS = [
    (CLAUDE, 429, TOKENS_A_MINUTE, Fault.WAIT),
    (CLAUDE, 529, anthropic("overloaded_error", "Overloaded"), Fault.WAIT),
    (GEMINI, 429, gemini("RESOURCE_EXHAUSTED", QUOTA, RETRY_IN), Fault.WAIT),
    (OPENAI, 429, openai("Rate limit reached on tokens per min (TPM).", "rate_limit_exceeded"), Fault.WAIT),
    (OPENAI, 429, openai("Request too large for it on tokens per min (TPM).", "rate_limit_exceeded"), Fault.OVERFLOW),
    (OPENAI, 400, openai("Your input exceeds the context window.", "context_length_exceeded"), Fault.OVERFLOW),
    (CLAUDE, 400, anthropic("invalid_request_error", "prompt is too long: 200251 tokens > 200000"), Fault.OVERFLOW),
    (GEMINI, 400, gemini("INVALID_ARGUMENT", "The input token count exceeds the maximum allowed."), Fault.OVERFLOW),
    (SERVED, 400, FLAT, Fault.OVERFLOW),
    (OPENAI, 400, openai("We can't help with that.", "bio_policy"), Fault.REFUSED),
    (OPENAI, 200, {"status": "failed", "error": {"code": "bio_policy", "message": "No."}, "output": []}, Fault.REFUSED),
    (GEMINI, 200, {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}, Fault.REFUSED),
    (GEMINI, 200, {"candidates": [{"finishReason": "RECITATION"}]}, Fault.REFUSED),
    (ROUTER, 403, {"error": {"code": 403, "message": "No.", "metadata": {"reasons": ["self-harm"]}}}, Fault.REFUSED),
    (CLAUDE, 200, claude("refusal"), Fault.REFUSED),
    (SERVED, 200, chat(None, "content_filter"), Fault.REFUSED),
    (OPENAI, 400, openai("Unsupported parameter: 'temperature' is not supported with this model."), Fault.HOPELESS),
    (OPENAI, 400, openai("No.", "unsupported_value"), Fault.HOPELESS),
    (GEMINI, 400, gemini("INVALID_ARGUMENT", "Thinking level is unsupported: THINKING_LEVEL_MINIMAL"), Fault.HOPELESS),
    (GEMINI, 400, gemini("INVALID_ARGUMENT", "'minimal' is not a supported thinking level."), Fault.HOPELESS),
    (
        CLAUDE,
        400,
        anthropic("invalid_request_error", "You have reached your specified API usage limits."),
        Fault.HOPELESS,
    ),
    (CLAUDE, 400, anthropic("invalid_request_error", "`temperature` is deprecated for this model."), Fault.HOPELESS),
    (OPENAI, 429, openai("You exceeded your current quota.", "insufficient_quota"), Fault.HOPELESS),
    (GEMINI, 429, gemini("RESOURCE_EXHAUSTED", QUOTA, FOR_TODAY), Fault.HOPELESS),
    (ROUTER, 403, {"error": {"code": 403, "message": "Key limit exceeded"}}, Fault.HOPELESS),
    (SERVED, 200, {"model": "m", "choices": []}, Fault.TRY_AGAIN),
    (SERVED, 200, chat("", "stop"), Fault.TRY_AGAIN),
    (SERVED, 200, chat("The answer is A", "abort"), Fault.TRY_AGAIN),
    (ROUTER, 200, chat("The answer is A", "error"), Fault.TRY_AGAIN),
    (CLAUDE, 200, claude("end_turn"), Fault.TRY_AGAIN),
    (OPENAI, 200, {"status": "completed", "output": []}, Fault.TRY_AGAIN),
    (OPENAI, 503, openai("The engine is overloaded."), Fault.TRY_AGAIN),
    (OPENAI, 400, openai("The image is not valid.", "invalid_image"), Fault.FAILED),
]
TYPES = {
    Fault.WAIT: dspy.LMRateLimitError,
    Fault.OVERFLOW: dspy.ContextWindowExceededError,
    Fault.REFUSED: mp.RefusedError,
}


@pytest.mark.parametrize(("model", "status", "body", "meaning"), SIGNALS)
def test_what_each_signal_means(server, model, status, body, meaning):
    server.model, program = always(Sends(status, body=body)), medprompt(k=0, votes=1)
    with dspy.context(lm=lm_at(server, model, num_retries=0)):
        for ask in (lambda: program(**ASKED), lambda: asyncio.run(program.acall(**ASKED))):
            with pytest.raises(TYPES.get(meaning, dspy.LMError)) as caught:
                ask()
            assert fault_of(caught.value) is meaning
            assert caught.value.retry_after == (45 if "retryDelay" in str(body) else None)
            assert body is not FLAT or "4096 tokens" in str(caught.value)
            sending._pace.cache_clear()
    assert len(server.calls) == 2


def on(number, fault, model=knows):
    return lambda call: always(fault)(call) if f"c{number} " in call.turns[-1] else model(call)


def test_a_token_rate_limit_costs_no_demo_and_no_training_question(server):
    server.model = lambda call: knows(call) if len(server.calls) % 7 else always(Sends(429, body=TOKENS_A_MINUTE))(call)
    with dspy.context(lm=lm_at(server, CLAUDE)):
        program = compiled()
        result = mp.evaluate(program, bank(6, 100), progress=False)
    assert (len(program.pool), result.errors, result.summary.short_of_demos) == (24, 0, 0)


@pytest.mark.parametrize("signal", [each for each in SIGNALS if each[3] is Fault.REFUSED and each[0] != GEMINI])
def test_a_refused_question_is_named_asked_once_and_blocks_nothing(server, signal):
    model, status, body, _ = signal
    server.model = on(5, Sends(status, body=body))
    with dspy.context(lm=lm_at(server, model)):
        pool = compiled(trainset=bank(8), attempts=3).pool
        assert (len(pool), len(server.calls)) == (7, 8) and "refused: Case c5" in pool.left_out()[0]
        result = mp.evaluate(medprompt(k=0), bank(8), progress=False)
        assert (result.errors, result.accuracy) == (0, 7 / 8) and "scored zero: Case c5" in str(result)
        with pytest.warns(UserWarning) as warned:
            assert mp.calibrate(medprompt(k=0), bank(8), progress=False).calibration.questions == 7
    assert "Case c5" in str(warned[0].message)


def test_a_filter_that_stops_one_reply_among_readable_ones_spoils_only_that_ballot(server):
    first = ASKED["options"]
    server.model = lambda call: (
        knows(call) if [*call.options.values()] == first else always(Sends(400, code="bio_policy"))(call)
    )
    assert [ballot.spoiled for ballot in medprompt(k=0, votes=3)(**ASKED).ballots] == [False, True]


def test_an_unsupported_parameter_stops_the_run_at_once(server):
    server.model = always(Sends(400, "Unsupported parameter: 'temperature'"))
    with pytest.raises(dspy.LMInvalidRequestError, match="temperature"):
        mp.evaluate(medprompt(k=0), bank(12), progress=False)


def test_an_empty_reply_is_an_error_that_the_next_run_completes(server, disk_cache):
    server.model = lambda call: "" if "c1 " in call.turns[-1] else knows(call)
    with dspy.context(lm=lm_at(server, cache=True)):
        first = mp.evaluate(medprompt(k=0), bank(4), out="run", progress=False)
        assert first.errors == 1 and "%" not in str(first) and ">Unfinished<" in first.report()
        assert first.spent.calls == len(server.calls)
        server.model = knows
        assert mp.evaluate(medprompt(k=0), bank(4), out="run", progress=False).accuracy == 1


def test_a_server_whose_slots_share_one_context_gets_fewer_calls_at_once(server):
    server.model = knows
    program = compiled()
    server.model = lambda call: always(Sends(500, body=CROWDED))(call) if server._in_flight > 1 else knows(call)
    with dspy.context(lm=lm_at(server, SERVED)):
        result = mp.evaluate(program, bank(30, 100), progress=False)
        assert (result.errors, result.summary.short_of_demos) == (0, 0)
        server.model = lambda call: always(Sends(500, body=CROWDED))(call) if len(call.turns) > 5 else knows(call)
        assert len(program(**ASKED).demos) == 2


def pace_of(lm):
    return sending.Sender(lm, {}, route_of(lm), None, SYNC)._pace


def test_a_rate_limit_holds_back_only_its_own_key_and_model(server):
    fault = Sends(429)
    fault.retry_after = "300"
    server.model = always(fault)
    with pytest.raises(dspy.LMRateLimitError):
        medprompt(k=0, votes=1)(**ASKED, lm=lm_at(server, num_retries=0))
    models = [lm_at(server, model_type="chat"), lm_at(server, api_key="another"), lm_at(server, OPENAI)]
    assert [isinstance(pace_of(lm).start(time.monotonic()), Turn) for lm in models] == [False, True, True]


def test_a_server_whose_queue_outlasts_the_timeout_gets_fewer_calls_at_once(server):
    released = threading.Event()
    server.model = lambda call: (len(server.calls) <= 4 and released.wait(60), knows(call))[1]
    try:
        with dspy.context(lm=lm_at(server, SERVED, timeout=1)):
            assert not mp.evaluate(medprompt(k=0, votes=1), bank(4), progress=False).errors
    finally:
        released.set()
    assert pace_of(lm_at(server, SERVED)).width <= 2


def test_an_address_that_lacks_v1_is_pointed_out(server):
    server.model = always(Sends(404, body=b"404 page not found"))
    with pytest.raises(dspy.LMError) as caught:
        medprompt(k=0)(**ASKED, lm=lm_at(server, "ollama_chat/served", api_base=server.url.removesuffix("/v1")))
    assert "end in /v1" in caught.value.__notes__[0]


def test_a_limit_that_will_not_lift_stops_the_run(server):
    fault = Sends(429)
    fault.retry_after = "7200"
    server.model = always(fault)
    with pytest.raises(dspy.LMRateLimitError, match="won't lift"):
        compiled()


@pytest.mark.parametrize(("context", "demos"), [(10**6, 5), (1_200, 4), (700, 2)])
@pytest.mark.parametrize("model", ["ollama_chat/served", SERVED])
def test_a_prompt_that_the_server_cut_in_silence_is_an_overflow(server, model, context, demos):
    server.model = lambda call: call.formatted(knows(call)[-3], "Long thought. " * 60) if call.options else "Counted."
    program = compiled()
    server.context_tokens = context
    with dspy.context(lm=lm_at(server, model)):
        assert len(program(**ASKED).demos) == demos
    assert len(server.calls[-1].prompt) // 4 <= context


def test_a_tokenizer_that_needs_few_tokens_is_not_taken_for_a_cut(server, monkeypatch):
    server.model = lambda call: call.formatted(knows(call)[-3], "Long thought. " * 60) if call.options else "Counted."
    program = compiled()
    monkeypatch.setattr("evals.loopback.CHARS_PER_TOKEN", 7)
    server.reset()
    with dspy.context(lm=lm_at(server, SERVED)):
        result = mp.evaluate(program, bank(10, 100), num_threads=1, progress=False)
    assert not result.summary.short_of_demos and len(server.calls) == result.cost.calls + 4


@pytest.mark.parametrize("model", [SERVED, "openai/gpt-6-luna"])
def test_a_hosted_model_is_not_probed_and_a_failed_probe_costs_no_reply(server, monkeypatch, model):
    server.model = lambda call: call.formatted(knows(call)[-3], "Long thought. " * 60) if call.options else 1 / 0
    program = compiled()
    monkeypatch.setattr("evals.loopback.CHARS_PER_TOKEN", 7)
    server.reset()
    assert len(program(**ASKED, lm=lm_at(server, model)).demos) == 5
    assert any(not call.options for call in server.calls) == (model == SERVED)
