"""Count and select rows, in whatever container the caller gave them."""

from collections.abc import Mapping
from typing import Any

import joblib
import numpy as np
from narwhals.stable.v2.dependencies import is_pyarrow_table
from scipy import sparse


def is_named(X: Any) -> bool:
    """Tell whether ``X`` is a dict of inputs. SciPy's DOK matrix, a dict subclass, is not."""
    return isinstance(X, Mapping) and not hasattr(X, "tocsr")


def is_blank_row(X: Any, width: int) -> bool:
    """Tell whether ``X`` is ``np.zeros((1, width))``, with which MAPIE tries any fitted model.

    Its columns cannot be in a wrong order, so it needs no names.
    """
    return type(X) is np.ndarray and X.shape == (1, width) and X.dtype == float and not X.any()


def as_key(X: Any) -> Any:
    """Return rows as part of a cache key: arrays as they are, and frames as a hash."""
    # At worst, equal frames get different hashes from joblib, which costs only a cache miss.
    return X if isinstance(X, np.ndarray | dict) or sparse.issparse(X) else joblib.hash(X)


def count_rows(X: Any) -> int:
    """Count the rows of any input that an estimator may take; anything else has none."""
    if is_named(X):
        return count_rows(next(iter(X.values()), None))
    if hasattr(X, "shape"):
        return X.shape[0] if len(X.shape) else 0
    return len(X) if hasattr(X, "__len__") and not isinstance(X, str | bytes) else 0


def take_rows(X: Any, positions: np.ndarray) -> Any:
    """Select rows of an array, a list, a sparse matrix, a data frame or a dict of these."""
    if is_named(X):
        return {name: take_rows(values, positions) for name, values in X.items()}
    if hasattr(X, "tocsr"):
        return X.tocsr()[positions]
    if hasattr(X, "iloc"):
        return X.iloc[positions]
    if is_pyarrow_table(X):
        return X.take(positions)
    if isinstance(X, list | tuple) and not hasattr(X, "columns"):
        return [X[position] for position in positions]
    return X[positions] if hasattr(X, "shape") else np.asarray(X)[positions]
