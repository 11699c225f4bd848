"""The contracts hold: each kind of extension works with no edit to the rest, and no work is redone.

That a new base gets RGPR is tested in ``methods/rgpr``.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

import sklaplace as sl
from sklaplace._likelihoods.base import Likelihood, LikelihoodEstimate, LikelihoodModel
from sklaplace._likelihoods.regression.distributions import Distribution
from sklaplace._methods.laplace.structures import STRUCTURES
from sklaplace._methods.laplace.structures.base import Structure, prior_covariance
from sklaplace._network.output_curvature import OutputCurvature
from sklaplace.nets._tabular.module import AveragedMembers
from tests.reference import DenseLaplace, jacobians
from tests.support import ALL, MLP, frozen_net, make_data, make_net, quick_builtin
from tests.test_every_estimator import KINDS, NEW, WRAPPERS, fit, make


class Isotropic(Structure):
    """The mean of the curvature's diagonal, times the identity."""

    trace = 0.0

    @staticmethod
    def memory_cost(layout, n_vectors):
        return 1

    def add(self, blocks, weights):
        self.trace = self.trace + sum(block.squares(weights).sum() for block in blocks)

    def absorb(self, other):
        self.trace = self.trace + other.trace

    def finish(self):
        self.eigenvalues = (self.trace / self.layout.size).expand(self.layout.size)

    def covariance(self, blocks, priors, joint):
        return prior_covariance(blocks, priors + self.eigenvalues[0], joint)


def test_a_new_structure_is_one_class_and_one_line(monkeypatch):
    monkeypatch.setitem(STRUCTURES, "isotropic", (Isotropic,))
    X, y = make_data()
    net = frozen_net("multiclass", X, y)
    model = sl.LaplaceClassifier(net, hessian_structure="isotropic", prior_precision=2.0)
    model.partial_fit(X[:30], y[:30]).partial_fit(X[30:], y[30:])
    dense = DenseLaplace(net.module_, X, y, ALL, 2.0)
    J = jacobians(net.module_, NEW, ALL)[1]
    expected = np.square(J).sum(2) / (2.0 + np.trace(dense.hessian) / J.shape[2])
    assert_allclose(model.predict_latent(NEW).variance, expected, rtol=1e-8)
    tuned = sl.RGPRClassifier(model.set_params(prior_precision="auto")).fit(X, y)
    assert tuned.score(X, y) > 0.6


@dataclass(frozen=True)
class LogisticDistribution(Distribution):
    loc: np.ndarray
    latent: np.ndarray

    @property
    def frozen(self):
        return stats.logistic(self.loc, np.sqrt(1 + 3 * self.latent / np.pi**2))

    def mean(self):
        return self.loc

    def var(self):
        return np.pi**2 / 3 + self.latent

    def cdf(self, y):
        return self.frozen.cdf(y)

    def sf(self, y):
        return self.frozen.sf(y)

    def ppf(self, q):
        return self.frozen.ppf(q)

    def isf(self, q):
        return self.frozen.isf(q)

    def log_density(self, y):
        return self.frozen.logpdf(y)


class Logistic(Likelihood, LikelihoodModel):
    """Standard logistic noise, whose Fisher information is 1/3. Latent variance widens it."""

    def at(self, network, rows):
        return self

    def of_batch(self, batch):
        return self

    def predictive(self, latent):
        return LogisticDistribution(latent.mean.numpy(), latent.variance.numpy())

    def loss(self, latent, targets):
        scale = (1 + 3 * latent.variance / np.pi**2).sqrt()
        return scale.log().sum(1) - self.log_likelihood(latent.mean / scale, targets / scale)

    def outlier_loss(self, latent, training):
        return self.loss(latent, training.average(training.targets))

    def unit_variance(self, latent, weights):
        return np.pi**2 / 3

    def log_likelihood(self, outputs, targets):
        return -2 * (2 * ((targets - outputs) / 2).cosh()).log().sum(1)

    def gradient(self, outputs, targets):
        return ((targets - outputs) / 2).tanh()

    def curvature(self, outputs, targets, kind):
        return OutputCurvature(d=torch.full_like(outputs, 1 / 3)), 1.0

    def draw_targets(self, outputs):
        return outputs + torch.rand_like(outputs).logit()

    def draw_gradients(self, outputs):
        return torch.randn_like(outputs) / 3**0.5


class WithLogisticNoise:
    def _estimate_likelihood(self, context):
        return LikelihoodEstimate(Logistic())

    def _training_likelihood(self, context):
        return Logistic()


