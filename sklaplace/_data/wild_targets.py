"""Leave out the rows whose target is a mistake, unless their columns account for it."""

import warnings
from typing import Any

import numpy as np

from sklaplace._data.frames import Table
from sklaplace._data.partitions import is_dask
from sklaplace._data.rows import callers_rows, name_rows
from sklaplace._data.tables import take_rows
from sklaplace._data.tails import Evidence, lone_values, placeholders

_EVIDENCE = Evidence(ratio=4.0, chance=3e-4, chance_if_few=0.02)
#: A likeness between rows counts if chance would give it less often than this.
_CHANCE_ALIKE = 0.05
_MOST_COMPARED = 5000


def drops_wild_targets(estimator: Any) -> bool:
    """Tell whether a regressor does, and every estimator inside it."""
    setting, inner = (
        vars(estimator).get("drop_wild_targets", True),
        vars(estimator).get("estimator"),
    )
    if not isinstance(setting, bool | np.bool_):
        raise ValueError(f"drop_wild_targets must be True or False; got {setting!r}.")
    return bool(setting) and (not hasattr(inner, "__dict__") or drops_wild_targets(inner))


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
    """Warn of the rows that have ``wild`` cells and mark them, unless ``X`` explains them.

    Nothing explains a negative placeholder: it is often one site, or one year, that has no values.
    """
    if wild.any():
        certain = wild & (y < 0) & np.column_stack([placeholders(column) for column in y.T])
        doubtful = np.flatnonzero(wild.any(axis=1) & ~certain.any(axis=1))
        wild = certain if len(doubtful) and _are_set_apart(X, doubtful, among) else wild
    if len(rows := callers_rows(np.flatnonzero(wild.any(axis=1)))):
        warnings.warn(
            f"{name} has {y[wild][0]:g} in row {rows[0]}, counting from 0, which is far beyond the "
            f"other targets and is taken for an error. The fit leaves out {name_rows(rows)}. Mend "
            "such values or, if they are right, pass drop_wild_targets=False.",
            stacklevel=4,
        )
    return np.asarray(wild.any(axis=1))


def _far_out(y: np.ndarray) -> np.ndarray:
    """Mark the wild cells of ``(n, k)`` targets. A second look at the other rows finds none."""
    wild, rest = np.zeros(y.shape, bool), np.arange(len(y))
    while len(rest):
        found = np.column_stack([placeholders(column) for column in y[rest].T])
        if not found.any():
            found = np.column_stack([lone_values(column, _EVIDENCE) for column in y[rest].T])
        if not found.any():
            break
        wild[rest] = found
        rest = rest[~found.any(axis=1)]
    return wild


def _are_set_apart(X: Any, rows: np.ndarray, among: np.ndarray) -> bool:
    """Tell whether some column may be the cause of these rows' targets.

    They are far out in it too, or else more alike in it than chance would make them.
    """
    if is_dask(X):
        return False
    others = np.random.default_rng(0).permutation(np.setdiff1d(among, rows))[:_MOST_COMPARED]
    try:
        columns = Table(take_rows(X, np.concatenate([rows, others])), "fit").columns()
    except (TypeError, ValueError, IndexError, MemoryError):  # It is not a table that we can read.
        return False
    for values in (column.values for column in columns if column.values.dtype.kind in "iuf"):
        own, rest = values[: len(rows)].astype(float), values[len(rows) :].astype(float)
        if len(rest := rest[np.isfinite(rest)]) and np.ptp(rest):
            distances = abs(own - np.median(rest))
            if (distances >= _EVIDENCE.ratio * abs(rest - np.median(rest)).max()).all():
                return True
    table = np.column_stack([_ranks(column.values) for column in columns])
    own = np.unique(table[: len(rows)], axis=0)
    within = ((table >= own.min(axis=0)) & (table <= own.max(axis=0))).mean(axis=0).min()
    # The chance that as many random rows span so little of one of the columns.
    return bool(table.shape[1] * len(own) * within ** (len(own) - 1) < _CHANCE_ALIKE)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank numbers and dates by value, and anything else by its text."""
    sortable = [repr(value)[:100] for value in values] if values.dtype == object else values
    return np.unique(sortable, return_inverse=True)[1]
