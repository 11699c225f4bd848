"""The arguments of ``fit``, checked."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import validate_data

from sklaplace._base.inputs import numeric_rows
from sklaplace._base.targets import Labels, Values
from sklaplace._checks import check_weights
from sklaplace._data.partitions import Partitioned, computed
from sklaplace._data.rows import Examples, Rows
from sklaplace._data.tables import count_rows, is_named, take_rows


@dataclass(frozen=True)
class Data:
    """Rows of zero weight are gone from ``y`` and ``weights``. ``kept`` has the others' positions.

    ``X`` is left whole, so that it is not copied and errors name the caller's rows.
    """

    X: Any
    y: np.ndarray
    weights: np.ndarray | None = None
    kept: np.ndarray | None = None
    X_val: Any = None
    y_val: Any = None
    classes: np.ndarray | None = None

    def kept_rows(self) -> Any:
        """Return the rows of positive weight."""
        return self.X if self.kept is None else take_rows(self.X, self.kept)

    def examples(self, rows: Rows, targets: Labels | Values, name: str = "y") -> Examples:
        """Pair ``rows``, which are ``X`` as the network takes it, with targets and weights."""
        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        return Examples(
            rows if self.kept is None else rows.take(self.kept),
            torch.tensor(np.ascontiguousarray(targets.encode(self.y, name)), device=rows.device),
            torch.tensor(np.ascontiguousarray(weights), device=rows.device),
        )


def check_data(
    estimator: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    X_val: Any,
    y_val: Any,
    *,
    raw: bool,
    reset: bool,
) -> Data:
    """Check what ``fit`` was given. With ``raw``, the net itself checks the values in ``X``."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    if (X_val is None) != (y_val is None):
        raise ValueError("X_val and y_val go together: pass both, or neither.")
    y, sample_weight, X_val, y_val = map(computed, (y, sample_weight, X_val, y_val))
    if not raw:
        X = numeric_rows(estimator, X, reset=reset)
    elif is_named(X):
        raise TypeError("X is a dict, which only a module of your own takes. Pass a data frame.")
    elif reset:
        estimator._fields = None
        X = X if hasattr(X, "shape") or isinstance(X, list | tuple) else np.asarray(X)
        validate_data(estimator, X.head if isinstance(X, Partitioned) else X, skip_check_array=True)
    y = estimator._target_type.check(y, "y")
    check_consistent_length(X, y)
    if y_val is not None:
        y_val = estimator._target_type.check(y_val, "y_val")
        n_rows = count_rows(X_val)
        if n_rows != len(y_val):
            raise ValueError(f"X_val has {n_rows} rows, but y_val has {len(y_val)}.")

    weights, kept = check_weights(sample_weight, len(y)), None
    if not weights.all():
        kept = np.flatnonzero(weights)
        y, weights = y[kept], weights[kept]
    if weights.mean() < 0.1:
        warnings.warn(
            f"sample_weight averages {weights.mean():.2g}. A weight counts rows, so the model "
            f"takes its data for {weights.sum():.2g} row(s), and its uncertainty will be wrong. "
            "If the weights are only relative, divide them by their mean.",
            stacklevel=2,
        )
    return Data(X, y, None if (weights == 1).all() else weights, kept, X_val, y_val)
