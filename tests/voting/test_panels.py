"""Several voters, weights, probabilities and cascades."""

import asyncio
import json
import random
from dataclasses import replace
from pathlib import Path

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import medprompt_dspy as mp
from evals.loopback import Fault
from medprompt_dspy.calls.context import ATTEMPT, Attempt
from medprompt_dspy.cli.show import readable
from medprompt_dspy.voting.plan import Plan, Voter
from medprompt_dspy.voting.tally import Tally
from tests.conftest import KEY, lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt, question, refuses_logprobs, right_letter

RIGHT = question(1000).answer
CHEAP, STRONG = "openai/gpt-4.1-nano", "openai/gpt-4.1"


@pytest.fixture
def models(server):
    """The cheap one always takes a decoy."""

    def model(call):
        decoy = next(letter for letter, text in call.options.items() if text.startswith("decoy one"))
        return call.formatted(decoy, "A hunch.") if "nano" in call.body["model"] else knows(call)

    server.model = model
    return [lm_at(server, CHEAP), lm_at(server, STRONG)]


def asked_of(server):
    return sorted(call.body["model"] for call in server.calls)


def test_voters_take_turns_and_count_by_weight(server, models):
    panel = medprompt(k=0, models=models, weights=[1, 2])
    for prediction in (panel(**ASKED), asyncio.run(panel.acall(**ASKED))):
        assert [(each.model, each.weight) for each in prediction.ballots] == [(CHEAP, 1), (STRONG, 2)] * 2
        assert (prediction.answer, sorted(prediction.votes.values())) == (RIGHT, [2, 4])
    assert medprompt(k=0, models=models, weights=[2, 1])(**ASKED).answer != RIGHT


def test_a_vote_can_stop_before_a_later_voter_is_asked(server, models):
    assert len(medprompt(k=0, models=[models[1]] * 3 + [models[0]] * 2)(**ASKED).ballots) == 3
    assert asked_of(server) == ["gpt-4.1"] * 3 and len({call.prompt for call in server.calls}) == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"weights": [1]}, "one number for each of the 2"),
        ({"weights": [1, -1]}, "weights must be"),
        ({"weights": [0, 0]}, "add up"),
    ],
)
def test_bad_weights_are_refused(models, settings, cause):
    with pytest.raises(ValueError, match=cause):
        medprompt(models=models, **settings)


def test_a_panel_is_never_silently_one_model(models):
    panel = medprompt(k=0, models=models)
    panel.set_lm(models[0])
    with pytest.raises(ValueError, match="models= of its own"):
        panel(**ASKED)


def test_a_panel_compiles_saves_evaluates_and_calibrates_with_no_default_model(server, models):
    with dspy.context(lm=None):
        compiled(medprompt(models=models[::-1], weights=[2, 1], soft=True)).save("saved.json")
        assert set(asked_of(server)) == {"gpt-4.1"}
        with pytest.raises(mp.SavedProgramError, match=f"votes with {CHEAP}"):
            medprompt(models=models[1:]).load("saved.json")
        loaded = medprompt(models=models)
        loaded.load("saved.json")
        result = mp.evaluate(
            mp.calibrate(loaded, bank(9, 200), max_error=0.9, progress=False), bank(4, 100), progress=False
        )
        forecast = mp.estimate(loaded, bank(4, 100))
    assert (result.accuracy, loaded.weights, loaded.soft, loaded.models[0]) == (1, [2, 1], True, models[1])
    assert {name: usage.calls for name, usage in result.records[0].usage_by_model.items()} == {STRONG: 2, CHEAP: 1}
    assert forecast.answer_high.calls == 16
    assert KEY not in Path("saved.json").read_text() and "127.0.0.1" not in Path("saved.json").read_text()


def test_modules_vote_in_turn_each_with_its_own_pool(server):
    server.model = knows
    both = compiled(mp.ShuffleVote([medprompt().module, medprompt(reasoning=False).module], weights=[2, 1]), bank(6))
    assert len(server.calls) == 6
    server.reset()
    assert both(**ASKED).votes == {RIGHT: 5}
    assert sorted(("step by step" in call.system, len(call.turns)) for call in server.calls) == [
        (False, 11),
        (True, 11),
        (True, 11),
    ]


