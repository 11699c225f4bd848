"""How a mixture is centred and takes in the latent variance, against numerical integration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklaplace._likelihoods.regression.mixture import centred, with_latent
from sklaplace._likelihoods.regression.noise_model import Components
from sklaplace._likelihoods.regression.support import Support

MIXTURE = Components(*np.array([[[0.7, 0.2, 0.1]], [[0.5, 2.0, 6.0]], [[0.05, 1.0, 3.0]]]))
GRID = np.linspace(-40, 60, 400_001)


def density(mixture):
    return stats.norm.pdf(GRID[:, None], mixture.loc, mixture.scale) @ mixture.weights[0]


def moments(mixture, support=None):
    y, p = GRID if support is None else support.snap(GRID), density(mixture)
    mean = np.average(y, weights=p)
    return mean, np.average((y - mean) ** 2, weights=p)


@pytest.mark.parametrize("mean", [1.0, 1.35, 2.5])
@pytest.mark.parametrize(
    ("low", "high", "whole"), [(-np.inf, np.inf, False), (0, np.inf, False), (0, 8, True)]
)
def test_centring_gives_the_mean_by_an_exponential_tilt(mean, low, high, whole):
    support = Support(*map(np.array, (low, high, whole)))
    found = centred(MIXTURE, np.array([mean]), support, most=2.0)
    assert moments(found, support)[0] == pytest.approx(mean, abs=2e-3)
    near = abs(GRID - 3) < 10
    logs = np.log(density(found)[near] / density(MIXTURE)[near])
    assert_allclose(logs, np.polyval(np.polyfit(GRID[near], logs, 1), GRID[near]), atol=1e-9)


def test_a_mean_that_is_out_of_reach_takes_the_largest_tilt():
    support = Support(*map(np.array, (0.0, np.inf, False)))
    found = centred(MIXTURE, np.array([-3.0]), support, most=0.5)
    theta = (found.loc - MIXTURE.loc) / MIXTURE.scale**2
    assert_allclose(theta, -0.5 / moments(MIXTURE)[1] ** 0.5)


@pytest.mark.parametrize("latent", [0.0, 0.1, 1.0, 9.0])
def test_the_latent_variance_is_added_once(latent):
    before, after = moments(MIXTURE), moments(with_latent(MIXTURE, np.array([latent]), 1, 4))
    assert_allclose(after, np.add(before, [0, latent]))


def test_a_peak_stays_narrow_until_the_latent_variance_takes_over():
    near, far = (with_latent(MIXTURE, np.array([v]), 1, 4).scale[0] for v in (0.05, 1e200))
    assert_allclose(near / MIXTURE.scale[0], near[2] / MIXTURE.scale[0, 2], rtol=1e-3)
    assert_allclose(far, 1e100)
