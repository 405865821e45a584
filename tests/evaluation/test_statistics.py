import numpy as np
import pytest
from scipy import stats

from evals.intervals import Scene, simulate
from medprompt_dspy.runs.statistics import mean_score, paired, shapley


@pytest.mark.parametrize(("right", "count"), [(0, 10), (7, 10), (1148, 1273), (20, 20)])
def test_the_interval_is_scipys_wilson(right, count):
    estimate = mean_score([1] * right + [0] * (count - right), range(count), count)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(right, count).proportion_ci(method="wilson"))


@pytest.mark.parametrize(("right", "count"), [(0, 2), (1, 2), (7, 10), (50, 50)])
def test_groups_that_move_as_one_get_the_exact_binomial_interval(right, count):
    scores = np.repeat([1] * right + [0] * (count - right), 4)
    estimate = mean_score(scores, np.repeat(range(count), 4), 4 * count)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(right, count).proportion_ci())


def test_one_miss_among_repeats_gives_no_narrower_interval_than_a_perfect_run():
    perfect, missed = mean_score([1] * 50, range(50), 50), mean_score([0] + [1] * 149, [*range(50)] * 3, 50)
    assert missed.low < perfect.low
    assert missed.high - missed.low > perfect.high - perfect.low


def test_the_bounds_are_those_of_gaffkes_random_weights():
    rng = np.random.default_rng(0)
    scores = rng.beta(4, 1, 40)
    weights, estimate = rng.dirichlet(np.ones(41), 20_000), mean_score(scores, range(40), 40)
    assert estimate.low == pytest.approx(np.quantile(weights @ [*scores, 0], 0.025), abs=0.005)
    assert estimate.high == pytest.approx(np.quantile(weights @ [*scores, 1], 0.975), abs=0.005)


def test_the_paired_test_is_mcnemars_and_the_interval_agrees_with_it():
    for gained, lost in [(12, 4), (14, 4), (5, 0), (7, 0), (2, 12), (0, 0)]:
        change = paired([1] * gained + [-1] * lost + [0] * (100 - gained - lost), range(100))
        assert change.difference == pytest.approx((gained - lost) / 100)
        assert change.p_value == pytest.approx(stats.binomtest(lost, gained + lost).pvalue if gained else 1)
        assert (change.p_value < 0.05) == (not change.low <= 0 <= change.high)


def test_the_paired_interval_is_that_of_gaffkes_random_weights():
    signs = np.array([1] * 13 + [-1] * 4 + [0] * 33)
    weights, change = np.random.default_rng(0).dirichlet(np.ones(51), 100_000), paired(signs, range(50))
    assert change.low == pytest.approx(np.quantile(weights @ [*signs, -1], 0.025), abs=0.002)
    assert change.high == pytest.approx(np.quantile(weights @ [*signs, 1], 0.975), abs=0.002)


def test_two_groups_prove_nothing_and_many_do():
    assert paired([1] * 100, [0, 1] * 50).p_value == pytest.approx(0.5)
    assert paired([1, 0] * 50, np.repeat(range(50), 2)).p_value < 1e-6


@pytest.mark.parametrize(
    "scene",
    [
        Scene("equal groups", 2, 0.5, 0.8),
        Scene("equal groups", 10, 1, 0.99),
        Scene("unequal groups", 10, 0.5, 0.95),
        Scene("one large group", 30, 1, 0.8),
        Scene("repeats", 50, 0.5, 0.99),
        Scene("fractional scores", 5, 0.5, 0.95),
    ],
    ids=str,
)
def test_intervals_cover_and_the_test_keeps_its_level(scene):
    found = simulate(scene, trials=300)
    assert min(found["coverage"], found["paired coverage"]) >= 0.93
    assert found["false alarms"] <= 0.06


def test_many_groups_give_an_interval_near_the_narrowest_possible():
    assert simulate(Scene("equal groups", 100, 0.5, 0.8), trials=100)["width"] < 1.3


def test_shapley_values_of_the_glove_game():
    worth = {"": 0, "a": 0, "b": 0, "c": 0, "ab": 0, "ac": 1, "bc": 1, "abc": 1}
    values = shapley({frozenset(key): np.array([value]) for key, value in worth.items()}, "abc")
    assert [values[player][0] for player in "abc"] == pytest.approx([1 / 6, 1 / 6, 2 / 3])
