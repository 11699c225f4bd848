"""Reading the containers that carry tables. All knowledge of pandas and polars is here."""

import sys
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from sklaplace._data.memory import TooLargeError, total_memory


class Column(NamedTuple):
    """One column, out of its container."""

    name: Any
    values: np.ndarray
    categorical: bool = False  # declared so by its dtype
    zoned: bool = False  # datetime64 values that were converted to UTC
    factors: tuple[np.ndarray, np.ndarray] | None = None  # codes, and the values they index


class Table:
    """A non-empty frame, array, sparse matrix or list of rows."""

    def __init__(self, X: Any, reader: str) -> None:
        # A frame's library is already imported, so looking for it imports nothing.
        self._library = next(
            (
                name
                for name in ("pandas", "polars")
                if isinstance(X, getattr(sys.modules.get(name), "DataFrame", ()))
            ),
            None,
        )
        self.data: Any = X if self._library else _as_array(X, reader)
        if 0 in self.data.shape:
            _as_array(np.empty(self.data.shape), reader)  # raises the usual error
        self.labels = list(X.columns) if self._library else None

    def name(self, position: int) -> Any:
        """Return what an error calls a column: its label, or else its position."""
        return self.labels[position] if self.labels else int(position)

    def matrix(self) -> np.ndarray | None:
        """Return the table as float64 if its dtypes alone show that it is all numbers."""
        data = self.data
        if self._library == "pandas":
            plain = all(isinstance(d, np.dtype) and d.kind in "biuf" for d in data.dtypes)
            return data.to_numpy(dtype=np.float64) if plain else None
        if self._library is None and data.dtype.kind in "biuf":
            return data.astype(np.float64, copy=False)
        return None

    def columns(self) -> list[Column]:
        """Return the columns, in order."""
        if self._library == "pandas":
            return [_from_pandas(name, series) for name, series in self.data.items()]
        if self._library == "polars":
            return [_from_polars(series) for series in self.data.get_columns()]
        return [Column(position, values) for position, values in enumerate(self.data.T)]


def _as_array(X: Any, reader: str) -> np.ndarray:
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind != "c":
        return X
    if isinstance(X, list | tuple):
        rows, X = X, np.asarray(X)
        if X.dtype.kind in "USm":  # NumPy has turned any numbers into text or durations
            X = np.array(rows, dtype=object)
    elif np.ma.is_masked(X):
        X = np.where(X.mask, np.array("NaT", X.dtype) if X.dtype.kind in "mM" else None, X.data)
    X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False, estimator=reader)
    if not sparse.issparse(X):
        return X
    needed = 6 * 8 * X.shape[0] * X.shape[1]  # Encoding holds several copies.
    if needed > total_memory():
        raise TooLargeError(
            f"{reader} makes sparse rows dense, and {X.shape[0]:,} × {X.shape[1]:,} needs about "
            f"{needed / 1e9:,.0f} GB. Reduce the columns first, with TruncatedSVD for instance, or "
            "wrap a skorch net of your own, which gets sparse rows a batch at a time."
        )
    return X.toarray()


def _from_pandas(name: Any, series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return Column(name, series.to_numpy())
    if dtype.name in ("category", "str", "string"):
        codes, distinct = series.array.factorize(use_na_sentinel=False)
        levels = np.array(distinct.astype(object))
        levels[distinct.isna()] = None
        return Column(name, levels[codes], dtype.name == "category", factors=(codes, levels))
    if getattr(dtype, "tz", None) is not None:
        return Column(name, series.dt.tz_convert(None).to_numpy(), zoned=True)
    if dtype.kind == "f":
        return Column(name, series.to_numpy(dtype=np.float64, na_value=np.nan))
    if dtype.kind in "biu" and not series.hasnans:
        return Column(name, np.asarray(series))
    return Column(name, series.to_numpy(dtype=object, na_value=None))


def _from_polars(series: Any) -> Column:
    kind = series.dtype.base_type().__name__
    native = (
        series.dtype.is_float()
        or kind in ("Date", "Datetime", "Duration")
        # NumPy has no 128-bit integers, and would round large ones to make room for a gap.
        or (series.dtype.is_integer() and "128" not in kind and not series.null_count())
    )
    return Column(
        series.name,
        series.to_numpy() if native else np.fromiter(series.to_list(), object, len(series)),
        categorical=kind in ("Categorical", "Enum"),
        zoned=getattr(series.dtype, "time_zone", None) is not None,
    )
