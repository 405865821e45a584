from itertools import product

import pytest

from medprompt_dspy.voting.tally import StopRule, winner

VOTES = ("A", "B", "C", None)


def is_decided(cast, total):
    outcomes = {winner([*cast, *rest]) for rest in product((*VOTES, "D"), repeat=total - len(cast))}
    return len(outcomes) == 1


@pytest.mark.parametrize("total", range(1, 7))
def test_the_exact_stop_comes_just_when_the_winner_cannot_change(total):
    for size in range(total + 1):
        for cast in product(VOTES, repeat=size):
            assert (StopRule(total).sure_to_be_needed(cast) == 0) == is_decided(cast, total), cast


@pytest.mark.parametrize("rule", [StopRule(5), StopRule(6), StopRule(6, lead=2), StopRule(5, lead=3, stop_early=False)])
def test_ballots_called_sure_are_always_needed(rule):
    for votes in product(VOTES, repeat=rule.votes):
        stop = next(size for size in range(rule.votes + 1) if not rule.sure_to_be_needed(votes[:size]))
        assert all(size + rule.sure_to_be_needed(votes[:size]) <= stop for size in range(stop))


def test_a_tie_goes_to_the_answer_voted_first():
    assert winner([None, "C", "A", "A", "C"]) == "C"


def test_a_lead_stops_sooner():
    assert [StopRule(9, lead=2).sure_to_be_needed(cast) for cast in ("", "AA", "AB", "ABA", "ABAA")] == [2, 0, 2, 1, 0]