def test_a_voter_may_use_fewer_demos_and_no_reasoning(server, models):
    program = compiled(medprompt(models=models[::-1], votes=2, stop_early=False))
    program.voting.follow(Plan.of([Voter(0, 1, 0, False), Voter(0, 0, 2, True)], stop_early=False))
    program.save("saved.json")
    loaded = medprompt(models=models)
    loaded.load("saved.json")
    server.reset()
    loaded(**ASKED)
    sent = {call.body["model"]: (len(call.turns), "step by step" in call.system) for call in server.calls}
    assert sent == {"gpt-4.1-nano": (1, False), "gpt-4.1": (5, True)}


def confident(share, *, lists_rivals=True):
    """Gives the right option this share, and the rest to the first decoy."""

    def model(call):
        letter = right_letter(call)
        decoy = next(each for each, text in call.options.items() if text.startswith("decoy one"))
        rivals = {letter: share, f" {decoy}": 1 - share} if lists_rivals else {letter: share}
        call.logprobs = [("A", {"A": 0.9}), (" sign: [", {" sign: [": 1}), (letter, rivals), ("]", {"]": 1})]
        return f"A sign: [{letter}]"

    return model


@pytest.mark.parametrize("name", ["openai/gpt-4.1-mini", "hosted_vllm/served"])
def test_probabilities_map_back_to_the_callers_order_and_are_stored(server, name):
    server.model = confident(0.7)
    decoy = "ABCD"[ASKED["options"].index("decoy one 1000")]
    with dspy.context(lm=lm_at(server, name, cache=True)):
        first, again = (medprompt(k=0, soft=True, stop_early=False)(**ASKED) for _ in range(2))
    assert first.ballots == again.ballots and len(server.calls) == 5
    assert all(
        each.probabilities == pytest.approx(dict.fromkeys("ABCD", 0) | {RIGHT: 0.7, decoy: 0.3})
        for each in first.ballots
    )
    assert first.votes[RIGHT] == pytest.approx(3.5) and first.agreement == pytest.approx(0.7)


def test_only_the_chosen_letters_probability_is_enough(server):
    server.model = confident(0.7, lists_rivals=False)
    (ballot,) = medprompt(k=0, soft=True, votes=1)(**ASKED).ballots
    assert ballot.probabilities == pytest.approx(dict.fromkeys("ABCD", 0.1) | {RIGHT: 0.7})


@pytest.mark.parametrize(("share", "ballots"), [(0.95, [CHEAP]), (0.75, [CHEAP, STRONG])])
def test_a_cascade_sends_only_doubtful_questions_to_the_dear_model(server, models, share, ballots):
    server.model = confident(share)
    prediction = medprompt(k=0, models=models, weights=[1, 2], soft=True, lead=0.8)(**ASKED)
    assert [each.model for each in prediction.ballots] == ballots and len(server.calls) == len(ballots)


def test_a_model_that_refuses_or_lacks_probabilities_casts_its_whole_weight(server):
    server.model = refuses_logprobs
    result = mp.evaluate(medprompt(k=0, soft=True, votes=1), bank(6), num_threads=1, progress=False)
    assert (result.accuracy, len(server.calls), result.records[0].ballots[0].probabilities) == (1, 8, None)
    for name in ("openai/gpt-6-luna", "anthropic/claude-sonnet-4-5"):
        server.reset()
        assert medprompt(k=0, soft=True)(**ASKED, lm=lm_at(server, name)).votes == {RIGHT: 3} and len(server.calls) == 3


@given(st.integers(0, 10**6), st.sampled_from(["counted", "soft", "several"]), st.integers(1, 3))
def test_the_exact_stop_never_changes_an_answer(seed, kind, models):
    rng = random.Random(seed)
    weights = tuple(rng.choice([0.5, 1, 1, 2]) for _ in range(rng.randint(1, 7)))

    def ballot(weight):
        if rng.random() < 0.15:
            return mp.Ballot(None, "", None, spoiled=True, weight=weight)
        shares = [rng.random() ** 4 for _ in "ABC"]
        spread = {letter: share / sum(shares) for letter, share in zip("ABC", shares, strict=True)}
        vote = sorted(rng.sample("ABC", rng.randint(1, 2))) if kind == "several" else max(spread, key=spread.get)
        return mp.Ballot(None, "", vote, weight=weight, probabilities=spread if kind == "soft" else None)

    ballots = list(map(ballot, weights))
    ranks = tuple(number % models for number in range(len(weights)))
    early, full = (Tally({"options": list("xyz")}, ranks=ranks) for _ in range(2))
    while early.needed(replace(Plan.of([Voter()] * len(weights), weights), ranks=ranks)):
        early.add(ballots[len(early.ballots)])
    for each in ballots:
        full.add(each)
    assert not full.answers or early.winner == full.winner


