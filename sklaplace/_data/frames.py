"""Read and rewrite the columns of frames, records, arrays and sparse matrices.

Polars and Arrow go through narwhals. pandas is handled directly, because its labels may repeat,
its object and extension columns have no narwhals dtype, and a wrapper for each column is slow.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import (
    get_pandas,
    is_pandas_dataframe,
    is_polars_dataframe,
    is_pyarrow_chunked_array,
    is_pyarrow_table,
)
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from sklaplace._checks import on_host
from sklaplace._data.memory import TooLargeError, total_memory
from sklaplace._data.records import Records
from sklaplace._data.rows import callers_rows

_MAX_DENSE_CELLS = 20_000_000
_MOST_SPARSE_BYTES = 10e9
_BYTES_PER_CELL = 48


def column_labels(X: Any) -> list[Any] | None:
    """Return the column labels of a pandas, polars or Arrow frame or of records; else None."""
    if isinstance(X, Records):
        return X.columns
    if is_pyarrow_table(X):
        return list(X.column_names)
    return list(X.columns) if is_pandas_dataframe(X) or is_polars_dataframe(X) else None


def learn_columns(estimator: Any, X: Any) -> None:
    """Set scikit-learn's ``n_features_in_`` and any ``feature_names_in_``, from records too."""
    records = isinstance(X, Records)
    validate_data(estimator, np.empty((0, X.shape[1])) if records else X, skip_check_array=True)
    if records and all(isinstance(key, str) for key in X.columns):
        estimator.feature_names_in_ = np.array(X.columns, object)


def check_column_order(labels: Sequence[str], fitted: Sequence[str], name: str = "X") -> None:
    """Refuse labels that differ from those of ``fit``, and name the first that does.

    scikit-learn does not say which column moved, and ignores labels such as integers. Pass the
    labels as the message should show them. Lists of different lengths are left to the caller.
    """
    if len(labels) == len(fitted) and list(labels) != list(fitted):
        found, wanted = next(p for p in zip(labels, fitted, strict=True) if p[0] != p[1])
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
            f"Column {found}{'' if name == 'X' else f' of {name}'} is where {wanted} was."
        )


class Column(NamedTuple):
    """One column's values as an array, and the facts about its dtype that the array loses."""

    name: Any  # its label, or else its position
    values: np.ndarray
    categorical: bool = False  # declared so by its dtype
    zone: Any = None  # the time zone, or its name, of datetime64 values that are now in UTC
    factors: tuple[np.ndarray, np.ndarray] | None = None  # codes, and the values they index
    order: np.ndarray | None = None  # the levels of an ordered dtype


