"""Trees and recall beside the built-in networks."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold, TimeSeriesSplit

import sklaplace as sl
from sklaplace._likelihoods.regression.link import SoftplusLink
from sklaplace.nets import TabularNetClassifier, TabularNetRegressor
from sklaplace.nets._tabular import partnership
from sklaplace.nets._tabular.forest import Forest
from sklaplace.nets._tabular.shares import earned_shares
from tests.support import quick_builtin


def coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


def boxes(n_rows=2600):
    """Return a target of sharp corners, which trees find sooner than a network."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 8))
    corners = 3.0 * (X[:, :2] > 0.3).all(1) + 2.0 * (X[:, 2:4] < -0.2).all(1)
    return X, corners + X[:, 4] / 2 + 0.2 * rng.normal(size=n_rows)


@pytest.fixture(scope="module")
def boxed():
    X, y = boxes()
    return sl.RGPRRegressor().fit(X[:600], y[:600])


@pytest.mark.parametrize("n_rows", [1, 40, 3000])
def test_a_forest_of_arrays_predicts_as_scikit_learns_does(n_rows):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(4000, 5)).astype(np.float32), rng.normal(size=(4000, 3))
    fitted = ExtraTreesRegressor(30, random_state=0).fit(X[:n_rows], Y[:n_rows])
    trees = [it.tree_ for it in fitted.estimators_]
    forest = Forest.of(trees, [tree.value[..., 0] / 30 for tree in trees])
    assert_allclose(forest(X[1000:]), fitted.predict(X[1000:]), atol=1e-5)


def test_shares_are_those_of_least_squares_and_a_useless_partner_gets_none():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(3, 5000, 1)) * np.array([1, 2, 30])[:, None, None]
    found = earned_shares(lambda mean: 2500 * np.log(np.mean(mean**2)), errors)
    assert_allclose(found[:2], [0.8, 0.2], atol=0.02)
    assert found[2] == 0


def test_the_link_is_undone():
    y = np.random.default_rng(0).lognormal(size=(99, 2))
    link = SoftplusLink.of(y, np.ones(99), np.array([True, False]), np.zeros(2, bool))
    outputs = torch.linspace(-30, 900, 50, dtype=torch.float64)[:, None].expand(-1, 2)
    assert_allclose(link.inverse(link(outputs).numpy()), outputs, rtol=1e-9)


def test_trees_lower_the_error_on_corners_and_intervals_hold(boxed):
    X, y = boxes()
    alone = sl.RGPRRegressor(TabularNetRegressor(partners=False)).fit(X[:600], y[:600])
    assert alone.net_.partners_ is None
    errors = [root_mean_squared_error(y[600:], it.predict(X[600:])) for it in (boxed, alone)]
    assert errors[0] < 0.9 * errors[1]
    assert 0.88 < coverage(boxed, X[600:], y[600:]) < 0.96
    assert boxed.predict(X[:600]).sum() == pytest.approx(y[:600].sum())


def test_trees_lower_a_classifiers_loss():
    X, y = boxes()
    y = np.digitize(y, [1, 2.5])
    ours, alone = (
        sl.LaplaceClassifier(TabularNetClassifier(partners=it)).fit(X[:600], y[:600])
        for it in (True, False)
    )
    losses = [log_loss(y[600:], it.predict_proba(X[600:])) for it in (ours, alone)]
    assert losses[0] < 0.9 * losses[1]
    assert_allclose(ours.predict_latent(X[-9:]).mean, ours.net_.forward(X[-9:]))
    far = sl.RGPRClassifier(FrozenEstimator(ours)).fit(X[:600], y[:600]).predict_proba(1e8 * X[:9])
    assert_allclose(far, 1 / 3, atol=0.01)


@pytest.mark.thorough
def test_every_prediction_has_the_partners_in_it(boxed):
    X = boxes()[0][-50:]
    mean = boxed.net_.predict(X).ravel()
    for found in (
        boxed.predict(X),
        boxed.predict(X, return_cov=True)[0],
        boxed.predict_latent(X).mean[:, 0],
        pickle.loads(pickle.dumps(boxed)).predict(X),
        [boxed.predict(row[None])[0] for row in X],
        sl.MAPRegressor(FrozenEstimator(boxed.net_)).fit(*boxes(600)).predict(X),
    ):
        assert_allclose(found, mean, atol=1e-9)
    assert_allclose(boxed.predict_distribution(X).mean(), mean, atol=0.05)
    assert_allclose(boxed.sample_latent(X, 4000, 0).mean(0).ravel(), mean, atol=0.05)


def test_beyond_the_range_the_mean_moves_as_the_network_does(boxed):
    X, net = np.zeros((3, 8)), boxed.net_
    X[:, 4] = [5, 10, 1000]
    own = net.module_(torch.tensor(net.encoder_.transform(X))).detach()[:, 0] * net.target_scale_[0]
    assert_allclose(np.diff(boxed.predict(X)), np.diff(own))


