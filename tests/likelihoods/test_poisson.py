"""A net that was trained under ``PoissonNLLLoss`` gets a Poisson likelihood."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from torch import nn

import sklaplace as sl
from sklaplace import diagnostics, scorers
from sklaplace._likelihoods.negative_binomial import NegativeBinomial
from tests.reference import DenseLaplace, diagonals, spline_variance
from tests.support import ALL, MLP, NAMES, frozen_net, make_net


def make_counts(n, seed=0, level=1.0, dispersion=0.0, k=1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    rates = np.exp(level + np.tanh(X[:, :k]) - X[:, 2:3] / 3)
    mixed = rates * rng.gamma(1 / dispersion, dispersion, rates.shape) if dispersion else rates
    return X, rng.poisson(mixed).squeeze(), rates.squeeze()


X, y, _ = make_counts(80)
NEW = 1.5 * make_counts(6, seed=1)[0]
LOSS = {"criterion": nn.PoissonNLLLoss}


class Rates(MLP):
    def forward(self, x):
        return super().forward(x).exp()


def outputs_of(model, rows):
    """Return the Gaussian over the network's outputs, before any link."""
    return model._model.latent(rows)


@pytest.mark.parametrize("curvature", ["ggn", "ef"])
@pytest.mark.parametrize(
    ("subset", "structure", "k"),
    [("all", "full", 1), ("all", "full", 2), ("all", "diag", 2), ("last_layer", "full", 2)],
)
def test_the_curvature_is_the_dense_references(subset, structure, k, curvature):
    X, y, _ = make_counts(60, k=k)
    net = frozen_net("targets" if k > 1 else "one_target", X, y, **LOSS)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X))
    model = sl.LaplaceRegressor(
        net,
        subset_of_weights=subset,
        hessian_structure=structure,
        curvature=curvature,
        prior_precision=2.0,
    ).fit(X, y, weights)
    options = {"weights": weights, "poisson": "log rate"}
    dense = DenseLaplace(net.module_, X, y, NAMES[subset], 2.0, structure, curvature, **options)
    mean, covariance = dense.latent(NEW)
    assert_allclose(outputs_of(model, NEW)[1], diagonals(covariance), rtol=1e-6)
    assert_allclose(model.predict(NEW), np.exp(mean).squeeze())
    assert_allclose(model.log_marginal_likelihood_, dense.evidence)
    spectrum = np.linalg.eigvalsh(dense.hessian)[::-1]
    assert_allclose(diagnostics.curvature_spectrum(model), spectrum, atol=1e-7)


def test_kronecker_factors_are_exact_for_one_targets_last_layer():
    net = frozen_net("one_target", X, y, **LOSS)
    settings = {"subset_of_weights": "last_layer", "prior_precision": 2.0}
    model = sl.LaplaceRegressor(net, hessian_structure="kron", **settings).fit(X, y)
    dense = DenseLaplace(net.module_, X, y, ALL[-2:], 2.0, poisson="log rate")
    assert_allclose(outputs_of(model, NEW)[1], dense.latent(NEW)[1][:, 0], rtol=1e-6)


def test_a_module_may_return_the_rate_itself():
    options = {**LOSS, "criterion__log_input": False, "module__n_outputs": 1}
    net = frozen_net("one_target", X, y, Rates, **options)
    model = sl.LaplaceRegressor(net, prior_precision=200.0).fit(X, y)
    dense = DenseLaplace(net.module_, X, y, ALL, 200.0, poisson="rate")
    mean, covariance = dense.latent(NEW)
    assert_allclose(model.predict_latent(NEW), [mean, covariance[:, 0]], rtol=1e-6)
    assert_allclose(model.log_marginal_likelihood_, dense.evidence)


