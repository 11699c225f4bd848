"""Leave out the rows whose target is a mistake, unless their columns account for it."""

from typing import Any

import numpy as np

from sklaplace._data.frames import Table
from sklaplace._data.notices import warn_once
from sklaplace._data.partitions import is_dask
from sklaplace._data.rows import callers_rows, name_rows
from sklaplace._data.tables import take_rows
from sklaplace._data.tails import Evidence, far_values, placeholders

_EVIDENCE = Evidence(ratio=4.0, chance=3e-4, chance_if_few=0.02)
#: A likeness between rows counts if chance would give it less often than this.
_CHANCE_ALIKE = 0.01
_MOST_COMPARED = 5000
#: Verdicts on a target. The last two are wild.
_ORDINARY, _DOUBTFUL, _LONE, _PLACEHOLDER = range(4)


def drops_wild_targets(estimator: Any) -> bool:
    """Tell whether a regressor does, and every estimator inside it."""
    setting, inner = (
        vars(estimator).get("drop_wild_targets", True),
        vars(estimator).get("estimator"),
    )
    if not isinstance(setting, bool | np.bool_):
        raise ValueError(f"drop_wild_targets must be True or False; got {setting!r}.")
    return bool(setting) and (not hasattr(inner, "__dict__") or drops_wild_targets(inner))


def tame_weights(X: Any, y: np.ndarray, weights: np.ndarray, exposure: Any = None) -> np.ndarray:
    """Return ``weights``, with a warning and a zero wherever one of ``(n, k)`` targets is wild."""
    kept = np.flatnonzero(weights)
    verdicts = np.full(y.shape, _ORDINARY)
    verdicts[kept] = _judge(y[kept], None if exposure is None else exposure[kept])
    return np.where(_reported(X, y, verdicts, kept, "y"), 0.0, weights)


def tame_validation(
    X_val: Any, y_val: np.ndarray, y: np.ndarray, exposure: Any = None
) -> np.ndarray:
    """Find the validation rows to keep: those not wild among them and the targets ``y``.

    Any ``exposure`` is that of both, in that order.
    """
    verdicts, every = _judge(np.vstack([y_val, y]), exposure)[: len(y_val)], np.arange(len(y_val))
    if verdicts.any(axis=1).all():  # They are in other units, which dropping them would hide.
        return every
    return np.flatnonzero(~_reported(X_val, y_val, verdicts, every, "y_val"))


def _judge(y: np.ndarray, exposure: np.ndarray | None) -> np.ndarray:
    """Give each cell of ``(n, k)`` targets its verdict. The other rows have no more mistakes.

    A long ``exposure`` accounts for a large target, but a short one does not make an event wild.
    """
    sizes = (
        y
        if exposure is None
        else y / (exposure / np.median(exposure[exposure > 0])).clip(1)[:, None]
    )
    verdicts, rest = np.full(y.shape, _ORDINARY), np.arange(len(y))
    while len(rest):
        found = _PLACEHOLDER * np.column_stack([placeholders(column) for column in y[rest].T])
        if not found.any():
            lone, doubtful = np.stack([far_values(it, _EVIDENCE) for it in y[rest].T], axis=2)
            if exposure is not None and (lone | doubtful).any():
                far = np.stack([np.any(far_values(it, _EVIDENCE), 0) for it in sizes[rest].T], 1)
                lone, doubtful = lone & far, doubtful & far
            found = _LONE * lone + _DOUBTFUL * doubtful
        verdicts[rest] = found
        if not (wild := (found >= _LONE).any(axis=1)).any():
            break
        rest = rest[~wild]
    return verdicts


def _reported(
    X: Any, y: np.ndarray, verdicts: np.ndarray, among: np.ndarray, name: str
) -> np.ndarray:
    """Warn of the rows with far targets that ``X`` does not explain, and mark the wild ones.

    Placeholders often share a site or a year, so likeness does not explain those.
    """
    verdicts = verdicts.copy()
    for verdict in (_DOUBTFUL, _LONE, _PLACEHOLDER):
        cells = (verdicts == verdict) & ((y > 0) | (verdict != _PLACEHOLDER))
        rows = np.flatnonzero(cells.any(axis=1))
        if len(rows) and _are_set_apart(X, rows, among, by_likeness=verdict != _PLACEHOLDER):
            verdicts[cells] = _ORDINARY
    outcomes = {
        "is taken for an error. The fit leaves out {}. Mend such values or, if they are right, "
        "pass drop_wild_targets=False.": verdicts >= _LONE,
        "is kept, since several are: {}. They weigh heavily on the mean, so mend them if they are "
        "errors. If not, drop_wild_targets=False ends this warning.": verdicts == _DOUBTFUL,
    }
    for outcome, cells in outcomes.items():
        if len(rows := callers_rows(np.flatnonzero(cells.any(axis=1)))):
            warn_once(
                f"{name} has {y[cells][0]:g} in row {rows[0]}, counting from 0, which is far "
                f"beyond the other targets and {outcome.format(name_rows(rows))}"
            )
    return np.asarray((verdicts >= _LONE).any(axis=1))


def _are_set_apart(X: Any, rows: np.ndarray, among: np.ndarray, *, by_likeness: bool) -> bool:
    """Tell whether some column may be the cause of these rows' targets.

    They are far out in it too or, ``by_likeness``, more alike in it than chance would make them.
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
    if not by_likeness:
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
