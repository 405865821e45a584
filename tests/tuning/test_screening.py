from collections import Counter
from functools import partial

import pytest

from medprompt_dspy.tuning.screening import cost_of_screening, screen
from tests.tuning.simulated_voters import Market, Model


def screened(market, questions):
    return screen(questions, market.candidates, market.buy, market.key, market.names, seed=0)


def test_a_dear_weak_voter_is_dropped_after_the_first_round():
    market = Market({"a": Model(3, 2), "b": Model(3, 3), "cheap": Model(1, 1), "loser": Model(0.3, 9)}, 500)
    assert set(screened(market, 500).table.voters) == set(map(market.voter, ["a", "b", "cheap"]))
    assert Counter(market.names[voter.model] for voter, _, _ in market.sold())["loser"] == 50


def test_a_voter_that_repeats_itself_is_asked_once_in_the_last_round():
    market = Market({"same": Model(2, 1, 5, whim=0), "varied": Model(2, 1, 5, whim=1)}, 300)
    screened(market, 300)
    assert Counter(market.names[want.voter.model] for want in market.rounds[-1]) == {"same": 1, "varied": 5}


@pytest.mark.parametrize("questions", [10, 50, 400])
def test_each_ballot_is_bought_once_and_within_the_forecast(questions):
    market = Market({str(n): Model(1 + n / 10, 1 + n, 1 + n % 5, whim=0.6) for n in range(20)}, questions)
    screened(market, questions)
    total, prices = partial(cost_of_screening, questions, [*market.candidates.values()]), range(1, 21)
    assert len(set(market.sold())) == len(market.sold()) <= total([1] * 20, at_most=True)
    dollars = sum(1 + voter.model for voter, _, _ in market.sold())
    assert dollars <= total(prices, at_most=True)
    assert total(prices, at_most=False) == pytest.approx(dollars, rel=0.5)
    assert len(market.rounds) <= 3
