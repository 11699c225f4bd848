"""The Laplace estimators against the dense reference and against exact linear regression."""

import functools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.frozen import FrozenEstimator
from torch import nn

from sklaplace import LaplaceClassifier, LaplaceRegressor
from sklaplace._data import rows
from sklaplace._methods.laplace.structures.full import Full
from sklaplace._methods.laplace.structures.kernel import FunctionSpace
from tests import reference
from tests.reference import DenseLaplace, diagonals
from tests.support import (
    N_OUTPUTS,
    NAMES,
    frozen_net,
    is_regression,
    make_data,
    make_net,
    ridge_net,
)

NEW = make_data(n=12, seed=1)[0] * 1.5
combinations = pytest.mark.parametrize(
    ("subset", "structure", "curvature"),
    [(s, h, c) for s in NAMES for h in ("full", "kron", "diag") for c in ("ggn", "ef")],
)


@functools.cache
def trained(task, n=90):
    X, y = make_data(task, n)
    return X, y, frozen_net(task, X, y)


def laplace(task, net, subset, structure, curvature="ggn", **options):
    kind = LaplaceRegressor if is_regression(task) else LaplaceClassifier
    return kind(
        net, subset_of_weights=subset, hessian_structure=structure, curvature=curvature, **options
    )


@combinations
@pytest.mark.parametrize("task", N_OUTPUTS)
def test_every_combination_matches_the_dense_reference(task, subset, structure, curvature):
    X, y, net = trained(task)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(X))
    noise = np.array([0.4, 0.9])[: N_OUTPUTS[task]] if is_regression(task) else None
    options = {"prior_precision": 0.7} | ({} if noise is None else {"noise": noise})
    model = laplace(task, net, subset, structure, curvature, **options).fit(X, y, weights)
    dense = DenseLaplace(
        net.module_, X, y, NAMES[subset], 0.7, structure, curvature, noise, weights
    )
    mean, covariance = dense.latent(NEW)

    latent = model.predict_latent(NEW)
    assert_allclose(latent.mean, mean, rtol=1e-10)
    assert_allclose(latent.variance, diagonals(covariance), rtol=1e-8)
    assert_allclose(model.log_marginal_likelihood_, dense.evidence, rtol=1e-10)
    if noise is not None:
        deviation = np.sqrt(diagonals(covariance) + noise**2).squeeze()
        assert_allclose(model.predict(NEW, return_std=True)[1], deviation, rtol=1e-8)
        return
    for link in ("probit", "centered_probit"):
        expected = reference.probit(mean, covariance, centered=link != "probit")
        model.set_params(link=link).fit(X, y, weights)
        assert_allclose(model.predict_proba(NEW), expected, rtol=1e-8)
    model.set_params(link="mc", n_mc_samples=4096).fit(X, y, weights)
    sampled = reference.sampled_probabilities(mean[:3], covariance[:3]).mean(1)
    assert_allclose(model.predict_proba(NEW[:3]), sampled, atol=6e-3)


@pytest.mark.parametrize("curvature", ["ggn", "ef"])
@pytest.mark.parametrize("subset", NAMES)
@pytest.mark.parametrize("task", N_OUTPUTS)
@pytest.mark.parametrize(("n", "kind"), [(3, FunctionSpace), (200, Full)])
def test_full_is_the_same_in_function_space(task, subset, curvature, n, kind):
    X, y, net = trained(task, 200)
    n = 1 if n == 3 and subset == "last_layer" and N_OUTPUTS[task] == 1 else n
    X, y, noise = X[:n], y[:n], 0.5 if is_regression(task) else None
    options = {"prior_precision": 0.3} | ({} if noise is None else {"noise": noise})
    model = laplace(task, net, subset, "full", curvature, **options).fit(X, y)
    dense = DenseLaplace(net.module_, X, y, NAMES[subset], 0.3, "full", curvature, noise)
    assert type(model._model.posterior.curvature.structure) is kind
    assert_allclose(model.predict_latent(NEW).variance, diagonals(dense.latent(NEW)[1]), rtol=1e-8)
    assert_allclose(model.log_marginal_likelihood_, dense.evidence, rtol=1e-10)


