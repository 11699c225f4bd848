"""Intervals keep their promise on tables that hold little: few rows, or many copies."""

import pickle

import numpy as np
import pytest
import skops.io
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error
from skorch.dataset import ValidSplit

from sklaplace import LaplaceRegressor, RGPRRegressor
from sklaplace._data.duplicates import Duplicates
from sklaplace._data.splits import equal_folds
from sklaplace._likelihoods.regression.student import scale_mixture
from sklaplace.nets import TabularNetRegressor
from tests.support import everything, frozen_net, make_data, make_net

NEW = make_data("one_target", 2000, seed=99)


def coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


def assert_saves(model, X):
    loaded = skops.io.loads(skops.io.dumps(model), trusted=["sklaplace.RGPRRegressor"])
    for twin in (loaded, pickle.loads(pickle.dumps(model))):
        assert twin.distribution_ == model.distribution_
        assert_array_equal(everything(twin, X), everything(model, X))


@pytest.mark.parametrize("freedom", [1, 2, 4, 11, 28])
def test_the_mixture_of_scales_is_students_t(freedom):
    weights, scales = scale_mixture(freedom)
    levels = np.array([0.005, 0.05, 0.25, 0.6, 0.975])
    found = stats.norm.cdf(stats.t.ppf(levels, freedom)[:, None] / scales) @ weights
    assert_allclose(found, levels, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("n", [3, 6, 12])
def test_few_rows_of_noise_give_the_textbook_interval(n):
    rng, ratios = np.random.default_rng(n), []
    for _ in range(5):
        X, y = rng.normal(size=(n, 4)), rng.normal(50, 3, size=n)
        model = RGPRRegressor().fit(X, y)
        textbook = 2 * stats.t.ppf(0.95, n - 1) * y.std(ddof=1) * np.sqrt(1 + 1 / n)
        ratios.append(np.median(np.diff(model.predict_interval(NEW[0][:200]))) / textbook)
    assert model.distribution_ == "student"
    assert 1 - 1e-4 < np.median(ratios) < 1.5


@pytest.mark.thorough
@pytest.mark.parametrize("n", [3, 6, 12])
@pytest.mark.parametrize("options", [{}, {"max_epochs": 100}], ids=["underfitted", "memorising"])
def test_few_rows_are_covered_over_a_users_net(n, options):
    model = LaplaceRegressor(make_net("one_target", **options))
    found = [coverage(model.fit(*make_data("one_target", n, seed)), *NEW) for seed in range(12)]
    assert np.mean(found) > 0.85


def test_students_t_keeps_to_the_settings_and_is_saved():
    X, y = make_data("one_target", 6)
    model = RGPRRegressor(target_bounds=(-5, None)).fit(X, y)
    assert (model.distribution_, model.target_bounds_) == ("student", (-5, None))
    assert model.predict_interval(X, 0.9999)[:, 0].min() == -5
    assert_saves(model, X)
    for settings in ({"distribution": "normal"}, {"noise": 0.3}):
        assert LaplaceRegressor(**settings).fit(X, y).distribution_ == "normal"


@pytest.mark.filterwarnings("ignore:partial_fit keeps")
@pytest.mark.parametrize("n_val", [20, 100])
def test_students_t_lasts_until_the_noise_is_tuned_on_more_rows(n_val):
    X, y = make_data("one_target", 200)
    net = frozen_net("one_target", X, y, max_epochs=100)
    model = LaplaceRegressor(net, target_bounds=(-50, 50)).partial_fit(X[:8], y[:8])
    assert model.partial_fit(X[8:100], y[8:100]).distribution_ == "student"
    model.partial_fit(X[100:], y[100:], X_val=NEW[0][:n_val], y_val=NEW[1][:n_val])
    assert model.distribution_ != "student"
    assert model.target_bounds_ == (-50, 50)


def coverage_with_copies(net, n_copies, n_columns):
    found = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(2200, n_columns))
        y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=2200)
        rows = rng.permutation(np.arange(200 + n_copies) % 200)
        found.append(coverage(RGPRRegressor(net).fit(X[rows], y[rows]), X[200:], y[200:]))
    return np.mean(found)


@pytest.mark.thorough
@pytest.mark.parametrize("n_copies", [20, 60, 600])
def test_copies_cost_no_coverage(n_copies):
    assert coverage_with_copies(None, n_copies, 8) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("n_copies", [60, 200])
def test_copies_across_a_users_split_leave_coverage_as_it_is_without_them(n_copies):
    """With 200, most held-out rows are copies, and leave-one-out estimates step in."""
    net = make_net("one_target", module__width=16, max_epochs=60, train_split=ValidSplit(4))
    expected = coverage_with_copies(net, 0, 4)
    assert coverage_with_copies(net, n_copies, 4) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("n_copies", [1, 10, 60, 200, 1000])
def test_copies_share_a_fold_at_any_share(n_copies):
    X, y = make_data("one_target", 200)
    rows = np.arange(200 + n_copies) % 200
    folds = equal_folds(torch.tensor(y[rows]), Duplicates.in_table(X[rows], y[rows]), 8).numpy()
    seen = np.concatenate([np.unique(rows[fold]) for fold in folds])
    assert len(seen) == len(set(seen))
    assert np.unique(folds).size == folds.size > 0.95 * len(rows)


def test_the_rows_of_a_discrete_table_are_no_copies():
    X = np.random.default_rng(0).integers(2, size=(400, 3)).astype(float)
    assert_array_equal(Duplicates.in_table(X, X.sum(1)).leaders(8), np.arange(400))


@pytest.mark.thorough
@pytest.mark.parametrize("n", [200, 500])
def test_many_weak_columns_are_fitted_as_well_as_by_ridge(n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + 1000, 100))
    y = X.sum(1) + 0.5 * rng.normal(size=len(X))
    model, ridge = RGPRRegressor(), RidgeCV(np.logspace(-3, 3, 25))
    own, best = (
        root_mean_squared_error(y[n:], each.fit(X[:n], y[:n]).predict(X[n:]))
        for each in (model, ridge)
    )
    assert own < 1.1 * best
    assert coverage(model, X[n:], y[n:]) == pytest.approx(0.9, abs=0.06)
    assert_saves(model, X[:20])


def test_ridge_serves_only_the_target_that_it_fits_better():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1300, 40))
    truth = np.c_[X.sum(1), 3 * np.abs(X[:, 0])]
    torch.manual_seed(0)
    net = TabularNetRegressor().fit(X[:300], truth[:300] + 0.3 * rng.normal(size=(300, 2)))
    errors = root_mean_squared_error(truth[300:], net.predict(X[300:]), multioutput="raw_values")
    assert errors[0] < 1.3 * 0.3 * np.sqrt(41 / 258)  # That of least squares.
    assert errors[1] < 0.5 * truth[:, 1].std()  # A line explains none of it.


@pytest.mark.parametrize("seed", range(3))
def test_a_few_exact_targets_are_covered_next_to_their_own_rows(seed):
    """The network does not pass through them, though the posterior's variance vanishes there."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, size=(30, 2))
    y = (3 * X[:, 1] - 2 * X[:, 0] ** 2 + 2 * X[:, 0]) ** 2 + 2 * np.cos(7 * X[:, 0])
    model = LaplaceRegressor(distribution="normal", noise="constant").fit(X, y)
    mean, std = model.predict(X + 1e-3, return_std=True)
    assert model.noise_[0] >= 0.999 * np.sqrt(np.mean((y - model.predict(X)) ** 2))
    assert np.mean(((y - mean) / std) ** 2) < 1
