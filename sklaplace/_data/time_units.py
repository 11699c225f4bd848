"""Targets that are durations or dates. They count ticks of the unit that they had in ``fit``."""

import datetime
from typing import Any

import numpy as np


def time_unit(y: Any) -> str | None:
    """Return NumPy's name for the dtype of durations or dates, and ``None`` for other targets."""
    times = _as_times(y)
    return None if times is None else times.dtype.name


def fitted_unit(estimator: Any) -> str | None:
    """Return the ``time_unit`` that an estimator predicts in, if it was fitted to such targets."""
    return getattr(estimator, "_time_unit_", None)


def remember_unit(estimator: Any, unit: str | None) -> None:
    """Note on an estimator which unit it has been fitted in."""
    if unit is None:
        vars(estimator).pop("_time_unit_", None)
    else:
        estimator._time_unit_ = unit


def in_ticks(y: Any, unit: str | None, name: str) -> Any:
    """Return durations, or dates since 1970, as floats in a ``time_unit``. Pass numbers on."""
    if (times := _as_times(y)) is None:
        return y
    if unit is not None and times.dtype.kind == np.dtype(unit).kind:
        spans = times - np.zeros((), unit) if times.dtype.kind == "M" else times
        step, count = np.datetime_data(unit)
        try:
            return spans / np.timedelta64(count, step)  # type: ignore[call-overload]
        except TypeError:  # A month has no fixed number of days.
            pass
    raise ValueError(
        f"{name} has the dtype {times.dtype}, but the targets in training were "
        f"{unit or 'plain numbers'}. Give {name} the same dtype and unit."
    )


def _as_times(y: Any) -> np.ndarray | None:
    if y is None or getattr(getattr(y, "dtype", None), "kind", None) in tuple("biuf"):
        return None
    try:
        values = np.asarray(y)
    except (TypeError, ValueError):  # The checks of the targets say what is wrong.
        return None
    if values.dtype.kind == "O" and values.size:
        cells = values.ravel().tolist()
        if all(isinstance(cell, datetime.timedelta | datetime.date) for cell in cells):
            values = np.array(list(map(_as_numpy, cells))).reshape(values.shape)
    return values if values.dtype.kind in "mM" else None


def _as_numpy(cell: Any) -> Any:
    """Convert pandas' or Python's duration or date. One with a time zone is read in UTC."""
    if hasattr(cell, "to_numpy"):
        return cell.to_numpy()
    if isinstance(cell, datetime.timedelta):
        return np.timedelta64(cell)
    zoned = getattr(cell, "tzinfo", None) is not None
    return np.datetime64(cell.astimezone(datetime.UTC).replace(tzinfo=None) if zoned else cell)
