"""The default estimators on tables as ``read_csv`` leaves them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, roc_auc_score

from sklaplace import LaplaceRegressor, NoveltyDetector, RGPRClassifier, RGPRRegressor
from sklaplace.nets import TabularNetRegressor
from sklaplace.preprocessing import TabularEncoder

NUMBERS = [
    "{:,.2f}".format,
    "${:.2f}".format,
    lambda value: f"{value:,.2f} €".translate(str.maketrans(",.", ".,")),
    lambda value: f" {value} ".replace(".", ","),
]
DATES = ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d %b %Y, %H:%M"]
WORDS = [str.upper, str.title, " {}".format, "{}\xa0".format]


def sales(n_rows=500):
    rng = np.random.default_rng(0)
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(9000, size=n_rows), "h")
    price, hue = rng.uniform(5, 5000, n_rows).round(2), rng.choice(["red", "sea blue"], n_rows)
    y = price / 2000 + 2 * (when.day_of_week > 4) + (hue == "red") + 0.1 * rng.normal(size=n_rows)
    return pd.DataFrame({"price": price, "when": when, "hue": hue}), np.asarray(y)


def respelt(X, number, date, word):
    return X.assign(
        price=X["price"].map(number), when=X["when"].dt.strftime(date), hue=X["hue"].map(word)
    )


@pytest.fixture(scope="module")
def clean_model():
    X, y = sales()
    return RGPRRegressor().fit(X[:300], y[:300])


def test_a_weekly_pattern_is_found(clean_model):
    X, y = sales()
    assert clean_model.score(X[300:], y[300:]) > 0.95
    assert clean_model.readings_["when"].endswith("with the calendar")


@given(st.sampled_from(NUMBERS), st.sampled_from(DATES), st.sampled_from(WORDS))
def test_a_respelling_never_changes_a_prediction(clean_model, number, date, word):
    X = sales()[0][300:]
    found = clean_model.predict(respelt(X, number, date, word), return_std=True)
    assert_array_equal(found, clean_model.predict(X, return_std=True))


@pytest.mark.thorough
@pytest.mark.parametrize("spelling", list(zip(NUMBERS, DATES, WORDS, strict=True))[1:3])
def test_a_respelt_table_with_identifiers_gives_the_clean_model(clean_model, spelling):
    X, y = sales()
    raw = respelt(X, *spelling).assign(id=[f"A-{row}" for row in X.index])
    found = RGPRRegressor().fit(raw[:300], y[:300]).predict(raw[300:], return_std=True)
    assert_allclose(found, clean_model.predict(X[300:], return_std=True), rtol=1e-9)


def test_the_detector_reads_prices():
    X = respelt(sales()[0], NUMBERS[1], DATES[0], str)
    rows = X[:2].assign(price=["$99,000,000.00", "$2,000.00"])
    detector = NoveltyDetector().fit(X)
    assert detector.predict(rows).tolist() == [-1, 1]
    assert detector.readings_["price"].startswith("numbers from text")


@pytest.mark.thorough
def test_many_shops_come_near_ridge_and_a_new_one_is_covered():
    rng = np.random.default_rng(0)
    shop = np.tile(np.arange(150), 11)
    X = pd.DataFrame({"shop": [f"s{i}" for i in shop], "x": rng.normal(size=len(shop))})
    y = rng.normal(size=150)[shop] + 0.3 * X["x"] + 0.2 * rng.normal(size=len(shop))
    model, one_hot = RGPRRegressor().fit(X[:1200], y[:1200]), pd.get_dummies(X)
    ridge = RidgeCV().fit(one_hot[:1200], y[:1200]).score(one_hot[1200:], y[1200:])
    assert model.score(X[1200:], y[1200:]) > ridge - 0.02
    for rows in (X[1200:], X[1200:].assign(shop="new")):
        assert 0.82 < y[1200:].between(*model.predict_interval(rows).T).mean() < 0.98


def test_messages_decide_the_label():
    rng = np.random.default_rng(0)
    y, words = rng.integers(2, size=400), [["great", "thanks"], ["broken", "refund"]]
    X = [
        [" ".join([*map("w{}".format, rng.integers(300, size=6)), rng.choice(words[k])])] for k in y
    ]
    chances = RGPRClassifier().fit(X[:300], y[:300]).predict_proba(X[300:])[:, 1]
    assert roc_auc_score(y[300:], chances) > 0.99


def test_new_surnames_and_first_gaps_leave_a_rare_class_rare():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(2000, 3)), columns=["risk", "b", "c"])
    y = rng.logistic(size=2000) < 1.5 * X["risk"] - 3.6
    X["surname"] = [f"N{number}" for number in rng.zipf(1.2, 2000)]
    model, new = RGPRClassifier().fit(X[:1000], y[:1000]), X[1000:]
    ours, plain = (log_loss(y[1000:], each.predict_proba(new)) for each in (model, model.net_))
    assert ours < plain + 0.01
    for column in X:
        assert model.predict_proba(new.assign(**{column: None}))[:, 1].mean() < 1.5 * y.mean()


def test_a_first_gap_adds_the_variance_that_its_column_explained():
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(600, 3)), np.array([2, 1, 0])
    model = RGPRRegressor().fit(X, X @ slopes + 0.5 * rng.normal(size=600))
    std = model.predict(np.where(np.eye(3), np.nan, 0), return_std=True)[1]
    assert_allclose(std, np.hypot(slopes, 0.5), rtol=0.2)


@pytest.mark.thorough
def test_a_wild_cell_costs_neither_its_column_nor_the_detector():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.uniform(18, 90, 500), "x": rng.normal(size=500)})
    y = X["age"] / 10 + 0.3 * rng.normal(size=500)
    X.loc[251, "age"] = 1e12
    model, detector = RGPRRegressor(), NoveltyDetector()
    for estimator, target in [(model, y[:400]), (detector, None), (clone(detector), y[:400])]:
        with pytest.warns(UserWarning, match=r"'age' has 1e\+12 in row 251,"):
            estimator.fit(X[:400], target)
    assert model.score(X[400:], y[400:]) > 0.96
    assert (detector.predict(X[400:].assign(age=5000)) == -1).all()


def test_long_tailed_columns_leave_ordinary_rows_near_and_far_ones_cubic():
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 2, (5500, 3))
    y = 5 + 0.6 * np.log(X[:, 0]) + 0.5 * rng.normal(size=5500)
    model = RGPRRegressor().fit(X[:500], y[:500])
    assert model.predict(X[500:], return_std=True)[1].max() < 2
    far = model.predict(X[:1] * np.c_[[1e13, 1e14]], return_std=True)[1]
    assert_allclose((far[1] / far[0]) ** 2, 1000, rtol=0.02)


def test_a_reading_is_steered_through_the_nets_encoder():
    X, y = sales(60)
    model = LaplaceRegressor(TabularNetRegressor(max_epochs=2, encoder=TabularEncoder()))
    assert "calendar" in clone(model).fit(X, y).readings_["when"]
    model.set_params(estimator__encoder__calendar=False, estimator__encoder__read_as={0: "drop"})
    assert list(model.fit(X, y).readings_.values())[:2] == ["dropped", "dates without a time zone"]


def test_a_vast_sparse_table_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"5,000 × 50,000 needs about 12.0 GB.*TruncatedSVD"):
        RGPRRegressor().fit(sparse.eye(5000, 50_000, format="csr"), np.arange(5000.0))


@pytest.mark.thorough
def test_the_detector_names_a_bad_target_by_the_callers_row():
    X, y = sales()
    detector = NoveltyDetector(TabularNetRegressor(max_epochs=2))
    with pytest.warns(UserWarning, match="y has -999 in row 253,"):
        detector.fit(X, np.where(X.index == 253, -999, y))
    with pytest.raises(ValueError, match="in row 253,"):
        detector.fit(X, np.where(X.index == 253, np.nan, y))