def logistic(kind):
    return type(f"Logistic{kind.__name__}", (WithLogisticNoise, kind), {})


@pytest.mark.parametrize("kind", [sl.MAPRegressor, sl.LaplaceRegressor, sl.SWAGRegressor])
@pytest.mark.parametrize("rgpr", [False, True])
def test_a_new_likelihood_touches_no_method(kind, rgpr):
    X, y = make_data("one_target")
    model = logistic(kind)(make_net("one_target"), memory=None)
    model = (sl.RGPRRegressor(model) if rgpr else model).fit(X, y)
    (mean,), (variance,) = (part.T for part in model.predict_latent(NEW))
    assert (variance > 0).all() == (rgpr or kind is not sl.MAPRegressor)
    expected = stats.logistic(mean, np.sqrt(1 + 3 * variance / np.pi**2))
    assert_allclose(model.predict_interval(NEW, 0.99).T, expected.interval(0.99))
    assert_allclose(model.predict(NEW, return_std=True)[1], expected.std())


def test_a_new_likelihood_gives_laplace_its_curvature():
    X, y = make_data("one_target")
    net = frozen_net("one_target", X, y)
    model = logistic(sl.LaplaceRegressor)(net, prior_precision=2.0).fit(X, y)
    dense = DenseLaplace(net.module_, X, y[:, None], ALL, 2.0, noise=np.sqrt([3.0]))
    assert_allclose(model.predict_latent(NEW).variance, dense.latent(NEW)[1][:, 0], rtol=1e-8)


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


METHODS = ["predict", "predict_proba", "predict_interval", "predict_uncertainty", "score_samples"]


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("builtin", [False, True])
def test_a_prediction_runs_the_network_once(name, builtin, monkeypatch):
    if builtin and name == "DUQClassifier":
        pytest.skip("DUQ has a built-in network of its own.")
    model = make(name, builtin)
    if "noise" in model.get_params():
        model.set_params(noise="heteroscedastic")
    elif name == "RGPRRegressor":
        model.set_params(estimator=sl.LaplaceRegressor(model.estimator, noise="heteroscedastic"))
    fit(model)
    passes = counted(monkeypatch, *((AveragedMembers, "features") if builtin else (MLP, "forward")))
    # These two move the weights, and a built-in noise head goes on reading the old ones.
    two = builtin and name in ("SWAGRegressor", "DeepKernelRegressor")
    for method in filter(lambda method: hasattr(model, method), METHODS):
        passes.clear()
        getattr(model, method)(NEW)
        with_noise = method in ("predict_interval", "predict_uncertainty")
        assert len(passes) == getattr(model, "n_estimators", 1) + (two and with_noise), method


@pytest.mark.parametrize("name", [*KINDS, "a regressor's residuals"])
def test_a_fit_encodes_the_table_once(name, monkeypatch):
    model = make(name, True) if name in KINDS else sl.ResidualGPRegressor(Ridge(), memory=None)
    X, y = make_data("multiclass" if is_classifier(model) else "one_target", 100)
    calls = counted(monkeypatch, sl.TabularEncoder, "_encode")
    model.fit(pd.DataFrame(X), y, sample_weight=np.arange(100) > 2)
    whole = [rows for _, rows in calls if len(rows) > 64]  # An ensemble also asks about a few.
    assert len(whole) == getattr(model, "n_estimators", 1)


def test_a_subclass_that_changes_a_builtin_nets_rows_is_not_misread():
    class Reversing(sl.nets.TabularNetRegressor):
        def fit(self, X, y, sample_weight=None):
            return super().fit(X[::-1], y[::-1], sample_weight)

    X, y = make_data("one_target")
    net = Reversing(**quick_builtin(False).get_params())
    settings = {"hessian_structure": "full", "prior_precision": "marglik", "memory": None}
    model = sl.LaplaceRegressor(net, **settings).fit(X, y)
    again = sl.LaplaceRegressor(FrozenEstimator(model.net_), **settings).fit(X, y)
    assert_allclose(model.noise_, again.noise_)


def test_a_failed_prediction_leaves_no_hook_behind():
    X, y = make_data()
    model = sl.RGPRClassifier(make_net()).fit(X, y)
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match="overflows"):
        model.predict_proba(1e300 * X)
    assert not any(part._forward_hooks for part in model._model.trained.network.module.modules())
    assert_allclose(model.predict_proba(X), expected)
