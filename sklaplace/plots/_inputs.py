"""Checks and conversions of the arguments that the displays share."""

from typing import Any

import numpy as np

from sklaplace._checks import is_integer
from sklaplace._data.tables import count_rows
from sklaplace._predictions import outlier_rows
from sklaplace.metrics._targets import as_targets, check_same_shape, check_std


def name_of(estimator: Any, name: str | None) -> str:
    """Return the name that was given, or else that of the estimator's class."""
    return type(estimator).__name__ if name is None else name


def one_target(target: Any, **arrays: Any) -> list[np.ndarray]:
    """Return one target's column of each array. ``y_std`` may be a scalar, if not the first."""
    (first_name, first), *others = arrays.items()
    columns = [as_targets(first, first_name)]
    for name, values in others:
        is_std = name == "y_std"
        columns.append(check_std(values, columns[0]) if is_std else as_targets(values, name))
        check_same_shape(columns[-1], name, columns[0], first_name)
    count = columns[0].shape[1]
    if target is None and count == 1:
        target = 0
    if not (is_integer(target) and 0 <= target < count):
        raise ValueError(
            f"There are {count} target(s), and a plot shows one. Pass its position as target, "
            f"from 0 to {count - 1}; got {target!r}."
        )
    return [values[:, int(target)] for values in columns]


def given_outliers(outliers: Any, X: Any, asker: str) -> Any:
    """Return outlier rows, from rows or from a generator."""
    if not callable(outliers) and not count_rows(outliers):
        raise ValueError(
            "outliers must be rows (an array or data frame, not empty), or a function that makes "
            f"them from X; got {type(outliers).__name__}."
        )
    return outlier_rows(outliers, X, asker)