def test_rgpr_adds_its_kernel_to_the_log_rate():
    net = frozen_net("one_target", X, y, **LOSS)
    model = sl.RGPRRegressor(net, prior_precision=500.0, kernel_variance=1e-3, layers=[]).fit(X, y)
    mean, covariance = DenseLaplace(net.module_, X, y, ALL, 500.0, poisson="log rate").latent(NEW)
    variance = covariance[:, 0] + 1e-3 * spline_variance(X, NEW)[:, None]
    assert_allclose(outputs_of(model, NEW)[1], variance, rtol=1e-6)
    # The mean square of a lognormal rate about exp(mean).
    square = np.exp(2 * mean) * (np.exp(2 * variance) - 2 * np.exp(variance / 2) + 1)
    assert_allclose(model.predict_latent(NEW), [np.exp(mean), square], rtol=1e-3)
    draws = model.sample_latent(NEW, 4000, random_state=0)
    assert_allclose(draws.var(0), square, rtol=0.1)


def counting_net():
    return make_net("one_target", max_epochs=40, batch_size=256, lr=0.03, **LOSS)


def test_the_plain_network_predicts_poissons_own_distribution():
    net, X = frozen_net("one_target", *make_counts(80)[:2], **LOSS), make_counts(600)[0]
    y = np.random.default_rng(0).poisson(np.exp(net.predict(X)[:, 0]))
    model = sl.MAPRegressor(net).fit(X, y)
    rates = np.exp(net.predict(NEW)[:, 0])
    found, expected = model.predict_distribution(NEW), stats.poisson(rates)
    assert (model.distribution_, model.target_bounds_) == ("poisson", (0, None))
    counts = np.array([-1, 0, 1, 2.5, 7, 30])[:, None, None] + np.zeros(len(NEW))
    for method in ("cdf", "sf", "pmf"):
        assert_allclose(getattr(found, method)(counts), getattr(expected, method)(counts), 1e-4)
    assert_array_equal(model.predict_interval(NEW).T, expected.interval(0.9))
    assert_allclose(model.predict(NEW, return_std=True), [rates, np.sqrt(rates)])
    assert_allclose(scorers.neg_nll(model, NEW, y[:6]), expected.logpmf(y[:6]).mean(), rtol=1e-6)
    assert_allclose(found.rvs(20_000, 0).var(0), rates, rtol=0.06)
    assert_allclose(model.noise_, np.sqrt(y.mean()))


@pytest.mark.parametrize(("level", "dispersion"), [(-2, 0), (1, 0), (1, 0.5), (3, 0.3)])
def test_counts_are_calibrated(level, dispersion):
    X, y, _ = make_counts(800, level=level, dispersion=dispersion)
    model = sl.RGPRRegressor(counting_net()).fit(X, y)
    rows, counts, rates = make_counts(4000, 1, level, dispersion)
    assert model.predict(rows).sum() == pytest.approx(rates.sum(), rel=0.1)
    found = model.predict_distribution(rows)
    ranks = found.cdf(counts) - np.random.default_rng(0).random(4000) * found.pmf(counts)
    assert np.mean(abs(ranks - 0.5) < 0.45) == pytest.approx(0.9, abs=0.025)
    assert model._model.likelihood.dispersion == pytest.approx(dispersion, abs=0.05)


def test_far_rows_get_wide_and_finite_intervals():
    model = sl.RGPRRegressor(make_net("one_target", module__activation=nn.ReLU, **LOSS)).fit(X, y)
    near = np.ptp(model.predict_interval(X), axis=1).max()
    for scale in (1e3, 1e9):
        rows = scale * np.vstack([NEW, -NEW])
        (low, high), (mean, std) = model.predict_interval(rows).T, model.predict(rows, True)
        assert np.isfinite([low, high, mean, std]).all()
        assert (low >= 0).all()
        assert (high - low > 10 * near).all()
        assert model.score_samples(rows).max() < model.score_samples(X).min()


