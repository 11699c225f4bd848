"""Find the columns whose slope beyond the training range no rows support."""

import numpy as np
from scipy.stats import rankdata

from sklaplace._data.tails import LEAST_TAIL

#: The standard errors of rank correlation that support a slope.
_LEAST_EVIDENCE = 3.0


def unsupported_slopes(inputs: np.ndarray, targets: np.ndarray, numeric: np.ndarray) -> list[int]:
    """Return the ``numeric`` columns that seldom leave one value, unless the targets follow them.

    Seldom is on under a tenth of the rows or, in a small table, on under half and under 15. The
    size of such a column's next value is anyone's guess, and so is its effect.
    """
    found, some = [], inputs[:: len(inputs) // 1000 + 1]
    rests = (some == np.median(some, axis=0)) | (some == 0)  # A gap is encoded as zero.
    for j in np.flatnonzero(numeric & (rests.mean(axis=0) > 0.5)):
        rows = np.flatnonzero(inputs[:, j])
        if not len(rows):  # Its weights are zero.
            continue
        away = rows[inputs[rows, j] != np.median(inputs[rows, j])]
        seldom = len(away) < max(len(inputs) / 10, min(LEAST_TAIL, len(inputs) / 2))
        if seldom and not _follow(targets[away], inputs[away, j]):
            found.append(int(j))
    return found


def _follow(targets: np.ndarray, values: np.ndarray) -> bool:
    """Tell whether some target, or the class, rises or falls with the values."""
    if len(values) < 2:
        return False
    ranks = rankdata(np.column_stack([values, targets]), axis=0) - (len(values) + 1) / 2
    x, y = ranks[:, 0], ranks[:, 1:]
    errors = np.linalg.norm(x) * np.linalg.norm(y, axis=0) / np.sqrt(len(values) - 1)
    return bool((abs(x @ y) > _LEAST_EVIDENCE * errors).any())
