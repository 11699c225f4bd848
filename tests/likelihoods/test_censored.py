"""Clipped and rounded mixtures, against SciPy's mixtures and numerical integration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from sklaplace._likelihoods.regression.censored import CensoredMixture
from sklaplace._likelihoods.regression.distributions import Mixture, NormalDistribution
from sklaplace._likelihoods.regression.support import Support

WEIGHTS, LOC, SCALE = [0.5, 0.3, 0.2], [0.4, 3.2, 9.0], [0.3, 1.1, 4.0]
REFERENCE = stats.Mixture(
    [stats.Normal(mu=mu, sigma=sigma) for mu, sigma in zip(LOC, SCALE, strict=True)],
    weights=WEIGHTS,
)
BOUNDS = [(-np.inf, np.inf), (0.0, np.inf), (-np.inf, 6.0), (1.0, 5.0)]


def mixture(low=-np.inf, high=np.inf, whole=False, parts=(WEIGHTS, LOC, SCALE)):
    support = Support(np.array([low]), np.array([high]), np.array([whole]))
    return CensoredMixture(*np.reshape(parts, (3, 1, 1, -1)), support)


def at(method, values):
    return method(np.reshape(values, (-1, 1, 1))).ravel()


def test_without_bounds_it_is_scipys_mixture():
    found, y, q = mixture(), np.linspace(-5, 30, 36), np.array([1e-9, 0.01, 0.4, 0.5, 0.99])
    assert_allclose(at(found.cdf, y), REFERENCE.cdf(y), rtol=1e-12)
    assert_allclose(at(found.sf, y), REFERENCE.ccdf(y), rtol=1e-12)
    assert_allclose(at(found.logpdf, y), REFERENCE.logpdf(y), rtol=1e-12)
    assert_allclose(at(found.ppf, q), REFERENCE.icdf(q), rtol=1e-9)
    assert_allclose(at(found.isf, q), REFERENCE.iccdf(q), rtol=1e-9)
    assert_allclose(found.mean(), REFERENCE.mean())
    assert_allclose(found.var(), REFERENCE.variance())


@pytest.mark.parametrize(("low", "high"), BOUNDS[1:])
def test_a_bound_holds_the_mass_beyond_it(low, high):
    found = mixture(low, high)

    def moment(power):
        def integrand(x):
            return np.clip(x, low, high) ** power * REFERENCE.pdf(x)

        return integrate.quad(integrand, -40, 60, points=[0, 1, 5, 6], limit=200)[0]

    assert_allclose(found.mean(), moment(1), rtol=1e-8)
    assert_allclose(found.std() ** 2, moment(2) - moment(1) ** 2, rtol=1e-8)
    for bound, mass in ((low, REFERENCE.cdf(low)), (high, REFERENCE.ccdf(high))):
        if np.isfinite(bound):
            assert_allclose(np.exp(at(found.logpdf, bound)), mass)
    assert_array_equal(at(found.ppf, [0.0, 1.0]), [low, high])
    assert_array_equal(at(found.cdf, [low - 1e-9, high]), [0, 1])


@pytest.mark.parametrize(("low", "high"), BOUNDS)
def test_whole_numbers_are_scipys_discrete_distribution(low, high):
    values = np.arange(max(low, -40), min(high, 60) + 1)
    masses = np.diff(np.r_[0, REFERENCE.cdf(values[:-1] + 0.5), 1])
    expected, found = stats.rv_discrete(values=(values, masses)), mixture(low, high, whole=True)
    q = np.linspace(0.001, 0.999, 97)
    assert_allclose(np.exp(at(found.logpdf, values)), masses, atol=1e-14)
    assert_allclose(at(found.cdf, values + 0.7), expected.cdf(values + 0.7), atol=1e-14)
    assert_array_equal(at(found.ppf, q), expected.ppf(q))
    assert_allclose(np.ravel([found.mean(), found.std()]), [expected.mean(), expected.std()], 1e-4)
    assert at(found.logpdf, 2.5) == -np.inf
    assert_array_equal(at(found.ppf, at(found.cdf, [1.0, 2, 3, 4])), [1, 2, 3, 4])


@pytest.mark.parametrize("whole", [False, True])
def test_draws_follow_the_cdf(whole):
    found, y = mixture(0.0, 12.0, whole), np.arange(13.0)
    draws = found.sample(40_000, np.random.default_rng(0)).ravel()
    assert_allclose((draws[:, None] <= y).mean(0), at(found.cdf, y), atol=0.01)


def test_a_gaussian_far_beyond_a_bound_has_its_moments_there():
    found = mixture(0.0, parts=([1.0], [-1e9], [1.0]))
    assert (found.mean(), found.std()) == (0, 0)
    wide = mixture(0.0, 1.0, parts=([1.0], [0.3], [1e12]))
    assert_allclose(np.ravel([wide.mean(), wide.std()]), 0.5, rtol=1e-9)


@given(
    st.lists(
        st.tuples(st.floats(0.01, 1), st.floats(-1e3, 1e3), st.floats(1e-3, 1e3)),
        min_size=1,
        max_size=5,
    )
)
def test_ppf_inverts_cdf_and_never_falls(components):
    weights, loc, scale = np.transpose(components)
    found = mixture(parts=(weights / weights.sum(), loc, scale))
    q = np.r_[1e-12, np.linspace(0.01, 0.99, 21), 1 - 1e-9]
    quantiles = at(found.ppf, q)
    assert (np.diff(quantiles) >= 0).all()
    assert_allclose(at(found.cdf, quantiles), q, rtol=1e-6)


def test_an_ensemble_of_gaussians_is_scipys_mixture():
    pairs = list(zip(LOC, SCALE, strict=True))
    found = Mixture([NormalDistribution(*np.reshape([m, s**2, 0], (3, 1, 1))) for m, s in pairs])
    expected = stats.Mixture([stats.Normal(mu=m, sigma=s) for m, s in pairs])
    q = np.array([0.001, 0.3, 0.9])
    assert_allclose(at(found.ppf, q), expected.icdf(q), rtol=1e-9)
    assert_allclose(at(found.logpdf, LOC), expected.logpdf(LOC))
    assert_allclose(found.std(), expected.standard_deviation())


def test_an_ensembles_quantile_lands_exactly_on_an_atom():
    members = [mixture(0.0, whole=True, parts=([1.0], [m], [1.0])) for m in (0.0, 7.0)]
    assert_array_equal(at(Mixture(members).ppf, [0.1, 0.4, 0.75]), [0, 1, 7])
