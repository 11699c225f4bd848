"""Notice validation rows that went round a pipeline's transformers, or are of known groups."""

import warnings
from typing import Any

import numpy as np

from sklaplace._data.frames import Table, column_labels
from sklaplace._data.validation_scale import OTHER_SCALE

_MOST_CELLS = 20_000_000


def warn_if_not_new_groups(groups: np.ndarray | None, groups_val: np.ndarray | None) -> None:
    """Warn unless the validation rows of a grouped table are known to be of other groups."""
    if groups is None:
        return
    if groups_val is None:
        warnings.warn(
            "X has groups, but X_val has none, so what is learnt from its rows may hold only for "
            "their own groups. Pass those as groups_val.",
            stacklevel=4,
        )
    elif shared := set(groups.tolist()) & set(groups_val.tolist()):
        warnings.warn(
            f"Group {min(shared, key=str)!r} is in both groups and groups_val, so new groups will "
            "get too little uncertainty. Split X_val from X by group.",
            stacklevel=4,
        )


def warn_if_unscaled(X: Any, X_val: Any) -> None:
    """Warn if ``X`` comes straight from a scaler, and ``X_val`` does not seem to.

    Later rows or other groups may well be shifted, so a small shift alone says nothing. But it
    does in columns whose mean or median is exactly 0, or whose largest value is exactly 1.
    """
    train, valid = _floats(X), _floats(X_val)
    if train is None or valid is None or train.shape[1] != valid.shape[1] or len(valid) < 5:
        return
    deviation, centre = train.std(0), train.mean(0)
    graded = ((train > train.min(0)) & (train < train.max(0))).any(0)
    graded &= (np.diff(train, axis=0) < 0).any(0)  # A column in order is the time, and moves on.
    centred = np.minimum(abs(centre), abs(np.median(train, 0))) < 1e-5 * deviation
    scaled = graded & (centred | (abs(abs(train).max(0) - 1) < 1e-6))
    shift = abs(valid.mean(0) - centre)[scaled] / deviation[scaled]
    ratio = valid.std(0)[scaled] / deviation[scaled]
    chance = 3 / np.sqrt(len(valid))
    off = (shift > 0.5 + chance) | (abs(np.log(ratio + 1e-9)) > 0.5 + chance)
    if scaled.any() and 2 * scaled.sum() >= graded.sum() and off.mean() >= 0.5:
        warnings.warn(OTHER_SCALE, stacklevel=2)


def _floats(X: Any) -> np.ndarray | None:
    """Return a dense table's numbers, with zero in its gaps; or ``None`` for any other."""
    shape: Any = getattr(X, "shape", ())
    dense = hasattr(X, "__array__") and not hasattr(X, "compute")
    if not dense or len(shape) != 2 or not 0 < shape[0] * shape[1] <= _MOST_CELLS:
        return None
    if column_labels(X) is None:
        values = np.asarray(X)
    else:
        numbers = [it.values for it in Table(X, "fit").columns() if it.values.dtype.kind in "iuf"]
        values = np.array(numbers, float).reshape(-1, shape[0]).T
    return (
        np.nan_to_num(values).clip(-1e30, 1e30).astype(float) if values.dtype.kind == "f" else None
    )
