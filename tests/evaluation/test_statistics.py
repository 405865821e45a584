import numpy as np
import pytest
from scipy import stats

from medprompt_dspy.evaluation.statistics import mean_score, paired, shapley


@pytest.mark.parametrize(("right", "count"), [(0, 10), (7, 10), (1148, 1273), (20, 20)])
def test_the_interval_is_scipys_wilson(right, count):
    estimate = mean_score([1] * right + [0] * (count - right), range(count), count)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(right, count).proportion_ci(method="wilson"))


def test_the_paired_test_is_mcnemars_with_the_agresti_min_interval():
    change = paired([1] * 12 + [-1] * 4 + [0] * 84, range(100))
    assert change.p_value == pytest.approx(stats.binomtest(4, 16).pvalue)
    # With half added to each cell: 8/102 ± 1.96 sqrt(17 - 64/102)/102.
    assert (change.difference, change.low, change.high) == pytest.approx((0.08, 0.00068, 0.15618), abs=1e-5)
    assert paired([0] * 10, range(10)).p_value == 1


def test_groups_are_resampled_whole_as_scipy_would():
    means = np.random.default_rng(0).choice([0, 0.5, 1], 80)
    scores = [score for mean in means for score in [1] * int(4 * mean) + [0] * int(4 - 4 * mean)]
    grouped, single = mean_score(scores, np.repeat(range(80), 4), 320), mean_score(scores, range(320), 320)
    expected = stats.bootstrap((means,), np.mean, method="percentile", random_state=0).confidence_interval
    assert (grouped.low, grouped.high) == pytest.approx(expected, abs=0.01)
    assert grouped.high - grouped.low > 1.4 * (single.high - single.low)


def test_the_clustered_paired_test_is_scipys_permutation_test():
    sums = np.array([2, 2, 1, -1, 2, 0, 1, -2, 2, 1])
    expected = stats.permutation_test((sums,), np.sum, permutation_type="samples").pvalue
    assert paired(np.repeat(sums / 2, 2), np.repeat(range(10), 2)).p_value == pytest.approx(expected, abs=0.02)


def test_shapley_values_of_the_glove_game():
    worth = {"": 0, "a": 0, "b": 0, "c": 0, "ab": 0, "ac": 1, "bc": 1, "abc": 1}
    values = shapley({frozenset(key): np.array([value]) for key, value in worth.items()}, "abc")
    assert [values[player][0] for player in "abc"] == pytest.approx([1 / 6, 1 / 6, 2 / 3])
