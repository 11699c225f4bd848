"""One view of arrays, pandas frames and polars frames, for reading and rewriting columns."""

import sys
from abc import ABC, abstractmethod
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

_MAX_DENSE_CELLS = 20_000_000


class Table(ABC):
    """Rows by columns. Methods return the kind of container that came in, and never change it."""

    def __init__(self, data: Any, names: list[Any] | None = None) -> None:
        self.data = data
        self.names = names
        self.n_rows, self.n_columns = data.shape

    def positions(self, columns: Any) -> list[int]:
        """Resolve names or positions; None is every column. A name wins over a position."""
        if columns is None:
            return list(range(self.n_columns))
        found = []
        for column in [columns] if isinstance(columns, str | Integral) else columns:
            if isinstance(column, bool | np.bool_):
                raise ValueError("columns takes names or positions, not a boolean mask.")
            if self.names is not None and column in self.names:
                found += [j for j, name in enumerate(self.names) if name == column]
            elif isinstance(column, Integral) and -self.n_columns <= int(column) < self.n_columns:
                found.append(int(column) % self.n_columns)
            else:
                has = self.names or f"{self.n_columns} columns with no names"
                raise ValueError(f"columns holds {column!r}, but X has {has}.")
        if not found:
            raise ValueError("columns is empty. Pass None for all of them.")
        return sorted(set(found))

    def numbers(self, columns: Any) -> tuple[list[int], np.ndarray]:
        """Return the positions of the chosen numeric columns, and their values with NaN in gaps.

        A column with no finite value has no scale, and is left out.
        """
        chosen = self.positions(columns)
        numeric = [j for j in chosen if self._is_numeric(j)]
        if columns is not None and (others := sorted(set(chosen) - set(numeric))):
            name = others[0] if self.names is None else self.names[others[0]]
            raise ValueError(f"Column {name!r} is not numeric. Leave it out of columns.")
        values = self._read(numeric) if numeric else np.empty((self.n_rows, 0))
        usable = np.flatnonzero(np.isfinite(values).any(axis=0))
        if not usable.size:
            raise ValueError(
                "X has no numeric column with a value to change. permuted_columns works on "
                "columns of any type."
            )
        values = values[:, usable]
        return [numeric[k] for k in usable], values

    @abstractmethod
    def gather(self, rows: np.ndarray) -> Any:
        """Return a table whose cell (i, j) is the cell (rows[i, j], j) of this one."""

    @abstractmethod
    def rewrite(self, rows: np.ndarray, positions: list[int], values: np.ndarray) -> Any:
        """Return the given rows, with floating-point values in the columns at the positions."""

    @abstractmethod
    def _is_numeric(self, position: int) -> bool:
        """Booleans, categories and dates are not."""

    @abstractmethod
    def _read(self, positions: list[int]) -> np.ndarray:
        """Return numeric columns as float64."""


