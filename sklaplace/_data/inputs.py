"""From the rows that a user passes to the numbers that a network takes."""

import math
from dataclasses import dataclass
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from sklaplace._checks import arrow_nulls, on_host
from sklaplace._data.containers import require_rows
from sklaplace._data.encoding import Encoding, Surprises
from sklaplace._data.frames import (
    Table,
    check_column_order,
    column_labels,
    learn_columns,
    require_room,
)
from sklaplace._data.named_inputs import NamedEncoding, wrong_form
from sklaplace._data.partitions import Partitioned, applied, is_dask
from sklaplace._data.records import Records
from sklaplace._data.rows import slices
from sklaplace._data.tables import is_blank_row, is_named
from sklaplace._saving.tags import saved


@saved("encoding.table")
@dataclass(frozen=True)
class TableEncoding(Encoding):
    """Raw tables, through a fitted ``TabularEncoder``."""

    encoder: Any
    raw = True

    def columns(self) -> dict[str, Any]:
        found = {k: v for k, v in vars(self.encoder).items() if k in _COLUMN_ATTRIBUTES}
        return found | {"readings_": self.encoder.readings_}

    @property
    def n_features(self) -> int:
        return int(self.encoder.n_features_in_)

    @property
    def most_surprises(self) -> int:
        return self.n_features if self.encoder._layout.shares is None else 1

    def origin(self, width: int) -> np.ndarray:
        return np.concatenate([np.full(self.n_leading, -1), self.encoder._layout.origin])

    def unbounded(self, width: int) -> np.ndarray:
        layout = self.encoder._layout
        counted = np.isin(layout.quantities, list(layout.drifts))
        return np.isin(np.arange(width), self.n_leading + np.flatnonzero(~counted))

    def surprises(self, X: Any) -> Surprises:
        return self.encoder._layout.surprises(self.encoder._table(X))

    def of_training(self, X: Any) -> Any:
        return applied(lambda table: self.encoder._encode(table, training=True)[0], X)

    def __call__(self, X: Any, name: str = "X") -> Any:
        return applied(lambda table: self.encoder._encode(table)[0], X)


def require_table(X: Any) -> None:
    """Refuse a dict of inputs where a raw table is wanted, and a table that is too large."""
    if is_named(X):
        raise TypeError("X is a dict, which only a module of your own takes. Pass a data frame.")
    if hasattr(X, "shape") and not (is_dask(X) or isinstance(X, Partitioned)):
        require_room(X.shape, "The model", sparse_rows=sparse.issparse(X))


@saved("encoding.numeric")
@dataclass(frozen=True)
class NumericEncoding(Encoding):
    """Finite numbers for a user's own net, as an array or a CSR matrix. They are only checked.

    Attributes
    ----------
    owner
        The estimator that messages name.
    shape, labels, names
        A row's shape in ``fit``, a frame's column labels, and scikit-learn's feature names.
    """

    owner: str
    shape: tuple[int, ...]
    labels: list[str]
    names: np.ndarray | None

    def columns(self) -> dict[str, Any]:
        names = {} if self.names is None else {"feature_names_in_": self.names}
        return {"n_features_in_": self.shape[0], **names}

    def like_rows(self, values: np.ndarray) -> Any:
        return values.reshape(-1, *self.shape)

    def __call__(self, X: Any, name: str = "X") -> Any:
        if isinstance(X, Partitioned):
            return X.mapped(partial(self, name=name))
        if is_named(X):
            raise wrong_form(name, given_dict=True)
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.size > 0
        if (
            plain
            and X.shape[1:] == self.shape
            and (self.names is None or is_blank_row(X, *self.shape))
        ):
            _require_finite(X, [], name)  # scikit-learn's checks take longer than a prediction.
            return X
        checker, X = _checker(self.owner)(), on_host(X)
        if isinstance(X, Records):
            return _of_records(X.in_order_of(self.labels), self.owner, name)
        vars(checker).update(self.columns())
        rows = _numbers(checker, X, name, reset=False)
        check_column_order(_labels(X), self.labels, name)
        if rows.shape[1:] != self.shape:
            raise ValueError(
                f"{name} has rows of shape {rows.shape[1:]}, but {self.owner} was fitted on rows "
                f"of shape {self.shape}."
            )
        return rows