def test_a_provider_that_lists_few_rivals_is_asked_for_few(server):
    def model(call):
        if call.body["top_logprobs"] > 5:
            raise Fault(400, "Invalid value for 'top_logprobs': must be less than or equal to 5.")
        return confident(0.7)(call)

    server.model = model
    assert medprompt(k=0, soft=True)(**ASKED).agreement == pytest.approx(0.7)


def test_one_models_filter_leaves_the_question_to_the_others(server, models):
    def model(call):
        if "nano" in call.body["model"] or "c7 " in call.question:
            raise Fault(400, "Flagged.", "content_policy_violation")
        return knows(call)

    server.model = model
    prediction = medprompt(k=0, models=models)(**ASKED)
    assert prediction.answer == RIGHT and prediction.ballots[0].spoiled
    with pytest.raises(mp.RefusedError):
        medprompt(k=0, models=models)(**question(7).inputs())


def test_models_set_later_all_get_a_turn(models):
    panel = medprompt(k=0, models=models, stop_early=False)
    panel.models = [models[0]] * 6 + [models[1]]
    assert panel(**ASKED).ballots[-1].model == STRONG


def test_an_ablation_that_cant_run_says_so_before_paying(server, models):
    with pytest.raises(ValueError, match="only the first model"):
        mp.ablate(medprompt(k=0, models=models, weights=[0, 1]), bank(2))
    assert not server.calls


def test_the_card_of_a_soft_vote_shows_what_has_weight(server):
    server.model = confident(2 / 3)
    card = medprompt(k=0, soft=True, votes=1)(**ASKED)._repr_html_()
    assert f">{RIGHT}: 0.67, A: 0.33<" in card and "67% sure" in card


def test_an_attempt_goes_to_its_modules_model(server, models):
    vote = mp.ShuffleVote([dspy.Predict(mp.MultipleChoice)] * len(models), models=models)
    for turn, lm in enumerate(models):
        with dspy.context(**ATTEMPT.to(Attempt(seed=0, number=0, turn=turn))):
            assert [ballot.model for ballot in vote(**ASKED).ballots] == [lm.model]


def test_a_users_settings_overrule_a_tuned_plan(models):
    program, voters = medprompt(models=models), (Voter(0, 0), Voter(0, 1))
    tuned = Plan.of(voters, (0.5, 1), temperatures=(2, 3), lead=(0.4, None), soft=True)
    program.voting.follow(tuned)
    assert program.plan == tuned
    program.votes, program.weights = 3, [1, 2]
    assert program.plan == Plan((*voters, voters[0]), (1, 2, 1), (2, 3, 2), (0.4, None, None), True, True)
    program.lead = 2
    assert program.plan.leads == (2, 2, 2)


@pytest.mark.parametrize(("voters", "votes"), [(1, 5), (2, 4), (3, 6), (4, 4), (5, 5), (7, 7)])
def test_a_panels_models_get_equal_turns(server, voters, votes):
    panel = [lm_at(server, f"openai/model-{number}") for number in range(voters)]
    medprompt(k=0).save("plain.json")
    made, loaded, changed = (medprompt(k=0, models=models) for models in (panel, panel, [lm_at(server), *panel[:1]]))
    loaded.load("plain.json")
    changed.models = panel
    assert (made.votes, loaded.votes, changed.votes) == (votes, votes, votes)


def test_a_tie_between_models_goes_to_the_later_one(server, models):
    prediction = medprompt(k=0, models=models)(**ASKED)
    assert (prediction.answer, list(prediction.votes.values())) == (RIGHT, [2, 2])
    assert prediction.reasoning == "The sign fits."
    assert medprompt(k=0, models=models, votes=2)(**ASKED).answer == RIGHT
    assert medprompt(k=0, models=models[::-1])(**ASKED).answer != RIGHT
    server.model = knows
    assert medprompt(k=0, models=models)(**ASKED).votes == {RIGHT: 2}


def test_modules_make_a_panel_only_if_their_models_differ(models):
    modules = [medprompt(k=0).module, medprompt(k=0, reasoning=False).module]
    assert mp.ShuffleVote(modules).plan == Plan.of([Voter(0), Voter(1)]).over(5)
    for module, lm in zip(modules, models, strict=True):
        module.set_lm(lm)
    prediction = mp.ShuffleVote(modules)(**ASKED)
    assert (prediction.answer, list(prediction.votes.values())) == (RIGHT, [2, 2])


