"""`mp.tune`, as a user calls it."""

import json
import math
from pathlib import Path

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from tests.calls.batch_server import BatchServer
from tests.conftest import KEY, lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt, question, words
from tests.tuning.clinic import CHEAP, STRONG, case_of, cheap_doubts_hard_cases, models_at, needs_demos, tune

VALSET, FEW = bank(120, 100), bank(12, 100)


def direct(**settings):
    return medprompt(**{"k": 0, "reasoning": False, "votes": 1, **settings})


@pytest.fixture
def models(server):
    return models_at(server, cheap_doubts_hard_cases)


def test_easy_questions_never_reach_the_dear_model(server, models):
    program = direct()
    tuned = tune(program, VALSET, models=models[::-1])
    tuning = tuned.tuning
    assert [(step.model, step.reach) for step in tuning.plan.steps] == [(CHEAP, 1), (STRONG, 0.25)]
    assert tuning.cost.calls == len(server.calls) == 240 and tuning.spent.dollars == pytest.approx(tuning.cost.dollars)
    assert (tuning.accuracy.value, tuning.accuracy.questions) == (1, 60) and tuning.accuracy.low < 1
    assert tuning.repaid_after == math.ceil(tuning.cost.dollars / (tuning.reference.cost - tuning.plan.cost))
    for words_said in (
        "on 25% of questions",
        "3.3 times cheaper",
        "60 held-out questions",
        "95% interval",
        "repaid after",
    ):
        assert words_said in str(tuning)
    ours, theirs = (mp.evaluate(each, bank(20, 500), progress=False) for each in (tuned, direct(models=models[1:])))
    assert ours.accuracy == 1 and theirs.cost.dollars / ours.cost.dollars == pytest.approx(tuning.saving, rel=0.05)
    assert "Medprompt, tuned" in str(mp.compare(ours, theirs))
    assert program.tuning is None and not program.models
    assert "Chosen plan" in tuning.report() and "iframe" in tuning._repr_html_() and tuning.plot().axes
    assert tuning.to_pandas().chosen.sum() == 1


def test_it_says_when_nothing_beats_the_best_single_model(server):
    server.model = knows
    tuned = tune(medprompt(k=0, votes=2), FEW)
    assert "Nothing beat the best single model" in str(tuned.tuning) and "no saving" in str(tuned.tuning)
    assert (tuned.tuning.saving, tuned.tuning.repaid_after, tuned.votes, tuned.reasoning) == (1, None, 1, False)
    assert [lm.model for lm in tuned.models] == ["openai/gpt-4.1-mini"] and "Nothing beat" in tuned.tuning.report()


def test_a_budget_a_question_is_kept_or_refused(models):
    cheapest = min(each.cost for each in tune(direct(), FEW, models=models).tuning.singles)
    assert [lm.model for lm in tune(direct(), FEW, models=models, cost_per_question=cheapest * 1.1).models] == [CHEAP]
    with pytest.raises(ValueError, match="No plan fits"):
        tune(direct(), FEW, models=models, cost_per_question=cheapest / 10)


def test_the_tuning_is_saved_and_goes_with_any_change_to_the_plan(server, models):
    tuned = tune(direct(), VALSET, models=models)
    tuned.save("tuned.json")
    with pytest.raises(mp.SavedProgramError, match=STRONG):
        mp.Medprompt(models=models[:1]).load("tuned.json")
    loaded = mp.Medprompt(models=models[::-1])
    loaded.load("tuned.json")
    assert loaded.tuning == tuned.tuning and loaded(**ASKED).ballots == tuned(**ASKED).ballots
    assert KEY not in Path("tuned.json").read_text() and "127.0.0.1" not in Path("tuned.json").read_text()
    assert mp.calibrate(loaded, bank(12, 300), max_error=0.9, progress=False).tuning == tuned.tuning
    changes = {"votes": 3, "lead": 0.1, "weights": [1, 9], "soft": False, "models": models, "k": 1, "prefer": "speed"}
    for name, value in changes.items():
        changed = loaded.deepcopy()
        setattr(changed, name, value)
        assert changed.tuning is None, name


def test_a_plan_with_demos_gets_the_whole_pool_and_counts_its_cost(server):
    models = models_at(server, needs_demos)
    tuned = tune(medprompt(k=1, votes=1), FEW, models=models, trainset=bank(40))
    written = [place for place, call in enumerate(server.calls) if case_of(call) < 100]
    last_ballot = max(place for place, call in enumerate(server.calls) if case_of(call) >= 100)
    assert sum(place < last_ballot for place in written) <= len(FEW) and len(written) == len(tuned.pool) == 40
    assert tuned.tuning.demo_cost.calls == 40 and tuned.tuning.cost.calls == len(server.calls)
    tuned.save("tuned.json")
    loaded = medprompt(models=models)
    loaded.load("tuned.json")
    assert loaded(**ASKED).answer == question(1000).answer and "for demos" in str(loaded.tuning)


