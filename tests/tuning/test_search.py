import numpy as np
import pytest

from medprompt_dspy.tuning.search import cheapest_as_good, frontier, joint_belief, search, try_plans
from medprompt_dspy.tuning.table import Bought, Key, tabulate
from medprompt_dspy.voting.counting import temper, winner
from medprompt_dspy.voting.plan import Plan, Voter
from tests.tuning.simulated_voters import Market, Model

CASCADE = {"cheap": Model(2, 1, soft=True), "strong": Model(3, 20, soft=True)}


def test_a_cheap_model_takes_the_questions_it_is_sure_of():
    market = Market(CASCADE, 3000, options=(2, 4, 7))
    found = market.search(500)
    accuracy, cost = market.afresh(found.chosen.plan, 500)
    assert found.reference.plan == Plan.of([market.voter("strong")])
    assert found.chosen.plan.voters == (market.voter("cheap"), market.voter("strong"))
    assert accuracy > market.afresh(found.reference.plan, 500)[0] - 0.01
    assert cost < 12
    assert found.chosen.cost == pytest.approx(cost, rel=0.25)


def test_a_plan_cast_live_scores_and_costs_what_was_reported():
    market = Market({"cheap": Model(2, 1, 3, 0.8, soft=True), "strong": Model(3, 20)}, 300)
    chosen = market.search(300).chosen
    plan, results = chosen.plan, []
    for question, gold in enumerate(market.gold):
        marks, cost = [], 0
        while plan.sure_to_be_needed(marks):
            at, voter = len(marks), plan.voters[len(marks)]
            vote, given, dollars = market.ballots[voter][plan.turn(at)][question]
            marks.append(temper(given, plan.temperatures[at]) if plan.soft and given is not None else np.eye(4)[vote])
            cost += dollars
        results.append((cost, winner(marks, plan.weights) == gold))
    assert len(plan) > 1
    assert np.mean(results, 0) == pytest.approx([chosen.cost, chosen.accuracy])


def test_a_noisy_cheap_model_is_asked_several_times():
    market = Market({"noisy": Model(2, 1, 7, whim=1), "strong": Model(2.6, 30)}, 2000)
    plan = market.search(400).chosen.plan
    assert set(plan.voters) == {market.voter("noisy")}
    assert len(plan) > 2
    assert market.afresh(plan, 400)[0] > market.afresh(Plan.of([market.voter("strong")]), 400)[0] - 0.01


def test_the_reference_is_kept_when_nothing_cheaper_is_as_good():
    found = Market({"weak": Model(0.5, 1), "strong": Model(3, 2)}, 200).search(200)
    assert found.chosen == found.reference
    assert (found.scores == found.reference_scores).all()


def table_of(votes, prices):
    """Each voter's votes on questions with four options, of which the first is right."""
    bought = {
        Voter(model=model): [[Bought(vote, None, price) for vote in cast]]
        for model, (cast, price) in enumerate(zip(votes, prices, strict=True))
    }
    return tabulate(bought, [Key(4, [0])] * len(votes[0]))


def test_voters_that_fall_into_the_same_traps_are_not_believed_for_agreeing():
    rng = np.random.default_rng(0)
    is_trap = rng.random(2000) < 0.2
    is_wrong = rng.random((7, 2000)) < np.where(is_trap, 0.9, 0.02)
    table = table_of(is_wrong.astype(int), [1] * 7)
    belief = joint_belief({voter: cast.soft for voter, cast in table.voters.items()}, table)
    has_one_vote = sum(cast.counted[:, 0] for cast in table.voters.values()) == 1
    assert belief[has_one_vote].mean() == pytest.approx(table.right[has_one_vote].mean(), abs=0.1)


