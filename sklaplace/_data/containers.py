"""Refuse containers that hold rows in torch's way or that lack targets, and say what to pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from sklaplace._checks import as_array, on_host
from sklaplace._data.rows import callers_rows, name_rows
from sklaplace._data.tables import count_rows, is_named


def require_rows(
    X: Any, name: str = "X", *, n_rows: int | None = None, n_features: int | None = None
) -> None:
    """Refuse a data loader, a data set, and a tuple of tables such as ``(X, y)``.

    A tuple or a list of rows passes. Tables of one shape look like rows with two axes, so only the
    ``n_rows`` or ``n_features`` that are expected can tell those apart.
    """
    if isinstance(X, DataLoader | Dataset | Iterator):
        on_host(X)  # It has a better remedy for Arrow's reader.
        raise TypeError(
            f"{name} is a {type(X).__name__}, but must hold the rows themselves: an array, a "
            "tensor, a data frame or a dict of arrays. Gather a loader's batches with "
            "`X, y = map(torch.cat, zip(*loader))`, and a Dataset's through a "
            "DataLoader. Rows that do not fit in memory can be a memory map or a Dask array."
        )
    if not isinstance(X, tuple | list):
        return
    shapes = [_shape(item) for item in X[:3]]
    if not any(len(shape) > 1 for shape in shapes):
        return
    expected = n_rows in (None, len(X)) and (n_features is None or shapes[0][:1] == (n_features,))
    # More than a few arrays of one shape are rows, and later checks say what is wrong with them.
    if len(set(shapes)) > 1 or not (expected or len(X) > len(shapes)):
        raise TypeError(
            f"{name} is a {type(X).__name__} of arrays of the shapes "
            f"{', '.join(map(str, shapes))}, which are not its rows. Pass rows and targets apart, "
            "as in fit(X, y) and predict(X). A module with several inputs takes a dict of arrays, "
            "under the names of its arguments."
        )


def require_training_rows(owner: str, X: Any, y: Any) -> None:
    """Require rows and targets. ``y`` has a default only so that ``fit(loader)`` gets here."""
    require_rows(X, n_rows=count_rows(y))
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")


def _shape(item: Any) -> tuple[int, ...]:
    """Return an item's shape without converting it. A dict of inputs counts as a table."""
    if is_named(item):
        return (count_rows(item), len(item)) if item and all(map(count_rows, item.values())) else ()
    if isinstance(item, tuple | list):
        return (len(item), *(_shape(item[0]) if item else ()))
    return tuple(getattr(item, "shape", ()))


def require_complete(y: Any, name: str) -> None:
    """Raise if a target or a label is NaN, NaT, null or masked, and name its row."""
    y = on_host(y)
    try:
        values = as_array(y)
    except (TypeError, ValueError, RuntimeError):  # The checks that follow say what is wrong.
        return
    if not values.ndim or not values.size:
        return
    if values.dtype.kind == "O":
        gaps = np.frompyfunc(_is_gap, 1, 1)(values).astype(bool)
    else:
        gaps = values != values if values.dtype.kind in "fmM" else np.zeros(values.shape, bool)
    gaps |= np.ma.getmask(y) if np.ma.isMaskedArray(y) else False
    if len(rows := np.flatnonzero(gaps.reshape(len(gaps), -1).any(axis=1))):
        rows = callers_rows(rows)
        raise ValueError(
            f"{name} has a missing or unusable label or value in {name_rows(rows)}, counting "
            f"from 0. Input {name} contains NaN, NaT, None or a masked cell there: drop these "
            "rows, or fill them in."
        )


def _is_gap(value: Any) -> bool:
    if value is None or value is np.ma.masked:
        return True
    differs = value != value
    # Any comparison with pandas.NA gives pandas.NA.
    return bool(differs) if isinstance(differs, bool | np.bool_) else differs is value
