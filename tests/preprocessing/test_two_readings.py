"""Text that may be quantities or labels, and what a column's dtype declares."""

import datetime as dt
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import scale

from sklaplace.preprocessing import TabularEncoder

LABELS = {
    "ticked boxes": ["1", "2", "1,2"],
    "more boxes": [",".join(some) for k in (1, 2) for some in combinations("123456", k)],
    "grades": [f"{mark}{sign}" for mark in range(1, 6) for sign in ("", "-")],
    "signed grades": [f"{mark}{sign}" for mark in range(1, 6) for sign in ("", "-", "+")],
    "codes": [f"{number:03}X" for number in range(150)],
    "bare codes": [f"{number}X" for number in range(100, 250)],
    "postal codes": [f"{number:05}" for number in range(7000, 99_000, 1000)],
    "diagnoses": [*(f"{number}.1" for number in range(200, 290)), "V57", "E88"],
    "classes": ["1a", "2a", "3a", "4a"],
    "exponents": [f"{a}E{b}" for a in range(1, 8) for b in range(10, 14)],
    "seasons": [f"{year}-{(year + 1) % 100:02}" for year in range(1995, 2016)],
    "addresses": [f"192.168.100.{number}" for number in range(100, 140)],
}


def encoder():
    switches = dict.fromkeys(["parse_text", "calendar", "robust", "target_encoding"], True)
    return TabularEncoder(**switches).set_output(transform="pandas")


def frame(values):
    return pd.DataFrame({"c": values})


def sample(levels, effects, n_rows=900):
    rng = np.random.default_rng(0)
    level = rng.integers(len(levels), size=n_rows)
    return frame(np.array(levels)[level]), np.array(effects)[level] + rng.normal(0, 0.3, n_rows)


@pytest.mark.filterwarnings("ignore:Column 'c' looks like dates")
@pytest.mark.parametrize("kind", LABELS)
def test_labels_that_look_like_quantities_are_categories(kind):
    levels = LABELS[kind]
    X, y = sample(levels, np.cos(np.arange(len(levels)) ** 2 * 2.0) + np.arange(len(levels)) % 2)
    assert_allclose(encoder().fit_transform(X, y), encoder().fit_transform(X.astype("category"), y))


@pytest.mark.parametrize("form", ["{}kg", "{:04}", "{:03}X", "{}-", "{}e3"])
def test_quantities_that_look_like_labels_are_numbers(form):
    X, y = sample([form.format(i) for i in range(1, 400)], np.arange(399) / 100)
    expected = scale(X["c"].str.extract(r"(\d+)")[0].astype(float))
    assert_allclose(abs(encoder().fit_transform(X, y)["c"]), abs(expected))


def test_decimal_commas_are_no_lists_where_another_column_has_them():
    X, y = sample(["1", "1,5", "2", "2,5"], [0, 2, 0, 2])
    X["d"] = [f"{value:.2f}".replace(".", ",") for value in np.linspace(0, 9, len(X))]
    assert encoder().fit(X, y).readings_["c"].startswith("numbers")


def test_prices_stay_numbers_even_if_each_has_its_own_effect():
    X, y = sample([f"${i}.99" for i in range(60)], np.arange(60) % 2)
    assert encoder().fit(X, y).readings_["c"].startswith("numbers")


def test_numbers_among_much_stray_text_are_kept_if_they_predict():
    rng = np.random.default_rng(0)
    values, stray = rng.uniform(0, 99, 400).round(2), rng.random(400) < 0.3
    X = frame(np.where(stray, "on request", values.astype(str)))
    with pytest.warns(UserWarning, match="is read as numbers, and so 'on request' as gaps"):
        encoded = encoder().fit_transform(X, values)
    assert_allclose(encoded["c"][~stray], scale(values[~stray]))


