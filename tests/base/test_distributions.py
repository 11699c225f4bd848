"""Regressors recover distributions that are known, and all their predictions agree."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, train_test_split
from skorch import NeuralNetRegressor
from torch import nn

import sklaplace as sl
from sklaplace import scorers
from sklaplace._likelihoods.regression import fit, mixture
from sklaplace.nets import TabularNetRegressor
from tests.support import frozen_net, make_net, quick_builtin

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
SKEWED = stats.gamma(1.5, loc=-1.5)


def draw(kind, n, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    f = 2 * X[:, 0] + X[:, 1]
    rare = rng.random(n) < stats.norm.cdf(X[:, 2] - 1)
    return X, {
        "normal": f + rng.normal(size=n),
        "skewed": f + SKEWED.rvs(n, random_state=rng),
        "two modes": f + 10 * rare + 0.3 * rng.normal(size=n),
        "claims": rare * rng.lognormal(5 + X[:, 0] / 4, 0.6),
        "counts": rng.poisson(np.exp(0.5 + X[:, 0] / 2)).astype(float),
    }[kind]


def small_net():
    return TabularNetRegressor(n_members=3, width=16)


@cache
def fitted(kind):
    return sl.RGPRRegressor(small_net()).fit(*draw(kind, 1500))


def pit(distribution, y):
    return distribution.cdf(y) - np.random.default_rng(0).random(y.shape) * distribution.pmf(y)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["skewed", "two modes", "claims", "counts"])
def test_new_targets_are_uniform_under_the_prediction_and_add_up(kind):
    model, (X, y) = fitted(kind), draw(kind, 4000, seed=1)
    assert model.distribution_ == "flexible"
    assert stats.kstest(pit(model.predict_distribution(X), y), "uniform").statistic < 0.05
    assert abs(model.predict(X).mean() - y.mean()) < 0.07 * y.std()


def test_gaussian_noise_stays_gaussian():
    model, (X, _) = fitted("normal"), draw("normal", 20, seed=1)
    assert (model.distribution_, model.target_bounds_) == ("normal", (None, None))
    mean, std = model.predict(X, return_std=True)
    assert_allclose(
        model.predict_quantiles(X, LEVELS), stats.norm(mean, std).ppf(LEVELS[:, None]).T
    )


def test_skewed_noise_is_found_and_counted_as_aleatoric():
    model, (X, _) = fitted("skewed"), draw("skewed", 1000, seed=1)
    parts = model.predict_uncertainty(X)
    assert_allclose([model.noise_[0], parts.aleatoric.mean() ** 0.5], SKEWED.std(), rtol=0.1)
    assert np.median(parts.epistemic / parts.total) < 0.15
    offsets = model.predict_quantiles(X, LEVELS) - (2 * X[:, :1] + X[:, 1:2])
    assert_allclose(offsets.mean(0), SKEWED.ppf(LEVELS), atol=0.25)


def test_the_chance_of_no_claim_is_predicted():
    model, (X, _) = fitted("claims"), draw("claims", 1000, seed=1)
    assert model.target_bounds_ == (0, None)
    assert model.predict_interval(X, 0.999).min() == 0
    X_fit, y_fit = draw("claims", 1500)
    forest = RandomForestClassifier(min_samples_leaf=5, random_state=0).fit(X_fit, y_fit > 0)
    found = [model.predict_distribution(X).pmf(0), forest.predict_proba(X)[:, 0]]
    ours, forests = abs(found - stats.norm.sf(X[:, 2] - 1)).mean(1)
    assert ours < forests


def test_each_count_gets_its_probability():
    X, counts = draw("counts", 500, seed=1)[0], np.arange(60)[:, None]
    found = fitted("counts").predict_distribution(X).pmf(counts)
    assert_allclose(found.sum(0), 1, atol=1e-4)
    assert np.mean(abs(found - stats.poisson(np.exp(0.5 + X[:, 0] / 2)).pmf(counts)).sum(0)) < 0.2


@pytest.mark.parametrize("kind", ["two modes", "claims", "counts"])
def test_every_prediction_comes_from_one_distribution(kind):
    model, X = fitted(kind), draw(kind, 20, seed=1)[0]
    found, (mean, std) = model.predict_distribution(X), model.predict(X, return_std=True)
    assert_allclose(mean, model.predict(X))
    assert_allclose((found.mean() - mean) / std, 0, atol=0.05)
    assert_allclose([std**2, model.predict_uncertainty(X).total], [found.var()] * 2)
    assert_allclose(model.predict_interval(X, 0.5), model.predict_quantiles(X, [0.25, 0.75]))
    draws = found.rvs(50_000, random_state=0)
    assert (abs(draws.mean(0) - found.mean()) <= 0.03 * std).all()
    assert_allclose(np.median(draws.std(0) / std), 1, atol=0.03)
    assert_allclose(model.predict_quantiles(X[:1], LEVELS), found.ppf(LEVELS[:, None]).T[:1])
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def test_far_away_the_variance_is_the_posteriors_and_grows_cubically():
    model, ray = fitted("skewed"), np.outer([1e6, 1e7], [1, -2, 0.5, 1])
    parts = model.predict_uncertainty(ray)
    assert_allclose(parts.epistemic, model.predict_latent(ray).variance[:, 0], rtol=1e-3)
    assert_allclose(parts.total[1] / parts.total[0], 1000, rtol=0.05)
    assert_allclose(np.diff(model.predict_interval(ray))[:, 0], 3.29 * parts.total**0.5, rtol=0.01)


def test_far_away_intervals_grow_within_the_bounds():
    low, high = fitted("claims").predict_interval(np.outer([1e2, 1e4], [0, 0, 1, 1])).T
    assert (low == 0).all()
    assert high[1] > 100 * high[0]


def test_a_target_that_happened_to_stay_positive_extrapolates_below_zero():
    X, y = draw("skewed", 300)
    model = sl.LaplaceRegressor(small_net()).fit(X, y - y.min() + 1)
    assert model.target_bounds_ == (None, None)
    assert model.predict([[-8, -8, 0, 0]]) < 0


@pytest.mark.parametrize("frozen", [False, True])
def test_over_a_users_net_the_mean_is_its_output_and_the_shape_is_learnt(frozen):
    (X, y), (X_new, y_new) = draw("skewed", 600), draw("skewed", 2000, seed=1)
    net = frozen_net("one_target", X, y, max_epochs=30) if frozen else make_net("one_target")
    model = sl.LaplaceRegressor(net if frozen else net.set_params(max_epochs=30)).fit(X, y)
    gaussian = stats.norm(*model.predict(X_new, return_std=True))
    assert_allclose(gaussian.mean(), model.net_.predict(X_new)[:, 0])
    assert scorers.neg_nll(model, X_new, y_new) > gaussian.logpdf(y_new).mean() + 0.05


def frozen_line(X, y):
    """Return a frozen net that is the least-squares line."""
    line, layer = LinearRegression().fit(X, y), nn.Linear(1, 1).double()
    layer.weight.data[:], layer.bias.data[:] = line.coef_[0], line.intercept_
    return FrozenEstimator(NeuralNetRegressor(layer).initialize())


def test_over_a_biased_net_the_deviation_is_that_of_its_errors():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (500, 1))
    y = np.exp(X[:, 0]) + 0.1 * rng.normal(size=500)
    model = sl.LaplaceRegressor(frozen_line(X, y)).fit(X, y)
    mean, std = model.predict(X, return_std=True)
    assert_allclose(np.mean(std**2), np.mean((y - mean) ** 2), rtol=0.15)
    assert_allclose(model.predict_uncertainty(X).total, std**2)
    assert model.predict_distribution(X).std().mean() < 0.3


@pytest.mark.parametrize("validation", [False, True])
def test_later_rows_open_a_bound_that_they_break(validation):
    rng = np.random.default_rng(0)
    X = np.linspace(0, 10, 900)[:, None]
    y = (X[:, 0] + 0.3 * rng.normal(size=900)).round().clip(0)
    model = sl.LaplaceRegressor(frozen_line(X, y)).partial_fit(X[:450], y[:450].clip(0, 5))
    assert model.predict_interval(X[:450]).max() == 5
    held_out = {"X_val": X[1::3], "y_val": y[1::3]} if validation else {}
    model.partial_fit(X[450:], y[450:], **held_out)
    low, high = model.predict_interval(X[450:]).T
    assert model.target_bounds_ == (0, None)
    assert np.mean((low <= y[450:]) & (y[450:] <= high)) > 0.85


def test_a_target_beyond_a_bound_scores_as_impossible():
    assert_allclose(scorers.neg_nll(fitted("claims"), np.zeros((1, 4)), [-5.0]), -52 * np.log(2))


def test_two_modes_are_found_where_their_pooled_moments_look_gaussian():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(500, 1))
        y = np.where(rng.logistic(size=500) < 2 * X[:, 0], 5, -5) + 0.1 * rng.normal(size=500)
        predicted = 5 * np.tanh(X[:, 0])
        assert not fit._look_gaussian((y - predicted) / np.sqrt(25 - predicted**2), predicted)


def test_one_refund_does_not_lose_the_zeros_and_stays_possible():
    X, y = draw("claims", 300)
    model = sl.MAPRegressor(quick_builtin(False)).fit(X, np.r_[-20, y[1:]])
    assert 0 < model.predict_distribution(X).cdf(-1).mean() < 0.01
    assert_allclose(model.predict_distribution(X).pmf(0).mean(), np.mean(y == 0), atol=0.08)


def test_a_pile_between_the_bounds_is_named():
    X, y = draw("claims", 300)
    with pytest.warns(UserWarning, match="is exactly 0"):
        sl.MAPRegressor(quick_builtin(False)).fit(X, y * np.sign(X[:, 3]) + 0.0)


def test_a_column_of_targets_is_not_silently_broadcast():
    X, y = draw("normal", 5)
    with pytest.warns(UserWarning, match="np.ravel"):
        fitted("normal").predict_distribution(X).logpdf(y[:, None])


def test_an_ensemble_rounds_with_all_its_members_or_none(monkeypatch):
    X, y = draw("skewed", 400)
    verdicts = iter([True, False])
    monkeypatch.setattr(fit, "_look_gaussian", lambda *_: next(verdicts))
    monkeypatch.setattr(fit, "_LEAST_GAIN", -np.inf)
    model = sl.DeepEnsembleRegressor(quick_builtin(False), n_estimators=2).fit(X, (15 * y).round())
    assert [member.distribution_ for member in model.estimators_] == ["normal", "flexible"]
    masses = model.predict_distribution(X[:3]).pmf(np.arange(-1000, 1000)[:, None])
    assert_allclose(masses.sum(0), 1, atol=1e-4)


def test_each_of_several_targets_has_its_own_shape():
    def both(n, seed):
        X, normal = draw("normal", n, seed)
        return X, np.c_[normal, draw("counts", n, seed)[1]]

    model, (X, Y) = sl.LaplaceRegressor(small_net()).fit(*both(600, 0)), both(2000, 1)
    assert model.target_bounds_ == [(None, None), (0, None)]
    quantiles = model.predict_quantiles(X, LEVELS)
    mean, std = model.predict(X, return_std=True)
    assert_allclose(quantiles[:, 0].T, stats.norm(mean[:, 0], std[:, 0]).ppf(LEVELS[:, None]))
    assert_array_equal(quantiles[:, 1], quantiles[:, 1].round().clip(0))
    for column in pit(model.predict_distribution(X), Y).T:
        assert stats.kstest(column, "uniform").statistic < 0.07


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model",
    [
        sl.MAPRegressor(quick_builtin(False)),
        sl.SWAGRegressor(quick_builtin(False), n_iterates=3),
        sl.SVGPRegressor(n_inducing=16, max_iter=30),
        sl.DeepKernelRegressor(quick_builtin(False), n_inducing=16, max_iter=30),
        sl.ResidualGPRegressor(Ridge(), n_inducing=32),
        sl.DeepEnsembleRegressor(quick_builtin(False), n_estimators=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_every_regressor_learns_a_shape(model):
    X, y = draw("claims", 1500, seed=1)
    model.fit(*draw("claims", 400))
    assert (model.distribution_, model.target_bounds_) == ("flexible", (0, None))
    assert stats.kstest(pit(model.predict_distribution(X), y), "uniform").statistic < 0.08


def test_an_ensemble_is_scored_as_the_mixture_of_its_members():
    X, y = draw("skewed", 100)
    model = sl.DeepEnsembleRegressor(make_net("one_target"), distribution="normal").fit(X, y)
    each = [stats.norm(*member.predict(X, return_std=True)).pdf(y) for member in model.estimators_]
    assert_allclose(scorers.neg_nll(model, X, y), np.log(np.mean(each, 0)).mean())


def test_a_number_for_the_noise_keeps_the_gaussian():
    X, y = draw("claims", 200)
    model = sl.MAPRegressor(quick_builtin(False), noise=50.0).fit(X, y)
    assert (model.distribution_, model.target_bounds_) == ("normal", (None, None))
    assert_allclose(np.diff(model.predict_interval(X)), 100 * stats.norm.ppf(0.95))


def test_given_bounds_clip_a_gaussian():
    X, y = draw("normal", 100)
    free = sl.LaplaceRegressor(quick_builtin(False), distribution="normal").fit(X, y)
    bounds = y.min(), y.max()
    model = sl.LaplaceRegressor(quick_builtin(False), distribution="normal", target_bounds=bounds)
    assert_allclose(model.fit(X, y).predict_interval(X), free.predict_interval(X).clip(*bounds))


@pytest.mark.parametrize("unit", [1e-9, 1e9 + 0.5])
def test_the_targets_unit_changes_nothing_else(unit):
    X, y = draw("claims", 200)
    plain, scaled = (sl.MAPRegressor(quick_builtin(False)).fit(X, y * u) for u in (1, unit))
    assert_allclose(
        scaled.predict_interval(X) / unit, plain.predict_interval(X), atol=0.02 * y.std()
    )


def test_a_search_trains_the_net_and_the_mixture_once_a_fold(trainings, monkeypatch):
    mixtures, train = [], mixture.train
    monkeypatch.setattr(mixture, "train", lambda *a, **k: mixtures.append(1) or train(*a, **k))
    grid = {"kernel_variance": [1e-3, 1e-1], "prior_precision": [1, 100]}
    model = sl.RGPRRegressor(make_net("one_target"), distribution="flexible")
    GridSearchCV(model, grid, scoring=scorers.neg_nll, cv=2, refit=False).fit(*draw("skewed", 200))
    assert (len(trainings), len(mixtures)) == (2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distribution": "gamma"}, "distribution"),
        ({"distribution": "flexible", "noise": 1.0}, "noise cannot be a number"),
        ({"distribution": "flexible"}, "needs 50 held-out rows"),
        ({"target_bounds": (5, 1)}, "low < high"),
        ({"target_bounds": 0}, r"such as \(0, None\)"),
        ({"target_bounds": [(None, 99)] * 2}, "2 pairs"),
        ({"target_bounds": (0, None)}, "outside target_bounds"),
    ],
)
def test_bad_settings_are_refused_with_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        sl.LaplaceRegressor(quick_builtin(False), **options).fit(*draw("normal", 30))


@pytest.mark.parametrize("levels", [[5, 95], [0, 0.5], [], [np.nan], "median"])
def test_bad_levels_are_refused(levels):
    with pytest.raises(ValueError, match="strictly between 0 and 1"):
        fitted("normal").predict_quantiles(np.zeros((1, 4)), levels)


def on_insurance(data_home, net=None):
    table = pd.read_csv(data_home / "field" / "insurance.csv.gz")
    train, test = train_test_split(table, test_size=0.4, random_state=1)
    y, y_test = train.pop("target"), test.pop("target").to_numpy()
    return sl.RGPRRegressor(net).fit(train, y), y, test, y_test


TOO_WIDE = pytest.mark.xfail(reason="The members' spikes disagree, and together cover 73%.")


@pytest.mark.parametrize("partners", [False, pytest.param(True, marks=TOO_WIDE)])
def test_insurances_middle_is_not_much_too_wide(data_home, partners):
    model, _, test, y_test = on_insurance(data_home, TabularNetRegressor(partners=partners))
    assert 0.45 < np.mean(abs(model.predict_distribution(test).cdf(y_test) - 0.5) < 0.25) < 0.72


def test_insurance_has_a_narrow_middle_and_rare_large_costs(data_home):
    model, y, test, y_test = on_insurance(data_home)
    found, parts = model.predict_distribution(test), model.predict_uncertainty(test)
    # Most costs follow a formula to the dollar, so the middle is a spike, a little too wide.
    levels = found.cdf(y_test)
    assert abs(np.median(levels) - 0.5) < 0.05
    assert np.mean(abs(levels - 0.5) < 0.25) > 0.45
    assert np.median(np.diff(model.predict_interval(test, 0.5))) < 0.01 * y.std()
    assert 0.015 < found.sf(20_000)[(test["smoker"] == "no") & (test["age"] < 35)].mean() < 0.06
    assert parts.epistemic.sum() < 0.3 * parts.total.sum()