@pytest.mark.parametrize(("lost", "won", "cost"), [(2, 0, 1), (3, 1, 1), (4, 1, 10), (5, 3, 10)])
def test_few_disagreements_are_weak_proof_that_a_cheap_model_is_as_good(lost, won, cost):
    cheap, dear = [1] * lost + [0] * (500 - lost), [0] * (500 - won) + [1] * won
    trials = try_plans(table_of([cheap, dear], [1, 10]))
    assert cheapest_as_good(trials, tolerance=0.01).cost == cost


def test_a_budget_buys_the_most_accuracy_that_fits():
    market = Market(CASCADE, 2000)
    tight, loose = (market.search(400, cost_per_question=budget).chosen for budget in (1, 10))
    assert tight.plan == Plan.of([market.voter("cheap")])
    assert loose.cost <= 10
    assert market.afresh(loose.plan, 400)[0] > market.afresh(tight.plan, 400)[0] + 0.05


def test_a_hopeless_budget_is_refused_after_one_round():
    market = Market(CASCADE, 200)
    with pytest.raises(ValueError, match=r"one call to cheap, costs \$1\.00 a question"):
        market.search(200, cost_per_question=0.1)
    assert len(market.rounds) == 1
    with pytest.raises(ValueError, match="No plan fits"):
        market.search(200, cost_per_question=0.9)


def test_held_out_scores_are_not_flattered_by_the_choice():
    guessers = {str(number): Model(0, 1) for number in range(4)}
    found = [Market(guessers, 60, seed=seed).search(60, cost_per_question=4) for seed in range(12)]
    assert np.mean([each.chosen.accuracy for each in found]) > np.mean([each.scores for each in found]) + 0.02
    assert np.mean([each.scores for each in found]) < 0.27


def test_questions_that_decided_who_was_dropped_are_not_scored():
    market = Market(CASCADE, 400)
    scored = set(market.search(400).held_out.tolist())
    screening = {question for wanted in market.rounds[:-1] for want in wanted for question in want.questions}
    assert scored == set(range(400)) - screening


def test_the_frontier_rises_and_a_seed_fixes_the_result():
    found, again = (Market(CASCADE, 200).search(200, seed=3) for _ in range(2))
    assert found.trials == again.trials
    best = frontier(found.trials)
    assert 2 < len(best) <= 12
    assert (np.diff([(each.cost, each.accuracy) for each in best], axis=0) > 0).all()


def test_among_free_models_one_call_is_enough():
    found = Market({"a": Model(3, 0, 3, 0.5), "b": Model(1, 0)}, 100).search(100)
    assert found.chosen.plan == Plan.of([Voter(model=0)])


def test_free_values_gain_columns_as_answers_appear():
    names, seen = ["mute", "poor", "good"], [[] for _ in range(60)]

    def ballot(voter, question):
        if names[voter.model] == "mute":
            return Bought(-1, None, 0.1)
        answer = "right" if question % {"good": 10, "poor": 2}[names[voter.model]] else names[voter.model]
        seen[question] += [answer] * (answer not in seen[question])
        return Bought(seen[question].index(answer), None, 1)

    found = search(
        60,
        {Voter(model=model): 2 for model in range(3)},
        lambda wanted: [[ballot(want.voter, question) for question in want.questions] for want in wanted],
        lambda question: Key(len(seen[question]), [at for at, text in enumerate(seen[question]) if text == "right"]),
        models=names,
    )
    assert (found.chosen.cost, found.chosen.accuracy, found.chosen.plan) == (
        1,
        0.9,
        Plan.of([Voter(model=names.index("good"))]),
    )


@pytest.mark.parametrize(("vote", "key", "accuracy"), [(-1, Key(0, []), 0), (2, Key(3, [0, 2]), 1), (0, Key(1, []), 0)])
def test_a_voter_that_always_does_the_same_is_scored_by_the_key(vote, key, accuracy):
    def buy(wanted):
        return [[Bought(vote, None, 1)] * len(want.questions) for want in wanted]

    assert search(10, {Voter(model=0): 3}, buy, lambda _: key, models=["only"]).chosen.accuracy == accuracy
