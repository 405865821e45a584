import gc
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault, Loopback
from evals.payloads import Cut
from tests.calls.test_faults import on
from tests.conftest import KEY, lm_at
from tests.simulated import ASKED, bank, compiled, medprompt, write_bank


@pytest.mark.skipif(os.name != "posix", reason="sets a limit on open files")
def test_64_threads_run_under_256_open_files(cli, server):
    write_bank(Path("bank.jsonl"), bank(250))
    line = [sys.executable, "-m", "medprompt_dspy", "eval", "bank.jsonl", "--leave-one-out", "--threads", "64"]
    line += [
        "--model",
        "m",
        "--api-base",
        server.url,
        "--embedder",
        "e",
        "--embedder-api-base",
        server.url,
        "--out",
        "run",
    ]
    finished = subprocess.run(["sh", "-c", 'ulimit -n 256 && exec "$@"', "-", *line], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    ("program", "reply", "cause"),
    [
        (lambda: medprompt(k=0), Cut("First, the"), "cut off"),
        (lambda: compiled(trainset=bank(900), for_inputs=[]), Cut("First, the"), "cut off"),
        (lambda: dspy.Predict(mp.MultipleChoice), "As a poem?", "As a poem"),
    ],
)
def test_a_run_with_no_readable_reply_stops_soon_and_says_why(server, program, reply, cause):
    server.model = lambda call: reply
    with pytest.raises(mp.UnreadableRunError, match=cause):
        mp.evaluate(program(), bank(300, 1000), progress=False)
    assert len(server.calls) <= 130


def test_thinking_that_uses_up_the_reply_is_named(server):
    def thinks(call):
        call.thinking = "hmm " * 50
        return Cut("")

    server.model = thinks
    with pytest.raises(mp.NoAnswerError, match="while the model was thinking"):
        medprompt(k=0)(**ASKED)


@pytest.mark.parametrize("fails_from", [0, 10])
def test_a_cache_that_takes_no_more_stops_the_run_at_once(server, disk_cache, monkeypatch, fails_from):
    write = dspy.cache.disk_cache.set

    def full(*args):
        if len(server.calls) >= fails_from:
            raise OSError(28, "No space left on device")
        return write(*args)

    monkeypatch.setattr(dspy.cache.disk_cache, "set", full)
    with dspy.context(lm=lm_at(server, cache=True)), pytest.raises(mp.CacheError, match="full or read-only"):
        compiled(trainset=bank(300))
    assert len(server.calls) <= fails_from + (16 if fails_from else 0)


def test_a_cache_that_cannot_be_opened_is_one_line(cli, server, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("DSPY_CACHEDIR", "file/cache")
    stderr = cli("eval", "samples", "--k", 0, "--out", "run", status=1).stderr
    assert stderr.count("\n") == 1 and "--cache-dir" in stderr and not server.calls


@pytest.mark.parametrize("adapter", [None, dspy.JSONAdapter()])
def test_half_an_emoji_is_stored_saved_and_sent_on(server, disk_cache, adapter):
    server.model = lambda call: call.formatted("A", "Half \ud83d of it.")
    with dspy.context(lm=lm_at(server, cache=True), adapter=adapter):
        program = compiled()
        program.save("saved.json")
        assert mp.evaluate(program, bank(2, 100), out="run", progress=False).errors == 0
    assert "Half \ufffd of it." in json.dumps(server.calls[-1].turns, ensure_ascii=False)
    with pytest.raises(ValueError, match="half of an emoji"):
        program(question="\ud83d?", options=["x", "y"])


def test_a_training_question_that_always_fails_is_named_and_the_rest_is_kept(cli, server):
    server.model = on(0, Fault(500))
    write_bank(Path("train.jsonl"), bank(12))
    write_bank(Path("test.jsonl"), bank(1, 1000))
    assert "failed: Case c0" in cli("compile", "train.jsonl", "--out", "exam.json", status=1).stdout
    assert "Accuracy 100" in cli("eval", "test.jsonl", "--program", "exam.json", "--out", "saved").stdout
    printed = cli("eval", "test.jsonl", "--train", "train.jsonl", "--out", "on-demand").stdout
    assert "Accuracy 100" in printed and "failed: Case c0" in printed


def test_a_terminal_that_lacks_a_character_gets_it_spelt_out(cli, server, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert "\\u03b2-blocker" in cli("ask", "Which?", "-o", "true β-blocker", "-o", "x", "--k", 0).stdout


@pytest.mark.parametrize("name", ["gpt-oss:20b", "gpt-4o", "claude-distill", "openai/gpt-oss-20b", "bedrock-tiny"])
def test_a_served_models_own_name_is_kept_and_sent_no_key(cli, server, monkeypatch, name):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    cli("ask", "Which?", "-o", "x", "-o", "y", "--k", 0, "--model", name, "--api-base", server.url, connect=False)
    call = server.calls[0]
    assert (call.path, call.body["model"]) == ("/v1/chat/completions", name) and KEY not in str(call.headers)


@pytest.mark.parametrize("how", ["lm", "config"])
def test_the_judge_goes_where_the_ballots_went(server, how):
    with Loopback(lambda call: call.formatted("A" if call.options else f"idea {len(mine.calls)}", "Why.")) as mine:
        setting = {"lm": lm_at(mine)} if how == "lm" else {"config": {"api_base": mine.url}}
        medprompt("case -> advice", k=0, votes=3, consensus="model", prefer="speed")(case="private", **setting)
    assert not server.calls


@pytest.mark.skipif(importlib.util.find_spec("litellm") is not None, reason="needs LiteLLM to be absent")
@pytest.mark.parametrize(("model", "options"), [("bedrock/any", {}), ("hosted_vllm/any", {"extra_body": {"a": 1}})])
@pytest.mark.parametrize("signature", [mp.MultipleChoice, "question -> answer"])
def test_a_model_that_needs_litellm_names_the_extra(server, model, options, signature):
    with dspy.context(lm=lm_at(server, model, **options)), pytest.raises(ImportError, match=r"\.\[litellm\]"):
        medprompt(signature, k=0)(**ASKED)


def test_a_run_leaves_the_garbage_collector_as_it_found_it(server):
    before, during = gc.get_threshold(), set()
    mp.evaluate(medprompt(k=0), bank(2), metric=lambda *pair: during.add(gc.get_threshold()), progress=False)
    assert during == {before}