def test_a_tuned_plan_keeps_the_ties_and_leads_of_its_replay(models):
    program = medprompt(k=0, models=models)
    for settings in ({"stop_early": False}, {"weights": (1, 2), "lead": (0.8, None)}):
        program.voting.follow(plan := Plan.of([Voter(0, 0), Voter(0, 1)], soft=True, **settings))
        prediction, replayed = program(**ASKED), plan.replay([[1, 0], [0, 1]])
        assert (len(prediction.ballots), replayed.winner) == (replayed.counted, 0) and prediction.answer != RIGHT


@pytest.mark.parametrize("settings", [{"votes": 2}, {"votes": 2, "weights": [1, 2], "soft": True, "lead": 0.8}])
def test_a_calibration_keeps_the_rules_that_it_was_measured_under(models, settings):
    program = medprompt(k=0, models=models, **settings)
    mp.calibrate(program, bank(3), max_error=0.9, progress=False).save("saved.json")
    program.load("saved.json")
    assert program(**ASKED).answer == RIGHT
    saved = json.loads(Path("saved.json").read_text())
    del saved["voting"]["calibration"]["rules"]  # As release 0.2.0 wrote it.
    Path("saved.json").write_text(json.dumps(saved))
    program.load("saved.json")
    program.save("saved.json")
    program.load("saved.json")
    assert program(**ASKED).answer != RIGHT
    assert mp.calibrate(program, bank(3), max_error=0.9, progress=False)(**ASKED).answer == RIGHT


def test_a_ballot_without_probabilities_does_not_end_a_soft_vote(server, models):
    cascade = medprompt(k=0, models=models, weights=[1, 2], soft=True, votes=2, lead=0.8)
    assert [ballot.model for ballot in cascade(**ASKED).ballots] == [CHEAP, STRONG]
    server.model = knows
    assert len(medprompt(k=0, soft=True, votes=4, lead=0.2)(**ASKED).ballots) == 2  # Then it can't lose.
    assert len(medprompt(k=0, soft=True, votes=9, lead=0.2)(**ASKED).ballots) == 5
    assert len(medprompt(k=0, votes=9, lead=1)(**ASKED).ballots) == 1


@pytest.mark.parametrize(("share", "ballots"), [(0.95, 2), (0.6, 5)])
def test_nor_does_it_lend_its_weight_to_a_later_ballots_lead(server, models, share, ballots):
    server.model = lambda call: knows(call) if "nano" in call.body["model"] else confident(share)(call)
    panel = medprompt(k=0, models=models, soft=True, votes=5, lead=0.8, stop_early=False)
    assert len(panel(**ASKED).ballots) == ballots


@pytest.mark.parametrize(("lead", "ballots"), [(0.24, 1), (0.26, 2)])
def test_a_bare_bracket_may_hide_one_rival(server, lead, ballots):
    def model(call):
        call.logprobs = [("[A", {"[A": 0.6, "[": 0.35, "[B": 0.05}), ("]", {"]": 1})]
        return "[A]"

    server.model = model
    vote = medprompt(k=0, reasoning=False, soft=True, votes=2, lead=lead, stop_early=False)
    prediction = vote(question="Which?", options=[f"sign {number}" for number in range(10)])
    assert (len(prediction.ballots), prediction.ballots[0].unnamed_rival) == (ballots, pytest.approx(0.35))


def test_a_run_says_how_many_ballots_had_no_probabilities(server, models):
    server.model = lambda call: knows(call) if "nano" in call.body["model"] else confident(0.9)(call)
    panel = medprompt(k=0, models=models, soft=True, votes=2)
    result = mp.evaluate(panel, bank(3), out="run", progress=False)
    assert json.loads(Path("run/summary.json").read_text())["ballots_without_probabilities"] == 3
    for shown in (result.report(), Path("run/report.html").read_text(), mp.Evaluation.load("run").report()):
        assert "Of 6 ballots, 3 had no usable probabilities" in shown
    prediction = panel(**ASKED)
    for shown in (readable(prediction, details=False, soft=True), prediction._repr_html_()):
        assert "1 without probabilities" in shown
    panel.soft = False
    assert mp.evaluate(panel, bank(1), progress=False).summary.ballots_without_probabilities == 0
