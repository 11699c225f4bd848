"""Convert a column's values to numbers or to category keys, whatever their Python types."""

import datetime as dt
import enum
import math
import numbers
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from sklaplace._data.frames import Column

# The kinds of column. Fitted encoders store these strings, so they cannot change.
NUMBER = "numbers"
DATE = "dates without a time zone"
INSTANT = "dates with a time zone"
DURATION = "durations"
CLOCK = "times of day"
CATEGORY = "categories"
EMPTY = "no values"
DROPPED = "dropped"
TIMES = (DATE, INSTANT, DURATION, CLOCK)

# A value in canonical form: text, a number (an int if it is whole), or (kind, seconds).
Key = str | int | float | tuple[str, float]

DAY = 86_400
YEAR = 365.2425 * DAY

_EPOCH = dt.datetime(1970, 1, 1)
_PLAIN_NUMBERS = {float, int, bool, type(None), np.float64, np.float32, np.int64, np.bool_}


def read_quantities(column: Column) -> tuple[str, np.ndarray]:
    """Return the column's kind, and its values as float64 with NaN in the gaps.

    Times are in seconds. A column with text, or with values of several kinds, is a
    ``CATEGORY``, and its values here mean nothing.
    """
    values = column.values
    if values.dtype.kind in "mM":
        kind = DURATION if values.dtype.kind == "m" else DATE if column.zone is None else INSTANT
        values = _seconds(values)
    elif values.dtype.kind in "biuf" or (types := set(map(type, values))) <= _PLAIN_NUMBERS:
        kind, values = NUMBER, values.astype(np.float64)
    elif str in types:
        return CATEGORY, np.zeros(len(values))
    else:
        codes, keys = read_levels(column)
        kinds = {kind_of(key) for key in keys} or {EMPTY}
        if len(kinds) > 1 or CATEGORY in kinds:
            return CATEGORY, np.zeros(len(values))
        amounts = [key[1] if isinstance(key, tuple) else key for key in keys]
        kind, values = kinds.pop(), np.array([*amounts, np.nan], dtype=np.float64)[codes]
    if np.isinf(values).any():
        raise infinity_error(column.name)
    return EMPTY if np.isnan(values).all() else kind, values


def read_levels(column: Column) -> tuple[np.ndarray, list[Key]]:
    """Return each row's position among the distinct values (-1 in a gap), and those values."""
    if column.factors is not None:
        codes, keys = read_levels(Column(column.name, column.factors[1]))
        return codes[column.factors[0]], keys
    if column.values.dtype.kind in "mM":
        kind, seconds = read_quantities(column)
        amounts, codes = np.unique(seconds, return_inverse=True)
        times: list[Key] = [(kind, amount) for amount in amounts[~np.isnan(amounts)].tolist()]
        return np.where(np.isnan(seconds), -1, codes), times
    values = column.values.tolist()
    try:
        code_of = dict.fromkeys(values, -1)
    except TypeError:
        for value in values:
            _key(value, column.name)  # raises an error that names the column
        raise
    positions: dict[Key, int] = {}
    for value in code_of:
        key = value if type(value) is str else _key(value, column.name)
        if key is not None:
            code_of[value] = positions.setdefault(key, len(positions))
    return np.fromiter(map(code_of.__getitem__, values), np.intp, len(values)), list(positions)


def kind_of(key: Key) -> str:
    """Return the kind of a column that holds only values like this one."""
    return key[0] if isinstance(key, tuple) else CATEGORY if isinstance(key, str) else NUMBER


def describe(key: Key) -> str:
    """Return a value as a person would write it."""
    if not isinstance(key, tuple):
        return str(key)
    span = dt.timedelta(seconds=key[1])
    return (_EPOCH + span).isoformat() if key[0] in (DATE, INSTANT) else str(span)


def changed_kind(name: Any, held: str, key: Key) -> str:
    """Begin the message for a column that ``held`` one kind in fit, and now has another's value."""
    what = "text" if isinstance(key, str) else kind_of(key)
    return f"Column {name!r} held {held} in fit, but now holds {what}, such as {describe(key)!r}"


def infinity_error(name: Any) -> ValueError:
    """Return the error for a column that holds infinity."""
    return ValueError(
        f"Input X contains infinity in column {name!r}. Replace it with a finite number, "
        "or with NaN if the value is unknown."
    )


def _key(value: Any, name: Any) -> Key | None:
    """Return the canonical form of a value, or None if it marks a gap."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str | int) else value.name
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.datetime64 | np.timedelta64):  # the latter passes for an integer
        kind = DATE if isinstance(value, np.datetime64) else DURATION
        return None if np.isnat(value) else (kind, float(_seconds(np.asarray(value))))
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if isinstance(value, float | np.floating | Decimal | Fraction):
        number = float(value)
        if math.isinf(number):
            raise infinity_error(name)
        return None if math.isnan(number) else int(value) if number.is_integer() else number
    if value is None:
        return None
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA or value is pandas.NaT:
            return None
        if isinstance(value, pandas.Interval):  # as made by pandas.cut
            return str(value)
        if isinstance(value, pandas.Period):
            value = value.start_time
        if isinstance(value, pandas.Timedelta):
            return _key(value.to_timedelta64(), name)
    if isinstance(value, dt.date | dt.time | dt.timedelta):
        return time_key(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, numbers.Complex):
        raise ValueError(f"Complex data not supported, but column {name!r} holds {value!r}.")
    raise TypeError(
        f"Cannot encode column {name!r}: each value of the argument must be a string, a number, "
        f"a date, a time or a duration, not {type(value).__name__!r}."
    )


def time_key(value: dt.date | dt.time | dt.timedelta) -> tuple[str, float]:
    """Return the kind of a date, a time or a duration, and its seconds."""
    if isinstance(value, dt.timedelta):
        return DURATION, value.total_seconds()
    if isinstance(value, dt.time):
        return CLOCK, (dt.datetime.combine(_EPOCH, value, tzinfo=None) - _EPOCH).total_seconds()
    if not isinstance(value, dt.datetime):
        value = dt.datetime.combine(value, dt.time())
    if value.utcoffset() is None:
        return DATE, (value - _EPOCH).total_seconds()
    return INSTANT, (value - _EPOCH.replace(tzinfo=dt.UTC)).total_seconds()


def _seconds(values: np.ndarray) -> np.ndarray:
    """Return durations, or times since 1970, in seconds. The unit does not affect rounding."""
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    second = np.timedelta64(1, "s")
    whole = values.astype("timedelta64[s]")
    return whole / second + (values - whole) / second
