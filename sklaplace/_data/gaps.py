"""Refuse missing targets, which a conversion to numbers would turn into values."""

from typing import Any

import numpy as np

from sklaplace._data.rows import callers_rows, name_rows


def require_complete(y: Any, name: str) -> None:
    """Raise if a target or a label is NaN, NaT, null or masked, and name its row."""
    try:
        values = np.asarray(y)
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
