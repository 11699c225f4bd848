"""The time zone of a column of instants, in which its calendar is read."""

import datetime as dt
from collections import Counter
from contextlib import suppress
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from sklaplace._data.frames import Column
from sklaplace.preprocessing._cells import tidy
from sklaplace.preprocessing._date_text import utc_offset
from sklaplace.preprocessing._values import DAY, YEAR

#: A zone's name, or a fixed number of seconds east of Greenwich.
Zone = str | float

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_MOST_COMPARED = 200


def find_zone(column: Column, seconds: np.ndarray) -> Zone:
    """Return the zone that a column declares, or else one that has its cells' offsets from UTC."""
    rows = np.flatnonzero(~np.isnan(seconds))
    if (declared := column.zone or getattr(column.values[rows[0]], "tzinfo", None)) is not None:
        with suppress(KeyError, ValueError, OSError):
            return ZoneInfo(str(declared)).key
    rows = rows[seconds[rows].argsort()][:: len(rows) // _MOST_COMPARED + 1]
    cells = column.values[rows] if column.zone is None else [column.zone] * len(rows)
    seen = [(at, _offset(cell, at)) for cell, at in zip(cells, seconds[rows], strict=True)]
    counts = Counter(offset for _, offset in seen)
    for name in (
        sorted(available_timezones(), reverse=True) if len(counts) == 2 else ()
    ):  # Summer time.
        if all(_offset(ZoneInfo(name), at) == offset for at, offset in seen):
            return name
    return counts.most_common(1)[0][0]


def local_time(seconds: np.ndarray, zone: Zone) -> np.ndarray:
    """Return what the zone's clocks show at these instants."""
    if not isinstance(zone, str):
        return seconds + zone
    info, known = ZoneInfo(zone), np.nan_to_num(seconds)
    days, day = np.unique(known // DAY * DAY, return_inverse=True)
    start, end = np.array([[_offset(info, at), _offset(info, at + DAY)] for at in days]).T
    offsets, changing = start[day], (start != end)[day]
    offsets[changing] = [_offset(info, at) for at in known[changing]]
    return seconds + offsets


def _offset(source: object, at: float) -> float:
    """Return the seconds east of Greenwich of a zone at an instant, of a date, or of text."""
    if isinstance(source, dt.tzinfo):
        since = dt.timedelta(seconds=min(max(at, -1900 * YEAR), 8000 * YEAR))
        source = (_EPOCH + since).astimezone(source)
    if isinstance(source, dt.datetime):
        return (source.utcoffset() or dt.timedelta()).total_seconds()
    return utc_offset(tidy(str(source)).lower())
