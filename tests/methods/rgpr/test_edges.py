"""A regressor's variance beyond each end of each column."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import TimeSeriesSplit
from torch import nn

from sklaplace import RGPRRegressor
from sklaplace.nets import freeze
from tests.support import frozen_net, make_data, quick_builtin


def pair(net, X, y, **options):
    """Return the default, and the same with the paper's kernel alone."""
    model = RGPRRegressor(net, distribution="normal").fit(X, y, **options)
    plain = RGPRRegressor(net, distribution="normal", kernel_variance=model.kernel_variance_)
    return model, plain.fit(X, y, **options)


def reference_covariance(module, X, X_val, new):
    """Return ``(k, n, n)``, one end at a time."""

    def f(rows, j, value):
        rows = rows.copy()
        rows[:, j] = value
        return module(torch.tensor(rows)).detach().numpy()

    total = 0
    for j in range(X.shape[1]):
        for side in (-1, 1):
            rows, h = X[np.argsort(-side * X[:, j])[:16]], X[:, j].std() / 2
            end = rows[0, j]
            a, b, c, d = (f(rows, j, end + side * h * step) for step in (-2, -1, 0, 1))
            variance = np.mean((a - 2 * b + c) ** 2 + 3 * (b - 2 * c + d) ** 2, axis=0) / h**2
            variance *= np.mean(side * X_val[:, j] <= side * end)
            beyond = (side * (new[:, j] - end)).clip(0)
            total = total + variance[:, None, None] * np.outer(beyond, beyond)
    return total


def test_variances_covariances_and_draws_match_the_reference():
    (X, y), (X_val, y_val) = make_data("targets", 200), make_data("targets", 100, seed=1)
    net, new = frozen_net("targets", X, y), 3 * make_data(n=6, seed=2)[0]
    model, plain = pair(net, X, y, X_val=X_val, y_val=y_val)
    expected = reference_covariance(net.module_, X, X_val, new)
    assert expected.max() > 0.1

    ours, papers = (m.predict(new, return_cov=True)[1] for m in (model, plain))
    assert_allclose(ours - papers, expected.T, atol=1e-8)
    variance = model.predict_latent(new).variance
    assert_allclose(variance - plain.predict_latent(new).variance, expected.diagonal(0, 1, 2).T)
    draws = model.sample_latent(new, 20_000, random_state=0)
    assert_allclose(draws.var(0), variance, rtol=0.05)
    assert_allclose(
        draws.sum(1).var(0),
        (ours - ours * np.eye(6)[..., None]).sum((0, 1)) + variance.sum(0),
        rtol=0.05,
    )
    assert_array_equal(model.predict_interval(X), plain.predict_interval(X))


@pytest.mark.thorough
def test_a_tail_that_bends_is_widened_and_a_straight_one_is_not():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(-2, 2, 500), rng.normal(size=500)])
    noise, tail = 0.05 * rng.normal(size=500), X[:, 0] > 1.3
    for curve, straight in ((np.exp(1.2 * X[:, 0]) - 3, False), (2 * X[:, 0], True)):
        y = curve + X[:, 1] + noise
        model, plain = pair(None, X[~tail], y[~tail])
        (low, high), others = model.predict_interval(X[tail]).T, plain.predict_interval(X[tail]).T
        assert np.mean((low <= y[tail]) & (y[tail] <= high)) > (0.85 if straight else 0.7)
        if straight:
            assert np.mean(high - low) < 1.3 * np.mean(others[1] - others[0])
        else:
            assert np.mean((others[0] <= y[tail]) & (y[tail] <= others[1])) < 0.4


@pytest.mark.parametrize("dated", [False, True])
def test_later_rows_are_not_doubted_twice(dated):
    """Folds in time have the error of later rows in the noise, and dates have a drift."""
    rng = np.random.default_rng(0)
    time = pd.date_range("2020", periods=220) if dated else np.arange(220) + rng.random(220)
    X = pd.DataFrame({"time": time, "size": rng.integers(5, size=220)})
    y = np.sin(np.arange(220) / 30) + X["size"] + 0.1 * rng.normal(size=220)
    net = quick_builtin(False).set_params(cv=None if dated else TimeSeriesSplit())
    model, plain = pair(net, X[:200], y[:200])
    assert_array_equal(model.predict_interval(X[200:]), plain.predict_interval(X[200:]))
    larger = X[200:].assign(size=9)
    assert (model.predict_latent(larger).variance > plain.predict_latent(larger).variance).all()


def test_partial_fit_moves_the_ends():
    X, y = make_data("one_target", 400)
    net = frozen_net("one_target", X, y)
    assert isinstance(net, FrozenEstimator)
    first = X[:, 0] < 0.5
    model = RGPRRegressor(net).partial_fit(X[first], y[first])
    assert model._model.posterior.edges.variances(torch.tensor(X[~first])).min() > 0
    model.partial_fit(X[~first], y[~first])
    assert not model._model.posterior.edges.variances(torch.tensor(X)).any()


class Logarithmic(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(2, 1, dtype=torch.float64)

    def forward(self, x):
        return self.last(x.log())


def test_a_net_that_is_not_defined_beyond_an_end_gets_the_bends_inside_it():
    X = np.random.default_rng(0).lognormal(size=(100, 2))
    torch.manual_seed(0)
    net = freeze(Logarithmic())
    model, plain = pair(net, X, np.log(X).sum(1))
    far = 2 * X.max(0, keepdims=True)
    assert model.predict_latent(far).variance > plain.predict_latent(far).variance
