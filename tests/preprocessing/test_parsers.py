"""The parsers of single cells, against Python's own formatting."""

import datetime as dt
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sklaplace.preprocessing._cells import parse
from sklaplace.preprocessing._values import CATEGORY, CLOCK, DATE, DURATION, EMPTY, INSTANT, NUMBER

EPOCH = dt.datetime(1970, 1, 1)
MOMENTS = st.datetimes(dt.datetime(1800, 1, 1), dt.datetime(2200, 1, 1)).map(
    lambda moment: moment.replace(second=0, microsecond=0)
)


def seconds(*fields):
    return (dt.datetime(*fields) - EPOCH).total_seconds()


@pytest.mark.parametrize(
    ("text", "unit", "value"),
    [
        ("1,234.5", "", 1234.5),
        ("1.234,5", "", 1234.5),
        ("1\u202f234,5", "", 1234.5),
        ("1'234.50", "", 1234.5),
        ("12,34,567.0", "", 1234567),
        ("$1234.50", "$", 1234.5),
        ("-$12.50", "$", -12.5),
        ("$-12.50", "$", -12.5),
        ("($12.50)", "$", -12.5),
        ("12.50-", "", -12.5),
        ("Fr. 100.-", "fr.", 100),
        ("100,- €", "€", 100),
        ("$100 MXN", "mxn", 100),
        ("\u221212.5", "", -12.5),
        ("12,50\xa0€", "€", 12.5),
        ("EUR 12", "eur", 12),
        ("12 %", "%", 12),
        ("3.5 km/h", "km/h", 3.5),
        ("1,5E+03", "", 1500),
        (".5", "", 0.5),
        (' "1234" ', "", 1234),
        ('="1234"', "", 1234),
        ("１２", "", 12),
    ],
)
def test_a_number_has_one_value(text, unit, value):
    cell = parse(text)
    assert (cell.kind, cell.unit) == (NUMBER, unit)
    assert {v for v in (cell.usual, cell.other) if not math.isnan(v)} == {value}


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("2020-03-14", DATE, seconds(2020, 3, 14)),
        ("2020/3/4", DATE, seconds(2020, 3, 4)),
        ("14.03.20", DATE, seconds(2020, 3, 14)),
        ("3/14/99 12:05 AM", DATE, seconds(1999, 3, 14, 0, 5)),
        ("Saturday, March 14th, 2020", DATE, seconds(2020, 3, 14)),
        ("14-Mar-20", DATE, seconds(2020, 3, 14)),
        ("14. März 2020", DATE, seconds(2020, 3, 14)),
        ("14 de marzo de 2020", DATE, seconds(2020, 3, 14)),
        ("2020年3月14日", DATE, seconds(2020, 3, 14)),
        ("Mar 2020", DATE, seconds(2020, 3, 1)),
        ("2020-03-14T10:00:00Z", INSTANT, seconds(2020, 3, 14, 10)),
        ("14/03/2020 10:00 -05:30", INSTANT, seconds(2020, 3, 14, 15, 30)),
        ("1:30 pm", CLOCK, 13.5 * 3600),
        ("-1 days +23:00:00", DURATION, -3600),
    ],
)
def test_a_time_has_one_value(text, kind, value):
    cell = parse(text)
    assert cell.kind == kind
    assert {v for v in (cell.usual, cell.other) if not math.isnan(v)} == {value}


def test_ambiguous_cells_have_both_values():
    assert parse("1,234")[2:4] == (1234, 1.234)
    assert parse("03/04/2020")[2:4] == (seconds(2020, 3, 4), seconds(2020, 4, 3))


@pytest.mark.parametrize("text", ["10-20", "1,23,4", "--5", "A12", "1e999", "inf", "5 or 6", "<"])
def test_other_text_is_no_number(text):
    assert parse(text).kind == CATEGORY


@settings(max_examples=200)
@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from([",.", ".,", " ,", "'.", "\xa0,"]),
    st.sampled_from(["{}", "${}", "{} €", " {} ", "{}%", "{} kg"]),
)
def test_a_written_number_is_read_back(cents, marks, form):
    cell = parse(form.format(f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))))
    assert (cell.other if marks[1] == "," else cell.usual) == cents / 100


@settings(max_examples=200)
@given(
    MOMENTS,
    st.sampled_from(["%Y-%m-%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d %b %Y", "%a, %B %d, %Y"]),
    st.sampled_from([" %H:%M", " %H:%M:%S", " %I:%M %p"]),
)
def test_a_written_date_is_read_back(moment, date, clock):
    cell = parse(moment.strftime(date + clock))
    assert (cell.other if date[1] == "d" else cell.usual) == (moment - EPOCH).total_seconds()


PIECES = [*"0123456789-+.,:/ '()$%eTZ٣²", "00", "2020", "99999", "mar", "pm", " days ", "年", "utc"]


@pytest.mark.thorough
@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text())
def test_any_text_is_read_without_an_error_or_an_infinity(text):
    cell = parse(text)
    assert not math.isinf(cell.usual)
    assert not math.isinf(cell.other)
    if cell.kind in (CATEGORY, EMPTY):
        assert math.isnan(cell.usual)
        assert math.isnan(cell.other)
