"""Confidence intervals and significance tests, against reference values."""

import pytest
from scipy.stats import binomtest

from jaxadv.reports.statistics import compute_mcnemar_p_value, compute_wilson_interval


def test_wilson_interval_matches_published_values():
    # The reference values are from Newcombe, Statistics in Medicine 17 (1998), table II.
    assert compute_wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_mcnemar_p_value_matches_scipy_binomial_test():
    for counts in [(0, 1), (3, 12), (7, 7), (5100, 4900)]:
        expected = binomtest(counts[0], sum(counts)).pvalue
        assert compute_mcnemar_p_value(*counts) == pytest.approx(expected)
