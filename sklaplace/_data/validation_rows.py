"""Notice validation rows that went round a pipeline's transformers."""

import warnings
from typing import Any

import numpy as np

from sklaplace._data.rows import Rows, batch_size

_MESSAGE = (
    "X_val is on a far different scale from X. It must be in this estimator's own input space: in "
    "a Pipeline, turn on metadata routing and set transform_input=['X_val']."
)
_MOST_CELLS = 20_000_000


def warn_if_rescaled(training: Rows, validation: Rows) -> None:
    """Warn of validation rows that seem to have missed, or had, a step of preprocessing."""
    most = min(1000, batch_size(int(np.prod(training.data.shape[1:]))))
    train, valid = (
        rows.sample(min(len(rows), most)).double().flatten(1) for rows in (training, validation)
    )
    deviation = train.std(0, correction=0)
    varies = deviation > 0
    if not bool(varies.any()):
        return
    squares = ((valid - train.mean(0)) / deviation)[:, varies].square().mean(0)
    if bool(squares.median() > 9) or (len(valid) >= 10 and bool(squares.mean() < 0.04)):
        warnings.warn(_MESSAGE, stacklevel=2)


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
    centred = np.minimum(abs(centre), abs(np.median(train, 0))) < 1e-5 * deviation
    scaled = graded & (centred | (abs(abs(train).max(0) - 1) < 1e-6))
    shift = abs(valid.mean(0) - centre)[scaled] / deviation[scaled]
    ratio = valid.std(0)[scaled] / deviation[scaled]
    chance = 3 / np.sqrt(len(valid))
    off = (shift > 0.5 + chance) | (abs(np.log(ratio + 1e-9)) > 0.5 + chance)
    if 2 * scaled.sum() >= graded.sum() > 0 and off.mean() >= 0.5:
        warnings.warn(_MESSAGE, stacklevel=2)


def _floats(X: Any) -> np.ndarray | None:
    """Return a dense table of floats, with zero in its gaps; or ``None`` for any other."""
    shape: Any = getattr(X, "shape", ())
    dense = hasattr(X, "__array__") and not hasattr(X, "compute")
    if not dense or len(shape) != 2 or not 0 < shape[0] * shape[1] <= _MOST_CELLS:
        return None
    values = np.asarray(X)
    return (
        np.nan_to_num(values).clip(-1e30, 1e30).astype(float) if values.dtype.kind == "f" else None
    )