def test_the_network_runs_again_only_for_rows_beyond_the_range(boxed):
    X, seen = boxes()[0][:5].copy(), []
    X[3, 0] = 100
    last = boxed._model.trained.partners.network.last
    with last.register_forward_hook(lambda _, __, outputs: seen.append(len(outputs))):
        together = boxed.predict(X)
        alone = [boxed.predict(row[None])[0] for row in X]
    assert seen == [1, 1]
    assert_allclose(together, alone)


def test_validation_rows_are_scored_with_the_partners():
    X, y = boxes()
    model = sl.MAPRegressor(noise="constant", distribution="normal")
    model.fit(X[:600], y[:600], X_val=X[600:], y_val=y[600:])
    assert model.noise_ == pytest.approx(root_mean_squared_error(y[600:], model.predict(X[600:])))


@pytest.mark.parametrize("how", ["groups", "cv", "copies"])
def test_no_tree_is_tested_on_the_kin_of_its_training_rows(how, monkeypatch):
    rng, seen = np.random.default_rng(0), []
    unit = np.arange(300) // 5
    X = np.c_[unit, rng.normal(size=60)[unit] if how == "copies" else rng.normal(size=300)]

    class Watched(partnership.ExtraTrees):
        def __init__(self, sample, folds, *others):
            seen.extend([sample.inputs[rows, 0] for rows in fold] for fold in folds)
            super().__init__(sample, folds, *others)

    monkeypatch.setattr(partnership, "ExtraTrees", Watched)
    net = quick_builtin(False, partners=True).set_params(cv=KFold(4) if how == "cv" else None)
    sl.MAPRegressor(net, memory=None).fit(
        X, rng.normal(size=60)[unit], groups=unit if how == "groups" else None
    )
    assert seen
    for train, test in seen:
        assert not np.isin(test, train).any()


def test_weights_reach_the_trees():
    X, y = boxes(1200)
    spoilt = np.arange(600) % 2 == 0
    weights = np.where(spoilt, 1e-3, 2)
    net = TabularNetRegressor().fit(X[:600], y[:600] + 5 * spoilt, sample_weight=weights)
    boosted = net.partners_.trees[-1](net.encoder_.transform(X[600:]).astype(np.float32))
    assert np.mean(boosted * net.target_scale_ + net.target_offset_) == pytest.approx(
        y.mean(), abs=0.3
    )
    assert net.predict(X[600:]).mean() == pytest.approx(y[600:].mean(), abs=0.3)


def test_a_row_that_recurs_is_recalled_and_new_rows_are_still_covered():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1300, 3))
    y, rows = X[:, 0] + rng.normal(size=1300), rng.integers(300, size=800)
    model = sl.RGPRRegressor().fit(X[rows], y[rows])
    assert root_mean_squared_error(y[rows], model.predict(X[rows])) < 0.1
    assert coverage(model, X[300:], y[300:]) == pytest.approx(0.9, abs=0.04)


def test_rows_that_recur_by_chance_are_not_believed():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(2, size=(3000, 8)))
    y = X.sum(axis=1) + rng.normal(size=3000)
    found = sl.RGPRRegressor().fit(X[:600], y[:600]).predict(X[600:])
    assert root_mean_squared_error(X[600:].sum(axis=1), found) < 0.25


def test_methods_that_change_the_outputs_have_no_trees():
    X, y = boxes(200)
    model = sl.SWAGRegressor(quick_builtin(False, partners=True), n_iterates=3).fit(X, y)
    assert model.net_.partners_ is None


def test_a_forecast_has_no_trees():
    assert TabularNetRegressor(cv=TimeSeriesSplit()).fit(*boxes(600)).partners_ is None


def test_partners_must_be_a_boolean():
    with pytest.raises(ValueError, match="partners must be True or False"):
        TabularNetRegressor(partners="trees").fit(*boxes(30))


@pytest.mark.thorough
def test_validation_rows_that_training_saw_do_not_size_the_intervals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1300, 3))
    y, rows = X[:, 0] + rng.normal(size=1300), rng.integers(300, size=800)
    for validation in (rows[600:], np.r_[rows[600:], 300:400]):
        model = sl.LaplaceRegressor()
        model.fit(X[rows[:600]], y[rows[:600]], X_val=X[validation], y_val=y[validation])
        assert coverage(model, X[400:], y[400:]) == pytest.approx(0.9, abs=0.05)


@pytest.mark.thorough
def test_things_measured_three_times_leave_new_ones_covered():
    rng = np.random.default_rng(0)
    X, rows = rng.normal(size=(1200, 5)), np.arange(200).repeat(3)
    y = X[:, 0] + rng.normal(size=1200)
    model = sl.RGPRRegressor().fit(X[rows], y[rows] + 0.1 * rng.normal(size=600))
    assert coverage(model, X[200:], y[200:]) == pytest.approx(0.9, abs=0.05)
    assert root_mean_squared_error(y[:200], model.predict(X[:200])) < 0.1


def test_trees_that_change_nothing_are_not_kept():
    assert TabularNetRegressor().fit(boxes(200)[0], np.full(200, 3.0)).partners_ is None