@combinations
@pytest.mark.parametrize("task", ["multiclass", "one_target"])
def test_marglik_maximises_the_reference_evidence(task, subset, structure, curvature):
    X, y, net = trained(task, 30)  # Fewer rows than weights: a diagonal γ can pass N.
    model = laplace(task, net, subset, structure, curvature, prior_precision="marglik").fit(X, y)

    def evidence(prior=1.0, noise=1.0):
        noise = noise * model.noise_ if is_regression(task) else None
        prior *= model.prior_precision_
        return DenseLaplace(
            net.module_, X, y, NAMES[subset], prior, structure, curvature, noise
        ).evidence

    best = evidence()
    assert_allclose(model.log_marginal_likelihood_, best, rtol=1e-9)
    assert best > max(evidence(prior=1.01), evidence(prior=0.99))
    if is_regression(task):
        assert best > max(evidence(noise=1.01), evidence(noise=0.99))


@combinations
def test_marglik_finds_each_targets_noise(subset, structure, curvature):
    X, y, net = trained("targets", 40)
    model = laplace("targets", net, subset, structure, curvature, prior_precision="marglik")
    model.fit(X, y)
    settings = NAMES[subset], model.prior_precision_, structure, curvature
    nearby = [
        DenseLaplace(net.module_, X, y, *settings, model.noise_ * step).evidence
        for step in ([1, 1], [1.02, 1], [0.98, 1], [1, 1.02], [1, 0.98])
    ]
    assert_allclose(model.log_marginal_likelihood_, nearby[0], rtol=1e-9)
    # Kronecker factors mix the targets, so there the ratio is only near the best.
    approximate = structure == "kron" and (subset, curvature) != ("last_layer", "ggn")
    assert nearby[0] > max(nearby[1:]) - (0.1 if approximate else 0)


def gp_evidence(A, Y, prior, noise):
    return sum(
        stats.multivariate_normal(cov=A @ A.T / prior + s**2 * np.eye(len(A))).logpdf(column)
        for column, s in zip(Y.T, noise, strict=True)
    )


@pytest.mark.parametrize("structure", ["full", "kron"])
@pytest.mark.parametrize("subset", NAMES)
@pytest.mark.parametrize("n", [3, 40])
def test_a_linear_network_is_bayesian_linear_regression(subset, structure, n):
    (X, Y), prior, noise = make_data("targets", n), 2.0, [0.5, 1.1]
    net, A = ridge_net(X, Y, prior, noise)
    model = laplace("targets", net, subset, structure, prior_precision=prior, noise=noise).fit(X, Y)
    mean, deviation = model.predict(NEW, return_std=True)

    B = np.c_[NEW, np.ones(len(NEW))]
    for k, s in enumerate(noise):  # In its form as a Gaussian process, which shares no algebra.
        gain = B @ A.T / prior @ np.linalg.inv(A @ A.T / prior + s**2 * np.eye(n))
        assert_allclose(mean[:, k], gain @ Y[:, k], rtol=1e-8)
        variance = np.diag(B @ B.T - gain @ A @ B.T) / prior + s**2
        assert_allclose(deviation[:, k] ** 2, variance, rtol=1e-8)
    assert_allclose(model.log_marginal_likelihood_, gp_evidence(A, Y, prior, noise), rtol=1e-10)


