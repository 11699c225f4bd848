"""The copula that joins a row's targets, where those are mostly zero."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from sklaplace import RGPRRegressor
from sklaplace._likelihoods.correlation import copula_correlation
from tests.support import quick_builtin


def joined(rho, mean, n):
    """Return two counts and a continuous target that a Gaussian copula joins, and their means."""
    rng = np.random.default_rng(0)
    means = mean * rng.uniform(0.1, 1.9, (n, 1)).repeat(3, 1)
    normals = rng.multivariate_normal(np.zeros(3), rho + (1 - rho) * np.eye(3), n)
    y = stats.poisson.ppf(stats.norm.cdf(normals), means)
    y[:, 1] = (means + np.sqrt(means) * normals)[:, 1]
    return y, means


def estimate(y, means, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    return copula_correlation((y - means) / np.sqrt(means).clip(1e-9), y, means, weights)


@pytest.mark.parametrize("mean", [0.1, 2])
@pytest.mark.parametrize("rho", [-0.3, 0, 0.5, 0.9])
def test_the_copula_of_counts_is_recovered(rho, mean):
    assert_allclose(estimate(*joined(rho, mean, 10_000)), rho + (1 - rho) * np.eye(3), atol=0.08)


def test_precise_targets_that_stop_at_zero_keep_their_correlation():
    rng = np.random.default_rng(0)
    means = 0.8 + rng.normal(size=(400, 2))
    y = (means + 0.1 * rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 400)).clip(0)
    errors = np.where(y > 0, y - means, 0.0)
    found = copula_correlation(errors, y, means, np.ones(400))
    assert_allclose(found[0, 1], np.corrcoef(errors.T)[0, 1], atol=0.1)


def test_weights_count_rows():
    y, means = (part[:, ::2] for part in joined(0.5, 0.3, 300))
    counts = np.arange(300) % 3 + 1
    expanded = estimate(y.repeat(counts, 0), means.repeat(counts, 0))
    assert_allclose(estimate(y, means, 1.0 * counts), expanded)


def test_it_is_a_correlation_matrix_even_for_copies_and_constants():
    y, means = (np.c_[it, it[:, 0], it[:, ::2].sum(1), np.zeros(300)] for it in joined(0, 0.1, 300))
    found = estimate(y, means)
    assert_array_equal(found.diagonal(), 1)
    assert np.linalg.eigvalsh(found).min() > -1e-9
    assert found[0, 3] > 0.95
    assert_allclose(found[5, :5], 0, atol=1e-9)


def test_independent_perils_are_not_drawn_together_but_a_count_and_its_cost_are():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=1500), rng.uniform(0.05, 2, 1500)]
    fires, thefts = rng.poisson(0.07 * X[:, 1] * np.exp(X[:, 0] / 2), (2, 1500))
    net = quick_builtin(False).set_params(exposure=1, max_epochs=8)
    model = RGPRRegressor(net).fit(X, np.c_[fires, thefts, rng.gamma(fires, 1000)])
    some = model.predict_distribution(np.tile([0, 1], (50, 1))).rvs(100, 0).reshape(-1, 3) > 0
    given_a_fire = some[some[:, 0]].mean(0)
    assert given_a_fire[1] < 2 * some[:, 1].mean()
    assert given_a_fire[2] > 0.9
    assert model.distribution_ == "compound poisson"  # Whichever target is first.
