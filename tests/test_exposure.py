"""``TabularNetRegressor(exposure=...)``, alone and under the estimators."""

import pickle
from copy import copy

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.callbacks import EpochScoring

import sklaplace
from sklaplace import (
    DeepEnsembleRegressor,
    LaplaceRegressor,
    MAPRegressor,
    ResidualGPRegressor,
    RGPRRegressor,
    SWAGRegressor,
    TabularEncoder,
    scorers,
)
from sklaplace.diagnostics import calibration_report
from sklaplace.nets import TabularNetRegressor


def portfolio(n, kind="counts", seed=0, stretch=1.0):
    """Return rows, targets and the true means. Older rows have longer exposures."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.normal(size=n), "zone": rng.choice(list("abc"), n)})
    X["years"] = stretch * rng.uniform(0.05, 2, n) * np.exp(0.3 * X["age"])
    mean = (X["years"] * np.exp(0.6 * X["age"] + 0.5 * (X["zone"] == "a"))).to_numpy()
    if kind == "signed":
        mean = mean - X["years"].to_numpy()
        return X, mean + np.sqrt(X["years"].to_numpy()) * rng.normal(size=n), mean
    if kind == "frail":
        return X, rng.poisson(20 * mean * rng.gamma(5, 0.2, n)) * 1.0, 20 * mean
    counts = rng.poisson(mean) * 1.0
    return (X, counts, mean) if kind == "counts" else (X, rng.gamma(0.8 * counts, 1250), 1e3 * mean)


def small(**params):
    return TabularNetRegressor(**{"exposure": "years", "max_epochs": 8, "width": 8} | params)


def over(X, years):
    return X.assign(years=years)


X, COUNTS, _ = portfolio(300)
COSTS = portfolio(300, "costs")[1]
FEW = X[:6]


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return small().fit(X, COUNTS)


@pytest.fixture(scope="module")
def counts():
    return RGPRRegressor(small()).fit(X, COUNTS)


@pytest.fixture(scope="module")
def both():
    return LaplaceRegressor(small(partners=False)).fit(X, np.c_[COUNTS, COSTS])


def check_proportional(model):
    one, years = over(FEW, 1.0), np.array([0, 1e-6, 0.5, 1, 7, 1e6])
    rows, rate = over(FEW, years), model.predict(one)
    assert_allclose(model.predict(rows), years * rate, rtol=1e-12)
    assert_allclose(
        model.predict_uncertainty(rows).epistemic,
        years**2 * model.predict_uncertainty(one).epistemic,
    )
    assert_array_equal(model.score_samples(rows), model.score_samples(one))
    found = model.predict_distribution(rows)
    assert found.pmf(0)[0] == pytest.approx(1)
    assert not np.any([found.std()[0], *model.predict_interval(rows)[0], *found.rvs(9, 0)[:, 0]])
    assert_allclose(found.std(), model.predict(rows, return_std=True)[1], rtol=0.05)

    longer = model.predict_distribution(over(X.iloc[[0] * 5], [0.01, 0.1, 1, 10, 100]))
    assert (np.diff(longer.pmf(0)) < 0).all()
    assert (np.diff(longer.std() / longer.mean()) < 0).all()


def test_the_net_alone_is_proportional_and_balances(net):
    assert_allclose(net.predict(over(X, 3 * X["years"])), 3 * net.predict(X), rtol=1e-12)
    assert not net.predict(over(X, 0)).any()
    assert net.predict(X).sum() == pytest.approx(COUNTS.sum())
    assert net.readings_["years"] == "exposure"


def test_the_default_model_is_proportional_and_balances(counts):
    check_proportional(counts)
    assert counts.predict(X).sum() == pytest.approx(COUNTS.sum())
    mean, doubt = counts.predict(X), np.sqrt(counts.predict_uncertainty(X).epistemic)
    assert_allclose(counts.predict_distribution(X).mean(), np.maximum(mean, doubt))
    assert np.mean(doubt < mean) > 0.95
    far = counts.predict_interval(FEW.assign(age=[1e3, -1e3] * 3, years=1))
    assert (far[:, 1] > 10 * COUNTS.max()).all()
    assert not counts.explain_uncertainty(FEW)[:, 2].any()
    assert_array_equal(
        pickle.loads(pickle.dumps(counts)).predict_interval(X), counts.predict_interval(X)
    )


WRAPPERS = {
    "map": MAPRegressor,
    "swag": SWAGRegressor,
    "ensemble": lambda net: DeepEnsembleRegressor(net, n_estimators=2),
    "residual": ResidualGPRegressor,
    "deep kernel": lambda net: sklaplace.DeepKernelRegressor(net, max_iter=5),
    "rgpr on map": lambda net: RGPRRegressor(MAPRegressor(net)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", WRAPPERS)
def test_every_estimator_is_proportional(name):
    model = WRAPPERS[name](small(partners=False)).fit(X, COSTS)
    check_proportional(model)
    assert model.predict(X).sum() == pytest.approx(COSTS.sum(), rel=0.05)


@pytest.mark.parametrize("wrap", [LaplaceRegressor, MAPRegressor, ResidualGPRegressor])
def test_a_frozen_net_keeps_its_exposure(net, wrap):
    check_proportional(wrap(FrozenEstimator(net)).fit(X, COUNTS))


def test_a_frozen_base_keeps_its_exposure(counts):
    check_proportional(RGPRRegressor(FrozenEstimator(counts.estimator_)).fit(X, COUNTS))


@pytest.mark.filterwarnings("ignore:partial_fit keeps")
def test_rows_can_be_added_to_a_frozen_net(net):
    model = LaplaceRegressor(FrozenEstimator(net), prior_precision=1.0)
    whole = clone(model).fit(X, COUNTS).predict_latent(FEW).variance
    first = model.partial_fit(X[:200], COUNTS[:200]).predict_latent(FEW).variance
    after = model.partial_fit(X[200:], COUNTS[200:]).predict_latent(FEW).variance
    assert (after < first).all()
    assert_allclose(after, whole, rtol=0.05)
    with pytest.raises(ValueError, match="counts or amounts"):
        model.partial_fit(FEW, np.full(6, 0.5))


def test_joint_results_are_in_the_targets_units(both):
    rows = over(FEW, [0, 0.1, 1, 2, 5, 30])
    mean, variance = both.predict_latent(rows)
    draws, (_, covariance) = both.sample_latent(rows, 4000, 0), both.predict(rows, return_cov=True)
    assert_array_equal(mean, both.predict(rows))
    assert_allclose(draws.var(0), variance, rtol=0.1)
    for j in range(2):
        noise = np.diag(both.predict_uncertainty(rows).aleatoric[:, j])
        scale = np.sqrt(np.outer(variance[:, j], variance[:, j]))
        assert (abs(covariance[..., j] - noise - np.cov(draws[..., j].T)) <= 0.1 * scale).all()
    assert_allclose(both.predict(X).sum(0), [COUNTS.sum(), COSTS.sum()])
    quantiles = both.predict_quantiles(rows, [0.5, 0.9])[2:]
    assert not (quantiles[:, 0] % 1).any()
    assert (quantiles[:, 1, 1] % 1).all()


def test_totals_follow_the_exposure(counts):
    rows = portfolio(400, seed=1)[0]
    once, longer = (counts.predict_total(over(rows, it * rows["years"]), "zone") for it in (1, 50))
    assert_allclose(longer.total, 50 * once.total)
    assert not (np.r_[once.low, once.high] % 1).any()
    # The noise averages out, and the model's shared error does not.
    ratio = (longer.high - longer.low) / (once.high - once.low)
    assert ((ratio > 2 * np.sqrt(50)) & (ratio < 1.1 * 50)).all()

    idle = counts.predict_total(pd.concat([rows, over(rows, 0.0).assign(zone="c")]), "zone")
    assert_allclose([idle.low, idle.high], [once.low, once.high])
    none = counts.predict_total(over(rows, 0.0))
    assert not np.any([none.total, none.low, none.high])


@pytest.mark.thorough
def test_rare_events_are_sized_on_all_the_rows_under_a_frozen_net():
    rows, y, _ = portfolio(12_000, "costs", stretch=0.02)
    torch.manual_seed(0)
    model = MAPRegressor(FrozenEstimator(small(partners=False).fit(rows, y))).fit(rows, y)
    assert model.predict_distribution(rows).sf(0).sum() == pytest.approx(np.sum(y > 0), rel=0.03)


def test_a_long_exposure_has_the_noise_of_a_sum_of_periods(both):
    one, ten = (both.predict_uncertainty(over(FEW, years)).aleatoric for years in (1, 10))
    assert_allclose(ten, 10 * one)


def test_the_unit_of_the_exposure_does_not_matter(counts):
    days = over(X, pd.to_timedelta(X["years"] * 2**10, "D"))
    found = clone(counts).fit(days, COUNTS)
    assert_allclose(found.predict(days, return_std=True), counts.predict(X, return_std=True), 0.01)
    with pytest.raises(ValueError, match="held durations in fit"):
        found.predict(X)


def test_rows_without_exposure_are_left_out(counts):
    more = pd.concat([X, over(FEW, 0.0)])
    found = clone(counts).fit(more, np.r_[COUNTS, np.zeros(6)])
    assert_allclose(found.predict_uncertainty(X), counts.predict_uncertainty(X), rtol=1e-6)


def test_validation_rows_may_have_no_exposure(net):
    X_val, y_val, _ = portfolio(200, seed=1)
    model = LaplaceRegressor(FrozenEstimator(net))
    plain = clone(model).fit(X, COUNTS, X_val=X_val, y_val=y_val)
    model.fit(X, COUNTS, X_val=pd.concat([over(FEW, 0.0), X_val]), y_val=np.r_[np.zeros(6), y_val])
    assert_allclose(model.predict_uncertainty(X), plain.predict_uncertainty(X))
    with pytest.raises(ValueError, match="y_val is not zero in rows 0, 1"):
        model.fit(X, COUNTS, X_val=over(FEW, 0.0), y_val=np.ones(6))


def test_weighted_totals_balance():
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    found = small(partners=False).fit(X, COSTS, weights)
    assert weights @ found.predict(X) == pytest.approx(weights @ COSTS)


def test_a_giant_exposure_is_no_wild_cell_and_its_target_is_kept():
    rows, y = X.copy(), COUNTS.copy()
    rows.loc[:1, "years"], y[:2] = [15, 5000], [20, 6000]
    assert small(partners=False).fit(rows, y).predict(rows).sum() == pytest.approx(y.sum())
    y[7] = 999_999
    with pytest.warns(UserWarning, match="in row 7"):
        small(partners=False).fit(rows, y)


@pytest.mark.parametrize(
    ("convert", "exposure"),
    [
        (lambda rows: pl.DataFrame(rows.to_dict("list")), "years"),
        (pd.DataFrame.to_numpy, -1),
        (lambda rows: over(rows, [f"{it:.12f}".replace(".", ",") for it in rows["years"]]), 2),
    ],
)
def test_the_column_is_read_from_any_table(convert, exposure):
    found = small(exposure=exposure, partners=False, max_epochs=1).fit(convert(X), COUNTS)
    rates = found.predict(convert(over(FEW, 1.0)))
    assert_allclose(found.predict(convert(FEW)), rates * FEW["years"])


def test_the_exposure_may_be_the_only_column():
    found = MAPRegressor(small()).fit(X[["years"]], COUNTS)
    assert_allclose(found.predict(FEW[["years"]]), FEW["years"] * COUNTS.sum() / X["years"].sum())


@pytest.mark.thorough
def test_it_passes_through_a_pipeline_in_a_search():
    model = make_pipeline(FunctionTransformer(), MAPRegressor(small(partners=False)))
    grid = {"mapregressor__estimator__exposure": [None, "years"]}
    search = GridSearchCV(model, grid, scoring="neg_mean_poisson_deviance", cv=2).fit(X, COUNTS)
    assert search.best_params_ == {"mapregressor__estimator__exposure": "years"}


@pytest.mark.parametrize("sign", [1, -1])
def test_callbacks_score_the_targets_and_not_the_rates(sign):
    def ratio(net, rows, y):
        return net.predict(rows).sum() / np.sum(y)

    rows, y, _ = portfolio(300, stretch=10)
    found = small(callbacks=[EpochScoring(ratio)], partners=False).fit(rows, sign * y)
    assert found.history[-1, "ratio"] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("model", [small(), RGPRRegressor(small())])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, "'years', is negative or infinite in row 5,"),
        (np.inf, "negative or infinite in row 5,"),
        (np.nan, "missing or not a number in row 5,"),
        ("n/a", "missing or not a number in row 5,"),
        (0, "y is not zero in row 5,"),
    ],
)
def test_a_bad_exposure_is_an_error_that_names_the_row(model, value, message):
    years = X["years"].tolist()
    years[5] = value
    with pytest.raises(ValueError, match=message):
        model.fit(over(X, years), COUNTS + 1, sample_weight=np.arange(len(X)) > 1)


@pytest.mark.parametrize(
    "judge",
    [
        scorers.neg_nll,
        scorers.neg_crps,
        scorers.neg_interval_score,
        lambda model, *rows, **weights: model.score(*rows, **weights),
        lambda model, *rows, **weights: scorers.neg_nll(make_pipeline(model), *rows, **weights),
        lambda *given, **weights: calibration_report(*given, **weights).overall.p_value,
        lambda model, *rows, **weights: copy(model).recalibrate(*rows, **weights).predict(FEW),
    ],
)
def test_a_later_target_in_no_exposure_is_an_error_that_names_the_row(counts, judge):
    rows, y = X[:40].copy(), COUNTS[:40].copy()
    rows.loc[[3, 5], "years"], y[[3, 5]] = 0, [0, 2]
    for weights in (None, np.arange(40) > 1):
        with pytest.raises(ValueError, match="y is not zero in row 5,"):
            judge(counts, rows, y, sample_weight=weights)
    kept = np.arange(40) != 5
    found = judge(counts, rows, y, sample_weight=kept)
    assert np.isfinite(found).all()
    assert_allclose(found, judge(counts, rows[kept], y[kept]))


def test_so_it_is_for_a_net_an_ensemble_and_several_targets(net, both):
    rows, y = over(FEW, [1, 1, 0, 1, 1, 1]), np.ones(6)
    ensemble = DeepEnsembleRegressor(small(), n_estimators=2).fit(X, COUNTS)
    for model, targets in ((net, y), (ensemble, y), (both, np.c_[0 * y, y])):
        with pytest.raises(ValueError, match="y is not zero in row 2,"):
            model.score(rows, targets)


def test_nothing_in_no_exposure_is_certain(counts):
    assert scorers.neg_nll(counts, over(FEW, 0.0), np.zeros(6)) == 0


@pytest.mark.parametrize("value", [-1, np.nan])
def test_a_bad_exposure_is_an_error_in_a_prediction(net, counts, value):
    for predict in (net.predict, counts.predict, counts.predict_interval):
        with pytest.raises(ValueError, match="in row 4,"):
            predict(over(FEW, [1, 1, 1, 1, value, 1]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (small(exposure="days"), "exposure holds 'days', but X has"),
        (small(exposure="zone"), "must hold numbers or durations"),
        (small(exposure=X["years"]), "Put the values into X"),
        (small(encoder=TabularEncoder(read_as={"years": "category"})), "read_as"),
        (LaplaceRegressor(small(), noise=1.0), "noise cannot be a number"),
        (LaplaceRegressor(small(), distribution="flexible"), "cannot be 'flexible'"),
        (LaplaceRegressor(small(), target_bounds=(0, 99)), "target_bounds cannot be"),
        (ResidualGPRegressor(make_pipeline(small())), "holds a net with an exposure"),
    ],
)
def test_what_cannot_work_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, COUNTS)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("counts", "poisson"),
        ("frail", "negative binomial"),
        ("costs", "compound poisson"),
        ("signed", "normal"),
    ],
)
def test_intervals_hold_far_outside_the_training_exposures(kind, name):
    rows, y, _ = portfolio(1500, kind)
    model = RGPRRegressor(TabularNetRegressor(exposure="years")).fit(rows, y)
    assert model.distribution_ == name
    for stretch in (0.05, 1, 10):
        rows, y, truth = portfolio(2000, kind, 1, stretch)
        found = model.predict_distribution(rows)
        levels = found.cdf(y) - np.random.default_rng(0).random(len(y)) * found.pmf(y)
        assert 0.86 < np.mean(abs(levels - 0.5) < 0.45) < 0.96
    if kind != "signed":
        flat = rows["years"] * truth.sum() / rows["years"].sum()
        errors = [mean_poisson_deviance(truth, it) for it in (model.predict(rows), flat)]
        assert errors[0] < 0.05 * errors[1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_of_the_targets_may_have_no_events():
    found = RGPRRegressor(small()).fit(X, np.c_[COUNTS, 0 * COUNTS]).predict_total(X)
    assert_allclose(found.total, [[COUNTS.sum(), 0]], atol=1e-3)