class Table:
    """A non-empty frame, array, sparse matrix or list of rows, which no method changes.

    ``data`` is the frame or the records, or else a dense array of two axes. ``reader`` is
    the name of the estimator or function, for error messages.
    """

    def __init__(self, X: Any, reader: str) -> None:
        self.labels = column_labels(X := on_host(X))
        self.data: Any = _as_array(X, reader) if self.labels is None else X
        self.n_rows, self.n_columns = self.data.shape
        if not (self.n_rows and self.n_columns):
            _as_array(np.empty(self.data.shape), reader)  # raises the usual error
        if isinstance(X, Records):
            X.require_same_keys(callers_rows(np.arange(len(X))))
        self._restore: Callable[[np.ndarray], Any] = np.asarray

    @classmethod
    def flattened(cls, X: Any) -> Self:
        """Take rows of any shape. New rows come back in that shape, and sparse if ``X`` is."""
        is_frame = column_labels(X := on_host(X)) is not None
        data = X if is_frame or sparse.issparse(X) else _from_rows(X)
        if len(data.shape) < 2 or 0 in data.shape:
            raise ValueError(
                "X must be an array or data frame with at least one row and one column; "
                f"got {type(X).__name__} of shape {data.shape}."
            )
        if not sparse.issparse(X):
            table = cls(data if is_frame else data.reshape(len(data), -1), "sklaplace")
            table._restore = lambda flat: flat.reshape(len(flat), *data.shape[1:])
            return table
        if (cells := X.shape[0] * X.shape[1]) > _MAX_DENSE_CELLS:
            raise ValueError(
                f"Outliers are made densely, and this sparse X has {cells:,} cells; the limit is "
                f"{_MAX_DENSE_CELLS:,}. Pass fewer rows, or X.toarray() if memory allows."
            )
        table = cls(X.toarray(), "sklaplace")
        table._restore = type(X)
        return table

    def name(self, position: int) -> Any:
        """Return what an error calls a column: its label, or else its position."""
        return self.labels[position] if self.labels else int(position)

    def matrix(self) -> np.ndarray | None:
        """Return the table as float64 if its dtypes alone show that it is all numbers.

        A polars frame gives None, because saved detectors hashed its rows as read by ``columns``.
        """
        data = self.data
        if not self.labels:
            return data.astype(np.float64, copy=False) if data.dtype.kind in "biuf" else None
        if is_pandas_dataframe(data):
            plain = all(isinstance(d, np.dtype) and d.kind in "biuf" for d in data.dtypes)
            return data.to_numpy(dtype=np.float64) if plain else None
        if is_pyarrow_table(data) and all(d.is_numeric() for d in self._frame.schema.dtypes()):
            return np.asarray(data, dtype=np.float64)
        return None

    def columns(self) -> list[Column]:
        """Return the columns, in order."""
        if not self.labels:
            return [Column(position, values) for position, values in enumerate(self.data.T)]
        if isinstance(self.data, Records):
            return [Column(name, self.data.values_of(name)) for name in self.labels]
        if is_pandas_dataframe(self.data):
            return [_from_pandas(name, series) for name, series in self.data.items()]
        return list(map(_from_narwhals, self.labels, self._frame.iter_columns()))

    def positions(self, columns: Any, name: str = "columns") -> list[int]:
        """Resolve names or positions; None is every column. A name wins over a position."""
        if columns is None:
            return list(range(self.n_columns))
        found = []
        for column in [columns] if isinstance(columns, str | Integral) else columns:
            if isinstance(column, bool | np.bool_):
                raise ValueError(f"{name} takes names or positions, not a boolean mask.")
            if self.labels and column in self.labels:
                found += [j for j, label in enumerate(self.labels) if label == column]
            elif isinstance(column, Integral) and -self.n_columns <= int(column) < self.n_columns:
                found.append(int(column) % self.n_columns)
            else:
                has = self.labels or f"{self.n_columns} columns with no names"
                raise ValueError(f"{name} holds {column!r}, but X has {has}.")
        if not found:
            raise ValueError("columns is empty. Pass None for all of them.")
        return sorted(set(found))

    def numbers(self, columns: Any) -> tuple[list[int], np.ndarray]:
        """Return the positions of the chosen numeric columns, and their values with NaN in gaps.

        Booleans, categories and dates are not numeric. A column with no finite value is left out.
        """
        every = self.columns()
        floats = {j: _as_floats(every[j]) for j in self.positions(columns)}
        if columns is not None and (others := [j for j, v in floats.items() if v is None]):
            name = self.name(others[0])
            raise ValueError(f"Column {name!r} is not numeric. Leave it out of columns.")
        usable = {j: v for j, v in floats.items() if v is not None and np.isfinite(v).any()}
        if not usable:
            raise ValueError(
                "X has no numeric column with a value to change. permuted_columns works on "
                "columns of any type."
            )
        return list(usable), np.array(list(usable.values())).T

    def gather(self, rows: np.ndarray) -> Any:
        """Return rows of the same kind, whose cell (i, j) is this table's cell (rows[i, j], j)."""
        if not self.labels:
            return self._restore(np.take_along_axis(self.data, rows, axis=0))
        if isinstance(self.data, Records):
            pairs = zip(self.columns(), rows.T, strict=True)
            return Records.of_columns(self.labels, (column.values[at] for column, at in pairs))
        if is_pandas_dataframe(self.data):
            new = [self.data.iloc[at, j].reset_index(drop=True) for j, at in enumerate(rows.T)]
        else:
            new = [series[rows[:, j]] for j, series in enumerate(self._frame.iter_columns())]
        return self._with_columns(rows[:, 0], dict(enumerate(new)))

    def rewrite(self, rows: np.ndarray, positions: list[int], values: np.ndarray) -> Any:
        """Return the given rows, with floating-point values in the columns at the positions."""
        if not self.labels:
            dtype = object if self.data.dtype == object else _float_dtype(self.data.dtype)
            result = self.data[rows].astype(dtype, copy=False)
            result[:, positions] = values
            return self._restore(result)
        if isinstance(self.data, Records):
            given = dict(zip(positions, values.T, strict=True))
            every = (given.get(j, column.values[rows]) for j, column in enumerate(self.columns()))
            return Records.of_columns(self.labels, every)
        if is_pandas_dataframe(self.data):
            old, convert = list(self.data.dtypes), _to_pandas
        else:
            old, convert = list(self._frame.iter_columns()), _to_narwhals
        new = {j: convert(column, old[j]) for j, column in zip(positions, values.T, strict=True)}
        return self._with_columns(rows, new)

    @cached_property
    def _frame(self) -> nw.DataFrame[Any]:
        data = self.data
        if is_pyarrow_table(data):  # Its names may repeat, which narwhals refuses.
            data = data.rename_columns([str(j) for j in range(self.n_columns)])
        return nw.from_native(data, eager_only=True)

    def _with_columns(self, rows: np.ndarray, new: dict[int, Any]) -> Any:
        """Return some rows of a frame under a fresh index, with new columns at some positions."""
        if is_pandas_dataframe(self.data):
            result = self.data.iloc[rows].reset_index(drop=True)
            for position, column in new.items():
                result.isetitem(position, column)
            return result
        columns = [new.get(j, old) for j, old in enumerate(self._frame[rows].iter_columns())]
        result = nw.from_dict({series.name: series for series in columns}).to_native()
        return result.rename_columns(self.labels) if is_pyarrow_table(result) else result


