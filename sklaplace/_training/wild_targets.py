"""Find the few targets that lie far beyond what the others' tail allows, such as typing errors."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from sklaplace._data.fit_data import FitData
from sklaplace._data.partitions import is_dask
from sklaplace._data.rows import name_rows
from sklaplace._data.tables import take_rows
from sklaplace.preprocessing import TabularEncoder

#: At most this share of the rows can be wild, and they lie this many times as far out as the rest.
_MOST_WILD, _LEAST_RATIO = 0.03, 4.0
#: The tail is measured on a tenth of the rows, but within these numbers.
_LEAST_TAIL, _MOST_TAIL = 15, 100
#: A gap in the tail, or a likeness between rows, counts if chance would give it less often.
_CHANCE = 1e-3
_MOST_COMPARED = 5000


def without_wild_targets(data: FitData) -> FitData:
    """Give the rows of wild targets weight zero, drop such validation rows, and warn of both."""
    if data.classifier:
        return data
    weights = np.ones(len(data.y)) if data.weights is None else data.weights
    if (kept := tame_weights(data.X, data.y, weights)) is not weights:
        data = replace(data, weights=kept)
    if data.y_val is None or data.y_val.shape[1] != data.y.shape[1]:
        return data
    n_val = len(data.y_val)
    wild = _far_out(np.vstack([data.y_val, data.y[kept > 0]]))[:n_val]
    if not (rows := np.flatnonzero(wild.any(axis=1))).size or len(rows) == n_val:
        return data
    if _are_alike(data.X_val, rows, np.arange(n_val)):
        return data
    _warn("y_val", rows, data.y_val[wild][0])
    rest = np.delete(np.arange(n_val), rows)
    return replace(data, X_val=take_rows(data.X_val, rest), y_val=data.y_val[rest])


def tame_weights(X: Any, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return ``weights`` itself or, with a warning, a copy that is zero where a target is wild."""
    kept = np.flatnonzero(weights)
    wild = _far_out(y[kept])
    rows = kept[wild.any(axis=1)]
    if not len(rows) or _are_alike(X, rows, kept):
        return weights
    _warn("y", rows, y[kept][wild][0])
    return np.where(np.isin(np.arange(len(y)), rows), 0.0, weights)


def _far_out(y: np.ndarray) -> np.ndarray:
    """Mark the wild cells of ``(n, k)`` targets. A second look at the other rows finds none."""
    wild, rest = np.zeros(y.shape, bool), np.arange(len(y))
    while (found := np.column_stack([_beyond_gap(column) for column in y[rest].T])).any():
        wild[rest] = found
        rest = rest[~found.any(axis=1)]
    return wild


def _beyond_gap(values: np.ndarray) -> np.ndarray:
    """Mark the values beyond a gap that even a power-law tail would not leave.

    Sort the distances from the median, largest first. In such a tail, i log(dᵢ / dᵢ₊₁) are
    independent exponentials of one mean (Rényi), so each is tested against those that follow it.
    """
    distances = np.abs(values / 2 - np.median(values / 2))
    size = int(np.clip(len(values) // 10, _LEAST_TAIL, _MOST_TAIL))
    logs = np.log(np.sort(distances[distances > 0])[::-1])
    gaps = -np.diff(logs)
    most = min(max(int(_MOST_WILD * len(values)), 1), len(logs) - _LEAST_TAIL - 1)
    for last in np.flatnonzero(gaps[: max(most, 0)] >= np.log(_LEAST_RATIO))[::-1]:
        following = gaps[last + 1 :][:size]
        spacings = following * np.arange(1, len(following) + 1)  # As if the wild were not there.
        rank = len(np.unique(logs[: last + 1]))  # Copies of a value are no further evidence.
        # The ratio of an exponential to the sum of m others passes x with chance (1 + x)⁻ᵐ.
        ratio = rank * gaps[last] / max(spacings.sum(), 1e-9)
        if len(following) * np.log1p(ratio) > -np.log(_CHANCE):
            return distances > np.exp(logs[last] - gaps[last] / 2)
    return np.zeros(len(values), bool)


def _are_alike(X: Any, rows: np.ndarray, among: np.ndarray) -> bool:
    """Tell whether some column sets these rows apart, and so may be the cause of their targets."""
    if len(rows) < 2 or is_dask(X):
        return False
    others = np.random.default_rng(0).permutation(np.setdiff1d(among, rows))[:_MOST_COMPARED]
    try:
        with warnings.catch_warnings(action="ignore"):
            encoder = TabularEncoder().set_output(transform="default")
            table = encoder.fit_transform(take_rows(X, np.concatenate([rows, others])))
    except (TypeError, ValueError, IndexError, MemoryError):  # It is not a table that we can read.
        return False
    own = np.unique(table[: len(rows)], axis=0)
    within = ((table >= own.min(axis=0)) & (table <= own.max(axis=0))).mean(axis=0).min()
    # The chance that as many random rows span so little of one of the columns.
    return bool(table.shape[1] * len(own) * within ** (len(own) - 1) < 10 * _CHANCE)


def _warn(name: str, rows: np.ndarray, example: float) -> None:
    warnings.warn(
        f"{name} has {example:g} in row {rows[0]}, counting from 0, which is far beyond the other "
        f"targets and is taken for an error. The fit leaves out {name_rows(rows)}. Mend or drop "
        "such values; if they are right, fit on a transform of the target, such as np.arcsinh(y).",
        stacklevel=4,
    )
