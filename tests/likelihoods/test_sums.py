"""The shape of a sum, against distributions whose sums are known exactly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import brentq

from sklaplace._likelihoods.regression import sums


def ends(quantiles, variances, levels=(0.05, 0.95)):
    """Return the standardised quantiles of one sum of rows with these quantiles and variances."""
    rows = sums.delegates(variances, np.zeros(len(variances), int))
    shares = variances[rows] / variances.sum()
    shape = sums.shape_of_sum(rows, sums.standardized(quantiles)[rows], shares)
    return [sums.quantile(shape, level)[0] for level in levels]


@pytest.mark.parametrize("n", [1, 2, 3, 7, 20, 100, 5000])
@pytest.mark.parametrize("size", [0.05, 1])
def test_gammas_of_unequal_shapes_add_up_to_a_gamma(n, size):
    shapes, levels = size * np.linspace(0.5, 3, n), (0.005, 0.05, 0.5, 0.95, 0.995)
    exact = stats.gamma(shapes.sum())
    found = ends(stats.gamma.ppf(sums.LEVELS, shapes[:, None]), shapes, levels)
    assert_allclose(found, (exact.ppf(levels) - exact.mean()) / exact.std(), 0.05, 0.08)


def test_a_sum_of_normals_is_normal():
    variances = np.geomspace(1, 100, 30)
    found = ends(np.tile(stats.norm.ppf(sums.LEVELS), (30, 1)), variances, (0.001, 0.05, 0.75))
    assert_allclose(found, stats.norm.ppf([0.001, 0.05, 0.75]), 0.01)


def test_one_row_with_most_of_the_variance_keeps_its_skew_among_thousands():
    variances = np.r_[1e6, np.ones(2000)]
    found = ends(np.tile(stats.expon.ppf(sums.LEVELS), (2001, 1)), variances)
    assert_allclose(found, stats.expon.ppf([0.05, 0.95]) - 1, 0.03)


def test_a_rare_large_value_does_not_shrink_the_middle_to_a_point():
    chance, n = stats.norm.sf(3.08), 8
    row = stats.norm.ppf(sums.LEVELS) + 100 * (1 - chance < sums.LEVELS)
    variance = 1 + 1e4 * chance * (1 - chance)

    def cdf(x):
        jumps = np.arange(n + 1)
        return stats.binom.pmf(jumps, n, chance) @ stats.norm.cdf(x, 100 * jumps, n**0.5)

    exact = np.array([brentq(lambda x, q=q: cdf(x) - q, -50, 50) for q in (0.05, 0.95)])
    found = np.sqrt(n * variance) * np.array(ends(np.tile(row, (n, 1)), np.full(n, variance)))
    # A cell that holds the jump blurs it.
    assert_allclose(found + 100 * n * chance, exact, 0.12)


def test_delegates_come_from_their_own_segment_even_without_variance():
    segments = np.array([2, 0, 1, 1, 0, 2, 2])
    rows = sums.delegates(np.array([1, 5, 0, 0, 1e-9, 1, 2.0]), segments)
    assert_array_equal(segments[rows], np.arange(3)[:, None].repeat(sums.N_DELEGATES, 1))
    assert set(rows[0]) == {1}
    assert_array_equal(rows[2], [0, 0, 5, 5, 6, 6, 6, 6])
