"""The tails of sums, against exact ones."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from sklaplace._reports.significance import Sums
from sklaplace._reports.two_samples import Measure, Samples, p_values_of


def test_tails_of_counts_are_the_binomial_s_however_rare():
    cases = [(100, 1e-4, 1), (100, 1e-3, 2), (100, 0.05, 0), (20, 0.5, 20), (1000, 0.3, 420)]
    n, p, k = np.transpose(cases)
    sums = Sums(np.tile([0, 1.0], (5, 1)), np.c_[1 - p, p], np.c_[n - k, k], np.arange(5))
    exact = np.minimum(stats.binom.sf(k - 1, n, p), stats.binom.cdf(k, n, p))
    np.testing.assert_allclose(sums.tails(), exact, rtol=0.07)
    np.testing.assert_allclose(sums.variances(), n * p * (1 - p))


def test_false_alarms_on_a_few_skewed_terms_are_no_more_than_stated():
    rng = np.random.default_rng(0)
    values, chances = np.sort(rng.lognormal(0, 2, (6, 3))), rng.dirichlet([8, 2, 0.3], 6)
    every = np.array(list(product(range(3), repeat=6)))
    likelihood = chances[np.arange(6), every].prod(1)
    tiled = (np.tile(part, (len(every), 1)) for part in (values, chances))
    tails = Sums(*tiled, np.eye(3)[every.ravel()], np.arange(len(every)).repeat(6)).sampled_tails()
    for level in (0.05, 0.01, 0.001):
        assert 0 < likelihood[2 * tails <= level].sum() <= level


def test_sampled_tails_reach_far_beyond_one_over_the_draws():
    happened = np.arange(300) < 90
    sums = Sums(
        np.tile([0, 1.0], (300, 1)),
        np.tile([0.9, 0.1], (300, 1)),
        np.c_[~happened, happened],
        np.zeros(300, int),
    )
    assert sums.sampled_tails()[0] / stats.binom.sf(89, 300, 0.1) == pytest.approx(1, rel=0.2)


def test_a_sum_that_cannot_vary_is_no_surprise_and_an_impossible_one_is():
    sums = Sums(np.tile([0, 1.0], (2, 1)), np.tile([1.0, 0], (2, 1)), np.eye(2), np.arange(2))
    for certain, impossible in (sums.tails(), sums.sampled_tails()):
        assert certain == 0.5
        assert impossible < 1e-12


@pytest.mark.parametrize(("before", "now"), [(0, 4), (3, 6), (200, 65), (60, 2)])
def test_two_shares_are_compared_as_fisher_does(before, now):
    samples = Samples(1 * (np.arange(1000) < before), 1 * (np.arange(200) < now))
    test = samples.compare(Measure("", ("", ""), np.array([0, 1.0]), np.ones(2, bool)))
    cells = [[now, 200 - now], [before, 1000 - before]]
    exact = 2 * min(stats.fisher_exact(cells, side).pvalue for side in ("less", "greater"))
    assert 0.8 * exact < p_values_of([test])[0] < 2 * exact
