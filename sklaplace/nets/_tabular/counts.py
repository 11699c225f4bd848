"""Weights that count rows, such as a contingency table's, as the rows that they stand for.

Held out whole, a cell's "yes" would leave only its "no" to learn from. So a network trains on the
expanded table, whose folds each take a part of every count.
"""

import numpy as np

from sklaplace._data.duplicates import FEW_GROUPS, row_hashes

#: Beyond these sizes, one expanded row stands for several.
_MOST_ROWS, _MOST_CELLS = 20_000, 4_000_000


def count_copies(inputs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return how many rows each encoded row becomes, given its positive ``sample_weight``.

    That is one, unless the weights are whole and differ. It is one too among many rows that
    all differ, whose copies would be held out together anyway.
    """
    once, whole = np.ones(len(counts), int), counts.round()
    if not np.ptp(whole) or not np.allclose(counts, whole, rtol=1e-9, atol=0):
        return once
    if FEW_GROUPS < len(inputs) == len(np.unique(row_hashes(inputs))):
        return once
    most = min(_MOST_ROWS, _MOST_CELLS / inputs.shape[1])
    return np.ceil(whole / max(whole.sum() / most, 1)).astype(int)
