"""Small data sets and networks for the tests."""

import functools

import numpy as np
import torch
from numpy.testing import assert_allclose
from sklearn.base import is_classifier, is_outlier_detector
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from torch import nn

from sklaplace.nets import TabularNetClassifier, TabularNetRegressor

QUICK = {"optimizer": torch.optim.Adam, "lr": 0.02, "max_epochs": 8, "verbose": 0}
ALL = [f"{layer}.{part}" for layer in ("first", "second", "last") for part in ("weight", "bias")]
NAMES = {"all": ALL, "last_layer": ALL[-2:]}
N_OUTPUTS = {"multiclass": 3, "binary": 2, "one_logit": 1, "one_target": 1, "targets": 2}


class MLP(nn.Module):
    def __init__(self, n_outputs=3, width=5, activation=nn.Tanh, dtype=torch.float64):
        super().__init__()
        self.first = nn.Linear(4, width, dtype=dtype)
        self.act1 = activation()
        self.second = nn.Linear(width, width, dtype=dtype)
        self.act2 = activation()
        self.last = nn.Linear(width, n_outputs, dtype=dtype)

    def forward(self, x):
        return self.last(self.act2(self.second(self.act1(self.first(x)))))


def is_regression(task):
    return task in ("one_target", "targets")


def make_data(task="multiclass", n=60, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    signal = np.c_[X[:, 0] + np.sin(2 * X[:, 1]), X[:, 2] - X[:, 0], X[:, 3]]
    if is_regression(task):
        y = signal[:, :2] + rng.normal(size=(n, 2)) * [0.3, 0.8]
        return X, y if task == "targets" else y[:, 0]
    scores = 2 * signal + rng.gumbel(size=(n, 3))
    return X, scores[:, : 3 if task == "multiclass" else 2].argmax(1)


def make_net(task="multiclass", module=MLP, **options):
    options = {**QUICK, "train_split": None, **options}
    if module is MLP:
        options.setdefault("module__n_outputs", N_OUTPUTS[task])
    if is_regression(task):
        return NeuralNetRegressor(module, **options)
    if task == "one_logit":
        return NeuralNetBinaryClassifier(module, **options)
    return NeuralNetClassifier(module, **{"criterion": nn.CrossEntropyLoss, **options})


def frozen_net(task, X, y, module=MLP, **options):
    """Train a net with plain skorch, and freeze it."""
    torch.manual_seed(0)
    net = make_net(task, module, **options).initialize()
    floats = next(net.module_.parameters()).detach().cpu().numpy().dtype
    if is_regression(task):
        y = y.reshape(len(y), -1)
    if is_regression(task) or task == "one_logit":
        y = y.astype(floats)
    return FrozenEstimator(net.partial_fit(X.astype(floats) if X.dtype.kind == "f" else X, y))


def quick_builtin(classifier, partners=False):
    kind = TabularNetClassifier if classifier else TabularNetRegressor
    return kind(max_epochs=40, n_members=2, width=8, partners=partners)


def ridge_net(X, Y, prior, noise):
    """Return a frozen linear net at the mode of Bayesian linear regression, and its design."""
    A = np.c_[X, np.ones(len(X))]
    modes = np.array(
        [
            np.linalg.solve(A.T @ A + prior * s**2 * np.eye(A.shape[1]), A.T @ column)
            for column, s in zip(Y.T, noise, strict=True)
        ]
    )
    build = functools.partial(nn.Linear, X.shape[1], len(modes), dtype=torch.float64)
    net = make_net("targets", build).initialize()
    net.module_.load_state_dict(
        {"weight": torch.tensor(modes[:, :-1]), "bias": torch.tensor(modes[:, -1])}
    )
    return FrozenEstimator(net), A


def everything(model, X):
    """Return all that a model says of each row, side by side."""
    if is_outlier_detector(model):
        return np.column_stack([model.decision_function(X), model.p_values(X), model.explain(X)])
    main = [model.predict_proba(X)] if is_classifier(model) else model.predict(X, return_std=True)
    if hasattr(model, "predict_uncertainty"):  # DUQ has no Gaussian.
        main = [*main, *model.predict_latent(X), *model.predict_uncertainty(X)]
    return np.column_stack([np.asarray(part) for part in (*main, model.score_samples(X))])


def assert_drawn_from(draws, mean, covariance):
    """Check ``(samples, n, k)`` draws against ``(n, k)`` means and an ``(nk, nk)`` covariance."""
    flat, sizes = draws.reshape(len(draws), -1), np.sqrt(np.diag(covariance))
    error = 4.5 / np.sqrt(len(draws))
    assert_allclose((flat.mean(0) - mean.ravel()) / sizes, 0, atol=error)
    assert_allclose((np.cov(flat.T) - covariance) / np.outer(sizes, sizes), 0, atol=1.5 * error)