def test_a_plan_without_demos_needs_no_pool_or_embedder(server):
    server.model = knows
    tuned = tune(medprompt(k=1, votes=1), FEW, trainset=bank(40))
    assert (tuned.k, len(tuned.pool.entries)) == (0, 0) and 0 < tuned.tuning.demo_cost.calls <= len(FEW)
    tuned.save("tuned.json")
    loaded = mp.Medprompt(models=tuned.models, embedder=lambda texts: 1 / 0)
    loaded.load("tuned.json")
    assert loaded(**ASKED).answer == question(1000).answer and loaded.tuning


def test_a_loaded_pool_grows_by_the_model_that_began_it(server):
    models = models_at(server, needs_demos)
    compiled(medprompt(k=1, votes=1), bank(16), for_inputs=FEW[:1]).save("begun.json")
    begun = medprompt()
    begun.load("begun.json")
    assert len(tune(begun, FEW, models=models).pool) == 16 and len(begun.pool) == 1
    assert {call.body["model"] for call in server.calls if case_of(call) < 100} == {"gpt-4.1-mini"}


def test_any_vote_can_be_tuned_for_any_metric(server, models):
    def not_a_decoy(example, prediction):
        return not prediction.choice.startswith("decoy")

    modules = [
        dspy.ChainOfThought(mp.MultipleChoice),
        mp.KNNDemos(dspy.Predict(mp.MultipleChoice), k=1, embedder=words),
    ]
    program = mp.ShuffleVote(modules, votes=2)
    program.set_lm(models[1])
    tuned = tune(program, bank(30, 100), trainset=bank(8), metric=not_a_decoy, limit=10)
    assert (tuned.tuning.questions, tuned.tuning.accuracy.value) == (10, 1) and "module 2" in str(tuned.tuning)
    assert tuned(**ASKED).ballots[0].model == STRONG


def test_models_that_share_a_name_are_told_apart(server):
    server.model = lambda call: knows(call) if call.body["temperature"] < 1 else call.formatted("A", "A guess.")
    models = [lm_at(server, temperature=each) for each in (1.0, 0.5, 0.5)]
    tuned = tune(direct(), FEW, models=models)
    assert "gpt-4.1-mini (temperature=0.5)" in str(tuned.tuning) and len(server.calls) <= 2 * len(FEW)
    tuned.save("tuned.json")
    loaded = mp.Medprompt(models=models)
    loaded.load("tuned.json")
    assert [lm.kwargs["temperature"] for lm in loaded.models] == [0.5]


ESSAYS = [dspy.Example(topic=f"t{n}", essay="word " * 30, mood="sad").with_inputs("topic") for n in range(12)]


