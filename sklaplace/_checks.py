"""Checks of arguments and weights, with messages that name the argument and its range."""

import math
import sys
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import narwhals as nw
import numpy as np
import torch
from sklearn.utils import check_random_state

from sklaplace._data.records import Records, are_records

#: What runs a lazy frame of polars, Spark or narwhals; Arrow's data set or reader; DuckDB's query.
_RUNNERS = ("collect", "to_table", "read_all", "fetchdf")


def _listing(options: Iterable[str]) -> str:
    return ", ".join(map(repr, options))


def check_option(name: str, value: Any, options: Iterable[str]) -> None:
    """Require one of some strings."""
    options = list(options)
    if not (isinstance(value, str) and value in options):
        raise ValueError(f"{name} must be one of {_listing(options)}; got {value!r}.")


def is_number(value: Any) -> bool:
    """Tell whether a value is one finite real number, and not a boolean."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_integer(value: Any) -> bool:
    """Tell whether a value is one integer, and not a boolean."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_auto(value: Any) -> bool:
    """Tell whether a value is the string "auto"."""
    return isinstance(value, str) and value == "auto"


def check_positive(name: str, value: Any, *, zero: bool = False) -> float:
    """Return a finite number above 0, or of at least 0 if ``zero`` is allowed."""
    if not (is_number(value) and (value > 0 or (zero and value == 0))):
        wanted = "finite number of at least 0" if zero else "positive, finite number"
        raise ValueError(f"{name} must be a {wanted}; got {value!r}.")
    return float(value)


def check_positive_or(name: str, value: Any, options: Iterable[str]) -> None:
    """Require a positive number, or one of some strings."""
    options = list(options)
    if not (value in options if isinstance(value, str) else is_number(value) and value > 0):
        raise ValueError(
            f"{name} must be a positive, finite number or one of {_listing(options)}; "
            f"got {value!r}."
        )


def check_numbers_or(name: str, value: Any, options: Iterable[str], *, zero: bool) -> None:
    """Require a positive number (or zero, if allowed), a list of them, or one of some strings."""
    options = list(options)
    if isinstance(value, str):
        valid = value in options
    else:
        items = list(value) if np.iterable(value) else [value]
        valid = bool(items) and all(is_number(v) and (v > 0 or (zero and v == 0)) for v in items)
    if not valid:
        raise ValueError(
            f"{name} must be a finite number {'of at least' if zero else 'above'} 0, a list of "
            f"them, or one of {_listing(options)}; got {value!r}."
        )


def broadcast(name: str, value: Any, size: int, unit: str) -> np.ndarray:
    """Return one number, or one for each ``unit``, as ``size`` numbers."""
    values = np.array(value, dtype=np.float64)
    if values.ndim and len(values) != size:
        raise ValueError(
            f"{name} has {len(values)} values, but needs one number, or {size}: one for {unit}."
        )
    return np.full(size, values)


def check_count(name: str, value: Any, *, least: int = 1) -> int:
    """Return an integer of at least ``least``."""
    if not (is_integer(value) and value >= least):
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise ValueError(f"{name} must be {wanted}; got {value!r}.")
    return int(value)


def check_count_or(name: str, value: Any, option: str | None) -> int | None:
    """Return a positive integer, or None if the value is ``option``, such as ``"auto"``."""
    if isinstance(value, str | None) and value == option:
        return None
    if not (is_integer(value) and value > 0):
        raise ValueError(f"{name} must be {option!r} or a positive integer; got {value!r}.")
    return int(value)


def check_n_jobs(n_jobs: Any) -> None:
    """Require what joblib takes: None, or an integer other than 0."""
    if not (n_jobs is None or (is_integer(n_jobs) and n_jobs)):
        raise ValueError(f"n_jobs must be None, or an integer other than 0; got {n_jobs!r}.")


def check_verbose(verbose: Any) -> None:
    """Require a boolean, or an integer that is not negative."""
    if not (isinstance(verbose, Integral | np.bool_) and int(verbose) >= 0):
        raise ValueError(f"verbose must be a boolean or an integer of at least 0; got {verbose!r}.")


