"""Covariances between rows and joint draws, against dense references."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sklaplace as sl
from sklaplace._data import rows
from sklaplace._network.network import Network
from tests import reference
from tests.methods.laplace.test_compact import parts, span
from tests.methods.rgpr.test_rgpr import layers_of
from tests.network.test_networks import MODULES, frozen_as_built
from tests.support import ALL, NAMES, assert_drawn_from, frozen_net, make_data, quick_builtin
from tests.test_every_estimator import CASES, KINDS, fitted

NEW = 1.5 * make_data(n=6, seed=1)[0]
NOISE, PRIOR, N_DRAWS = np.array([0.4, 0.9]), 2.0, 10_000
GAUSSIAN = [case for case in CASES if hasattr(KINDS[case[0]](), "predict_latent")]
REGRESSORS = [case for case in GAUSSIAN if case[0].endswith("Regressor")]


@functools.cache
def trained(task, n=60):
    X, y = make_data(task, n)
    return frozen_net(task, X, y), X, y


def over_rows(module, names, weights_covariance, new=NEW):
    """Return the outputs, and their covariance over rows and outputs, ``(nk, nk)``."""
    mean, J = reference.jacobians(module, new, names)
    J = J.reshape(mean.size, -1)
    return mean, J @ weights_covariance @ J.T


def assert_joint(model, mean, covariance, new=NEW):
    assert_drawn_from(model.sample_latent(new, N_DRAWS, 0), mean, covariance)
    if not is_classifier(model):
        by_target = np.einsum("ikjk->ijk", covariance.reshape(2 * mean.shape))
        expected = by_target + np.eye(len(new))[..., None] * NOISE**2
        assert_allclose(model.predict(new, return_cov=True)[1], expected, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("task", ["targets", "multiclass", "one_logit"])
@pytest.mark.parametrize("subset", NAMES)
@pytest.mark.parametrize(
    ("structure", "n"), [("full", 60), ("full", 4), ("diag", 60), ("kron", 60)]
)
def test_laplace_matches_the_dense_reference(task, subset, structure, n):
    net, X, y = trained(task)
    noise = NOISE if task == "targets" else None
    model = sl.LaplaceClassifier(net) if noise is None else sl.LaplaceRegressor(net, noise=noise)
    model.set_params(subset_of_weights=subset, hessian_structure=structure, prior_precision=PRIOR)
    X, y, names = X[:n], y[:n], NAMES[subset]  # On four rows, "full" takes the kernel's form.
    dense = reference.DenseLaplace(net.module_, X, y, names, PRIOR, structure, noise=noise)
    assert_joint(model.fit(X, y), *over_rows(net.module_, names, dense.covariance))


def test_low_rank_keeps_the_prior_outside_its_anchors():
    net, X, y = trained("targets", 15)
    options = {"subset_of_weights": "all", "prior_precision": PRIOR, "noise": NOISE}
    model = sl.LaplaceRegressor(net, hessian_structure="lowrank", **options).fit(X, y)
    H = reference.DenseLaplace(net.module_, X, y, ALL, PRIOR, noise=NOISE).hessian
    Q = span(parts(model, NEW)[0])
    assert Q.shape[1] < len(H)
    covariance = np.linalg.inv(Q @ Q.T @ H @ Q @ Q.T + PRIOR * np.eye(len(H)))
    assert_joint(model, *over_rows(net.module_, ALL, covariance))


def test_icla_draws_from_the_prior_of_the_last_layer():
    net, X, y = trained("multiclass")
    model = sl.ICLAClassifier(net, prior_precision=PRIOR).fit(X, y)
    assert_joint(model, *over_rows(net.module_, NAMES["last_layer"], np.eye(18) / PRIOR))


@pytest.mark.parametrize("name", MODULES)
def test_any_architecture_is_drawn_from(name):
    net, (X, y) = frozen_as_built(MODULES[name][0]), make_data(n=12)
    names = [name for name, _ in net.module_.named_parameters()]
    options = {"subset_of_weights": "all", "hessian_structure": "diag", "prior_precision": PRIOR}
    model = sl.LaplaceClassifier(net, **options).fit(X, y)
    dense = reference.DenseLaplace(net.module_, X, y, names, PRIOR, "diag")
    assert_joint(model, *over_rows(net.module_, names, dense.covariance, NEW[:3]), NEW[:3])


@pytest.mark.parametrize("variances", [[0.5, 0.1, 2.0], [0.3, 0, 0]])
@pytest.mark.parametrize("scale", [1, 1e6])
def test_rgpr_adds_the_spline_kernel_between_rows(variances, scale):
    (net, X, y), new = trained("targets"), NEW * [[scale], [1], [1], [1], [1], [1]]
    base = sl.LaplaceRegressor(net, prior_precision=PRIOR, noise=NOISE)
    model = sl.RGPRRegressor(base, kernel_variance=variances).fit(X, y)
    dense = reference.DenseLaplace(net.module_, X, y, ALL, PRIOR, noise=NOISE)
    mean, covariance = over_rows(net.module_, ALL, dense.covariance, new)
    for variance, *pair in zip(variances, layers_of(net, X), layers_of(net, new), strict=True):
        covariance = covariance + variance * np.kron(reference.spline_kernel(*pair), np.eye(2))
    assert_joint(model, mean, covariance, new)


@pytest.mark.parametrize("structure", ["full", "lowrank", "kron"])
def test_batches_of_rows_and_of_draws_share_their_functions(structure, monkeypatch):
    net, X, y = trained("targets")
    base = sl.LaplaceRegressor(net, hessian_structure=structure, prior_precision=PRIOR, noise=NOISE)
    model = sl.RGPRRegressor(base, kernel_variance=0.1).fit(X, y)
    whole = model.predict(NEW, return_cov=True)[1]
    monkeypatch.setattr(rows, "BATCH_BUDGET", 50)
    assert_allclose(model.predict(NEW, return_cov=True)[1], whole)
    draws = model.sample_latent(np.r_[NEW[:2], NEW[:2]], 7, 0)
    assert_allclose(draws[:, :2], draws[:, 2:])
    assert len(np.unique(draws[:, 0, 0])) == 7


def test_laplace_never_holds_more_than_a_batch_of_rows(monkeypatch):
    net, X, y = trained("one_target")
    model, sizes, run = sl.RGPRRegressor(net).fit(X, y), [], Network.run
    monkeypatch.setattr(Network, "run", lambda it, x, *a: sizes.append(len(x)) or run(it, x, *a))
    draws = model.sample_latent(np.tile(NEW[:5], (20_000, 1)), 2, 0)
    assert_allclose(draws[:, -5:], draws[:, :5])
    assert max(sizes) <= 2048


@pytest.mark.parametrize(("name", "builtin"), GAUSSIAN)
def test_every_estimators_draws_have_its_latent_moments(name, builtin):
    model = fitted(name, builtin)
    (mean, variance), draws = model.predict_latent(NEW), model.sample_latent(NEW, 3000, 0)
    assert draws.shape == (3000, *mean.shape)
    assert (abs(draws.mean(0) - mean) <= 0.1 * np.sqrt(variance) + 1e-9).all()
    assert_allclose(draws.var(0), variance, rtol=0.15, atol=1e-18)
    assert_array_equal(model.sample_latent(NEW, 2, 1), model.sample_latent(NEW, 2, 1))


@pytest.mark.parametrize(("name", "builtin"), REGRESSORS)
def test_every_regressors_covariance_fits_its_deviation_and_its_draws(name, builtin):
    model = fitted(name, builtin)
    (mean, covariance), std = model.predict(NEW, return_cov=True), model.predict(NEW, True)[1]
    assert_allclose(mean, model.predict(NEW))
    assert_allclose(np.diag(covariance), std**2)
    assert_array_equal(covariance, covariance.T)
    shared = covariance - np.diag(model.predict_uncertainty(NEW).aleatoric)
    assert np.linalg.eigvalsh(shared).min() > -1e-9 * shared.max() - 1e-15
    drawn = np.cov(model.sample_latent(NEW, 3000, 0)[..., 0].T)
    assert_allclose(shared, drawn, atol=0.12 * drawn.max() + 1e-15)


def test_an_ensembles_covariance_is_its_members_plus_their_disagreement():
    X, y = make_data("targets")
    member = sl.LaplaceRegressor(quick_builtin(False), noise=NOISE)
    model = sl.DeepEnsembleRegressor(member, n_estimators=3).fit(X, y)
    means, own = zip(*(m.predict(NEW, return_cov=True) for m in model.estimators_), strict=True)
    between = np.stack([np.cov(np.array(means)[..., j].T, bias=True) for j in range(2)], axis=2)
    assert_allclose(model.predict(NEW, return_cov=True)[1], np.mean(own, axis=0) + between)


def test_rows_of_one_unseen_category_share_its_error_and_gaps_do_not():
    X, y = make_data("one_target")
    frame = pd.DataFrame({"size": X[:, 0], "town": np.where(X[:, 1] > 0, "Ely", "Rye")})
    model = sl.RGPRRegressor(sl.LaplaceRegressor(quick_builtin(False), noise=0.3))
    model.fit(frame, y + 3 * (X[:, 1] > 0))
    towns = ["Bath", " bath", "Wells", "Ely", "Ely"]
    new = pd.DataFrame({"size": [0, 0, 0, np.nan, np.nan], "town": towns})
    covariance = model.predict(new, return_cov=True)[1] - 0.3**2 * np.eye(5)
    mean, variance = model.predict_latent(new)
    assert_allclose(np.diag(covariance), variance[:, 0])
    assert covariance[0, 1] == pytest.approx(covariance[0, 0])
    counts = model.net_.encoder_.transform(new)[:, -2:].sum(1)
    own = counts * model._model.posterior.surprise_variance * model.net_.target_scale_**2
    assert own.min() > 0.1
    assert_allclose(covariance[[0, 3], [0, 3]] - covariance[[0, 3], [2, 4]], own[[0, 3]])
    assert_drawn_from(model.sample_latent(new, 3000, 0), mean, covariance)


def test_dask_rows_are_joint_across_partitions_and_a_pipeline_passes_the_flag():
    da = pytest.importorskip("dask.array")
    model, parted = fitted("RGPRRegressor", False), da.from_array(NEW, chunks=2)
    expected = model.predict(NEW, return_cov=True)[1]
    assert_array_equal(model.predict(parted, return_cov=True)[1], expected)
    assert_array_equal(model.sample_latent(parted, 2, 0), model.sample_latent(NEW, 2, 0))
    pipeline = make_pipeline(
        StandardScaler(with_mean=False, with_std=False), FrozenEstimator(model)
    )
    pipeline.fit(NEW, NEW[:, 0])
    assert_allclose(pipeline.predict(NEW, return_cov=True)[1], expected)


def test_what_cannot_fit_is_refused_with_its_size_before_the_network_runs(monkeypatch):
    model, process = fitted("RGPRRegressor", False), fitted("SVGPRegressor", False)
    many = np.broadcast_to(NEW[0], (10**6, 4))
    with pytest.raises(MemoryError, match=r"process over 1,000,000 rows .* GB.*fewer rows"):
        process.sample_latent(many)
    monkeypatch.setattr(Network, "run", None)
    with pytest.raises(MemoryError, match=r"1,000,000 rows needs about 32,000.0 GB.*sample_latent"):
        model.predict(many, return_cov=True)
    with pytest.raises(MemoryError, match=r"1,000,000 samples .* GB.*fewer samples"):
        model.sample_latent(many, 10**6)


def test_bad_arguments_are_named():
    model = fitted("LaplaceRegressor", False)
    with pytest.raises(ValueError, match="At most one of return_std or return_cov"):
        model.predict(NEW, return_std=True, return_cov=True)
    with pytest.raises(ValueError, match="n_samples must be a positive integer"):
        model.sample_latent(NEW, 0)
    with pytest.raises(ValueError, match="random_state must be"):
        model.sample_latent(NEW, random_state="x")
    with pytest.raises(NotFittedError):
        clone(model).sample_latent(NEW)
    with pytest.raises(ValueError, match=r"overflows, or is NaN, on row 1\."):
        fitted("RGPRRegressor", False).sample_latent(NEW[:2] * [[1], [1e200]])
    assert not hasattr(sl.DeepEnsembleClassifier(sl.DUQClassifier()), "sample_latent")


def joint_results(model):
    covariance = model.predict(NEW, return_cov=True)[1]
    return np.r_[covariance.ravel(), model.explain_uncertainty(NEW).ravel()]
