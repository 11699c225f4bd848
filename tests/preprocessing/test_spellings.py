"""Columns of text that stand for numbers, dates or the same categories."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import scale

from sklaplace.preprocessing import TabularEncoder

PRICES = np.random.default_rng(0).uniform(5, 5000, 60).round(2)
DAYS = pd.date_range("2020-01-01", periods=60, freq="11D")


def frame(values):
    return pd.DataFrame({"c": list(values)})


def fitted(values, y=None, **options):
    return TabularEncoder(parse_text=True, **options).fit(frame(values), y)


def first(encoder, values):
    return encoder.transform(frame(values))[:, 0]


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_prices_as_text_are_standardised_prices(library):
    X = library({"c": [f"${price:,.2f}" for price in PRICES]})
    encoder = TabularEncoder(parse_text=True).fit(X)
    assert_allclose(encoder.transform(X)[:, 0], scale(PRICES))
    assert encoder.readings_ == {"c": "numbers from text, decimal point, in $"}


def test_the_default_encoder_leaves_text_as_categories():
    assert TabularEncoder().fit(frame(["1", "2"])).readings_ == {"c": "categories"}


@pytest.mark.parametrize("mark", ["?", "", " ", "n/a", "-", "#DIV/0!", "NULL"])
def test_a_mark_for_a_gap_is_a_gap(mark):
    text, clean = [*map(str, range(1, 26)), mark], [*range(1, 26), None]
    assert_array_equal(fitted(text).transform(frame(text)), fitted(clean).transform(frame(clean)))


@pytest.mark.parametrize(
    ("true", "text"),
    [(PRICES, [f"{p}".replace(".", ",") for p in PRICES]), (DAYS, DAYS.strftime("%d/%m/%Y"))],
)
def test_text_on_one_side_of_fit_equals_true_values_on_the_other(true, text):
    expected = first(fitted(true), true)
    assert_allclose(first(fitted(true), text), expected)
    assert_allclose(first(fitted(text), true), expected)


def test_the_convention_of_fit_holds_for_a_cell_that_is_ambiguous_alone():
    dates, numbers = fitted(DAYS.strftime("%d/%m/%Y")), fitted(["1.000,5", "2.000,25"])
    assert first(dates, ["03/04/2020"]) == first(dates, [pd.Timestamp("2020-04-03")])
    assert first(numbers, ["1.234"]) == first(numbers, [1234])
    with pytest.raises(ValueError, match=r"'c' held dates.*day first.*'04/23/2020'"):
        first(dates, ["04/23/2020"])


@pytest.mark.parametrize(
    ("text", "taken", "other"),
    [
        (["1,234", "2,500", "9,001"], "decimal point", "decimal comma"),
        (["03/04/2020", "05/06/2021", "01/02/2020"], "month first", "day first"),
        (["03.04.2020", "05.06.2021", "01.02.2020"], "day first", "month first"),
        (["01/02/2020", "01/03/2020", "01/04/2020"], "day first", "month first"),
    ],
)
def test_an_ambiguous_column_is_named_with_the_choice_and_can_be_settled(text, taken, other):
    with pytest.warns(UserWarning, match=f"'c' is ambiguous.*read with .* {taken}.*'{other}'"):
        fitted(text)
    assert other in fitted(text, read_as={"c": other}).readings_["c"]


def test_thousands_that_read_csv_took_for_decimals_are_named():
    areas = np.random.default_rng(0).integers(300, 4000, 60)
    text = "c\n" + "\n".join(f"{area:,}".replace(",", ".") for area in areas)
    misread = pd.read_csv(io.StringIO(text))["c"]
    with pytest.warns(UserWarning, match=r"'c' mixes whole numbers.*thousands='\.'"):
        fitted(misread)
    assert_allclose(first(fitted(misread, read_as={"c": "number"}), misread), scale(misread))


def test_an_ambiguous_date_after_true_dates_is_refused():
    with pytest.raises(ValueError, match="'c' is ambiguous"):
        first(fitted(DAYS), ["03/04/2020"])


@pytest.mark.parametrize(
    ("train", "new"),
    [
        (["12%", "30%"], [0.12]),
        ([0.12, 0.3], ["12%"]),
        (["70%", "160%"], [1.2]),
        ([0.7, 1.6], ["120%"]),
    ],
)
def test_percentages_are_not_mixed_with_fractions(train, new):
    with pytest.raises(ValueError, match=r"'c' is written with '%'"):
        first(fitted(train), new)


def test_another_unit_is_refused():
    with pytest.raises(ValueError, match=r"in kg.*'5 lb'"):
        first(fitted(["1 kg", "2 kg"]), ["5 lb"])


def test_a_few_stray_cells_are_named_and_read_as_gaps():
    with pytest.warns(UserWarning, match="'c' is read as numbers, and so 'ask Ann' as gaps"):
        encoder = fitted([*map(str, PRICES), "ask Ann"])
    assert_allclose(first(encoder, [*PRICES, "ask Ann"]), [*scale(PRICES), 0])


def test_mixed_units_stay_categories_with_a_warning():
    with pytest.warns(UserWarning, match="'c' looks like numbers, but has other text, units"):
        assert fitted(f"{i} {'kg' if i % 3 else 'lb'}" for i in range(60)).readings_ == {
            "c": "categories"
        }


def test_codes_with_leading_zeros_stay_categories_even_if_later_read_as_numbers():
    encoder = fitted(["01234", "90210", "00501"])
    assert encoder.readings_ == {"c": "categories"}
    assert_array_equal(encoder.transform(frame([1234])), encoder.transform(frame(["01234"])))


def test_one_padded_cell_makes_no_codes_but_phone_numbers_are_codes():
    assert_allclose(first(fitted(["00", *map(str, range(1, 99))]), [0, 98]), scale(range(99))[::98])
    assert fitted(["+14155550123", "+491511234567"]).readings_ == {"c": "categories"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DAYS.strftime("%y-%m-%d"), "year last.*'%y-%m-%d'"),
        ([f"13/05/{year % 100:02}" for year in range(1940, 2005)], "Write all four digits"),
        (["59:59", "1:00:00"], "may be minutes and seconds"),
    ],
)
def test_times_that_seem_to_mean_something_else_are_named(text, message):
    with pytest.warns(UserWarning, match=f"'c' is ambiguous: .*{message}"):
        fitted(text)


def test_durations_may_be_written_as_on_a_clock():
    true, text = pd.to_timedelta([1, 2.5], unit="h"), ["1:00:00", "2:30:00"]
    assert_allclose([first(fitted(true), text), first(fitted(text), true)], [[-1, 1]] * 2)


def test_a_categorical_dtype_is_never_parsed():
    X = frame(["1", "2", "3"]).astype("category")
    assert TabularEncoder(parse_text=True).fit(X).readings_ == {"c": "categories"}


def test_stray_case_and_spaces_are_the_same_category():
    encoded = fitted(["red", "blue", "Red "]).transform(frame(["RED", " red", "red\xa0", "Blue"]))
    assert_array_equal(encoded, [[0, 1, 0, 0]] * 3 + [[1, 0, 0, 0]])


def test_spellings_stay_apart_only_if_their_targets_differ():
    rng = np.random.default_rng(0)
    genotypes, noise = rng.choice(["AA", "Aa", "aa"], 90), rng.normal(size=90)
    for y, n_categories in [(noise, 1), (noise + 3 * (genotypes == "aa"), 3)]:
        assert len(fitted(genotypes, y).get_feature_names_out()) == n_categories + 2


def test_any_reading_can_be_overridden():
    X = pd.DataFrame({"zip": [10, 20], "day": [200131, 200229], "code": ["01", "03"], "x": [1, 2]})
    read_as = {"zip": "category", "day": "%y%m%d", "code": "number", 3: "drop"}
    encoder = TabularEncoder(read_as=read_as).fit(X)
    new = X[:1].assign(day=200329, code="04", x="anything")
    assert_allclose(encoder.transform(new), [[3, 2, 1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read_as": {"d": "date"}}, "read_as holds 'd'"),
        ({"read_as": {"c": "float"}}, "read_as takes"),
        ({"read_as": {"c": "number"}}, "'c' cannot be read as 'number'"),
        ({"read_as": ["c"]}, "must be a dict"),
        ({"robust": "yes"}, "robust must be True, False or None"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(["a", "b"], **options)


def test_the_calendar_matches_pandas():
    dates = pd.date_range("1965-01-01", periods=999, freq="97h")
    encoder = TabularEncoder(calendar=True).set_output(transform="pandas")
    parts = encoder.fit_transform(frame(dates))
    assert_allclose(parts["c:weekday"] * 2 + 3, dates.day_of_week)
    assert_allclose(parts["c:time_of_day"] * 7 + 12, dates.hour, atol=1e-9)
    assert_allclose(parts["c:day_of_month"] * 9 + 16, dates.day)
    assert_allclose(
        parts["c:season_cos"], 2**0.5 * np.cos(2 * np.pi * dates.day_of_year / 365.25), atol=0.05
    )


def test_parts_of_the_calendar_that_never_recur_or_vary_are_left_out():
    names = fitted(pd.date_range("2020-01-01", periods=30), calendar=True).get_feature_names_out()
    assert names[:-2].tolist() == ["c", "c:weekday"]
