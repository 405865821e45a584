import asyncio
import itertools
import subprocess
import sys
import traceback
from pathlib import Path

import dspy
import pytest
from dspy import lm15
from dspy.streaming import StreamListener, StreamResponse

import medprompt_dspy as mp
from tests.conftest import ROOT, lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt, question


def test_a_traceback_at_the_model_call_reads_as_the_method(server):
    stacks = []

    class Engine:
        def complete(self, request):
            stacks.append([Path(frame.filename).stem for frame in traceback.extract_stack()])
            return lm15.Response(None, "m", lm15.Message.assistant("[A]"), "stop", lm15.Usage())

    compiled(medprompt(votes=1))(**ASKED, lm=dspy.LM("m", engine=Engine(), cache=False))
    path = ["shuffle_vote", "ballot", "knn_demos", "predictor", "plain", "gateway", "sending"]
    assert [name for name in dict.fromkeys(stacks[0]) if name in path] == path


def test_mypy_knows_the_names_and_the_settings(monkeypatch):
    lines = ["import medprompt_dspy as mp", "mp.Medprompt(votes=3)", "mp.Medprompt(vots=3)", "mp.NoSuchName"]
    Path("use.py").write_text("\n".join([*lines, "mp.estimate(mp.Medprompt(), limt=3)"]))
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    said = subprocess.run([sys.executable, "-m", "mypy", *options, "use.py"], capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in said.splitlines() if "error:" in line] == ["3", "4", "5"], said


def test_every_exported_name_loads_and_every_error_of_ours_is_exported():
    from medprompt_dspy import errors

    exported = {getattr(mp, name) for name in mp.__all__}
    assert {
        each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)
    } <= exported


def test_every_setting_can_be_changed_later(server):
    program = compiled()
    assert repr(program) == f"Medprompt(k=5, votes=5, reasoning=True, pool={len(program.pool)} demos)"
    program.reasoning, program.consensus, program.field = False, "model", "answer"
    assert len(program(**ASKED).ballots) == 5 and "step by step" not in server.calls[-1].system
    assert (program.voting.consensus, program.voting.field) == ("model", "answer")
    with pytest.raises(ValueError, match="consensus must be"):
        program.consensus = "loudest"
    with pytest.raises(AttributeError, match="new Medprompt"):
        program.signature = mp.SelectAll
    program.embedder = lambda texts: [[1.0, 2.0]] * len(texts)
    assert program.voting.embedding.embedder is program.module.embedder
    with pytest.raises(mp.EmbedderError, match="built with"):
        program(**ASKED)


def test_demos_without_reasoning_are_not_passed_off_as_reasoned(server):
    program = compiled(medprompt(reasoning=False))
    program.reasoning = True
    with pytest.raises(mp.PoolError, match="reasoning=False"):
        program(**ASKED)


def test_neighbours_cost_no_call(server):
    program, untried = compiled(), compiled(for_inputs=[])
    server.reset()
    neighbours = program.neighbours(**ASKED)
    assert [each.status for each in untried.neighbours(**ASKED)] == ["untried"] * 5 and not server.calls
    assert neighbours == program(**ASKED).demos


def test_a_positional_argument_is_explained():
    with pytest.raises(TypeError, match="Medprompt takes its inputs by name"):
        medprompt(k=0)("Which?", ["x", "y"])


@pytest.mark.parametrize("adapter", [None, dspy.XMLAdapter()])
def test_with_several_completions_a_ballot_keeps_the_one_that_it_voted_by(server, adapter):
    letters = itertools.cycle("BC")
    server.model = lambda call: call.formatted(letter := next(letters), f"Surely {letter}.")
    with dspy.context(lm=lm_at(server, n=2), adapter=adapter):
        (ballot,) = medprompt(k=0, votes=1)(**ASKED).ballots
    assert (ballot.vote, "Surely B" in ballot.reply, ballot.usage.calls, ballot.model) == (
        "B",
        True,
        2,
        "openai/gpt-4.1-mini",
    )


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("adapter", [None, mp.PlainAdapter(), dspy.ChatAdapter()])
@pytest.mark.parametrize("listens", [False, True])
def test_the_first_ballot_streams_and_the_prediction_comes_last(server, is_async, adapter, listens):
    server.model = knows
    program = compiled(trainset=bank(6))
    server.reset()
    listeners = [StreamListener("reasoning"), StreamListener("answer")] * listens

    async def streamed():
        stream = dspy.streamify(program, stream_listeners=listeners, is_async_program=is_async)
        return [each async for each in stream(**ASKED)]

    with dspy.context(adapter=adapter):
        *chunks, prediction = asyncio.run(streamed())
    assert prediction.votes == {question(1000).answer: 3}
    assert sum(bool(call.body.get("stream")) for call in server.calls) == 1
    if listens:
        assert all(isinstance(chunk, StreamResponse) for chunk in chunks)
        texts = ["".join(c.chunk for c in chunks if c.signature_field_name == name) for name in ("reasoning", "answer")]
        assert texts == ["The sign fits.", prediction.answer]
    else:
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == prediction.ballots[0].reply


def test_a_module_with_only_forward_streams_in_async_code(server):
    class Mine(dspy.Module):
        def __init__(self):
            self.predict = dspy.Predict(mp.MultipleChoice)

        def forward(self, **inputs):
            return self.predict(**inputs)

    async def streamed():
        return [each async for each in dspy.streamify(mp.ShuffleVote(Mine()), is_async_program=True)(**ASKED)]

    server.model = knows
    *chunks, prediction = asyncio.run(streamed())
    assert chunks and prediction.answer == question(1000).answer


def test_weights_and_models_can_be_set_in_either_order():
    program, models = medprompt(), [dspy.LM("openai/a"), dspy.LM("openai/b")]
    program.weights = [1, 3]
    program.models = models
    assert program.weights == [1, 3]
    program.models = models[:1]
    assert program.weights is None
    with pytest.raises(ValueError, match="reasoning must be one of"):
        program.reasoning = "no"
