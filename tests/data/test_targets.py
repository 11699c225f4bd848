"""Missing targets are refused, and wild ones are left out. Both are named by their row."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import r2_score

from sklaplace import DeepEnsembleRegressor, LaplaceClassifier, LaplaceRegressor, RGPRRegressor
from sklaplace._data.wild_targets import tame_weights
from tests.support import frozen_net, make_data, quick_builtin

X, VALUES = make_data("one_target", 100)
GAP = np.arange(100) == 17
DURATIONS = pd.Series(pd.to_timedelta(VALUES, unit="D")).mask(GAP)
GAPPY_VALUES = {
    "NaN": np.where(GAP, np.nan, VALUES),
    "None": np.where(GAP, None, VALUES).tolist(),
    "NA": pd.Series(VALUES, dtype="Float64").mask(GAP),
    "masked": np.ma.array(VALUES, mask=GAP),
    "durations": DURATIONS,
    "NumPy durations": DURATIONS.to_numpy(),
    "polars durations": pl.Series(DURATIONS),
    "Arrow durations": pa.array(DURATIONS),
    "zoned dates": DURATIONS + pd.Timestamp("2020", tz="UTC"),
    "a second target": pd.DataFrame({"size": VALUES, "wait": DURATIONS}),
}
GAPPY_LABELS = {
    "None": np.where(GAP, None, np.where(VALUES > 0, "yes", "no")),
    "NA": pd.Series(VALUES > 0, dtype="boolean").mask(GAP),
    "masked": np.ma.array(VALUES > 0, mask=GAP),
    "categorical": pd.Series(VALUES > 0, dtype="category").mask(GAP),
}


@pytest.mark.parametrize("kind", GAPPY_VALUES)
@pytest.mark.parametrize("model", [quick_builtin(False), LaplaceRegressor()])
def test_a_missing_value_is_refused_by_its_row(model, kind):
    with pytest.raises(ValueError, match=r"y has a missing .* row 17,"):
        model.fit(X, GAPPY_VALUES[kind])


@pytest.mark.parametrize("kind", GAPPY_LABELS)
@pytest.mark.parametrize("model", [quick_builtin(True), LaplaceClassifier()])
def test_a_missing_label_is_refused_by_its_row(model, kind):
    with pytest.raises(ValueError, match=r"y has a missing .* row 17,"):
        model.fit(X, GAPPY_LABELS[kind])


def test_gaps_in_validation_targets_and_in_weights_are_refused():
    with pytest.raises(ValueError, match=r"y_val has a missing .* row 17,"):
        LaplaceRegressor().fit(X, VALUES, X_val=X, y_val=DURATIONS)
    with pytest.raises(ValueError, match=r"sample_weight .* masked"):
        LaplaceRegressor().fit(X, VALUES, np.ma.array(np.ones(100), mask=GAP))


def left_out(y, rows=None):
    rows = np.random.default_rng(1).normal(size=(len(y), 3)) if rows is None else rows
    return np.flatnonzero(tame_weights(rows, y.reshape(len(y), -1), np.ones(len(y))) == 0)


@pytest.mark.parametrize("mistake", [lambda value: 100 * value, lambda _: -999])
def test_one_wild_target_is_named_and_does_no_harm(mistake):
    rows, y = make_data("one_target", 2000)
    y += 10
    y[7] = mistake(y[7])
    with pytest.warns(UserWarning, match="in row 7,") as caught:
        model = RGPRRegressor().fit(rows[:1000], y[:1000])
    assert len(caught) == 1
    low, high = model.predict_interval(rows[1000:]).T
    assert r2_score(y[1000:], model.predict(rows[1000:])) > 0.9
    assert np.mean((low < y[1000:]) & (y[1000:] < high)) == pytest.approx(0.9, abs=0.04)


def test_a_net_alone_leaves_a_wild_target_out():
    with pytest.warns(UserWarning, match="in row 17,"):
        net = quick_builtin(False).fit(X, np.where(GAP, -999, VALUES))
    assert np.abs(net.predict(X)).max() < np.abs(VALUES).max() + 1


def test_a_wild_validation_target_does_not_set_the_noise():
    rows, y = make_data("one_target", 100, seed=1)
    model = LaplaceRegressor(frozen_net("one_target", X, VALUES))
    expected = clone(model).fit(X, VALUES, X_val=rows[~GAP], y_val=y[~GAP])
    with pytest.warns(UserWarning, match="y_val has -999 in row 17,"):
        model.fit(X, VALUES, X_val=rows, y_val=np.where(GAP, -999, y))
    assert_allclose(model.noise_, expected.noise_)


@pytest.mark.parametrize("wild", [[1e300], [-999] * 20, [500, -999, 1e6], [1e3, 1e5, 1e7, 1e9]])
def test_several_wild_targets_do_not_hide_each_other(wild):
    y = np.random.default_rng(0).normal(10, 2, size=(1000, 2))
    rows = 3 + 40 * np.arange(len(wild))
    y[rows, 1] = wild
    with pytest.warns(UserWarning, match="in row 3,"):
        assert_array_equal(left_out(y), rows)


def test_a_long_tail_does_not_excuse_a_value_on_the_other_side():
    y = np.random.default_rng(0).lognormal(size=1000)
    y[5] = -999
    with pytest.warns(UserWarning, match="-999 in row 5,"):
        assert_array_equal(left_out(y), [5])


def test_far_targets_that_a_column_explains_are_kept():
    rng = np.random.default_rng(0)
    kind = np.where(np.arange(1000) % 200, "flat", "castle")
    y = np.where(kind == "flat", 1, 100) * rng.normal(10, 1, size=1000)
    table = pd.DataFrame({"age": rng.random(1000), "name": [f"no. {i}" for i in range(1000)]})
    for cause in (kind, np.where(kind == "flat", np.nan, 1), np.log(y) + rng.normal(0, 0.2, 1000)):
        assert not len(left_out(y, table.assign(cause=cause)))
    with pytest.warns(UserWarning, match="rows 0, 200, 400, 600, 800"):
        left_out(y, table)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.lognormal(0, 2, n),
        lambda rng, n: rng.pareto(1.5, n),
        lambda rng, n: rng.standard_t(3, n),
        lambda rng, n: rng.lognormal(6, 1.5, n) * (rng.random(n) < 0.05),
        lambda rng, n: rng.negative_binomial(0.1, 0.02, n).astype(float),
        lambda rng, n: (rng.random(n) < 0.005).astype(float),
    ],
)
@pytest.mark.parametrize("n", [20, 200, 3000])
def test_long_tails_are_kept_in_99_of_100_samples(draw, n):
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        n_cut = sum(len(left_out(draw(rng, n))) > 0 for _ in range(300))
    assert len(caught) == n_cut <= 3


@pytest.mark.filterwarnings("ignore:y has .* is kept")
@pytest.mark.parametrize("share", [0.005, 0.02, 0.1])
@pytest.mark.parametrize("spread", [0, 0.2, 1])
def test_a_population_of_large_targets_is_kept(share, spread):
    rng = np.random.default_rng(0)
    y, n_large = rng.normal(1000, 100, 1000), int(1000 * share)
    y[:n_large] = 60_000 * rng.lognormal(0, spread, n_large)
    assert not len(left_out(y))
    y[500] = 1e11
    with pytest.warns(UserWarning, match="in row 500,"):
        assert_array_equal(left_out(y), [500])


@pytest.mark.parametrize("share", [0.1, 0.6])
@pytest.mark.parametrize("code", [-9999, -99, 99999])
def test_a_placeholder_is_left_out_at_any_share(share, code):
    rng = np.random.default_rng(0)
    unknown = rng.random(500) < share
    with pytest.warns(UserWarning, match=f"y has {code} "):
        found = left_out(np.where(unknown, code, rng.normal(10, 2, 500)))
    assert_array_equal(found, np.flatnonzero(unknown))


@pytest.mark.parametrize("prices", [[19, 29, 49, 99, 999], [5, 10, 15, 99], [512, 1024, 32768]])
def test_prices_and_sizes_that_look_like_placeholders_are_kept(prices):
    assert not len(left_out(np.random.default_rng(0).choice(prices, 500).astype(float)))


def test_two_large_claims_in_a_hundred_are_kept():
    assert not len(left_out(np.r_[58_000, 63_000, np.random.default_rng(0).normal(1000, 100, 98)]))


@pytest.mark.parametrize("factor", [100, 1000, 1.2e7])
def test_a_few_slips_are_left_out_and_many_are_named(factor):
    y = np.random.default_rng(0).normal(50, 8, 500)
    with pytest.warns(UserWarning, match="leaves out rows 0, 125, 250, 375. "):
        assert len(left_out(y * np.where(np.arange(500) % 125 == 0, factor, 1))) == 4
    with pytest.warns(UserWarning, match="is kept, since several are: rows 0, 70"):
        assert not len(left_out(y * np.where(np.arange(500) % 70 == 0, factor, 1)))


def test_placeholders_are_not_excused_by_sharing_a_year():
    y = np.where(np.arange(500) < 50, 9999, np.random.default_rng(0).normal(50, 8, 500))
    with pytest.warns(UserWarning, match="y has 9999"):
        assert len(left_out(y, np.arange(500.0)[:, None])) == 50


def test_a_lone_target_whose_column_is_as_far_out_is_kept():
    X = np.random.default_rng(0).uniform(1, 10, (300, 2))
    X[5, 0] = 2000
    assert not len(left_out(2 * X[:, 0] + X[:, 1], X))


@pytest.mark.parametrize(
    "make",
    [
        lambda net: LaplaceRegressor(net, drop_wild_targets=False),
        lambda net: RGPRRegressor(LaplaceRegressor(net, drop_wild_targets=False)),
        lambda net: RGPRRegressor(net.set_params(drop_wild_targets=False)),
        lambda net: DeepEnsembleRegressor(net, n_estimators=2, drop_wild_targets=False),
        lambda net: net.set_params(drop_wild_targets=False),
    ],
)
def test_the_rule_can_be_switched_off_at_any_level(make):
    y = np.where(GAP, 9999, VALUES)
    assert make(quick_builtin(False)).fit(X, y).predict(X).mean() == pytest.approx(y.mean())


def test_no_real_table_has_wild_targets(data_home):
    tables = [np.loadtxt(path)[:, -1] for path in sorted(data_home.glob("uci/*.txt"))]
    for folder in ("field", "more", "tables"):
        tables += [pd.read_csv(path)["target"] for path in sorted(data_home.glob(f"{folder}/*.gz"))]
    rng = np.random.default_rng(0)
    for y in (np.asarray(y, float) for y in tables if y.dtype.kind in "if"):
        assert not any(len(left_out(rng.permutation(y)[:n])) for n in (200, 3000, None))
