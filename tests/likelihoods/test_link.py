"""The mean link, Tweedie's deviance and the likelihood under the link, against references."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate, stats
from sklearn.metrics import mean_tweedie_deviance

import sklaplace as sl
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.regression.link import SoftplusLink
from sklaplace.nets._tabular.losses import USUAL_POWER, TweedieLoss
from tests.reference import DenseLaplace
from tests.support import make_data, quick_builtin

RNG = np.random.default_rng(0)
COSTS = RNG.lognormal(size=200) * (RNG.random(200) < 0.7)
TARGETS, WEIGHTS = np.c_[COSTS, COSTS + 1, RNG.normal(size=200)], RNG.uniform(0.5, 2, 200)
POSITIVE, ADDITIVE = np.array([True, True, False]), np.array([False, True, False])
LINK = SoftplusLink.of(TARGETS, WEIGHTS, POSITIVE, ADDITIVE)


def outputs(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None].repeat(1, 3)


def test_outputs_of_zero_give_the_mean():
    assert_allclose(LINK(outputs(0))[0, :2], np.average(TARGETS, 0, WEIGHTS)[:2])


def test_it_is_logarithmic_below_and_linear_above():
    low, high = LINK(outputs(-22, -21, -20))[:, 0], LINK(outputs(100, 200, 300))[:, 0]
    assert_allclose(low[1] / low[0], low[2] / low[1], rtol=1e-6)
    assert_allclose(high[1] - high[0], high[2] - high[1])


def test_an_additive_target_gets_a_line_that_stops_at_zero():
    mean = np.average(TARGETS[:, 1], weights=WEIGHTS)
    found = LINK(outputs(-50, -1, 0, 3))
    assert_allclose(found[:, 1:], [[0, -50], [mean - 1, -1], [mean, 0], [mean + 3, 3]], atol=1e-9)


def test_the_slope_is_the_derivative():
    x = outputs(-3, -1, 0, 2, 50).requires_grad_()
    assert_allclose(LINK.slope(x).detach(), torch.autograd.grad(LINK(x).sum(), x)[0], atol=1e-12)


@pytest.mark.parametrize(("mean", "deviation"), [(-1, 0.01), (-1, 0.3), (1, 0.5), (-5, 1e4)])
def test_the_variance_is_the_means_mean_square_change(mean, deviation):
    def squared_change(z):
        at, moved = LINK(outputs(mean, mean + deviation * z))[:, 0].tolist()
        return (moved - at) ** 2 * stats.norm.pdf(z)

    found = LINK.variance(Gaussian(outputs(mean), outputs(deviation**2)))[0]
    assert_allclose(found[0], integrate.quad(squared_change, -8, 8)[0], rtol=0.03)
    assert_allclose(found[2], deviation**2)


def test_the_loss_is_tweedies_deviance_and_its_gradient():
    loss, y = TweedieLoss(TARGETS, WEIGHTS, POSITIVE, ADDITIVE), torch.tensor(TARGETS)
    x = torch.tensor(np.random.default_rng(1).normal(size=TARGETS.shape)) / 2
    deviance, slope = loss.deviance(x, y)
    ours, null = (
        mean_tweedie_deviance(COSTS, LINK(at)[:, 0], sample_weight=WEIGHTS, power=USUAL_POWER)
        for at in (x, 0 * x)
    )
    assert_allclose(np.average(deviance[:, 0], weights=WEIGHTS), ours / null)
    assert_allclose(deviance[:, 2], (x - y)[:, 2] ** 2)
    rise = loss.deviance(x + 1e-6, y)[0] - loss.deviance(x - 1e-6, y)[0]
    assert_allclose(2 * slope, rise / 2e-6, atol=1e-6)


@pytest.mark.parametrize("curvature", ["ggn", "ef"])
def test_laplace_under_the_link_matches_the_dense_reference(curvature):
    """The reference differentiates through the link. With little variance the two must agree."""
    X, y = make_data("one_target", 80)
    net, y = quick_builtin(False).set_params(width=4), np.exp(y)
    options = {"hessian_structure": "full", "subset_of_weights": "last_layer", "noise": 1e-3}
    model = sl.LaplaceRegressor(net, prior_precision=1e8, curvature=curvature, **options).fit(X, y)
    net, scale = model.net_, model.net_.target_scale_
    assert isinstance(net.module_.link, SoftplusLink)
    rows, names = net.encoder_.transform(X), ["last.weight", "last.bias"]
    dense = DenseLaplace(
        net.module_, rows, y[:, None] / scale, names, 1e8, "full", curvature, noise=1e-3 / scale
    )
    mean, covariance = dense.latent(rows[:10])
    assert_allclose(model.predict(X[:10]), mean[:, 0] * scale)
    assert_allclose(model.predict_latent(X[:10]).variance, covariance[:, 0] * scale**2, rtol=1e-4)
