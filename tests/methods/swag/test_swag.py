"""SWAG against stored iterates, plain torch, and the theory of SGD."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_discrete_lyapunov
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from torch import nn

from sklaplace import MAPClassifier, RGPRClassifier, SWAGClassifier, SWAGRegressor, scorers
from sklaplace._methods.swag import estimators as swag
from sklaplace._methods.swag import iterates
from tests.network.test_networks import MODULES, frozen_as_built, linear, sequence
from tests.reference import diagonals, jacobians
from tests.support import (
    ALL,
    assert_drawn_from,
    everything,
    frozen_net,
    is_regression,
    make_data,
    make_net,
    quick_builtin,
    ridge_net,
)

X, y = make_data()
NEW = 2 * make_data(n=4, seed=1)[0]
SHORT = {"n_iterates": 6, "steps_per_iterate": 2, "rank": 4, "memory": None}


@pytest.fixture
def stored(monkeypatch):
    """List the named weights at each iterate of the last run of SGD."""
    modules, run = [], iterates.Descent._iterates

    def recording(self, *args):
        modules.clear()
        for iterate in run(self, *args):
            weights = self._network.module.named_parameters()
            modules.append({n: p.detach().clone() for n, p in weights})
            yield iterate

    monkeypatch.setattr(iterates.Descent, "_iterates", recording)
    return modules


def weights_of_iterates(module, stored, rank, rows):
    """Return the outputs, their Jacobians and the weights' covariance, by the paper's formulas."""
    names = list(stored[0])
    thetas = np.array([torch.cat([one[n].flatten() for n in names]).numpy() for one in stored])
    deviations = thetas - thetas.mean(0)
    covariance = np.diag(thetas.var(0))
    if rank:
        covariance = (covariance + deviations[-rank:].T @ deviations[-rank:] / (rank - 1)) / 2
    module = copy.deepcopy(module)
    for name in names:
        module.get_parameter(name).data = torch.stack([one[name] for one in stored]).mean(0)
    return *jacobians(module, rows, names), covariance


def from_iterates(*arguments):
    mean, J, covariance = weights_of_iterates(*arguments)
    return mean, J @ covariance @ J.transpose(0, 2, 1)


@pytest.mark.parametrize("rank", [0, 4, 100])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("task", ["multiclass", "one_logit", "targets"])
def test_the_moments_are_those_of_the_iterates(task, subset, rank, stored):
    X, y = make_data(task)
    net = frozen_net(task, X, y)
    kind = SWAGRegressor if is_regression(task) else SWAGClassifier
    model = kind(net, subset_of_weights=subset, covariance_scale=3, **{**SHORT, "rank": rank})
    latent = model.fit(X, y).predict_latent(NEW)
    mean, covariance = from_iterates(net.module_, stored, min(rank, 6), NEW)
    assert len(stored) == 6
    assert_allclose(latent, (mean, 3 * diagonals(covariance)), rtol=1e-7)
    moved = [n for n in ALL if not torch.equal(stored[-1][n], net.module_.get_parameter(n))]
    assert moved == (ALL if subset == "all" else ALL[-2:])


@pytest.mark.parametrize("name", [name for name in MODULES if name != "norms and dropout"])
def test_any_architecture_matches_its_iterates(name, stored):
    net = frozen_as_built(MODULES[name][0])
    model = SWAGClassifier(net, subset_of_weights="all", covariance_scale=1, **SHORT)
    model.fit(X[:24], y[:24], X_val=X[24:30], y_val=y[24:30])
    mean, covariance = from_iterates(net.module_, stored, 4, NEW)
    assert_allclose(model.predict_latent(NEW), (mean, diagonals(covariance)), rtol=1e-6)


def test_the_logits_covary_as_the_iterates_do(stored):
    net = frozen_net("multiclass", X, y)
    model = SWAGClassifier(net, covariance_scale=1, **SHORT).fit(X, y)
    _, covariance = from_iterates(net.module_, stored, 4, NEW)
    latent = model._model.posterior.latent(model._model.trained.encode(NEW), "joint")
    assert_allclose(latent.covariance, covariance, rtol=1e-7)


def test_the_steps_are_torchs_sgd(stored, monkeypatch):
    net, batch = frozen_net("multiclass", X, y), np.arange(32)
    monkeypatch.setattr(iterates, "_rows_at", lambda *_: batch)
    monkeypatch.setattr(iterates.Descent, "_calibrate", lambda _: (1.0, 0.01))
    SWAGClassifier(net, learning_rate=0.05, **SHORT).fit(X, y)
    module = copy.deepcopy(net.module_)
    sgd = torch.optim.SGD(module.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    for iterate in stored:
        for _ in range(2):
            sgd.zero_grad()
            F.cross_entropy(module(torch.tensor(X[batch])), torch.tensor(y[batch])).backward()
            sgd.step()
        for name, weight in module.named_parameters():
            assert_allclose(iterate[name], weight.detach(), rtol=1e-9)


def test_on_a_linear_model_the_covariance_is_sgds_stationary_one():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2)) * [1, 2]
    Y = X @ [[1.0], [-1.0]] + 0.5 * rng.normal(size=(2000, 1))
    net, A = ridge_net(X, Y, 1e-9, [0.5])
    options = {"n_iterates": 400, "steps_per_iterate": 5, "rank": 400, "batch_size": 128}
    model = SWAGRegressor(net, learning_rate=0.01, covariance_scale=1, noise=0.5, **options)
    mean, variance = model.fit(X, Y).predict_latent(NEW[:, :2])

    # (θ, velocity) is a linear recursion, driven by the gradient's noise of covariance H / batch.
    H, eye = A.T @ A / len(A) / 0.25, np.eye(3)
    step, drive = np.block([[eye - 0.01 * H, 0.009 * eye], [-H, 0.9 * eye]]), np.r_[0.01 * eye, eye]
    covariance = solve_discrete_lyapunov(step, drive @ H @ drive.T / 128)[:3, :3]
    B = np.c_[NEW[:, :2], np.ones(4)]
    assert_allclose(variance[:, 0], np.diag(B @ covariance @ B.T), rtol=0.25)
    assert_allclose(mean, net.predict(NEW[:, :2]), atol=0.03)


def test_batch_norm_is_measured_anew_at_the_mean(stored):
    net = frozen_as_built(
        sequence(linear(4, 5), nn.Dropout, lambda: nn.BatchNorm1d(5), linear(5, 3))
    )
    model = SWAGClassifier(net, covariance_scale=1, **SHORT).fit(X + 3, y)
    module = copy.deepcopy(net.module_)
    weight, bias = (torch.stack([s[n] for s in stored]).mean(0) for n in ("0.weight", "0.bias"))
    hidden = F.linear(torch.tensor(X + 3), weight, bias)
    module[2].running_mean, module[2].running_var = hidden.mean(0), hidden.var(0)
    mean, covariance = from_iterates(module, stored, 4, NEW)
    assert_allclose(model.predict_latent(NEW), (mean, diagonals(covariance)), rtol=1e-6)
    assert not net.module_[2].running_mean.any()


def test_a_frozen_net_is_left_as_it_was():
    net = frozen_net("multiclass", X, y)
    before = copy.deepcopy(net.module_.state_dict())
    SWAGClassifier(net, **SHORT).fit(X, y)
    assert all(torch.equal(value, before[k]) for k, value in net.module_.state_dict().items())


def test_a_named_last_layer_alone_moves(stored):
    net = frozen_net("multiclass", X, y)
    SWAGClassifier(net, last_layer_name="second", **SHORT).fit(X, y)
    moved = [n for n in ALL if not torch.equal(stored[-1][n], net.module_.get_parameter(n))]
    assert moved == ALL[2:4]


def test_rows_cannot_be_added_later():
    model = SWAGClassifier(frozen_net("multiclass", X, y))
    assert not hasattr(model, "partial_fit")
    assert not hasattr(RGPRClassifier(model), "partial_fit")


def test_weights_count_as_repeated_rows():
    net, counts = frozen_net("multiclass", X, y), np.arange(60) % 3
    model = SWAGClassifier(net, covariance_scale=1, **SHORT)
    weighted = everything(model.fit(X, y, counts), NEW)
    assert_allclose(weighted, everything(model.fit(X.repeat(counts, 0), y.repeat(counts)), NEW))


def test_sgd_never_sees_the_rows_that_the_net_held_out():
    def split(dataset, y=None):
        return [torch.utils.data.Subset(dataset, part) for part in (range(40), range(40, 60))]

    model = SWAGClassifier(make_net(train_split=split), covariance_scale=1, **SHORT)
    expected = model.fit(X, y).predict_latent(NEW)
    assert_array_equal(model.fit(X, np.r_[y[:40], y[:20]]).predict_latent(NEW), expected)


def test_tuning_the_scale_mends_an_overconfident_net():
    net = frozen_net("multiclass", X, y, module__width=32, max_epochs=150)
    test = make_data(n=500, seed=2)
    tuned, plain = SWAGClassifier(net, **SHORT).fit(X, y), MAPClassifier(net).fit(X, y)
    assert tuned.covariance_scale_ > 1
    assert scorers.neg_nll(tuned, *test) > 0.6 * scorers.neg_nll(plain, *test)
    assert not hasattr(tuned, "prior_precision_")


def test_a_search_over_the_scale_trains_and_descends_once_a_fold(trainings, monkeypatch):
    runs, run = [], iterates.Descent.run
    monkeypatch.setattr(iterates.Descent, "run", lambda self: runs.append(1) or run(self))
    model = SWAGClassifier(make_net(), **{**SHORT, "memory": "auto"})
    grid = {"covariance_scale": [0.1, 1, "auto"]}
    search = GridSearchCV(model, grid, scoring=scorers.neg_nll, cv=2, refit=False).fit(X, y)
    assert len(trainings) == len(runs) == 2
    assert len(set(search.cv_results_["mean_test_score"])) == 3


@pytest.mark.parametrize(
    "change", [{}, {"rank": 2}, {"random_state": 1}, {"learning_rate": 1e-3}, {"batch_size": 8}]
)
def test_the_cache_changes_no_result(change, tmp_path):
    X, y = make_data("targets")
    model = SWAGRegressor(frozen_net("targets", X, y), **{**SHORT, "memory": tmp_path})
    cached = everything(model.fit(X, y).set_params(**change).fit(X, y), NEW)
    assert_array_equal(cached, everything(model.set_params(memory=None).fit(X, y), NEW))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_of_low_precision_still_move(dtype):
    net = frozen_net("multiclass", X, y)
    model = SWAGClassifier(net, covariance_scale=1, learning_rate=1e-3, **SHORT)
    expected = model.fit(X, y).predict_latent(NEW).variance
    net.module_.to(dtype)
    assert_allclose(model.fit(X, y).predict_latent(NEW).variance, expected, rtol=0.3)


def test_a_rate_that_diverges_is_refused():
    X, y = make_data("targets")
    with pytest.raises(ValueError, match=r"diverged at learning_rate=1e\+03.*'auto'"):
        SWAGRegressor(frozen_net("targets", X, y), learning_rate=1000, **SHORT).fit(X, y)


def test_too_high_a_rank_is_refused_before_training(trainings, monkeypatch):
    monkeypatch.setattr(swag, "total_memory", lambda _: 10**5)
    with pytest.raises(MemoryError, match=r"rank 500 over 73 weights.*Use rank=\d+ or subset"):
        SWAGClassifier(make_net(), rank=500, n_iterates=500).fit(X, y)
    assert not trainings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("rank", -1), ("rank", 1.5), ("n_iterates", 1), ("steps_per_iterate", 0)),
        *(("batch_size", 1), ("learning_rate", 0), ("covariance_scale", np.nan)),
        ("subset_of_weights", "some"),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        SWAGClassifier(**{name: value}).fit(X, y)


def test_the_cached_scale_follows_the_noise():
    X, y = make_data("one_target")
    model = SWAGRegressor(quick_builtin(False), n_iterates=3)
    for noise in (0.1, 1.0, "constant", "heteroscedastic"):
        cached = clone(model).set_params(noise=noise).fit(X, y)
        fresh = clone(model).set_params(noise=noise, memory=None).fit(X, y)
        assert cached.covariance_scale_ == fresh.covariance_scale_


@pytest.mark.parametrize("rank", [0, 4])
def test_rows_covary_as_the_iterates_say(rank, stored):
    X, y = make_data("one_target")
    net, options = frozen_net("one_target", X, y), {**SHORT, "rank": rank}
    model = SWAGRegressor(net, covariance_scale=3, noise=0.5, **options).fit(X, y)
    mean, J, covariance = weights_of_iterates(net.module_, stored, rank, NEW)
    expected = 3 * J[:, 0] @ covariance @ J[:, 0].T
    assert_allclose(model.predict(NEW, return_cov=True)[1], expected + 0.25 * np.eye(4), rtol=1e-7)
    assert_drawn_from(model.sample_latent(NEW, 10_000, 0), mean, expected)
