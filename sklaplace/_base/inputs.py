"""Checks of the rows that reach a user's own network."""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from sklaplace._base.named_inputs import packed_rows
from sklaplace._data.partitions import Partitioned
from sklaplace._data.rows import Rows, batch_size, slices
from sklaplace._data.tables import is_named
from sklaplace._training.adapter import sample_of


def numeric_rows(estimator: BaseEstimator, X: Any, *, reset: bool, name: str = "X") -> Any:
    """Return finite numbers, as an array or a CSR matrix. A clean array is not copied."""
    if reset:
        estimator._fields = None
    if is_named(X) or vars(estimator).get("_fields"):
        return packed_rows(estimator, X, reset=reset, name=name)
    if not reset and _is_as_fitted(estimator, X):
        _require_finite(X, [], name)
        return X
    if isinstance(X, Partitioned):
        numeric_rows(estimator, X.head, reset=reset, name=name)
        return X.mapped(partial(numeric_rows, _Columns(estimator), reset=False, name=name))
    if isinstance(X, torch.utils.data.Dataset):
        raise TypeError(
            f"{name} must be an array, a data frame, a sparse matrix or a dict of arrays; got "
            f"{type(X).__name__}."
        )
    if isinstance(X, torch.Tensor):
        X = X.detach().cpu().numpy()
    columns = list(getattr(X, "columns", ()))
    for column, dtype in zip(columns, getattr(X, "dtypes", ()), strict=False):
        if str(dtype).lower().startswith(("date", "time", "duration", "period")):
            raise _not_numeric(name, column)
    options = {"accept_sparse": "csr", "allow_nd": True, "ensure_all_finite": False}
    try:
        rows = validate_data(estimator, X, reset=reset, dtype="numeric", **options)
        if rows.dtype.kind == "O":
            rows = rows.astype(np.float64)
    except (ValueError, TypeError) as error:
        if (column := _text_column(X, columns)) is not None:
            raise _not_numeric(name, column) from error
        raise
    _check_labels(estimator, columns, reset=reset, name=name)
    if rows.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold numbers; got dtype {rows.dtype}.")
    if rows.dtype.kind == "f":
        _require_finite(rows, columns, name)
    return rows


class _Columns(BaseEstimator):
    """What an estimator knows of its columns, light enough to send with each block of rows."""

    def __init__(self, estimator: BaseEstimator) -> None:
        known = ("n_features_in_", "feature_names_in_", "_labels")
        self.__dict__.update(
            {name: value for name, value in vars(estimator).items() if name in known}
        )


def _is_as_fitted(estimator: Any, X: Any) -> bool:
    """Tell, much sooner than it could, that scikit-learn would pass ``X`` as it is."""
    plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim > 1 and X.size > 0
    fitted = vars(estimator)
    return plain and "feature_names_in_" not in fitted and X.shape[1] == fitted["n_features_in_"]


def _check_labels(estimator: Any, columns: list[Any], *, reset: bool, name: str) -> None:
    """Refuse columns that have moved. scikit-learn ignores integer labels, and 1.8 a new polars."""
    labels = list(map(str, columns))
    if reset:
        estimator._labels = labels
    elif labels and len(labels) == len(estimator._labels) and labels != estimator._labels:
        found, wanted = next(p for p in zip(labels, estimator._labels, strict=True) if p[0] != p[1])
        raise ValueError(
            f"Column {found} of {name} is where {wanted} was in fit. Pass the same columns, in the "
            "same order."
        )


def _not_numeric(name: str, column: Any) -> ValueError:
    return ValueError(
        f"Column {column!r} of {name} is not numeric, and your own net takes numbers only. Put "
        "sklaplace.TabularEncoder before the estimator in a Pipeline, or use the built-in network."
    )


def _text_column(X: Any, columns: list[Any]) -> Any:
    """Return the name or position of the first column that holds text, if any does."""
    try:
        table = np.asarray(X, dtype=object)
    except (ValueError, TypeError):
        return None
    for position, values in enumerate(table.T if table.ndim == 2 else ()):
        if any(isinstance(value, str | bytes) for value in values):
            return columns[position] if columns else position
    return None


def _require_finite(rows: Any, columns: list[Any], name: str) -> None:
    for part in slices(rows.shape[0], math.prod(rows.shape[1:])):
        block = rows[part]
        if np.isfinite(block.data if sparse.issparse(block) else block).all():
            continue
        block = block.toarray() if sparse.issparse(block) else block
        place = np.argwhere(~np.isfinite(block))[0]
        column = columns[place[1]] if columns else int(place[1])
        raise ValueError(
            f"Column {column!r} of {name} contains "
            f"{'NaN' if np.isnan(block[tuple(place)]) else 'infinity'}, first in row "
            f"{part.start + place[0]}. Your own net takes finite numbers only: impute or drop "
            "these values before it."
        )


def warn_if_rescaled(training: Rows, validation: Rows) -> None:
    """Warn of validation rows that seem to have missed, or had, a step of preprocessing."""
    most = min(1000, batch_size(int(np.prod(training.data.shape[1:]))))
    train, valid = (
        sample_of(rows, min(len(rows), most)).double().flatten(1) for rows in (training, validation)
    )
    deviation = train.std(0, correction=0)
    varies = deviation > 0
    if not bool(varies.any()):
        return
    squares = ((valid - train.mean(0)) / deviation)[:, varies].square().mean(0)
    if bool(squares.median() > 9) or (len(valid) >= 10 and bool(squares.mean() < 0.04)):
        warnings.warn(
            "X_val is on a far different scale from X. It must be in this estimator's own input "
            "space: in a Pipeline, set transform_input=['X_val'].",
            stacklevel=2,
        )