def check_fraction(name: str, value: Any, *, zero: bool = False, one: bool = False) -> float:
    """Return a number between 0 and 1. ``zero`` and ``one`` allow the ends themselves."""
    if is_number(value) and (0 < value < 1 or (zero and value == 0) or (one and value == 1)):
        return float(value)
    low, high = "at least" if zero else "above", "at most" if one else "below"
    message = f"{name} must be a number {low} 0 and {high} 1; got {value!r}."
    if is_number(value) and 1 <= (percent := float(value)) < 100:
        message += f" For {percent:g}%, pass {percent / 100:g}, as in {name}={percent / 100:g}."
    raise ValueError(message)


def on_host(value: Any) -> Any:
    """Return a tensor from any device, or each in a list, as an array; and unwrap other data.

    That is a narwhals frame, an Arrow ``RecordBatch`` and skorch's ``SliceDataset``. A list of
    dicts becomes ``Records``. Anything else is passed on, but for a query that has yet to run.
    """
    if type(value) in (np.ndarray, Records):
        return value
    if are_records(value):
        return Records(value)
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        return [np.asarray(on_host(item))[()] for item in value]
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, nw.DataFrame | nw.Series):
        return value.to_native()
    if (arrow := sys.modules.get("pyarrow")) and isinstance(value, arrow.RecordBatch):
        return arrow.Table.from_batches([value])
    if method := next((name for name in _RUNNERS if hasattr(type(value), name)), None):
        raise TypeError(
            f"A {type(value).__name__} has no rows until it is run, and each run may order them "
            f"differently. Call its {method}() once, and take both X and y from the result."
        )
    is_view = isinstance(value, Sequence) and hasattr(value, "__array__")
    return np.asarray(value) if is_view else value


def as_array(value: Any, dtype: Any = None) -> np.ndarray:
    """Return ``np.asarray``, with ``None`` wherever Arrow has a null.

    NumPy would get one of the values in place of a null in Arrow's dictionary type.
    """
    value = on_host(value)
    if (nulls := arrow_nulls(value)).any():
        value = np.where(nulls, np.array(None), np.asarray(value, object))
    return np.asarray(value, dtype)


def arrow_nulls(value: Any) -> np.ndarray:
    """Mark the nulls of Arrow data, in pandas or not. Other data gets a single ``False``."""
    arrow, pandas = sys.modules.get("pyarrow"), sys.modules.get("pandas")
    if arrow and isinstance(value, arrow.Array | arrow.ChunkedArray):
        return np.asarray(value.is_null())
    if arrow and isinstance(value, arrow.Table) and any(it.null_count for it in value.columns):
        return np.column_stack(list(map(arrow_nulls, value.columns)))
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index):
        dtypes = value.dtypes if value.ndim == 2 else [value.dtype]
        if any(isinstance(dtype, pandas.ArrowDtype) for dtype in dtypes):
            return np.asarray(value.isna())
    return np.zeros((), bool)


def check_weights(sample_weight: Any, n_rows: int, name: str = "sample_weight") -> np.ndarray:
    """Return one finite float64 weight a row, none negative and not all zero."""
    sample_weight = on_host(sample_weight)
    try:
        weights = as_array(1 if sample_weight is None else sample_weight, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numeric: {error}") from error
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        found = f"{len(weights)} values" if weights.ndim == 1 else f"shape {weights.shape}"
        raise ValueError(f"{name} has {found} for {n_rows} rows; expected shape ({n_rows},).")
    if not np.isfinite(weights).all() or np.ma.is_masked(sample_weight):
        raise ValueError(f"{name} holds NaN or infinity, or a masked value.")
    if n_rows and (weights.min() < 0 or weights.max() == 0):
        raise ValueError(f"{name} must not be negative, nor zero for every row.")
    return weights


def resolve_seed(random_state: Any) -> tuple[int, bool]:
    """Return a seed, and whether another fit would get the same one."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31 - 1)), False
    if is_integer(random_state) and 0 <= int(random_state) < 2**32:
        return int(random_state), True
    raise ValueError(
        "random_state must be an integer from 0 to 2**32 - 1, a numpy.random.RandomState or None; "
        f"got {random_state!r}."
    )


def make_rng(random_state: Any) -> np.random.Generator:
    """Return a generator. None gets fresh entropy, and never NumPy's global state."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31 - 1)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "random_state must be None, an integer from 0 up, or a NumPy Generator or "
            f"RandomState; got {random_state!r}."
        ) from error
