"""Keep a column's wild cells, or its long tail, from setting its scale."""

from dataclasses import dataclass

import numpy as np

from sklaplace._data.tails import LEAST_TAIL, PLACEHOLDERS, Evidence, far_values, placeholders
from sklaplace._saving.tags import saved
from sklaplace.preprocessing._values import DAY

_EVIDENCE = Evidence(ratio=10.0, chance=1e-4, chance_if_few=1e-4)
#: The days that programs write where they have no date, since 1970.
_NO_DATES = np.array(
    [
        *("0001-01-01", "1753-01-01", "1800-01-01", "1899-12-30", "1899-12-31", "1900-01-01"),
        *("1970-01-01", "2099-12-31", "2999-12-31", "9999-01-01", "9999-12-31"),
    ],
    "datetime64[D]",
).astype(float)
#: A tail is long if the root mean square distance from the median is this many median distances.
_LONG = 5.0
#: The compressed scale turns linear this many times as far out as the training values reach.
_REACH = 4.0


@saved("encoder.compression")
@dataclass(frozen=True)
class Compression:
    """arcsinh((x − ``median``) / ``unit``) from ``low`` to ``high``, and its tangent beyond.

    So a row that is very far away stays so in proportion, as RGPR's guarantees need.
    """

    median: float
    unit: float
    low: float
    high: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            u = (values - self.median) / self.unit
        inside = u.clip(self.low, self.high)
        return np.arcsinh(inside) + (u - inside) / np.hypot(1, inside)


def far_reaching(matrix: np.ndarray) -> np.ndarray:
    """Tell quickly which columns, all with some values, may have wild cells or a long tail."""
    with np.errstate(over="ignore", invalid="ignore"):
        ends = np.array([np.nanmin(matrix, axis=0), np.nanmax(matrix, axis=0)])
        reach, named = ends[1] - ends[0], np.isin(ends, PLACEHOLDERS).any(axis=0)
        sample = matrix[:: len(matrix) // 2000 + 1]
        ordered, filled = np.sort(sample, axis=0), (~np.isnan(sample)).sum(axis=0)
        low, high = np.take_along_axis(ordered, np.outer([0.1, 0.9], filled).astype(int), axis=0)
        return (named | ~(reach <= 4.5 * (high - low))) & np.isfinite(reach) & (reach > 0)


def wild_values(values: np.ndarray, targets: np.ndarray | None, *, dates: bool) -> np.ndarray:
    """Return the placeholders and the lone absurd values, but for those that the targets follow.

    They do if those rows' targets lie beyond all the others'. A negative placeholder is always one.
    """
    filled = ~np.isnan(values)
    values = values[filled]
    wild = placeholders(values // DAY, _NO_DATES) if dates else placeholders(values)
    certain = values[wild & (dates | (values < 0))]
    wild[~wild] = far_values(values[~wild], _EVIDENCE)[0]
    found = np.unique(values[wild])
    if targets is None or not len(found):
        return found
    targets = targets[filled]
    low, high = targets[~wild].min(axis=0), targets[~wild].max(axis=0)
    usual = np.array([np.median(targets[values == value], axis=0) for value in found])
    return found[np.isin(found, certain) | ((low <= usual) & (usual <= high)).all(axis=1)]


def compression_for(values: np.ndarray, targets: np.ndarray | None) -> Compression | None:
    """Return the scale for a long-tailed column, unless ``targets`` follow the tail as it is."""
    filled = ~np.isnan(values)
    values = values[filled]
    median = float(np.median(values))
    distances = abs(values - median)
    if np.count_nonzero(distances) < LEAST_TAIL:
        return None
    unit = float(np.median(distances[distances > 0]))
    u = ((values - median) / unit).clip(-1e100, 1e100)
    if np.sqrt(np.mean(u**2)) < _LONG or abs(u).max() < 5 * u.std():
        return None
    if targets is not None:
        plain, compressed = (_explained(x, targets[filled]) for x in (u, np.arcsinh(u)))
        if plain > compressed + 0.02:
            return None
    return Compression(median, unit, _REACH * min(u.min(), -1), _REACH * max(u.max(), 1))


def _explained(x: np.ndarray, targets: np.ndarray) -> float:
    """Return the greatest share of a standardised target's variance that a line in x explains."""
    return float(np.square((x - x.mean()) @ targets / (len(x) * x.std())).max())