class _Array(Table):
    """An array, with any axes after the first flattened into columns."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.reshape(len(array), -1))
        self._row_shape = array.shape[1:]

    def gather(self, rows: np.ndarray) -> Any:
        return self._restore(np.take_along_axis(self.data, rows, axis=0))

    def rewrite(self, rows: np.ndarray, positions: list[int], values: np.ndarray) -> Any:
        dtype = object if self.data.dtype == object else _float_dtype(self.data.dtype)
        result = self.data[rows].astype(dtype, copy=False)
        result[:, positions] = values
        return self._restore(result)

    def _restore(self, flat: np.ndarray) -> Any:
        return flat.reshape(len(flat), *self._row_shape)

    def _is_numeric(self, position: int) -> bool:
        return _holds_numbers(self.data[:, position])

    def _read(self, positions: list[int]) -> np.ndarray:
        return _to_float(self.data[:, positions])


class _Sparse(_Array):
    """A sparse matrix, worked on densely because noise fills every cell."""

    def __init__(self, matrix: Any) -> None:
        if (cells := matrix.shape[0] * matrix.shape[1]) > _MAX_DENSE_CELLS:
            raise ValueError(
                f"Outliers are made densely, and this sparse X has {cells:,} cells; the limit is "
                f"{_MAX_DENSE_CELLS:,}. Pass fewer rows, or X.toarray() if memory allows."
            )
        super().__init__(matrix.toarray())
        self._container = type(matrix)

    def _restore(self, flat: np.ndarray) -> Any:
        return self._container(flat)


class _Pandas(Table):
    def gather(self, rows: np.ndarray) -> Any:
        result = self._take(rows[:, 0])
        for j in range(self.n_columns):
            result.isetitem(j, self.data.iloc[rows[:, j], j].reset_index(drop=True))
        return result

    def rewrite(self, rows: np.ndarray, positions: list[int], values: np.ndarray) -> Any:
        result = self._take(rows)
        dtypes = list(self.data.dtypes)
        for j, column in zip(positions, values.T, strict=True):
            if isinstance(dtypes[j], np.dtype):
                result.isetitem(j, column.astype(_float_dtype(dtypes[j])))
            else:  # nullable columns stay nullable
                nullable = "Float32" if str(dtypes[j]) == "Float32" else "Float64"
                result.isetitem(j, sys.modules["pandas"].array(column, dtype=nullable))
        return result

    def _take(self, rows: np.ndarray) -> Any:
        return self.data.iloc[rows].reset_index(drop=True)

    def _is_numeric(self, position: int) -> bool:
        column = self.data.iloc[:, position]
        if column.dtype == object:
            return _holds_numbers(column.to_numpy())
        return column.dtype.kind in "iuf"

    def _read(self, positions: list[int]) -> np.ndarray:
        return np.column_stack([_to_float(self.data.iloc[:, j].to_numpy()) for j in positions])


class _Polars(Table):
    def gather(self, rows: np.ndarray) -> Any:
        return type(self.data)([column.gather(rows[:, j]) for j, column in enumerate(self.data)])

    def rewrite(self, rows: np.ndarray, positions: list[int], values: np.ndarray) -> Any:
        polars = sys.modules["polars"]
        columns = []
        for j, column in zip(positions, values.T, strict=True):
            old = self.data.to_series(j)
            dtype = polars.Float32 if old.dtype == polars.Float32 else polars.Float64
            new = polars.Series(old.name, column).cast(dtype)
            columns.append(new.fill_nan(None) if old.null_count() else new)
        return self.data[rows].with_columns(columns)

    def _is_numeric(self, position: int) -> bool:
        return self.data.to_series(position).dtype.is_numeric()

    def _read(self, positions: list[int]) -> np.ndarray:
        return np.column_stack([self.data.to_series(j).cast(float).to_numpy() for j in positions])


def as_table(X: Any) -> Table:
    """Wrap rows of any supported kind. Neither pandas nor polars is imported."""
    kinds = [
        kind
        for library, kind in [("pandas", _Pandas), ("polars", _Polars)]
        if library in sys.modules and isinstance(X, sys.modules[library].DataFrame)
    ]
    data: Any = X if kinds or sparse.issparse(X) else _as_array(X)
    if len(data.shape) < 2 or 0 in data.shape:
        raise ValueError(
            "X must be an array or data frame with at least one row and one column; "
            f"got {type(X).__name__} of shape {data.shape}."
        )
    if kinds:
        return kinds[0](data, list(data.columns))
    return _Sparse(data) if sparse.issparse(data) else _Array(data)


def _as_array(X: Any) -> np.ndarray:
    array = np.asarray(X)
    if array.dtype.kind in "US" and not isinstance(X, np.ndarray):
        return np.asarray(X, dtype=object)  # or a list's numbers would turn into strings
    return array


def _float_dtype(dtype: np.dtype) -> type:
    return np.float32 if dtype in (np.float16, np.float32) else np.float64


def _is_gap(cell: Any) -> bool:
    return cell is None or cell is getattr(sys.modules.get("pandas"), "NA", None)


def _holds_numbers(column: np.ndarray) -> bool:
    if column.dtype != object:
        return column.dtype.kind in "iuf"
    return all(
        _is_gap(cell) or (isinstance(cell, Real | Decimal) and not isinstance(cell, bool))
        for cell in column
    )


def _to_float(cells: np.ndarray) -> np.ndarray:
    if cells.dtype == object:
        cells = np.frompyfunc(lambda cell: np.nan if _is_gap(cell) else cell, 1, 1)(cells)
    return cells.astype(np.float64)