def encode_for_own_net(owner: str, X: Any) -> tuple[Encoding, Any]:
    """Learn the form of the training rows, and return it with their numbers."""
    encoding: Encoding
    if isinstance(X := on_host(X), Partitioned):
        encoding = encode_for_own_net(owner, X.head)[0]
    elif is_named(X):
        encoding = NamedEncoding.of(X)
    elif isinstance(X, Records):
        learn_columns(checker := _checker(owner)(), X)
        names = getattr(checker, "feature_names_in_", None)
        encoding = NumericEncoding(owner, X.shape[1:], _labels(X), names)
    else:
        rows = _numbers(checker := _checker(owner)(), X, "X", reset=True)
        names = getattr(checker, "feature_names_in_", None)
        return NumericEncoding(owner, rows.shape[1:], _labels(X), names), rows
    return encoding, encoding(X)


_COLUMN_ATTRIBUTES = ("n_features_in_", "feature_names_in_")


@cache
def _checker(owner: str) -> type:
    """Return an empty estimator class for scikit-learn's checks, whose messages name the class."""
    return type(owner, (BaseEstimator,), {})


def _labels(X: Any) -> list[str]:
    return list(map(str, column_labels(X) or ()))


def _numbers(checker: BaseEstimator, X: Any, name: str, *, reset: bool) -> Any:
    """Return finite numbers. A clean array is not copied."""
    require_rows(X, name)
    if (nulls := arrow_nulls(X)).any():  # The conversion below might fill them in.
        gaps = np.where(nulls, np.nan, 0).reshape(len(X), -1)
        _require_finite(gaps, column_labels(X) or [], name)
    if np.ma.is_masked(X):  # The conversion below would show what lies under the mask.
        X = np.where(X.mask, np.nan, X.data) if X.dtype.kind in "biuf" else X.tolist()
    columns = column_labels(X) or []
    for column, dtype in zip(columns, getattr(X, "dtypes", ()), strict=False):
        if str(dtype).lower().startswith(("date", "time", "duration", "period")):
            raise _not_numeric(name, column)
    options = {"accept_sparse": "csr", "allow_nd": True, "ensure_all_finite": False}
    try:
        rows = validate_data(checker, X, reset=reset, dtype="numeric", **options)
        if rows.dtype.kind == "O":
            rows = rows.astype(np.float64)
    except (ValueError, TypeError) as error:
        if (column := _text_column(X, columns)) is not None:
            raise _not_numeric(name, column) from error
        raise
    if rows.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold numbers; got dtype {rows.dtype}.")
    if rows.dtype.kind == "f":
        _require_finite(rows, columns, name)
    return rows


def _of_records(X: Records, owner: str, name: str) -> np.ndarray:
    """Return the finite numbers that records hold."""
    columns = Table(X, owner).columns()
    for column in columns:
        if column.values.dtype == object and not all(
            isinstance(v, Real | None) for v in column.values
        ):
            raise _not_numeric(name, column.name)
    rows = np.column_stack([column.values for column in columns])
    rows = rows.astype(np.float64) if rows.dtype == object else rows
    _require_finite(rows, X.columns, name)
    return rows


def _not_numeric(name: str, column: Any) -> ValueError:
    unrouted = " A Pipeline does not transform X_val unless transform_input names it."
    return ValueError(
        f"Column {column!r} of {name} is not numeric, and your own net takes numbers only. Put "
        "sklaplace.TabularEncoder before the estimator in a Pipeline, or use the built-in network."
        + unrouted
        * (name == "X_val")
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
