"""The parts of a correction, against least squares and numerical integration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklaplace._likelihoods.negative_binomial import NegativeBinomial
from sklaplace._likelihoods.recalibration.moves import Move, ZeroModified, moved
from sklaplace._likelihoods.recalibration.tracker import Scores, Tracker
from sklaplace._likelihoods.regression.censored import CensoredMixture
from sklaplace._likelihoods.regression.support import Support


def line(x, y):
    x, y = x[:, None, None], y[:, None, None]
    return Scores(0.0, y, 1.0, 1.0, x), np.ones(len(x))


def test_a_clear_change_is_estimated_by_least_squares():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    y = 3 + 2 * (x + 1) + noise
    found = Tracker.empty(1).joined(*line(x + 1, y)).estimate()
    assert_allclose([found.slope[0], found.offset[0, 0]], np.polyfit(x + 1, y, 1), 1e-3)
    assert_allclose(found.doubt, 1 / 2000, 1e-3)


def test_chance_seldom_moves_the_estimate():
    rng, tracker, offsets = np.random.default_rng(0), Tracker.empty(1), []
    for _ in range(500):
        tracker = tracker.joined(*line(*rng.normal(size=(2, 20))))
        offsets.append(tracker.estimate().offset.item())
    assert np.mean(np.equal(offsets, 0)) > 0.75
    assert np.mean(np.square(offsets)) < 0.003


def mixture(low=-np.inf):
    parts = np.array([[0.5, 0.3, 0.2], [-1.0, 2.0, 6.0], [0.01, 1.0, 3.0]])[:, None, None]
    return CensoredMixture(*parts, Support(np.array([low]), np.array([np.inf]), np.array([False])))


def move(shift=0.0, factor=1.0, width=1.0):
    return Move(*np.array([0.0, shift, factor, width])[:, None, None])


@pytest.mark.parametrize("width", [0.5, 2.0])
def test_a_width_keeps_a_mixtures_mean_and_leaves_its_spike_in_place(width):
    found = moved(mixture(), move(shift=1.0, width=width))
    assert_allclose(found.mean(), mixture().mean() + 1)
    assert_allclose(found.loc[0, 0, 0], 0, atol=1e-3)
    assert_allclose(found.scale, width * mixture().scale)


def test_counts_are_never_narrower_than_poissons_and_widen_without_limit():
    counts, k = NegativeBinomial(np.array([[2.0]]), np.array([[1.0]])), np.arange(20)[:, None, None]
    assert_allclose(moved(counts, move(0, 3, 0.1)).cdf(k), stats.poisson(6).cdf(k), 1e-5)
    ends = np.ravel([moved(counts, move(width=w)).isf(0.05) for w in (1, 3, 30, 300)])
    assert (ends[1:] > 1.5 * ends[:-1]).all()


@pytest.mark.parametrize("factor", [0.3, 1.6])
def test_modified_zeros_make_a_distribution(factor):
    found = ZeroModified(mixture(0.0), np.array([[factor]]))
    y = np.linspace(1e-9, 40, 40_001)[:, None, None]
    density, zero = np.exp(found.logpdf(y)), np.exp(found.log_mass(np.zeros(1)))
    mass, mean, square = (np.trapezoid(density * y**j, y, axis=0) for j in range(3))
    assert_allclose([mass + zero, mass], [[[1]], factor * mixture(0.0).sf(np.zeros(1))], 1e-6)
    assert_allclose([found.mean(), found.var()], [mean, square - mean**2], 1e-6)
    some = y[1000:9000:1000]
    assert_allclose([found.ppf(found.cdf(some)), found.isf(found.sf(some))], [some, some], 1e-6)
    assert found.ppf(0.99 * zero) == found.cdf(np.array([-1.0])) == 0
