"""Find the few targets that lie far beyond what the others' tail allows, such as typing errors."""

import warnings
from typing import Any

import numpy as np

from sklaplace._data.frames import Table
from sklaplace._data.partitions import is_dask
from sklaplace._data.rows import callers_rows, name_rows
from sklaplace._data.tables import take_rows
from sklaplace._data.tails import LEAST_TAIL, wide_gaps

#: At most this share of the rows can be wild, and they lie this many times as far out as the rest.
_MOST_WILD, _LEAST_RATIO = 0.03, 4.0
#: The tail is measured on a tenth of the rows, but on half of them and this many at most.
_MOST_TAIL = 50
#: A gap in the tail, and a likeness between rows, count if chance would give them less often.
_CHANCE, _CHANCE_ALIKE = 3e-4, 0.01
#: A small table can prove little, so there a gap of this ratio may have this chance.
_SMALL_TABLE, _WIDE_RATIO, _CHANCE_WIDE = 100, 40.0, 0.02
_MOST_COMPARED = 5000


def tame_weights(X: Any, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return ``weights``, with a warning and a zero wherever one of ``(n, k)`` targets is wild."""
    kept = np.flatnonzero(weights)
    wild = np.zeros(y.shape, bool)
    wild[kept] = _far_out(y[kept])
    return np.where(_reported(X, y, wild, kept, "y"), 0.0, weights)


def tame_validation(X_val: Any, y_val: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Find the validation rows to keep: those not wild among them and the targets ``y``."""
    wild = _far_out(np.vstack([y_val, y]))[: len(y_val)]
    if wild.any(axis=1).all():  # They are in other units, which dropping them would hide.
        return np.arange(len(y_val))
    return np.flatnonzero(~_reported(X_val, y_val, wild, np.arange(len(y_val)), "y_val"))


def _reported(X: Any, y: np.ndarray, wild: np.ndarray, among: np.ndarray, name: str) -> np.ndarray:
    """Warn of the rows that have ``wild`` cells and mark them, unless ``X`` explains them."""
    rows = np.flatnonzero(wild.any(axis=1))
    if not len(rows) or _are_alike(X, rows, among):
        return np.zeros(len(y), bool)
    rows = callers_rows(rows)
    warnings.warn(
        f"{name} has {y[wild][0]:g} in row {rows[0]}, counting from 0, which is far beyond the "
        f"other targets and is taken for an error. The fit leaves out {name_rows(rows)}. Mend or "
        "drop such values; if they are right, fit on a transform, such as np.arcsinh(y).",
        stacklevel=4,
    )
    return np.asarray(wild.any(axis=1))


def _far_out(y: np.ndarray) -> np.ndarray:
    """Mark the wild cells of ``(n, k)`` targets. A second look at the other rows finds none."""
    wild, rest = np.zeros(y.shape, bool), np.arange(len(y))
    while (found := np.column_stack([_in_either_tail(column) for column in y[rest].T])).any():
        wild[rest] = found
        rest = rest[~found.any(axis=1)]
    return wild


def _in_either_tail(values: np.ndarray) -> np.ndarray:
    """Judge each side by its own tail, so that a long one does not excuse a value on the other."""
    signed = values / 2 - np.median(values / 2)
    distances, most = np.abs(signed), max(int(_MOST_WILD * len(values)), 1)
    if np.count_nonzero(distances) <= most + LEAST_TAIL:
        return np.zeros(len(values), bool)
    far = distances / _LEAST_RATIO >= np.partition(distances, -most - 1)[-most - 1]
    if not far.any():
        return far
    sides = distances, signed.clip(0), (-signed).clip(0)
    return far & np.any([_beyond_gap(side, most) for side in sides], axis=0)


def _beyond_gap(distances: np.ndarray, most: int) -> np.ndarray:
    """Mark at ``most`` so many distances, beyond a gap that a power-law tail would not leave."""
    size = min(max(len(distances) // 10, LEAST_TAIL), len(distances) // 2, _MOST_TAIL)
    for gap in wide_gaps(distances, _LEAST_RATIO, most, size):
        eased = len(distances) < _SMALL_TABLE and gap.width > np.log(_WIDE_RATIO)
        # Copies of a value are no further evidence.
        if gap.is_rarer_than(_CHANCE_WIDE if eased else _CHANCE, rank=gap.n_beyond):
            return distances > gap.middle
    return np.zeros(len(distances), bool)


def _are_alike(X: Any, rows: np.ndarray, among: np.ndarray) -> bool:
    """Tell whether some column sets these rows apart, and so may be the cause of their targets."""
    if len(rows) < 2 or is_dask(X):
        return False
    others = np.random.default_rng(0).permutation(np.setdiff1d(among, rows))[:_MOST_COMPARED]
    try:
        columns = Table(take_rows(X, np.concatenate([rows, others])), "fit").columns()
    except (TypeError, ValueError, IndexError, MemoryError):  # It is not a table that we can read.
        return False
    table = np.column_stack([_ranks(column.values) for column in columns])
    own = np.unique(table[: len(rows)], axis=0)
    within = ((table >= own.min(axis=0)) & (table <= own.max(axis=0))).mean(axis=0).min()
    # The chance that as many random rows span so little of one of the columns.
    return bool(table.shape[1] * len(own) * within ** (len(own) - 1) < _CHANCE_ALIKE)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank numbers and dates by value, and anything else by its text."""
    sortable = [repr(value)[:100] for value in values] if values.dtype == object else values
    return np.unique(sortable, return_inverse=True)[1]
