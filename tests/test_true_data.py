"""The default estimators on true data that looks like a mistake, and on mistakes after ``fit``."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.metrics import log_loss
from sklearn.model_selection import TimeSeriesSplit
from sklearn.neighbors import NearestNeighbors

import sklaplace as sl
from sklaplace._data import frames
from sklaplace._data.doubtful_classes import warn_of_doubtful_classes
from tests.support import quick_builtin


def coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


def test_large_claims_stay_in_the_mean_and_the_tail():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 3)), rng.normal(1000, 100, 1000)
    y[::50] = rng.normal(60_000, 6000, 20)
    model, new = sl.RGPRRegressor().fit(X, y), rng.normal(size=(1000, 3))
    assert model.predict(new).mean() == pytest.approx(y.mean(), rel=0.05)
    assert model.predict_distribution(new).sf(20_000).mean() == pytest.approx(0.02, abs=0.01)


def test_bulk_orders_are_orders():
    rng = np.random.default_rng(0)
    bulk = rng.random(1000) < 0.04
    quantity = np.where(bulk, rng.choice([250, 500, 1000], 1000), rng.integers(1, 11, 1000))
    X = np.c_[quantity, rng.normal(size=1000)]
    model = sl.RGPRRegressor().fit(X, 2 * quantity + 0.3 * rng.normal(size=1000))
    new = np.array([5, 250, 500, 501, 1000])
    assert_allclose(model.predict(np.c_[new, np.zeros(5)]), 2 * new, rtol=0.03)


def halls(seats, rng):
    X = np.c_[seats, rng.normal(size=len(seats))]
    wanted = seats * (1 + 0.15 * X[:, 1] + 0.1 * rng.normal(size=len(seats)))
    return X, np.minimum(wanted.round(), seats)


def test_a_sold_out_hall_has_its_probability_and_a_larger_one_sells_more():
    rng = np.random.default_rng(0)
    model = sl.RGPRRegressor().fit(*halls(rng.choice([60, 80, 100, 120, 150], 800), rng))
    X, y = halls(np.full(500, 150), rng)
    known = model.predict_distribution(X)
    assert known.pmf(150).mean() == pytest.approx(np.mean(y == 150), abs=0.08)
    assert known.sf(150).mean() < 0.02
    X, y = halls(np.full(500, 200), rng)
    assert np.isfinite(model.predict_distribution(X).logpdf(y)).all()
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.08)
    assert coverage(model, X, y) > 0.75


def test_a_true_cap_keeps_its_mass_and_the_distribution_agrees_with_its_draws():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 2))
    y = (40 + 8 * X[:, 0] + 3 * rng.normal(size=1200)).clip(max=50)
    model = sl.RGPRRegressor().fit(X[:600], y[:600])
    found = model.predict_distribution(X[600:])
    assert found.pmf(50).mean() == pytest.approx(np.mean(y[600:] == 50), abs=0.03)
    assert found.sf(50).mean() < 0.01
    assert np.mean(model.predict(X[600:]) > 50) < 0.005
    found = model.predict_distribution(np.c_[[0, 1.2, 3, 6, 30], np.zeros(5)])
    draws = found.rvs(40_000, random_state=0)
    assert_allclose(np.mean(draws == 50, axis=0), found.pmf(50), atol=0.01)
    assert_allclose(np.mean(draws > 50, axis=0), found.sf(50), atol=0.01)
    assert (abs(draws.mean(0) - found.mean()) < 0.03 * found.std()).all()
    assert_allclose(np.mean(draws < found.ppf(0.02), axis=0)[[0, 1, 4]], 0.02, atol=0.005)


#: Applicants to Berkeley in 1973 (Bickel, Hammel and O'Connell): admitted and rejected men, then
#: women, for each department.
ADMISSIONS = [512, 313, 89, 19, 353, 207, 17, 8, 120, 205, 202, 391]
ADMISSIONS += [138, 279, 131, 244, 53, 138, 94, 299, 22, 351, 24, 317]


@pytest.mark.thorough
@pytest.mark.parametrize("factor", [1, 1000])
def test_a_table_of_counts_predicts_as_the_expanded_table(factor):
    cells = pd.MultiIndex.from_product([list("ABCDEF"), ["m", "f"], [True, False]]).to_frame(False)
    X, y, counts = cells[[0, 1]], cells[2], np.array(ADMISSIONS)
    found = sl.RGPRClassifier().fit(X, y, sample_weight=factor * counts).predict_proba(X)
    assert log_loss(y, found, sample_weight=counts) < 0.573  # The cells' own rates give 0.5708.
    if factor == 1:
        rows = X.index.repeat(counts)
        expanded = sl.RGPRClassifier().fit(X.loc[rows], y[rows])
        assert_allclose(found, expanded.predict_proba(X), atol=0.01)


def test_counts_of_many_levels_reach_their_effects():
    rng = np.random.default_rng(0)
    rates, level = expit(rng.normal(size=100)), rng.integers(100, size=4000)
    rows = pd.DataFrame({"shop": [f"s{i}" for i in level], "y": rng.random(4000) < rates[level]})
    table = rows.value_counts().reset_index()
    model = sl.LaplaceClassifier().fit(table[["shop"]], table["y"], sample_weight=table["count"])
    assert np.std(model.predict_proba(rows[["shop"]])[:, 1] - rates[level]) < 0.08


def test_whole_weights_on_rows_that_all_differ_are_not_expanded():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(40, 3)), rng.integers(1, 30, 40)
    y = X[:, 0] + rng.normal(size=40)
    found, expected = (
        sl.LaplaceRegressor().fit(X, y, it).predict_interval(X) for it in (weights, weights + 1e-7)
    )
    assert_allclose(found, expected, atol=0.01)


def test_a_frequency_table_gives_the_expanded_tables_distribution():
    rng = np.random.default_rng(0)
    region = rng.integers(4, size=2000)
    rows = pd.DataFrame(
        {"region": np.array(list("abcd"))[region], "y": rng.poisson(1 + region / 2)}
    )
    table = rows.value_counts().reset_index()
    model = sl.RGPRRegressor().fit(table[["region"]], table["y"], sample_weight=table["count"])
    new, by_region = pd.DataFrame({"region": list("abcd")}), rows.groupby("region")["y"]
    assert_allclose(model.predict(new), by_region.mean(), atol=0.06)
    assert_allclose(model.predict(new, return_std=True)[1], by_region.std(), rtol=0.1)
    zeros = by_region.agg(lambda y: np.mean(y == 0))
    assert_allclose(model.predict_distribution(new).pmf(0), zeros, atol=0.05)


def cars(n_rows=300):
    rng = np.random.default_rng(0)
    area, miles, day = rng.integers(500, 2000, (3, n_rows))
    sold = (pd.Timestamp("2015-01-01") + pd.to_timedelta(day, "D")).strftime("%d/%m/%Y")
    X = pd.DataFrame({"area": area, "miles": [f"{it} km" for it in miles], "sold": sold})
    return X, (area + miles + day) / 400 + 0.3 * rng.normal(size=n_rows)


@pytest.fixture(scope="module")
def car_model():
    return sl.RGPRRegressor().fit(*cars())


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("area", "1100 - 1200"),
        ("area", "34.5Sq. Meter"),
        ("area", np.inf),
        ("miles", "Petrol"),
        ("miles", "900 mi"),
        ("sold", "2005"),
        ("sold", "04/23/2020"),
    ],
)
def test_an_unreadable_cell_is_a_gap_with_one_warning(car_model, column, cell):
    X = cars()[0][:20]
    kind = float if cell == np.inf else object
    spoilt, blank = (
        X.assign(**{column: X[column].astype(kind).mask(X.index == 7, it)}) for it in (cell, None)
    )
    with pytest.warns(UserWarning, match=f"'{column}' holds .* in row 7,") as caught:
        mean, covariance = car_model.predict(spoilt, return_cov=True)
    assert len(caught) == 1
    assert_array_equal(mean, car_model.predict(blank))
    assert covariance[7, 7] > 4 * car_model.predict(X, return_std=True)[1][7] ** 2


@pytest.mark.parametrize(
    ("column", "cell"), [("miles", "Petrol"), ("sold", "2005"), ("area", np.inf)]
)
def test_one_record_with_an_unreadable_cell_is_served(car_model, column, cell):
    X = cars()[0][:1]
    with pytest.warns(UserWarning, match=f"'{cell}' in row 0,"):
        found = car_model.predict(X.assign(**{column: cell}))
    assert found == car_model.predict(X.assign(**{column: None}))


@pytest.mark.thorough
@pytest.mark.parametrize("n_gaps", [1, 4, 10, 40])
def test_a_gap_is_covered_however_few_training_had(n_gaps):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 2))
    y = 3 * X[:, 0] + X[:, 1] + 0.3 * rng.normal(size=1000)
    X[:n_gaps, 0] = X[500:, 0] = np.nan
    assert coverage(sl.RGPRRegressor().fit(X[:500], y[:500]), X[500:], y[500:]) > 0.85


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("miles", lambda c: c.str.replace("km", "mi")),
        ("miles", lambda c: c.mask(c.index > 3, "Petrol")),
        ("area", lambda c: pd.to_datetime(c, unit="D")),
        ("area", lambda c: c.astype(str) + " m2"),
        ("sold", lambda c: pd.to_datetime(c, dayfirst=True).dt.strftime("%m/%d/%Y")),
    ],
)
def test_a_column_that_is_written_in_another_way_is_refused(car_model, column, change):
    X = cars()[0][:40]
    with pytest.raises(ValueError, match=f"'{column}' held"):
        car_model.predict(X.assign(**{column: change(X[column])}))


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2))
def test_fees_that_are_seldom_charged_do_not_throw_the_mean(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2400, 3))
    fees = rng.lognormal(0, 2, (2400, 20)) * (rng.random((2400, 20)) < 0.01)
    X, y = np.c_[X, fees], X[:, 0] + 0.3 * rng.normal(size=2400)
    model = sl.RGPRRegressor().fit(X[:400], y[:400])
    assert model.score(X[400:], y[400:]) > 0.88
    mean, std = model.predict(np.c_[np.zeros((20, 3)), 1e9 * np.eye(20)], return_std=True)
    assert abs(mean).max() < abs(y).max()
    assert std.min() > 100


@pytest.mark.parametrize("n_charged", [5, 30])
def test_a_seldom_charged_fee_with_an_effect_is_followed_or_covered(n_charged):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=400), rng.uniform(1, 10, 400) * (np.arange(400) < n_charged)]
    model = sl.RGPRRegressor().fit(X, X @ [30, 3] + 0.3 * rng.normal(size=400))
    mean, std = model.predict([[0, 15], [0, 30]], return_std=True)
    assert (abs(mean - [45, 90]) < (2 * std if n_charged == 5 else 9)).all()


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_errors_give_no_slope(dtype):
    X = np.random.default_rng(0).normal(size=(400, 2)).astype(dtype)
    X[:, 1] = (X[:, 1] + dtype(0.1)) - X[:, 1]
    model = sl.RGPRRegressor().fit(X, X[:, 0] + 0.3 * np.cos(np.arange(400) ** 2))
    assert abs(model.predict([[0, 0.2], [0, 4000]])).max() < 0.3


def days(level, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"day": pd.date_range("2020", periods=len(level)), "x": rng.normal(size=len(level))}
    )
    return X, (X["x"] + level + 0.3 * rng.normal(size=len(level))).to_numpy()


@pytest.mark.thorough
def test_later_dates_are_covered_where_the_level_wanders():
    found = []
    for seed in range(30):
        X, y = days(np.random.default_rng(100 + seed).normal(0, 0.15, 500).cumsum(), seed)
        order = np.random.default_rng(seed).permutation(400)
        model = sl.RGPRRegressor().fit(X.iloc[order[:320]], y[order[:320]])
        found += [[coverage(model, X.iloc[it], y[it]) for it in (order[320:], np.r_[400:500])]]
    within, later = np.mean(found, axis=0)
    assert within == pytest.approx(0.91, abs=0.05)
    assert later > 0.85
    covariance = model.predict(X[-2:], return_cov=True)[1]  # Later rows err together.
    assert covariance[0, 1] > 0.7 * covariance[0, 0]


@pytest.mark.parametrize("level", [np.zeros(500), np.linspace(0, 3, 500)])
def test_later_dates_are_little_wider_where_the_past_foretells_them(level):
    X, y = days(level, 0)
    net = sl.RGPRRegressor().fit(X[:400], y[:400]).net_
    assert net.encoder_.transform(X[400:])[:, -2].max() < 0.02  # A share of the variance.


def test_one_mistyped_year_leaves_later_dates_unfamiliar():
    X, y = days(np.random.default_rng(0).normal(0, 0.15, 500).cumsum(), 0)
    X.loc[390, "day"] += pd.Timedelta(days=365)
    net = quick_builtin(False).fit(X[:400], y[:400])
    assert net.encoder_.transform(X[400:])[:, -2].all()


def test_the_drift_is_not_counted_again_under_a_forward_cv():
    X, y = days(np.random.default_rng(0).normal(0, 0.15, 300).cumsum(), 0)
    for cv, counted in [(None, True), (TimeSeriesSplit(), False)]:
        net = quick_builtin(False).set_params(cv=cv).fit(X[:250], y[:250])
        assert net.encoder_.transform(X[250:])[:, -2].all() == counted


def smote(X, n_rows, rng):
    near = NearestNeighbors(n_neighbors=5).fit(X).kneighbors(return_distance=False)
    a = rng.integers(len(X), size=n_rows)
    return X[a] + rng.random((n_rows, 1)) * (X[near[a, rng.integers(5, size=n_rows)]] - X[a])


@pytest.mark.parametrize(("n_columns", "n_made"), [(2, 900), (6, 100), (30, 900)])
def test_rows_made_by_smote_are_named(n_columns, n_made):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, n_columns)) * rng.lognormal(size=n_columns)
    y = rng.random(1000) < 0.15 * expit(X[:, 0])
    warn_of_doubtful_classes(X, y)
    X, y = np.r_[X, smote(X[y], n_made, rng)].astype(np.float32), np.r_[y, [True] * n_made]
    with pytest.warns(UserWarning, match="class True .* SMOTE .*class_weight") as caught:
        sl.RGPRClassifier(quick_builtin(True)).fit(X, y)
    assert len(caught) == 1


def test_grids_curves_and_copies_are_not_taken_for_smote():
    rng = np.random.default_rng(0)
    grid, t = np.indices((10, 10, 10)).reshape(3, -1).T / 7, rng.random(1000)
    wild = np.r_[[[1e9, 0.5]], rng.normal(size=(999, 2))]
    for X in (grid, wild, np.c_[t, 2 * t], np.c_[t, t**2], rng.normal(size=(1000, 2)).round(1)):
        for y in (X[:, 0] > np.quantile(X[:, 0], 0.8), rng.random(1000) < 0.05):
            with warnings.catch_warnings(record=True, action="always") as caught:
                warn_of_doubtful_classes(X, y)
                warn_of_doubtful_classes(np.r_[X, X[y].repeat(9, 0)], np.r_[y, y[y].repeat(9)])
            assert not caught


@pytest.mark.parametrize("twin", ["ckd\t", " ckd", "CKD"])
def test_a_label_that_is_spelt_twice_is_named(twin):
    X, y = np.arange(30.0)[:, None], np.array(["ckd", "notckd", twin] * 10)
    with pytest.warns(UserWarning, match="differ only in spaces or case") as caught:
        sl.DeepEnsembleClassifier(quick_builtin(True), n_estimators=2).fit(X, y)
    assert [repr(twin) in str(it.message) for it in caught] == [True]
    warn_of_doubtful_classes(X, np.array(["AA", "Aa", "aa"] * 10))
    warn_of_doubtful_classes(X, np.array(["a", "A", "b", "B", "c"] * 6))


@pytest.mark.parametrize("model", [sl.RGPRRegressor(), quick_builtin(False), sl.NoveltyDetector()])
def test_a_table_too_large_for_the_memory_is_refused_with_its_size(model, monkeypatch):
    monkeypatch.setattr(frames, "total_memory", lambda: 4e9)
    X = np.broadcast_to(np.arange(3000.0), (40_000, 3000))
    with pytest.raises(MemoryError, match=r"40,000 × 3,000 needs about .* room for 4\.0"):
        model.fit(X, np.arange(40_000.0))
