"""Weights that count rows, such as a contingency table's, as the rows that they stand for.

Held out whole, a cell's "yes" would leave only its "no" to learn from. So a network trains on the
expanded table, whose folds each take a part of every count.
"""

from typing import Any

import numpy as np

from sklaplace._data.duplicates import Duplicates, row_hashes
from sklaplace._data.frames import Table
from sklaplace.preprocessing._values import read_levels

#: Beyond these sizes, one expanded row stands for several.
_MOST_ROWS, _MOST_CELLS = 20_000, 1_000_000


def count_copies(X: Any, targets: np.ndarray, counts: np.ndarray, ignored: Any = ()) -> np.ndarray:
    """Return how many rows each row becomes, given its ``sample_weight``.

    That is one, or none at weight zero, unless the weights are whole and differ, and a tenth of
    the rows recur with other targets. Copies of any other row would be held out together anyway.
    Nor is there a need where each count is spread over many rows already. Columns at
    the ``ignored`` positions do not tell rows apart.
    """
    kept, whole = counts > 0, counts.round()
    if not np.ptp(whole[kept]) or not np.allclose(counts, whole, rtol=1e-9, atol=0):
        return kept.astype(int)
    table = Table(X, "TabularEncoder")
    if (cells := table.matrix()) is None:
        cells = np.column_stack([read_levels(column)[0] for column in table.columns()])
    cells = np.delete(cells, list(ignored), axis=1)
    alone = Duplicates.find(row_hashes(cells)[kept], targets[kept]).alone
    if alone.mean() > 0.9 or kept.sum() >= 10 * len(alone):
        return kept.astype(int)
    most = min(_MOST_ROWS, _MOST_CELLS / table.n_columns)
    return np.ceil(whole / max(whole.sum() / most, 1)).astype(int)