@pytest.mark.parametrize(
    ("program", "valset", "settings", "cause"),
    [
        (direct(), FEW[:9], {}, "at least 10 validation questions"),
        (direct(), FEW, {"tolerance": -0.1}, "zero or more"),
        (direct(), FEW, {"cost_per_question": math.nan}, "zero or more"),
        (direct(), FEW, {"tolerance": 1}, "0.01 is one point"),
        (direct(), FEW, {"cost_per_question": -1}, "zero or more"),
        (direct(), FEW, {"models": []}, "no model to tune"),
        (direct(), FEW, {"models": [dspy.LM("hosted_vllm/mine")]}, r"mp.set_price\('hosted_vllm/mine'"),
        (direct(), FEW, {"models": "openai/gpt-4.1"}, "list of dspy.LM"),
        (direct(), [each.without("answer") for each in FEW], {}, "Question 1"),
        (medprompt(), FEW, {}, "pass a trainset"),
        (medprompt(embedder=lambda texts: 1 / 0), FEW, {"trainset": FEW[:2]}, "2 validation questions are in the pool"),
        (medprompt(mp.SelectAll, k=0), FEW, {}, "select-all"),
        (medprompt("topic -> essay", k=0), ESSAYS, {}, "free text"),
        (medprompt("topic -> essay", k=0, consensus="model"), ESSAYS, {}, "consensus='model'"),
        (medprompt("topic -> essay, mood", k=0), ESSAYS, {}, "field='mood'"),
        (dspy.Predict(mp.MultipleChoice), FEW, {}, "a Medprompt or a ShuffleVote"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_anything_is_paid(server, program, valset, settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        tune(program, valset, **settings)
    assert not server.calls


def test_a_failed_or_refused_question_counts_as_unanswered(server, models):
    def model(call):
        if case_of(call) == 101:
            raise Fault(400, "The prompt was filtered.", "content_filter")
        if case_of(call) == 102:
            raise Fault(500)
        return cheap_doubts_hard_cases(call)

    server.model = model
    with pytest.warns(UserWarning, match="4 calls failed or met a refusal"):
        tuning = tune(direct(), VALSET, models=models).tuning
    assert tuning.plan.fitted_accuracy == pytest.approx(118 / 120) and tuning.saving > 2


def test_a_model_that_mostly_fails_is_named_and_not_judged(server, models):
    def model(call):
        if "nano" not in call.body["model"]:
            raise Fault(500)
        return knows(call)

    server.model = model
    with pytest.raises(dspy.LMError) as raised:
        tune(direct(), FEW, models=models)
    assert f"{STRONG} failed on 6 of 6" in raised.value.__notes__[-1]


@pytest.mark.parametrize("settings", [{"out": "run"}, {}])
def test_interrupted_tuning_goes_on_without_paying_twice(server, settings):
    models = models_at(server, needs_demos, cache=not settings)
    settings |= {"models": models, "trainset": bank(20)}
    with pytest.raises(mp.BudgetExceededError):
        tune(medprompt(k=1, votes=1), FEW, max_cost=0.006, **settings)
    assert server.calls
    tuning = tune(medprompt(k=1, votes=1), FEW, **settings).tuning
    assert len(server.calls) == tuning.cost.calls > tuning.spent.calls
    again = tune(medprompt(k=1, votes=1), FEW[::-1], **settings).tuning
    assert again == tuning and not again.spent.calls
    if "out" in settings:
        medprompt(models=models).load("run/program.json")
        assert json.loads(Path("run/tuning.json").read_text())["questions"] == 12 and Path("run/report.html").exists()


def test_an_edited_program_is_kept_when_its_folder_is_tuned_again(models):
    tune(direct(), FEW, models=models, out="run")
    edited = Path("run/program.json").read_text().replace('"seed":0', '"seed":7')
    Path("run/program.json").write_text(edited)
    with pytest.warns(UserWarning, match="program.new.json"):
        tuned = tune(direct(), FEW, models=models, out="run", cost_per_question=1)
    loaded = mp.Medprompt(models=models)
    loaded.load("run/program.new.json")
    assert Path("run/program.json").read_text() == edited and loaded.tuning == tuned.tuning
    assert json.loads(Path("run/tuning.json").read_text())["cost_per_question"] == 1


def test_one_budget_covers_embedding_demos_and_ballots(server):
    embedder = dspy.Embedder("openai/text-embedding-3-large", api_base=server.url, api_key=KEY, caching=False)
    settings = {"models": models_at(server, needs_demos), "trainset": bank(20)}
    with pytest.raises(mp.BudgetExceededError):
        tune(medprompt(k=1, votes=1, embedder=embedder), FEW, max_cost=1e-6, **settings)
    assert not server.calls
    tuning = tune(medprompt(k=1, votes=1, embedder=embedder), FEW, **settings).tuning
    assert tuning.spent.embedded_tokens >= tuning.demo_cost.embedded_tokens > 0


def test_a_teleprompters_cap_holds_for_the_demos_that_it_left_to_tuning(server):
    models = models_at(server, needs_demos)
    program = mp.BootstrapVerifiedCoT(max_cost=0.002).stock(medprompt(k=1, votes=1), trainset=bank(90))
    with pytest.raises(mp.BudgetExceededError):
        tune(program, FEW, models=models)
    assert 0 < sum(case_of(call) < 100 for call in server.calls) < 90


def test_a_batch_job_halves_the_tuning_but_not_the_plans_price(disk_cache):
    with BatchServer(cheap_doubts_hard_cases) as server:
        tuning = tune(direct(), FEW, models=models_at(server, server.model, cache=True), batch=True).tuning
    assert sum(each.cost for each in tuning.singles) * len(FEW) == pytest.approx(2 * tuning.cost.dollars)


def test_the_dry_run_calls_nothing_and_covers_the_bill(server):
    settings = {"models": models_at(server, needs_demos), "trainset": bank(40)}
    forecast = mp.estimate_tuning(medprompt(k=1, votes=2, embedder=lambda texts: 1 / 0), FEW, **settings)
    assert (
        not server.calls and (forecast.voters, forecast.whole_pool.calls) == (8, 40) and "whole pool" in str(forecast)
    )
    tuning = tune(medprompt(k=1, votes=2), FEW, **settings).tuning
    assert tuning.search_cost.calls <= forecast.calls_high and tuning.search_cost.dollars <= forecast.dollars_high
