"""The posteriors that "auto" takes for a larger network: low-rank, and Kronecker factors."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.linalg import orth

from sklaplace import LaplaceClassifier, LaplaceRegressor, RGPRRegressor
from sklaplace._methods.laplace.structures.base import OwnTerms
from sklaplace._network.jacobians import Linearization
from tests.reference import DenseLaplace, jacobians
from tests.support import frozen_net, make_data, make_net

NAMES = [f"{layer}.{part}" for layer in ("first", "second", "last") for part in ("weight", "bias")]
ALL = {"subset_of_weights": "all", "prior_precision": 2.0}


def parts(model, X):
    """Return a model's structure, and the Jacobians of some rows in its form."""
    posterior = model._model.posterior
    structure, network = posterior.curvature.structure, posterior.network
    vectors = torch.eye(network.n_outputs, dtype=torch.float64)[None]
    return structure, Linearization(network, structure.layout, torch.tensor(X)).blocks(vectors)


def span(structure):
    """Return an orthonormal basis of the anchors, with the weights in the reference's order."""
    columns = []
    for block in structure.anchors:
        whole = np.einsum("nko,ni->nkoi", block.grads, block.inputs)
        columns += [whole[..., :-1].reshape(*whole.shape[:2], -1), whole[..., -1]]
    return orth(np.concatenate(columns, 2).reshape(-1, structure.layout.size).T)


@pytest.mark.parametrize("task", ["one_target", "targets", "multiclass"])
def test_low_rank_is_the_whole_curvature_within_its_anchors(task):
    (X, y), new = make_data(task, 15), make_data(task, 6, seed=1)[0]
    net, weights = frozen_net(task, X, y, module__width=12), np.linspace(0.5, 2, 15)
    noise = {"one_target": 0.4, "targets": np.array([0.4, 0.9])}.get(task)
    model = LaplaceClassifier(net) if noise is None else LaplaceRegressor(net, noise=noise)
    model.set_params(hessian_structure="lowrank", **ALL).fit(X, y, weights)
    module = net.estimator.module_
    H = DenseLaplace(module, X, y, NAMES, 2.0, noise=noise, weights=weights).hessian
    Q, J = span(parts(model, new)[0]), jacobians(module, new, NAMES)[1]
    covariance = np.linalg.inv(Q @ Q.T @ H @ Q @ Q.T + 2 * np.eye(len(H)))
    expected = np.einsum("nkp,pq,nkq->nk", J, covariance, J)
    assert_allclose(model.predict_latent(new).variance, expected, rtol=1e-6)


def test_low_rank_is_exact_once_its_anchors_span_the_weights_and_takes_more_rows():
    X, y = make_data("one_target", 400)
    net = frozen_net("one_target", X, y)
    low, full = (
        LaplaceRegressor(net, hessian_structure=name, noise=0.4, **ALL)
        for name in ("lowrank", "full")
    )
    low.partial_fit(X[:300], y[:300]).partial_fit(X[300:], y[300:])
    expected = full.fit(X, y).predict_latent(2 * X[:9]).variance
    assert_allclose(low.predict_latent(2 * X[:9]).variance, expected, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:The frozen net's outputs follow y")
def test_low_rank_bears_an_unscaled_column_or_warns():
    def deviation(structure, scale):
        model = LaplaceRegressor(net, hessian_structure=structure, noise=0.1, **ALL)
        return model.fit(X * [scale, 1, 1, 1], y).predict(X * [scale, 1, 1, 1], return_std=True)[1]

    X, y = make_data("one_target")
    net = frozen_net("one_target", X, y, lambda: torch.nn.Linear(4, 1).double())
    assert_allclose(deviation("lowrank", 1e5), deviation("full", 1e5), rtol=0.01)
    with pytest.warns(UserWarning, match="Standardise the columns"):
        deviation("lowrank", 1e7)


def test_low_rank_leaves_a_row_out_as_a_sum_without_it_would():
    X, y = make_data("targets", 20)
    net, noise = frozen_net("targets", X, y, module__width=12), np.array([0.4, 0.9])
    model = LaplaceRegressor(net, hessian_structure="lowrank", noise=noise, **ALL).fit(X, y)
    (structure, blocks), module = parts(model, X[:1]), net.estimator.module_
    own = OwnTerms(torch.ones(1).double(), lambda: torch.tensor(np.diag(1 / noise))[None])
    found = structure.path(blocks, torch.tensor([2.0]).double(), True, own)[0, 0]
    H = DenseLaplace(module, X[1:], y[1:], NAMES, 2.0, noise=noise).hessian
    Q, (J,) = span(structure), jacobians(module, X[:1], NAMES)[1]
    expected = J @ np.linalg.solve(Q @ Q.T @ H @ Q @ Q.T + 2 * np.eye(len(H)), J.T)
    assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(("width", "tolerance"), [(5, 1e-9), (40, 0.04)])
def test_kronecker_factors_leave_a_row_out_of_their_input_side(width, tolerance):
    X, y = make_data("one_target", 50)
    net = frozen_net("one_target", X, y, module__width=width)
    model = LaplaceRegressor(net, hessian_structure="kron", noise=0.4, **ALL).fit(X, y)
    (structure, blocks), priors = parts(model, X), np.logspace(-3, 3, 7)
    own = OwnTerms(torch.ones(50).double() / 0.4**2, None)
    found = structure.path(blocks, torch.tensor(priors), False, own)[:, 0, 0]
    expected = np.zeros(7)
    for block in blocks:
        a, g = block.inputs.numpy(), block.grads.expand(50, -1, -1).numpy()[:, 0]
        H, J = np.kron(g.T @ g / 50 / 0.4**2, a[1:].T @ a[1:]), np.kron(g[0], a[0])
        values, vectors = np.linalg.eigh(H)
        expected += (J @ vectors) ** 2 @ (1 / (values[:, None] + priors))
    assert_allclose(found, expected, rtol=tolerance)


def arrays_in(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
        yield value.ravel()


@pytest.mark.parametrize("task", ["one_target", "binary"])
@pytest.mark.parametrize("width", [8, 30])
def test_auto_keeps_no_training_row_where_the_kernel_form_does(task, width):
    X, y = make_data(task, 30)
    X, y = np.tile(X, (2, 1)), np.tile(y, 2)
    kind = LaplaceClassifier if task == "binary" else LaplaceRegressor

    def n_kept(structure):
        model = kind(make_net(task, module__width=width), hessian_structure=structure).fit(X, y)
        saved = np.concatenate(list(arrays_in(model.__getstate__()))).astype(np.float32)
        return np.isin(X.astype(np.float32), saved).all(axis=1).sum()

    assert (n_kept("auto"), n_kept("full")) == (0, 60)


@pytest.mark.thorough
def test_the_default_is_small_and_takes_most_of_the_noise_for_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1700, 8))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(size=1700)
    model = RGPRRegressor().fit(X[:1200], y[:1200])
    assert model.estimator_.hessian_structure_ == "lowrank"
    trees = pickle.dumps(getattr(model.net_.partners_, "trees", ()))
    assert len(pickle.dumps(model)) < 10e6
    assert len(trees) < 5e6
    kron = LaplaceRegressor(hessian_structure="kron").fit(X[:1200], y[:1200])
    ours, theirs = (it.predict_uncertainty(X[1200:]).aleatoric.mean() for it in (model, kron))
    assert theirs < 0.7 < ours < 1.1
