import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklaplace._likelihoods.regression.accrual import Accrual, Exposed, Observed, choose_accrual
from sklaplace._likelihoods.regression.compound import CompoundGamma


def series(events, excess, shape, scale):
    """The number of events' probabilities, and the gamma of each number's sum."""
    n = np.arange(3000)
    counts = stats.poisson(events)
    if excess:
        counts = stats.nbinom(events**2 / excess, events / (events + excess))
    return counts.pmf(n), stats.gamma(shape * n[1:, None], scale=scale)


@pytest.mark.parametrize(
    ("events", "excess", "shape", "tolerance"),
    [
        (1e-4, 0, 0.5, 1e-12),
        (0.3, 0.1, 2, 1e-9),
        (3, 0, 0.7, 1e-7),
        (14, 30, 1, 7e-3),
        (200, 0, 1, 7e-3),
    ],
)
def test_a_compound_gamma_agrees_with_its_whole_series(events, excess, shape, tolerance):
    found = CompoundGamma(*np.array([[events], [excess], [shape], [10.0]]))
    weights, sums = series(events, excess, shape, 10.0)
    levels = 1 - (1 - weights[0]) * np.array([0.95, 0.5, 0.05, 0.001])
    y = found.ppf(levels[:, None])

    assert_allclose(found.cdf(y)[:, 0], levels, rtol=1e-9)
    assert_allclose(weights[0] + weights[1:] @ sums.cdf(y.T), levels, atol=tolerance)
    assert_allclose(found.sf(y) + found.cdf(y), 1)
    slope = (found.sf(y * (1 - 1e-6)) - found.sf(y * (1 + 1e-6))) / (2e-6 * y)
    assert_allclose(np.exp(found.logpdf(y)), slope, rtol=1e-5)
    assert_allclose(np.exp(found.log_mass(0.0)), weights[0], rtol=1e-9)
    assert found.ppf(weights[0] / 2) == 0
    assert_allclose(found.mean(), weights[1:] @ sums.mean())
    assert_allclose(found.var() + found.mean() ** 2, weights[1:] @ sums.moment(2))


def test_draws_of_a_compound_gamma_follow_its_cdf():
    found = CompoundGamma(*np.array([[0.5, 40], [0.2, 0], [0.7, 3], [100, 1]]))
    draws, y = found.sample(20_000, np.random.default_rng(0)), found.ppf(np.c_[[0.3, 0.7, 0.95]])
    assert_allclose((draws[:, None] <= y).mean(0), found.cdf(y), atol=0.01)


@pytest.mark.parametrize(
    ("kind", "name", "truth"),
    [
        ("poisson", "poisson", {"dispersion": 0, "heterogeneity": 0}),
        ("clumps", "negative binomial", {"dispersion": 3, "heterogeneity": 0}),
        ("frailty", "negative binomial", {"dispersion": 0, "heterogeneity": 0.5}),
        ("costs", "compound poisson", {"dispersion": 1500, "power": 1, "shape": 2}),
    ],
)
def test_the_noise_that_made_the_targets_is_found(kind, name, truth):
    rng = np.random.default_rng(0)
    rate, exposure = np.exp(rng.normal(size=2000)), rng.uniform(0.1, 3, 2000)
    mean = rate * exposure
    y = {
        "poisson": rng.poisson(mean),
        "clumps": rng.negative_binomial(mean / 3, 1 / 4),
        "frailty": rng.poisson(mean * rng.gamma(2, 0.5, 2000)),
        "costs": rng.gamma(2 * rng.poisson(mean), 500).round(),
    }[kind]
    rate = rate * (1000 if kind == "costs" else 1)
    seen = Observed(Exposed(rate, 0 * rate, exposure), y * 1.0, np.ones(2000), 1.0)
    found = choose_accrual(Accrual("normal", False, False, rate.mean()), seen, True, normal=False)

    assert found.name == name
    assert {key: getattr(found, key) for key in truth} == pytest.approx(truth, rel=0.15)