def test_the_negative_binomial_is_scipys():
    rate, excess = np.array([[0.02], [3.0], [5e4]]), np.array([[0.001], [20.0], [1e7]])
    found, expected = (
        NegativeBinomial(rate, excess),
        stats.nbinom(rate**2 / excess, rate / (rate + excess)),
    )
    assert_allclose([found.mean(), found.var()], expected.stats())
    assert_allclose(found.log_mass(rate.round() + 1), expected.logpmf(rate.round() + 1))
    assert_array_equal(found.interval(0.9), expected.interval(0.9))
    huge = NegativeBinomial(np.array([[1e40]]), np.array([[1e79]]))
    assert_allclose(huge.ppf(0.9), stats.gamma(10, scale=1e39).ppf(0.9), rtol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda net: sl.LaplaceRegressor(net, prior_precision="marglik"),
        lambda net: sl.LaplaceRegressor(net, noise=3.5),
        lambda net: sl.LaplaceRegressor(net, distribution="flexible"),
        lambda net: sl.LaplaceRegressor(net, target_bounds=(0, 99)),
        lambda net: sl.RGPRRegressor(net, outliers=sl.datasets.far_away),
        lambda net: sl.SWAGRegressor(net, n_iterates=5),
        lambda net: sl.DeepEnsembleRegressor(net, n_estimators=2),
        lambda net: sl.ResidualGPRegressor(net, n_inducing=10),
        lambda net: sl.DeepKernelRegressor(net, n_inducing=20, max_iter=30),
    ],
)
def test_every_method_predicts_the_rate(make):
    (X, y, _), (rows, counts, rates) = make_counts(300, level=2), make_counts(500, 1, level=2)
    model = pickle.loads(pickle.dumps(make(counting_net()).fit(X, y)))
    assert np.median(abs(model.predict(rows) / rates - 1)) < 0.2
    low, high = model.predict_interval(rows).T
    assert np.mean((low <= counts) & (counts <= high)) > 0.85


def test_rates_that_are_not_whole_get_learnt_noise():
    X, y, rates = make_counts(400, level=3)
    model = sl.LaplaceRegressor(counting_net()).fit(X, y / 70)
    assert model.distribution_ in ("normal", "flexible")
    assert np.median(abs(70 * model.predict(X) / rates - 1)) < 0.1
    rows, counts, _ = make_counts(2000, 1, level=3)
    low, high = 70 * model.predict_interval(rows).T
    assert np.mean((low <= counts) & (counts <= high)) == pytest.approx(0.9, abs=0.04)


def test_rows_in_parts_give_one_fit():
    model = sl.LaplaceRegressor(frozen_net("one_target", X, y, **LOSS), prior_precision="marglik")
    whole = clone(model).fit(X, y)
    model.fit(X[:50], y[:50]).partial_fit(X[50:], y[50:])
    assert_allclose(model.predict_latent(NEW), whole.predict_latent(NEW), rtol=1e-6)
    with pytest.raises(ValueError, match=r"were counts.* 0\.5"):
        model.partial_fit(X[:2], [0.5, 1])


def test_the_cache_tells_two_criteria_on_one_module_apart():
    net = frozen_net("one_target", X, y, **LOSS)
    as_means = FrozenEstimator(make_net("one_target", lambda: net.module_).initialize())
    for each in (as_means, net):
        cached, fresh = (sl.LaplaceRegressor(each, memory=m).fit(X, y) for m in ("auto", None))
        assert_allclose(cached.predict(NEW, True), fresh.predict(NEW, True))
    assert_allclose(cached.predict(NEW), torch.tensor(net.predict(NEW)[:, 0]).exp())


class WrittenPoisson(nn.Module):
    def forward(self, outputs, targets):
        return -torch.distributions.Poisson(outputs.exp()).log_prob(targets).mean()


@pytest.mark.parametrize("rate", [0.05, 60])
def test_a_loss_that_takes_only_whole_targets_is_read_as_poissons(rate):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 4)), rng.poisson(rate, 600)
    y = y.clip(max=1) if rate < 1 else y
    net = make_net("one_target", criterion=WrittenPoisson, max_epochs=30)
    assert sl.MAPRegressor(net).fit(X, y).predict(X).mean() == pytest.approx(y.mean(), rel=0.3)