def test_a_limit_is_its_number_with_a_mark():
    values = np.random.default_rng(0).uniform(0, 2, 200).round(2).clip(0.35, 1.8)
    text = np.select([values == 0.35, values == 1.8], ["<0.35", "> 1.8"], values.astype(str))
    fitted = encoder().fit(frame(text))
    assert_allclose(fitted.transform(frame(text))["c"], scale(values))
    new = fitted.transform(frame(["≤0.35", "0.35", "1.8+", None]))
    assert new["c:limit"].tolist() == [-1, 0, 1, 0]


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        (["2h 50m", "19h", "45m", "1h30m", "1d 2h"], [17 / 6, 19, 0.75, 1.5, 26]),
        (["1 hr 30 mins", "2 hours, 15 minutes", "90 sec"], [1.5, 2.25, 0.025]),
        (["6m", "1y", "1y 6m"], [4320, 8760, 13_080]),
        (["45 min", "2 h", "1.5 h"], [0.75, 2, 1.5]),
        (["< 1 year", "2 years", "10+ years"], [8760, 17520, 87600]),
    ],
)
def test_durations_in_words_are_durations(text, hours):
    fitted = encoder().fit(frame(text))
    assert_allclose(fitted.transform(frame(text))["c"], scale(hours))
    assert_allclose(fitted.transform(frame(pd.to_timedelta(hours, "h")))["c"], scale(hours))


def test_metres_are_no_minutes():
    assert encoder().fit(frame(["5 m", "20 m"])).readings_ == {"c": "numbers from text, in m"}


LEVELS = [f"{letter}!" for letter in "qwertyuiopasdfghjklzxcvbn"]
ORDERED = {
    "pandas": lambda X: X.astype(pd.CategoricalDtype(LEVELS, ordered=True)),
    "Arrow": lambda X: pa.table(ORDERED["pandas"](X)),
    "polars": lambda X: pl.DataFrame({"c": pl.Series(X["c"].tolist(), dtype=pl.Enum(LEVELS))}),
}


@pytest.mark.parametrize("library", ORDERED)
def test_an_ordered_dtype_gives_its_ranks(library):
    X, y = sample(LEVELS, np.arange(25) / 8, 150)
    fitted = encoder().fit(ORDERED[library](X), y)
    assert fitted.readings_ == {"c": "ordered categories"}
    encoded = fitted.transform(X)
    assert encoded.columns[:-2].tolist() == ["c:rank"]
    assert_allclose(encoded["c:rank"], scale(X["c"].map(LEVELS.index)))
    assert fitted.transform(frame(["new"]))["n_unseen_values"].item() == 1


def test_an_order_that_says_nothing_leaves_each_level_its_output():
    X, y = sample(LEVELS, np.arange(25) % 2)
    assert encoder().fit_transform(ORDERED["pandas"](X), y).columns.str.contains("=").sum() == 25


SYDNEY = pd.date_range("2020-01-01", periods=900, freq="17h", tz="Australia/Sydney")
ZONED = {
    "pandas": lambda dates: frame(dates),
    "dateutil": lambda dates: frame(dates.tz_convert("dateutil/Australia/Sydney")),
    "polars": lambda dates: pl.from_pandas(frame(dates)),
    "objects": lambda dates: frame(dates).astype(object),
    "text": lambda dates: frame(dates.astype(str)),
}


@pytest.mark.parametrize("form", ZONED)
def test_the_calendar_is_that_of_the_columns_own_zone(form):
    fitted = encoder().fit(ZONED[form](SYDNEY[:700]))
    for rows in (ZONED[form](SYDNEY), frame(SYDNEY.tz_convert("UTC"))):
        parts = fitted.transform(rows)
        assert_allclose(parts["c:weekday"] * 2 + 3, SYDNEY.day_of_week)
        assert_allclose(parts["c:time_of_day"] * 7 + 12, SYDNEY.hour, atol=1e-9)


def test_a_fixed_offset_is_a_zone_too():
    dates = SYDNEY.tz_convert(dt.timezone(dt.timedelta(hours=-5)))
    parts = encoder().fit_transform(frame(dates))
    assert_allclose(parts["c:time_of_day"] * 7 + 12, dates.hour, atol=1e-9)
