"""Notice whole numbers whose points for thousands a file's reader took for decimal points."""

import numpy as np

_MOST_ROWS, _LEAST_VALUES = 2000, 3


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
