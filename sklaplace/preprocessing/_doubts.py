"""Signs that a column, though every cell of it can be read, does not mean what it was read as."""

import re

import numpy as np

from sklaplace.preprocessing._cells import Cells
from sklaplace.preprocessing._values import CLOCK, DATE, DAY, INSTANT, YEAR

_MOST_ROWS, _LEAST_VALUES = 2000, 3
_SHORT_DATE = re.compile(r"\s*(\d\d?)([-/. ])(\d\d?|[A-Za-z]{3})\2(\d\d)(?!\d)")


def doubt_about_times(cells: Cells, kind: str, seconds: np.ndarray) -> str | None:
    """Say what else a column of times may mean, given each key's ``seconds``."""
    texts = [str(key) for key in cells.keys]
    if kind == CLOCK:
        colons = np.array([text.count(":") for text in texts])
        if (colons == 2).any() and (long := (colons == 1) & (seconds > DAY)).any():
            return (
                f"{texts[long.argmax()]!r} is read as hours and minutes, but may be minutes and "
                "seconds. Write every cell with its hours, minutes and seconds."
            )
    short = list(filter(None, map(_SHORT_DATE.match, texts))) if kind in (DATE, INSTANT) else []
    if not short:
        return None
    first, last = ({int(found[i]) for found in short} for i in (1, 4))
    if max(last) <= 31 and min(last) > 0 and len(last) > 2 * len(first) and len(last) > 12:
        form = short[0][2].join(["%y", "%m" if short[0][3].isdigit() else "%b", "%d"])
        return (
            f"{short[0].string!r} is read with the year last, but seems to have it first. If so, "
            f"give its format, as in TabularEncoder(read_as={{{cells.name!r}: {form!r}}})."
        )
    if np.nanmin(seconds) < 10 * YEAR and np.nanmax(seconds) > 90 * YEAR:
        return "years up to 68 are read as 20xx, and the rest as 19xx. Write all four digits."
    return None


def misread_thousands(matrix: np.ndarray) -> dict[int, tuple[float, float]]:
    """Return the columns that mix values like 987 and 1.234, with an example of each.

    Nothing there reaches 1000 or has four decimals, no fraction lies below 1, and the whole numbers
    are mostly greater than the fractions.
    """
    sample = abs(matrix[:: len(matrix) // _MOST_ROWS + 1]).clip(max=1000)
    found = {}
    for j in np.flatnonzero(_could_be(sample[:20])):
        if not _could_be(sample[:, j]):
            continue
        values = np.unique(sample[:, j])
        whole, split = values[values % 1 == 0], values[values % 1 > 0]
        if min(len(whole), len(split)) < _LEAST_VALUES:
            continue
        three_decimals = split[np.round(1000 * split) % 10 > 0]
        if len(three_decimals) and np.median(whole) > np.quantile(split, 0.9):
            found[int(j)] = float(whole[-1]), float(three_decimals[0])
    return found


def _could_be(sizes: np.ndarray) -> np.ndarray:
    finer = abs(1000 * sizes - np.round(1000 * sizes)) > 1e-6
    return np.asarray(~(finer | (sizes >= 1000) | ((sizes > 0) & (sizes < 1))).any(axis=0))
