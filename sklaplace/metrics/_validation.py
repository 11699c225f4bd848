"""Checks of the arrays that metrics take. Each error names the argument at fault."""

from typing import Any

import numpy as np
import torch

from sklaplace._checks import as_array, check_weights, on_host

# Rows of float32 or rounded probabilities miss 1 by less than this; logits miss it by more.
_SUM_TOLERANCE = 1e-3


def as_floats(values: Any, name: str, *, allow_infinity: bool = False) -> np.ndarray:
    """Convert to a float64 array that is not empty and has no NaN."""
    try:
        array = as_array(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {array.dtype}")
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}.") from error
    if array.size == 0:
        raise ValueError(f"{name} is empty.")
    bad = np.atleast_1d(np.isnan(array) if allow_infinity else ~np.isfinite(array))
    if bad.any():
        what = "NaN" if allow_infinity else "NaN or infinity"
        raise ValueError(f"{name} holds {what}, first in row {np.argwhere(bad)[0, 0]}.")
    return array


def as_vector(array: np.ndarray, name: str) -> np.ndarray:
    """Flatten a single column, and refuse any other shape than ``(n,)``."""
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise ValueError(f"{name} must have one value a row, shape (n,); got {array.shape}.")
    return array.reshape(-1)


def vector(
    values: Any, name: str, size: int | None = None, *, infinite: bool = False
) -> np.ndarray:
    """Return one float per row, and require ``size`` rows if that is given."""
    result = as_vector(as_floats(values, name, allow_infinity=infinite), name)
    if size is not None and len(result) != size:
        raise ValueError(f"{name} has {len(result)} values for {size} rows.")
    return result


def relative_weights(weights: Any, n_rows: int, name: str = "sample_weight") -> np.ndarray:
    """Return one weight per row, scaled so that the positive ones average 1."""
    if weights is None:
        return np.ones(n_rows)
    array = check_weights(vector(weights, name), n_rows, name)
    array = array / array.max()
    return array / array[array > 0].mean()


def check_probabilities(y_proba: Any) -> np.ndarray:
    """Return ``(n, classes)`` probabilities. One column is the second of two classes."""
    proba = as_floats(y_proba, "y_proba")
    if proba.ndim not in (1, 2):
        raise ValueError(f"y_proba must have shape (n, n_classes) or (n,); got {proba.shape}.")
    tolerance = max(_SUM_TOLERANCE, 4 * precision_of(y_proba))
    if proba.min() < 0 or proba.max() > 1 + tolerance:
        raise ValueError(
            f"y_proba must lie between 0 and 1, but runs from {proba.min():g} to {proba.max():g}. "
            "Pass the result of predict_proba, not logits, log-probabilities or percentages."
        )
    proba = np.minimum(proba, 1).reshape(len(proba), -1)
    if proba.shape[1] == 1:
        return np.hstack([1 - proba, proba])
    sums = proba.sum(axis=1)
    worst = np.abs(sums - 1).argmax()
    if abs(sums[worst] - 1) > tolerance:
        raise ValueError(
            f"Each row of y_proba must sum to 1, but row {worst} sums to {sums[worst]:g}. "
            "Pass every column of predict_proba."
        )
    return proba


def precision_of(values: Any) -> float:
    """Return the machine epsilon of the dtype that the values came in."""
    if isinstance(values, torch.Tensor) and values.is_floating_point():
        return torch.finfo(values.dtype).eps
    dtype = np.asarray(on_host(values)).dtype
    return float(np.finfo(dtype if dtype.kind == "f" else np.float64).eps)


def check_labels(values: Any, name: str) -> list[Any]:
    """Return class labels as Python objects, which compare by value whatever their dtype."""
    labels = as_vector(as_array(values, object), name).tolist()
    for label in set(labels):
        try:
            missing = label is None or bool(label != label)
        except TypeError:  # pandas.NA has no truth value
            missing = True
        if missing:
            raise ValueError(f"{name} holds a missing label ({label}). Drop those rows.")
    if len({isinstance(label, str) for label in set(labels)}) > 1:
        raise ValueError(f"{name} mixes strings with other labels. Convert them to one type.")
    return labels


def check_classification(y_true: Any, y_proba: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the column of each row's true class, and the probabilities."""
    proba = check_probabilities(y_proba)
    truth = check_labels(y_true, "y_true")
    n_rows, n_classes = proba.shape
    if len(truth) != n_rows:
        raise ValueError(f"y_true has {len(truth)} rows, but y_proba has {n_rows}.")
    classes = sorted(set(truth)) if labels is None else check_labels(labels, "labels")
    column = {label: index for index, label in enumerate(classes)}
    if len(column) != len(classes):
        raise ValueError("labels names a class twice. It must name each column of y_proba once.")
    if len(classes) != n_classes:
        raise ValueError(
            f"y_proba has {n_classes} classes, but {'y_true' if labels is None else 'labels'} has "
            f"{len(classes)}. Name the class of each column with labels=model.classes_."
        )
    unknown = sorted(set(truth) - set(column))
    if unknown:
        raise ValueError(
            f"y_true holds {unknown[:5]}, not found in labels. For a class that the model never "
            "saw, add it to labels and a column of zeros to y_proba, as sklaplace.scorers does."
        )
    return np.array([column[label] for label in truth]), proba
