import time
import zlib

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from medprompt_dspy.calls import batch
from tests.calls.batch_server import BatchServer
from tests.conftest import lm_at
from tests.simulated import bank, biased, compiled, knows, medprompt, outcomes, refuses_logprobs, words, write_bank
from tests.test_composition import pipeline


@pytest.fixture
def service(disk_cache):
    with BatchServer(biased, words) as running, dspy.context(lm=lm_at(running, cache=True)):
        yield running


def in_batches(program, questions):
    return mp.evaluate(program, questions, batch=True, progress=False)


@pytest.mark.parametrize("model_type", ["auto", "chat"])
def test_the_same_pool_and_records_at_half_price_in_few_rounds(server, service, model_type):
    with dspy.context(lm=lm_at(server)):
        direct_program = compiled()
        direct = mp.evaluate(direct_program, bank(20, 100), progress=False)
    with dspy.context(lm=lm_at(service, cache=True, model_type=model_type)):
        program = compiled(batch=True)
        result = in_batches(program, bank(20, 100))
        assert mp.evaluate(program, bank(20, 100), progress=False).spent.calls == 0
    assert program.pool.fingerprint == direct_program.pool.fingerprint and outcomes(result) == outcomes(direct)
    assert result.cost.dollars == pytest.approx(direct.cost.dollars / 2)
    assert service.sizes == [24, 60, 2 * sum(len(record.ballots) > 3 for record in result.records)]
    assert result.spent.calls == sum(service.sizes[1:])
    assert not service.files and all(call.body["store"] is False for call in service.calls)


def test_retries_take_a_third_round_at_most(service):
    service.model = lambda call: biased(call) if zlib.crc32(call.prompt.encode()) % 4 else "Pass."
    assert in_batches(medprompt(k=0), bank(30)).summary.spoiled_ballots and len(service.sizes) == 3


def test_what_expired_or_failed_is_submitted_again_but_not_forever(service):
    def fails_on_one(call):
        if "c0 " in call.turns[-1]:
            raise Fault(500)
        return knows(call)

    service.model, service.expire_once = fails_on_one, 4
    result = in_batches(medprompt(k=0, votes=1), bank(10))
    assert (service.sizes[0], len(service.sizes), result.errors, result.accuracy, service.files) == (10, 3, 1, 0.9, {})


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 4), ("MAX_BYTES", 2_500)])
def test_files_stay_under_the_limits(service, monkeypatch, limit, value):
    monkeypatch.setattr(batch, limit, value)
    compiled(trainset=bank(10), batch=True)
    assert sum(service.sizes) == 10 and max(service.sizes) <= 4


def test_an_on_demand_pool_fills_in_batches(service):
    assert in_batches(compiled(trainset=bank(200), for_inputs=[]), bank(3, 1000)).errors == 0
    assert len(service.sizes) <= 6


def test_a_budget_limits_what_is_submitted(service):
    with pytest.raises(mp.BudgetExceededError):
        compiled(trainset=bank(300), batch=True, max_cost=0.002)
    assert 0 < sum(service.sizes) < 300


@pytest.mark.parametrize("headroom", [1.5, 4])
def test_a_cap_that_covers_the_run_adds_few_rounds(service, headroom):
    service.model, service.obeys_limits = lambda call: "word" * 190 + knows(call), True
    with dspy.context(lm=lm_at(service, cache=True, temperature=1)):
        bill = compiled(trainset=bank(200), batch=True).pool.report.usage.dollars
    service.sizes.clear()
    assert len(compiled(trainset=bank(200), batch=True, max_cost=headroom * bill).pool) == 200
    assert len(service.sizes) <= (1 if headroom > 2 else 2)


def test_long_replies_cannot_pass_the_cap_and_none_that_it_cut_is_kept(service):
    service.model, service.obeys_limits = lambda call: "word" * 9_000 + knows(call), True
    teleprompter = mp.BootstrapVerifiedCoT(batch=True, max_cost=0.05, progress=False)
    with pytest.raises(mp.BudgetExceededError):
        teleprompter.compile(medprompt(), trainset=bank(30))
    assert teleprompter.spent.dollars <= 0.05 and len(service.sizes) <= 3
    assert len(compiled(trainset=bank(30), batch=True).pool) == 30


def test_jobs_fit_under_the_accounts_queue_limit(service):
    service.model, service.queue_tokens = knows, 1_500
    assert len(compiled(trainset=bank(100), batch=True).pool) == 100 and not service.files
    assert [batch["status"] for batch in service.batches.values()].count("failed") == 1
    assert sum(service.sizes[1:]) == len(service.calls) == 100


def test_it_refuses_what_it_cannot_do(service):
    with pytest.raises(ValueError, match="one predictor"):
        compiled(pipeline(), batch=True)
    for lm, cause in ((lm_at(service, "anthropic/claude-haiku-4-5"), "openai/"), (lm_at(service), "disk cache")):
        with dspy.context(lm=lm), pytest.raises(ValueError, match=cause):
            compiled(batch=True)
    assert not service.batches


def test_after_a_kill_the_command_rejoins_its_job(cli, service, tmp_path):
    line = (
        "compile",
        write_bank(tmp_path / "train.jsonl", bank(10)),
        "--out",
        "saved.json",
        "--batch",
        "--api-base",
        service.url,
    )
    service.paused = True
    with cli(*line, wait=False) as process:
        while not service.batches and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    service.paused = False
    assert "Saved" in cli(*line).stdout
    assert (service.sizes, service.files) == ([10], {})


def test_a_reply_that_holds_an_error_is_submitted_again(service):
    complete, failures = service.complete, [{"status": "failed", "error": {"code": "server_error", "message": "Oops"}}]
    service.complete = lambda *request: failures.pop() if failures else complete(*request)
    assert in_batches(medprompt(k=0, votes=1), bank(3)).errors == 0 and (service.sizes, service.files) == ([3, 1], {})


def test_an_ablations_configurations_share_their_rounds(service):
    service.model = knows
    assert mp.ablate(medprompt(), bank(4, 100), trainset=bank(30), batch=True, progress=False).errors == 0
    assert len(service.sizes) <= 3


def test_a_soft_vote_does_without_probabilities_that_a_job_refuses(service):
    service.model = refuses_logprobs
    assert in_batches(medprompt(k=0, soft=True), bank(3)).accuracy == 1


def test_a_batch_reply_costs_half_of_the_users_price(service):
    mp.set_price("openai/gpt-4.1-mini", input=100, output=100)
    result = in_batches(medprompt(k=0, votes=1), bank(3))
    tokens = result.cost.fresh_tokens + result.cost.cached_tokens + result.cost.output_tokens
    assert result.cost.dollars == pytest.approx(result.spent.dollars) == pytest.approx(tokens * 50e-6)