def require_room(shape: tuple[int, ...], reader: str, *, sparse_rows: bool = False) -> None:
    """Refuse a table that would not fit in memory once it is dense, encoded and trained on."""
    needed, room = _BYTES_PER_CELL * math.prod(shape), float(total_memory())
    if needed > (room := min(room, _MOST_SPARSE_BYTES) if sparse_rows else room):
        what = "makes sparse rows dense" if sparse_rows else "holds several copies of a table"
        raise TooLargeError(
            f"{reader} {what}, and {' × '.join(f'{size:,}' for size in shape)} needs about "
            f"{needed / 1e9:,.1f} GB, where there is room for {room / 1e9:,.1f}. Pass fewer rows; "
            "reduce the columns first, with TruncatedSVD for instance; or wrap a skorch net of "
            "your own, which gets rows a batch at a time."
        )


def _from_rows(X: Any) -> np.ndarray:
    """Return an array in which NumPy has not turned a list's numbers into text or durations."""
    array = np.asarray(on_host(X))
    coerced = array.dtype.kind in "USm" and isinstance(X, list | tuple)
    return np.array(X, dtype=object) if coerced else array


def _as_array(X: Any, reader: str) -> np.ndarray:
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind != "c":
        return X
    if isinstance(X, list | tuple):
        X = _from_rows(X)
    elif np.ma.is_masked(X):
        X = np.where(X.mask, np.array("NaT", X.dtype) if X.dtype.kind in "mM" else None, X.data)
    X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False, estimator=reader)
    if not sparse.issparse(X):
        return X
    require_room(X.shape, reader, sparse_rows=True)
    return X.toarray()


