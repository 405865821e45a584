from collections import Counter
from itertools import product

import numpy as np
import pytest

from medprompt_dspy.voting.counting import margin, spread, temper, winner
from medprompt_dspy.voting.plan import Plan, Voter

VOTES = ("A", "B", "C", None)


def plan_of(weights, lead=None, stop_early=True):
    return Plan.of([Voter()] * len(weights), weights, lead=lead, stop_early=stop_early)


def marks_of(votes, answers="ABCD"):
    return np.array([[vote == answer for answer in answers] for vote in votes], float).reshape(len(votes), len(answers))


def most_frequent(votes):
    counts = Counter(vote for vote in votes if vote)
    return max(counts, key=counts.get, default=None)


def live(rule, marks):
    cast = 0
    while more := rule.sure_to_be_needed(marks[:cast]):
        cast += more
    return cast, winner(marks[:cast], rule.weights), margin(marks[:cast], rule.weights)


def random_votes(seed, questions=60):
    """Round weights and marks, whose sums tie often, and would not in floating point."""
    rng = np.random.default_rng(seed)
    weights = tuple(rng.choice([0, 0.1, 0.2, 0.3, 1 / 3, 0.7, 1], rng.integers(0, 6)).tolist())
    weights = tuple(rng.permutation([*weights, 0.1]).tolist())
    marks = rng.multinomial(rng.choice([0, 1, 1, 1, 2, 10], (questions, len(weights))), [0.5, 0.3, 0.2])
    return weights, marks / np.maximum(marks.sum(-1, keepdims=True), 1)


@pytest.mark.parametrize("total", range(1, 7))
def test_the_exact_stop_comes_just_when_the_winner_cannot_change(total):
    rule = plan_of((1,) * total)
    for size in range(total + 1):
        for cast in product(VOTES, repeat=size):
            outcomes = {most_frequent([*cast, *rest]) for rest in product((*VOTES, "D"), repeat=total - size)}
            assert (rule.sure_to_be_needed(marks_of(cast, "ABC")) == 0) == (len(outcomes) == 1), cast
            assert [*"ABC", None][winner(marks_of(cast))] == most_frequent(cast)


@pytest.mark.parametrize(
    "rule",
    [
        plan_of((1,) * 5),
        plan_of((1,) * 6, lead=2),
        plan_of((1,) * 5, lead=3, stop_early=False),
        plan_of((0.1, 0.2, 0.3, 0.1, 0.5), lead=0.4),
        plan_of((1, 1, 2, 1, 3), lead=(None, 2, 4, 1, None)),
    ],
)
def test_the_ballots_called_sure_are_the_fewest_that_any_vote_needs(rule):
    every = list(product(VOTES, repeat=len(rule.weights)))
    fewest = {}
    for votes, stop in zip(every, rule.replay([marks_of(votes) for votes in every]).counted, strict=True):
        for size in range(stop + 1):
            fewest[votes[:size]] = min(stop - size, fewest.get(votes[:size], stop))
    assert {cast: rule.sure_to_be_needed(marks_of(cast)) for cast in fewest} == fewest


@pytest.mark.parametrize("seed", range(20))
def test_the_exact_stop_never_changes_an_answer(seed):
    weights, marks = random_votes(seed, questions=2000)
    full = plan_of(weights, stop_early=False).replay(marks)
    assert (full.counted == len(weights)).all()
    assert (plan_of(weights).replay(marks).winner == full.winner).all()


@pytest.mark.parametrize("seed", range(20))
def test_a_replay_matches_the_live_vote(seed):
    weights, marks = random_votes(seed)
    leads = (None, 0.2, 0.7, None, 0.1, 1)[: len(weights)]
    for rule in plan_of(weights), plan_of(weights, leads), plan_of(weights, 0.5, stop_early=False):
        assert np.allclose(np.transpose(rule.replay(marks)), [live(rule, each) for each in marks])


def test_a_replay_takes_any_batch_axes():
    weights, marks = random_votes(1)
    rule = plan_of(weights)
    assert (rule.replay(marks.reshape(6, 10, -1, 3)).winner.ravel() == rule.replay(marks).winner).all()
    assert rule.replay(marks[0]).winner == rule.replay(marks).winner[0]


def test_a_tie_goes_to_the_answer_voted_first():
    assert winner(marks_of([None, "C", "A", "A", "C"])) == 2
    assert winner(marks_of("BAA"), (0.3, 0.1, 0.2)) == 1
    assert winner([[0.4, 0.6], [0.6, 0.4]]) == 1


def test_a_lead_stops_sooner():
    rule = plan_of((1,) * 9, lead=2)
    assert [rule.sure_to_be_needed(marks_of(cast)) for cast in ("", "AA", "AB", "ABA", "ABAA")] == [2, 0, 2, 1, 0]


def test_an_answer_not_yet_named_may_still_win():
    assert plan_of((1, 2)).sure_to_be_needed([[1.0]]) == 1


def test_spoiled_ballots_have_no_winner_but_count_as_cast():
    assert (winner([]), winner([[], []]), margin([])) == (-1, -1, 0)
    assert plan_of((1, 1, 1)).sure_to_be_needed([]) == 2
    assert margin(marks_of(["A", None, "B"]), (3, 4, 1, 9)) == 0.25


@pytest.mark.parametrize(
    ("probabilities", "marks"),
    [
        ({}, [0, 1, 0, 0]),
        ({1: 0.7}, [0.1, 0.7, 0.1, 0.1]),
        ({1: 0.6, 0: 0.3}, [0.3, 0.6, 0.05, 0.05]),
        ({0: 0.1, 1: 0.3, 2: 0.1, 3: 0}, [0.2, 0.6, 0.2, 0]),
        ({0: 0.2}, [0.2, 0.8, 0, 0]),
        ({1: 0}, [0, 1, 0, 0]),
    ],
)
def test_a_ballot_is_spread_by_what_the_provider_gave(probabilities, marks):
    assert spread(1, probabilities, 4) == pytest.approx(marks)


def test_an_unsure_choice_is_not_outvoted_by_answers_with_no_probability():
    assert spread(1, {1: 0.3}, 2).argmax() == 1


@pytest.mark.parametrize(
    "settings", [((),), ((1, -1),), ((0,),), ((float("nan"),),), ((1e9,),), ((1,), 0), ((1,), (1, 1))]
)
def test_a_senseless_rule_is_refused(settings):
    with pytest.raises(ValueError, match=r"weight|lead"):
        plan_of(*settings)


def test_a_temperature_softens_only_soft_ballots():
    marks = [[0.9, 0.1], [0.9, 0.1], [0, 1], [0, 0]]
    assert np.allclose(temper(marks, [2, 1, 3, 3]), [[0.75, 0.25], [0.9, 0.1], [0, 1], [0, 0]])
    assert np.allclose(temper(marks[0], 2), [0.75, 0.25])
