"""Rows and weights as the caller gave them."""

from collections.abc import Mapping
from typing import Any

import joblib
import numpy as np
from scipy import sparse

from sklaplace._checks import check_weights as check_weights


def is_named(X: Any) -> bool:
    """Tell whether the rows are a dict of inputs. A DOK matrix is a dict too, but not that."""
    return isinstance(X, Mapping) and not hasattr(X, "tocsr")


def as_key(X: Any) -> Any:
    """Return rows in a form that a cache's key can hold."""
    # Frames go by joblib's hash, which is safe for data: at worst it tells equal ones apart.
    return X if isinstance(X, np.ndarray | dict) or sparse.issparse(X) else joblib.hash(X)


def count_rows(X: Any) -> int:
    """Return the number of rows in anything that ``take_rows`` takes."""
    if is_named(X):
        return count_rows(next(iter(X.values()), []))
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def take_rows(X: Any, positions: np.ndarray) -> Any:
    """Select rows of an array, a list, a sparse matrix, a data frame or a dict of these."""
    if is_named(X):
        return {name: take_rows(values, positions) for name, values in X.items()}
    if hasattr(X, "tocsr"):
        return X.tocsr()[positions]
    if hasattr(X, "iloc"):
        return X.iloc[positions]
    if isinstance(X, list | tuple):
        return [X[position] for position in positions]
    return X[positions] if hasattr(X, "shape") else np.asarray(X)[positions]
