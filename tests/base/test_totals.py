"""Totals, sums of targets, and intervals for probabilities."""

import functools
import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, PredefinedSplit, ShuffleSplit, TimeSeriesSplit

from sklaplace import (
    DeepEnsembleClassifier,
    DeepEnsembleRegressor,
    DUQClassifier,
    ICLAClassifier,
    LaplaceRegressor,
    MAPClassifier,
    MAPRegressor,
    RGPRClassifier,
    RGPRRegressor,
)
from sklaplace._base.class_intervals import _counts
from sklaplace._likelihoods.shared_error import (
    Errors,
    SharedError,
    UnitEffect,
    summing_matrix,
)
from tests.support import frozen_net, make_data, make_net, quick_builtin


def table(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"])
    X["zone"] = rng.choice(["west", "east", "north"], n)
    return X, (X.a + (X.zone == "east")).to_numpy(), rng


@functools.cache
def fitted(kind):
    X, f, rng = table(400, 0)
    common = rng.normal(size=(400, 1))
    y = {
        "normal": f + common[:, 0],
        "claims": (rng.random(400) < 0.1) * rng.gamma(2, np.exp(f / 4)),
        "counts": rng.poisson(np.exp(f / 2)),
        "three": f[:, None] + common * [1, 1, -1] + 0.5 * rng.normal(size=(400, 3)),
        "classes": np.digitize(f + rng.logistic(size=400), [-0.5, 1]),
    }[kind]
    model = RGPRClassifier if kind == "classes" else RGPRRegressor
    return model(quick_builtin(kind == "classes").set_params(max_epochs=30)).fit(X, y)


NEW = table(120, 1)[0]
every_kind = pytest.mark.parametrize("kind", ["normal", "claims", "counts", "three", "classes"])


def stacked(result):
    return np.array([result.total, result.low, result.high])


def deviation(result):
    return (result.high - result.low) / (2 * stats.norm.ppf(0.95))


@every_kind
def test_totals_are_sums_of_predictions_in_sorted_segments(kind):
    model = fitted(kind)
    means = model.predict_proba(NEW) if kind == "classes" else model.predict(NEW)
    found, whole = model.predict_total(NEW, "zone"), model.predict_total(NEW)
    assert list(found.group) == ["east", "north", "west"]
    assert list(whole.group) == ["all"]
    assert_allclose(found.total, [means[NEW.zone == zone].sum(0) for zone in found.group])
    assert_allclose(whole.total, [means.sum(0)])
    wider = model.predict_total(NEW, "zone", coverage=0.99)
    assert (np.diff([wider.low, found.low, found.total, found.high, wider.high], axis=0) >= 0).all()
    if kind in ("counts", "classes"):
        assert not (stacked(found)[1:] % 1).any()


@every_kind
def test_a_segment_depends_on_neither_order_nor_other_rows_nor_saving(kind):
    model = fitted(kind)
    found = stacked(model.predict_total(NEW, "zone"))
    assert_array_equal(stacked(pickle.loads(pickle.dumps(model)).predict_total(NEW, "zone")), found)
    assert_allclose(stacked(model.predict_total(NEW[::-1], "zone")), found, 1e-5)
    assert_allclose(stacked(model.predict_total(NEW[NEW.zone == "east"])), found[:, :1], 1e-5)


def test_every_way_to_name_the_segments_agrees():
    model = fitted("normal")
    expected, labels = stacked(model.predict_total(NEW, "zone")), list(NEW.zone)
    polars = pl.DataFrame(NEW.to_dict("list"))
    ways = [(NEW, by) for by in (2, labels, NEW.zone, NEW.zone.astype("category"), NEW[["zone"]])]
    ways.append((NEW[["zone", "b", "a"]].to_dict("records"), "zone"))
    for X, by in [*ways, (polars, "zone"), (polars, polars["zone"])]:
        assert_allclose(stacked(model.predict_total(X, by)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "region"}, "by holds 'region', but X has"),
        ({"by": ["zone", "a"]}, "join several columns into one"),
        ({"by": [np.nan] + ["x"] * 119}, "by has a missing .* row 0"),
        ({"by": np.array([1] + ["x"] * 119, object)}, "cannot be sorted together"),
        ({"coverage": 90}, "coverage"),
        ({"groups": "zone"}, "Pass groups to fit as well"),
        ({"target_weights": [1, 1]}, "one for each target"),
        ({"target_weights": [0]}, "not all zero"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fitted("normal").predict_total(NEW, **options)


def test_models_that_cannot_answer_say_so():
    with pytest.raises(NotFittedError):
        RGPRRegressor().predict_total(NEW)
    assert not hasattr(DeepEnsembleClassifier(DUQClassifier()), "predict_total")
    X, y = make_data()
    model = ICLAClassifier(
        frozen_net("multiclass", X, y), prior_precision="marglik", tuning_curvature="identity"
    )
    with pytest.raises(ValueError, match="pass X_val"):
        model.fit(X, y).predict_total(X)
    assert model.fit(X, y, X_val=X + 0.1, y_val=y).predict_total(X).total.shape == (1, 3)


@pytest.mark.parametrize("kind", ["normal", "claims", "counts", "three"])
def test_the_total_of_one_row_has_that_row_s_interval(kind):
    found = fitted(kind).predict_total(NEW[:9], np.arange(9))
    assert_allclose(np.stack([found.low, found.high], -1), fitted(kind).predict_interval(NEW[:9]))


def test_a_few_policies_have_the_skewed_total_that_their_draws_have():
    model, by = fitted("claims"), np.arange(120) // 6
    found = model.predict_total(NEW, by)
    draws = model.predict_distribution(NEW).rvs(4000, 0).reshape(4000, -1, 6).sum(2)
    assert_array_equal(found.low, 0)
    assert 0.93 < (draws <= found.high).mean() < 0.965


def test_shared_error_does_not_average_out_and_is_that_of_a_mean_of_the_training_rows():
    X, _, rng = table(400, 0)
    model = MAPRegressor(quick_builtin(False), noise="constant").fit(X, rng.normal(size=400))
    many = table(4000, 2)[0]
    # A new mean of 4,000 rows differs from the old one of 400 by so much.
    assert_allclose(deviation(model.predict_total(many)) / 4000, (1 / 400 + 1 / 4000) ** 0.5, 0.25)


@pytest.mark.parametrize("change", [{"zone": "south"}, {"a": 30.0}])
def test_unfamiliar_rows_err_together(change):
    model, rows = fitted("normal"), NEW.assign(**change)
    added = model.predict_uncertainty(rows).epistemic - model.predict_uncertainty(NEW).epistemic
    assert deviation(model.predict_total(rows)) > 0.7 * np.sqrt(added.clip(0)).sum()


def test_a_new_group_s_total_has_the_effect_that_its_rows_share():
    X, f, rng = table(600, 0)
    groups = np.arange(600) // 6
    y = f + rng.normal(size=100)[groups] + rng.normal(size=600)
    model = LaplaceRegressor(quick_builtin(False).set_params(max_epochs=30))
    model.fit(X, y, groups=groups)
    each = model.predict_total(NEW, groups[:120])
    assert_allclose(deviation(each).mean(), (6**2 + 6) ** 0.5, 0.15)
    together = model.predict_total(NEW, groups=groups[:120])
    assert_allclose(deviation(together), (42 * 20 * (1 + 20 / 100)) ** 0.5, 0.2)
    with pytest.warns(UserWarning, match="pass each row's group as groups"):
        assert deviation(model.predict_total(NEW)) > 3 * deviation(together)


def total_of_noise(model, effects=0.0, **options):
    """Return the deviation of the mean of 4,000 new rows, after a fit to 400 of unit noise."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4400, 4)), rng.normal(size=400) + effects
    return deviation(model.fit(X[:400], y, **options).predict_total(X[400:])) / 4000


@pytest.mark.parametrize(
    "cv",
    [2, 5, KFold(shuffle=True, random_state=0), ShuffleSplit(5, test_size=0.2, random_state=0)],
)
def test_shuffled_folds_share_no_effect(cv):
    model = MAPRegressor(quick_builtin(False), noise="constant", cv=cv)
    assert_allclose(total_of_noise(model), (1 / 400 + 1 / 4000) ** 0.5, 0.25)
    assert model._model.shared_error.effect is None


@pytest.mark.parametrize("frozen", [False, True])
def test_shuffled_folds_make_no_units_of_validation_rows(frozen):
    X, y = make_data("one_target", 300)
    net = frozen_net("one_target", X[:200], y[:200]) if frozen else make_net("one_target")
    models = (LaplaceRegressor(net, cv=cv) for cv in (None, 5))
    totals = [
        it.fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:]).predict_total(X) for it in models
    ]
    assert_allclose(*map(deviation, totals))


@pytest.mark.parametrize("kind", ["time", "runs", "scattered", "groups"])
def test_other_folds_keep_the_effect_that_their_rows_share(kind):
    unit = np.arange(400) // 40 if kind in ("time", "runs") else np.arange(400) % 10
    cv = {"time": TimeSeriesSplit(9), "runs": KFold(10), "scattered": PredefinedSplit(unit)}
    model = MAPRegressor(quick_builtin(False), noise="constant", cv=cv.get(kind, 5))
    options = {"groups": unit} if kind == "groups" else {}
    with pytest.warns(UserWarning, match="one new group") if options else nullcontext():
        found = total_of_noise(model, (-1.0) ** unit, **options)
    assert 0.8 < found < 2  # The effects' deviation is 1, and few units measure it.


def test_a_new_group_s_count_is_wider_than_chance_alone_makes_it():
    X, _, rng = table(600, 0)
    groups = np.arange(600) // 10
    y = rng.random(600) < rng.beta(1, 1, 60)[groups]
    model = MAPClassifier(quick_builtin(True).set_params(max_epochs=30)).fit(X, y, groups=groups)
    found = model.predict_total(NEW, np.arange(120) // 20)
    assert_allclose(deviation(found).mean(), stats.betabinom(20, 1, 1).std(), 0.15)


def test_a_net_with_one_logit_gives_both_classes():
    X, y = make_data("one_logit")
    model = RGPRClassifier(frozen_net("one_logit", X, y)).fit(X, y)
    found, ends = model.predict_total(X), model.predict_proba_interval(X)
    assert_allclose(found.low, len(X) - found.high[:, ::-1])
    assert_allclose(ends[:, 0], 1 - ends[:, 1, ::-1], atol=1e-9)


def test_more_rows_of_a_frozen_net_keep_its_record_until_there_are_validation_rows():
    X, y = make_data("one_target", 400)
    model = LaplaceRegressor(frozen_net("one_target", X, y)).partial_fit(X[:200], y[:200])
    first = model.predict_total(X)
    assert deviation(model.partial_fit(X[200:300], y[200:300]).predict_total(X)) < deviation(first)
    model.partial_fit(X[300:], y[300:], X_val=X[:99] + 0.01, y_val=y[:99] + 5 * y.std())
    assert deviation(model.predict_total(X)) > 400 * 3 * y.std()


def test_an_ensemble_draws_its_targets_together():
    X, f, rng = table(200, 0)
    y = f[:, None] + rng.normal(size=(200, 1)) + 0.5 * rng.normal(size=(200, 2))
    model = DeepEnsembleRegressor(quick_builtin(False).set_params(max_epochs=30), n_estimators=2)
    distribution = model.fit(X, y).predict_distribution(NEW)
    levels = distribution.cdf(distribution.rvs(50, 0)).reshape(-1, 2).T
    assert_allclose(np.corrcoef(stats.norm.ppf(levels))[0, 1], 0.8, atol=0.07)
    assert stats.kstest(levels[0], "uniform").pvalue > 0.001


def test_targets_are_drawn_together_and_keep_their_own_distributions():
    distribution = fitted("three").predict_distribution(NEW)
    levels = distribution.cdf(draws := distribution.rvs(200, 0))
    errors = (draws - distribution.mean()).reshape(-1, 3)
    assert_allclose(np.corrcoef(errors.T)[0], [1, 0.8, -0.8], atol=0.07)
    assert all(stats.kstest(own.ravel(), "uniform").pvalue > 0.001 for own in levels.T)


@pytest.mark.parametrize(("weights", "variance"), [([1, 1, -1], 9.75), ([1, -1, 0], 0.5)])
def test_a_weighted_sum_of_targets_has_the_variance_of_its_noise(weights, variance):
    model = fitted("three")
    found = model.predict_total(NEW, np.arange(120) // 2, target_weights=weights)
    assert_allclose(found.total, (model.predict(NEW) @ weights).reshape(-1, 2).sum(1))
    assert_allclose(np.median(deviation(found)), (2 * variance) ** 0.5, 0.15)


def test_a_probability_s_interval_holds_it_and_opens_far_away():
    model, rows = fitted("classes"), pd.concat([NEW, NEW[:2].assign(a=[1e3, -1e6])])
    (low, high), p = model.predict_proba_interval(rows).T, model.predict_proba(rows).T
    assert low.shape == (3, 122)
    assert ((low >= 0) & (low <= p) & (p <= high) & (high <= 1)).all()
    assert np.median(high - low) < 0.35
    assert (high - low)[:, -2:].min() > 0.99


def test_a_probability_from_few_rows_is_as_doubtful_as_a_binomial_share():
    kinds = np.repeat(["common", "rare"], [900, 30])
    X, y = pd.DataFrame({"kind": kinds}), np.arange(930) % 10 < 3
    model = MAPClassifier(quick_builtin(True).set_params(max_epochs=30)).fit(X, y)
    widths = np.diff(model.predict_proba_interval(X.iloc[[0, -1]])[:, 1])[:, 0]
    assert_allclose(widths, 2 * 1.645 * np.sqrt(0.21 / np.array([900, 30])), 0.3)


@pytest.mark.parametrize(("n", "a", "b"), [(30, 1e6, 9e6), (500, 2, 198), (40, 6, 4), (1, 1, 99)])
def test_counts_have_the_beta_binomial_s_quantiles(n, a, b):
    exact, p = stats.betabinom(n, a, b), a / (a + b)
    between = np.array([[max(exact.var() - n * p * (1 - p), 0)]])
    found = _counts(np.full((n, 1), p), summing_matrix(np.zeros(n, int)), between, 0.9)
    assert_allclose([found["low"].item(), found["high"].item()], exact.ppf([0.05, 0.95]), atol=0.1)


def regression(n=60, units=None, within=0.0, bias=0.0, **options):
    rng = np.random.default_rng(0)
    design, scores = np.c_[np.ones(n), rng.normal(size=(n, 20))], rng.normal(bias, size=(n, 1))
    errors = Errors(scores, np.ones((n, 1)), np.ones((n, 1)), np.ones(n), units)
    effect = None if units is None else UnitEffect(np.array([[within]]), n, n)
    options = {"n_trained": n, "apart": False, "classes": False} | options
    return SharedError.of(None, design, errors, effect, **options), design, scores


def test_the_regression_is_generalised_least_squares():
    units = np.random.default_rng(1).integers(9, size=60)
    shared, design, scores = regression(units=units, within=0.4)
    precision = np.linalg.inv(0.6 * np.eye(60) + 0.4 * (units == units[:, None]))
    covariance = np.linalg.inv(design.T @ precision @ design + np.eye(21) / 10)
    slopes = covariance @ design.T @ precision @ scores
    expected = np.diag(design @ (covariance + slopes @ slopes.T) @ design.T)
    assert_allclose(shared.of_rows(design)[:, 0], expected)


def test_rows_beyond_the_held_out_ones_count_but_do_not_hide_a_bias():
    row = np.eye(21)[:1]
    assert regression(2000, n_trained=100_000)[0].of_rows(row) < 0.5 / 2000
    assert_allclose(regression(2000, bias=0.2, n_trained=100_000)[0].of_rows(row), 0.04, 0.3)


@functools.cache
def perils():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=1000), rng.uniform(0.5, 2, 1000)]
    net = quick_builtin(False).set_params(exposure=1, max_epochs=5)
    return RGPRRegressor(net).fit(X, rng.poisson(0.06 * X[:, 1:], (1000, 6)))


@pytest.mark.parametrize("n_rows", [1, 32])
def test_a_sum_of_independent_perils_is_poisson_too(n_rows):
    model, rows = perils(), np.tile([0, 0.5], (n_rows, 1))
    found = model.predict_total(rows, target_weights=np.ones(6))
    ends = stats.poisson.ppf([0.05, 0.95], found.total[0])
    assert_array_equal([found.low[0], found.high[0]], ends)
