"""Keep a column's wild cells, or its long tail, from setting its scale."""

from dataclasses import dataclass

import numpy as np

from sklaplace._data.tails import LEAST_TAIL, wide_gaps
from sklaplace._saving.tags import saved

#: Wild cells lie this many times as far out as any other, and are at most this share.
_LEAST_RATIO, _MOST_WILD = 10.0, 0.05
_MOST_WILD_VALUES, _MOST_TAIL, _CHANCE = 20, 100, 1e-4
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
        reach = np.nanmax(matrix, axis=0) - np.nanmin(matrix, axis=0)
        sample = matrix[:: len(matrix) // 2000 + 1]
        ordered, filled = np.sort(sample, axis=0), (~np.isnan(sample)).sum(axis=0)
        low, high = np.take_along_axis(ordered, np.outer([0.1, 0.9], filled).astype(int), axis=0)
        return ~(reach <= 4.5 * (high - low)) & np.isfinite(reach) & (reach > 0)


def wild_values(values: np.ndarray) -> np.ndarray:
    """Return the few values that lie beyond a gap that even a power-law tail would not leave."""
    values = values[~np.isnan(values)]
    distances, most = abs(values - np.median(values)), max(int(_MOST_WILD * len(values)), 1)
    size = int(np.clip(len(values) // 10, LEAST_TAIL, _MOST_TAIL))
    for gap in wide_gaps(distances, _LEAST_RATIO, most, size):
        wild = np.unique(values[distances > gap.middle])
        if gap.is_rarer_than(_CHANCE) and len(wild) <= _MOST_WILD_VALUES:
            return wild
    return np.empty(0)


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
