"""Labels or targets as the few standardised columns that the encoder learns from."""

from typing import Any

import numpy as np
from sklearn.preprocessing import scale

from sklaplace._data.targets import guess_task
from sklaplace._data.time_units import in_ticks, time_unit

_MOST_COLUMNS, _MOST_CLASSES = 12, 20


def target_columns(y: Any, kept: np.ndarray, *, classes: bool | None) -> np.ndarray:
    """Return the ``kept`` rows' targets, or their classes' indicators; or a projection of many.

    If ``classes`` is ``None``, they are whatever is not numbers, or a few different integers.
    """
    y = np.asarray(y)
    if classes is None and y.dtype.kind in "OmM" and guess_task(y) == "regression":
        y = np.asarray(in_ticks(y, time_unit(y), "y"), np.float64)  # Decimals or durations.
    if len(y) != len(kept):
        raise ValueError(f"X has {len(kept)} rows, but y has {len(y)}.")
    y = y.reshape(len(y), -1)[kept]
    if classes is None:
        few = y.dtype.kind in "biu" and len(np.unique(y)) <= _MOST_CLASSES
        classes = y.shape[1] == 1 and (few or y.dtype.kind not in "biuf")
    if classes:
        labels, codes = np.unique(y[:, 0], return_inverse=True)
        columns = _mixing(len(labels))[codes, int(len(labels) == 2) :]
    else:
        if not np.isfinite(y := y.astype(np.float64)).all():
            raise ValueError("Input y contains NaN or infinity. Drop these rows, or fill them in.")
        y = y - np.median(y, axis=0)
        columns = scale(y / abs(y).max(axis=0).clip(1e-300)) @ _mixing(y.shape[1])
    return scale(columns)


def _mixing(size: int) -> np.ndarray:
    if size <= _MOST_COLUMNS:
        return np.eye(size)
    return np.random.default_rng(0).normal(size=(size, _MOST_COLUMNS))