def _from_pandas(name: Any, series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return Column(name, series.to_numpy())
    if dtype.name in ("category", "str", "string"):
        codes, distinct = series.array.factorize(use_na_sentinel=False)
        levels = np.array(distinct.astype(object))
        levels[distinct.isna()] = None
        order = np.array(dtype.categories.astype(object)) if getattr(dtype, "ordered", 0) else None
        return Column(name, levels[codes], dtype.name == "category", None, (codes, levels), order)
    if dtype.name.startswith("dictionary"):
        return _from_dictionary(name, series.array.__arrow_array__())
    if getattr(dtype, "tz", None) is not None:
        return Column(name, series.dt.tz_convert(None).to_numpy(), zone=dtype.tz)
    if dtype.kind == "f":
        return Column(name, series.to_numpy(dtype=np.float64, na_value=np.nan))
    if dtype.kind in "biu" and not series.hasnans:
        return Column(name, np.asarray(series))
    return Column(name, series.to_numpy(dtype=object, na_value=None))


def _from_dictionary(name: Any, array: Any) -> Column:
    """Read Arrow's categorical type. It is decoded first, or NumPy gets values in its gaps."""
    decoded = nw.from_native(array.cast(array.type.value_type), series_only=True)
    order = None
    if array.type.ordered and array.num_chunks:
        order = np.array(array.unify_dictionaries().chunk(0).dictionary.to_pylist(), object)
    return _from_narwhals(name, decoded)._replace(categorical=True, order=order)


def _from_narwhals(name: Any, series: Any) -> Column:
    dtype = series.dtype
    kind = type(dtype).__name__
    if kind == "Categorical" and is_pyarrow_chunked_array(series.to_native()):
        return _from_dictionary(name, series.to_native())
    # NumPy has no 128-bit integers, and would round large ones to make room for a gap.
    exact = kind in ("Float32", "Float64", "Boolean", "String", "Date", "Datetime", "Duration") or (
        dtype.is_integer() and "128" not in kind and not series.null_count()
    )
    return Column(
        name,
        series.to_numpy() if exact else np.fromiter(series.to_list(), object, len(series)),
        categorical=kind in ("Categorical", "Enum"),
        zone=getattr(dtype, "time_zone", None),
        order=np.array(dtype.categories, object) if kind == "Enum" else None,
    )


def _as_floats(column: Column) -> np.ndarray | None:
    """Return a numeric column as float64 with NaN in its gaps, and None for any other."""
    values = column.values
    if values.dtype != object or column.categorical:
        return values.astype(np.float64, copy=False) if values.dtype.kind in "iuf" else None
    gaps = {type(None), type(getattr(get_pandas(), "NA", None))}
    for kind in set(map(type, values)) - gaps:
        if not issubclass(kind, Real | Decimal) or issubclass(kind, bool | np.timedelta64):
            return None
    return np.array([np.nan if type(cell) in gaps else cell for cell in values], dtype=np.float64)


def _float_dtype(dtype: np.dtype) -> type:
    return np.float32 if dtype in (np.float16, np.float32) else np.float64


def _to_pandas(values: np.ndarray, old: Any) -> Any:
    """Return floats to replace a column of dtype ``old``. A nullable column stays nullable."""
    if isinstance(old, np.dtype):
        return values.astype(_float_dtype(old))
    return get_pandas().array(values, dtype="Float32" if str(old) == "Float32" else "Float64")


def _to_narwhals(values: np.ndarray, old: Any) -> Any:
    """Return floats to replace the series ``old``. Gaps are nulls if it had any."""
    values = values.astype(np.float32 if old.dtype == nw.Float32 else np.float64)
    new = nw.new_series(old.name, values, backend=old.implementation)
    return new.fill_nan(None) if old.null_count() else new