def test_marglik_recovers_the_exact_type_two_maximum_likelihood():
    X, Y = make_data("targets", 25)
    A = np.c_[X, np.ones(len(X))]
    found = optimize.minimize(lambda t: -gp_evidence(A, Y, np.exp(t[0]), np.exp(t[1:])), [0, 0, 0])
    prior, *noise = np.exp(found.x)
    model = LaplaceRegressor(ridge_net(X, Y, prior, noise)[0], prior_precision="marglik").fit(X, Y)
    assert_allclose([model.prior_precision_, *model.noise_], [prior, *noise], rtol=1e-3)


@pytest.mark.parametrize(
    ("task", "noise", "n"),
    [
        ("one_target", "heteroscedastic", 90),
        ("targets", [0.3, 2.0], 90),
        ("multiclass", None, 1),  # One row's curvature is a Kronecker product as it stands.
    ],
)
def test_kronecker_equals_full_where_it_is_exact(task, noise, n):
    X, y, net = trained(task)
    options = {"prior_precision": 0.5} | ({} if noise is None else {"noise": noise})
    kron, full = (
        laplace(task, net, "last_layer", structure, **options).fit(X[:n], y[:n])
        for structure in ("kron", "full")
    )
    assert_allclose(kron.predict_latent(NEW).variance, full.predict_latent(NEW).variance, rtol=1e-6)
    assert_allclose(kron.log_marginal_likelihood_, full.log_marginal_likelihood_, rtol=1e-7)


@combinations
@pytest.mark.parametrize("task", ["multiclass", "targets"])
def test_the_batch_size_changes_nothing(task, subset, structure, curvature, monkeypatch):
    X, y, net = trained(task, 20)
    model = laplace(task, net, subset, structure, curvature, memory=None)

    def results():
        model.fit(X, y)
        return model.prior_precision_, model.predict_uncertainty(NEW)

    prior, whole = results()
    monkeypatch.setattr(rows, "BATCH_BUDGET", 150)
    batched_prior, batched = results()
    assert_allclose(batched_prior, prior, rtol=1e-3)
    assert_allclose(batched, whole, rtol=1e-3)
    options = {"prior_precision": 1.0} | ({"noise": 0.5} if is_regression(task) else {})
    model.set_params(**options)
    batched = results()[1]
    monkeypatch.undo()
    assert_allclose(batched, results()[1], rtol=1e-9)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
@pytest.mark.filterwarnings("ignore:The frozen net's outputs follow y")
def test_float32_nets_stay_accurate_on_large_inputs(structure):
    X, y = make_data("one_target", 200)
    options = {"module__dtype": torch.float32, "module__activation": nn.ReLU}
    net = frozen_net("one_target", X, y, **options)
    X = (1e3 * X).astype(np.float32)
    model = laplace("one_target", net, "last_layer", structure, prior_precision=1.0, noise=1.0)
    dense = DenseLaplace(net.module_, X, y, NAMES["last_layer"], 1.0, structure, noise=1.0)
    expected = diagonals(dense.latent(X[:20])[1])
    assert_allclose(model.fit(X, y).predict_latent(X[:20]).variance, expected, rtol=1e-3)


def test_auto_takes_the_richest_posterior_that_is_cheap():
    def resolved(n, task="multiclass", **module):
        X, y = make_data(task, n)
        net = FrozenEstimator(make_net(task, **module).initialize())
        model = LaplaceClassifier(net, prior_precision=1.0).fit(X, y)
        return model.subset_of_weights_, model.hessian_structure_

    assert resolved(100) == ("all", "full")
    assert resolved(1000, module__width=64) == ("all", "kron")
    assert resolved(100, module__width=128, module__n_outputs=1000) == ("last_layer", "kron")


def test_full_is_refused_before_training_where_it_cannot_fit(trainings):
    X = np.random.default_rng(0).normal(size=(2000, 4))
    net = make_net(module__width=128, module__n_outputs=1000)
    with pytest.raises(MemoryError, match=r"129,000 weights needs about .* GB.*'kron'"):
        LaplaceClassifier(net, hessian_structure="full").fit(X, np.arange(2000) % 1000)
    assert not trainings
