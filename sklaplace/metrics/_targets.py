"""Shapes and averages that the regression metrics share, for one target or several."""

from typing import Any

import numpy as np

from sklaplace._checks import check_option

from ._validation import as_floats, relative_weights


def as_targets(values: Any, name: str) -> np.ndarray:
    """Return ``(n, k)``, so that a vector and a column never broadcast to a square."""
    array = as_floats(values, name)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (n,) or (n, k); got {array.shape}.")
    return array.reshape(len(array), -1)


def check_same_shape(array: np.ndarray, name: str, other: np.ndarray, other_name: str) -> None:
    if array.shape != other.shape:
        raise ValueError(
            f"{name} and {other_name} must have the same (rows, targets), but have "
            f"{array.shape} and {other.shape}. They are never broadcast."
        )


def check_std(y_std: Any, mean: np.ndarray) -> np.ndarray:
    std = as_floats(y_std, "y_std")
    std = np.full_like(mean, std) if std.ndim == 0 else as_targets(std, "y_std")
    check_same_shape(std, "y_std", mean, "y_mean")
    if std.min() < 0:
        raise ValueError(
            f"y_std is negative in row {np.argwhere(std < 0)[0, 0]}. "
            "The arguments come in the order y_mean, y_std."
        )
    return std


def interval_ends(y_interval: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return lower and upper ends, both ``(n, k)``. An interval may be open-ended."""
    interval = as_floats(y_interval, "y_interval", allow_infinity=True)
    if interval.ndim not in (2, 3) or interval.shape[-1] != 2:
        raise ValueError(
            f"y_interval must have shape (n, 2) or (n, k, 2); got {interval.shape}. "
            "Build it with numpy.stack([lower, upper], axis=-1)."
        )
    lower, upper = np.moveaxis(interval.reshape(len(interval), -1, 2), -1, 0)
    bad = (lower > upper) | np.isposinf(lower) | np.isneginf(upper)
    if bad.any():
        raise ValueError(
            f"y_interval does not run from a lower to an upper end in row {np.argwhere(bad)[0, 0]}."
        )
    return lower, upper


def over_rows(values: np.ndarray, sample_weight: Any) -> np.ndarray:
    """Average each target's values. A row of no weight is dropped, even an infinite one."""
    weights = relative_weights(sample_weight, len(values))
    return np.average(values[weights > 0], axis=0, weights=weights[weights > 0])


def over_targets(values: np.ndarray, multioutput: str) -> float | np.ndarray:
    check_option("multioutput", multioutput, ("uniform_average", "raw_values"))
    return values if multioutput == "raw_values" else float(values.mean())
