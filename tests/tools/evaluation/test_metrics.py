import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_curve

from shoutwatch_tools.evaluation.metrics import (
    compute_equal_error_rate,
    compute_miss_rate_at,
    compute_poisson_interval,
)


@pytest.mark.parametrize("decimals", [0, 6])
def test_rates_match_scikit_learn(decimals):
    rng = np.random.default_rng(0)
    target_scores = rng.normal(2, 1, 300).round(decimals)
    nontarget_scores = rng.normal(0, 1, 1000).round(decimals)
    true_labels = [1] * len(target_scores) + [0] * len(nontarget_scores)
    false_positive_rates, true_positive_rates, _ = roc_curve(
        true_labels, np.r_[target_scores, nontarget_scores], drop_intermediate=False
    )
    assert compute_equal_error_rate(target_scores, nontarget_scores) == pytest.approx(
        np.interp(1, false_positive_rates + true_positive_rates, false_positive_rates)
    )
    assert compute_miss_rate_at(target_scores, nontarget_scores, 0.01) == pytest.approx(
        1 - true_positive_rates[false_positive_rates <= 0.01].max()
    )


@pytest.mark.parametrize(
    ("target_scores", "nontarget_scores", "expected_rate"),
    [([2, 3], [0, 1], 0), ([0], [1], 1), ([1, 1], [1], 0.5)],
)
def test_equal_error_rate_edge_cases(target_scores, nontarget_scores, expected_rate):
    assert compute_equal_error_rate(target_scores, nontarget_scores) == expected_rate


def test_poisson_interval_tail_probabilities():
    lower_bound, upper_bound = compute_poisson_interval(7)
    assert (stats.poisson.sf(6, lower_bound), stats.poisson.cdf(7, upper_bound)) == pytest.approx(
        (0.025, 0.025)
    )
    assert compute_poisson_interval(0) == pytest.approx((0, -np.log(0.025)))
