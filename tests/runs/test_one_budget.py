"""Every call of a run is under its cap, however it is made, and so is everything else that the run pays for."""

import asyncio
import logging
from pathlib import Path
from unittest import mock

import dspy
import pytest
from dspy import lm15
from dspy.clients import execution

import medprompt_dspy as mp
from tests.conftest import KEY, lm_at
from tests.simulated import ASKED, bank, knows, medprompt, write_bank

A_CALL = 0.001  # Dollars, near enough, at the prices below.


@pytest.fixture(autouse=True)
def priced(server):
    server.model = knows
    mp.set_price("openai/gpt-4.1-mini", input=0, output=A_CALL * 1e6 / 12)
    mp.set_price("openai/words", input=10, output=0)


def billed(server):
    replies = sum(call.tokens[2] for call in server.calls) * A_CALL / 12
    return replies + sum(map(len, server.embedded)) / 4 * 10 / 1e6


def hosted(server, **settings):
    return mp.Medprompt(embedder=dspy.Embedder("openai/words", api_base=server.url, api_key=KEY), **settings)


def short(server):
    return lm_at(server, max_tokens=16)


STUDIES = {
    "evaluate": lambda program, **run: mp.evaluate(program, bank(20, 100), **run),
    "ablate": lambda program, **run: mp.ablate(program, bank(20, 100), **run),
    "grid": lambda program, **run: mp.evaluate_grid(program, [bank(20, 100)], out="grid", **run),
    "tune": lambda program, **run: mp.tune(program, bank(20, 100), **run),
}


@pytest.mark.parametrize("study", STUDIES)
def test_embedding_demos_and_answers_share_one_cap(server, study):
    with dspy.context(lm=short(server)), pytest.raises(mp.BudgetExceededError):
        STUDIES[study](hosted(server), trainset=bank(60), max_cost=0.03, progress=False)
    assert server.embedded and server.calls and billed(server) <= 0.03 + 2 * A_CALL


def test_the_command_embeds_under_the_same_cap(cli, server):
    write_bank(Path("train.jsonl"), bank(60))
    write_bank(Path("test.jsonl"), bank(20, 100))
    prices = ("--price", f"openai/gpt-4.1-mini=0,{A_CALL * 1e6 / 12}", "--price", "openai/words=10,0")
    line = ("test.jsonl", "--train", "train.jsonl", "--max-tokens", 16, "--max-cost", 0.03, "--out", "run")
    cli("eval", *line, *prices, status=3)
    assert server.calls and billed(server) <= 0.03 + 2 * A_CALL


@pytest.mark.parametrize("study", ["evaluate", "ablate", "grid"])
def test_a_teleprompters_own_cap_holds_for_its_demos_and_not_for_the_answers(server, study):
    def run(cap):
        teleprompter = mp.BootstrapVerifiedCoT(max_cost=cap)
        return STUDIES[study](medprompt(votes=3), trainset=bank(8), teleprompter=teleprompter, progress=False)

    with dspy.context(lm=short(server)):
        with pytest.raises(mp.BudgetExceededError, match=r"budget of \$0\.004"):
            run(0.004)
        assert billed(server) <= 0.004 + A_CALL
        run(0.02)
    assert billed(server) > 0.04


def test_a_run_inside_another_keeps_its_own_cap(server):
    def metric(example, prediction):
        return mp.evaluate(medprompt(k=0), bank(20, 50), max_cost=0.003).accuracy

    with dspy.context(lm=short(server)), pytest.raises(mp.BudgetExceededError, match=r"budget of \$0\.003"):
        mp.evaluate(medprompt(k=0, votes=1), bank(1), metric=metric, progress=False)
    assert len(server.calls) <= 5


def test_nothing_is_paid_before_every_job_is_checked(server):
    unlabelled = [example.without("answer") for example in bank(4, 100)]
    for study in (mp.evaluate, mp.ablate):
        with pytest.raises(ValueError, match="no label"):
            study(hosted(server), unlabelled, trainset=bank(8), progress=False)
    assert not server.embedded and not server.calls


class Calls(dspy.Module):
    def __init__(self, how):
        self.how = how

    def forward(self, question, options):
        lm = dspy.settings.lm
        return str(self.how(lm, lm15.Request(model=lm.model, messages=(lm15.Message.user(question),))))


@pytest.mark.parametrize(
    ("how", "calls"),
    [
        (lambda lm, request: lm(request), 1),
        (lambda lm, request: lm(request=request), 1),
        (lambda lm, request: lm(prompt=request), 1),
        (lambda lm, request: lm(str(request), n=2), 2),
        (lambda lm, request: asyncio.run(lm.acall(request=request)), 1),
    ],
)
def test_a_call_is_counted_however_its_arguments_are_given(server, how, calls):
    result = mp.evaluate(Calls(how), bank(3), metric=lambda *pair: 1, progress=False)
    assert result.spent.calls == result.cost.calls == len(server.calls) == 3 * calls and not result.errors


@pytest.mark.parametrize(("owner", "name"), [(dspy.BaseLM, "__call__"), (execution, "execute")])
def test_a_hosts_patch_leaves_no_later_call_uncounted(server, owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)):
        during = mp.evaluate(medprompt(k=0), bank(2), progress=False)
    after = mp.evaluate(medprompt(k=0), bank(2), progress=False)
    assert during.spent.calls == after.spent.calls == len(server.calls) / 2 == 6


def test_a_run_leaves_no_filter_on_dspys_log_and_no_hold_on_later_calls(server):
    before = list(logging.getLogger("dspy.clients.lm").filters)
    mp.evaluate(medprompt(k=0), bank(1), max_cost=1, progress=False)
    assert logging.getLogger("dspy.clients.lm").filters == before == []
    assert dspy.Predict(mp.MultipleChoice)(**ASKED).answer and dspy.settings.lm.history[-1]["cost"]


@pytest.mark.parametrize("study", [mp.evaluate, mp.ablate])
def test_a_benchmarks_name_as_trainset_means_its_training_split(study):
    result = study(medprompt(k=1, votes=1), bank(1), trainset="samples", progress=False)
    pooled = getattr(result, "whole", result).settings["demos"][0]["pool_questions"]
    assert pooled == len(mp.load_questions("samples", split="train")) != len(mp.load_questions("samples"))


def test_with_the_cache_off_a_resumed_study_pays_for_nothing_twice(server):
    def ablate(out, **cap):
        return mp.ablate(hosted(server, k=2, votes=3), bank(4, 100), trainset=bank(8), out=out, progress=False, **cap)

    with dspy.context(lm=short(server)):
        calls = ablate("whole").spent.calls
        assert len(server.embedded) == len(set(server.embedded)) == 12
        server.reset()
        with pytest.raises(mp.BudgetExceededError):
            ablate("resumed", max_cost=calls * A_CALL / 2)
        ablate("resumed")
    assert len(server.calls) == calls


def test_a_cap_that_buys_nothing_says_whose_it_is():
    with pytest.raises(mp.BudgetExceededError, match=r"teleprompter's budget .* needs a higher max_cost"):
        mp.evaluate(medprompt(), bank(1, 100), trainset=bank(8), teleprompter=mp.BootstrapVerifiedCoT(max_cost=1e-6))
