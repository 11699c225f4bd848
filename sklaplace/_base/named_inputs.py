"""Checks of a dict of inputs, which a user's module takes as keyword arguments."""

from typing import Any

import numpy as np
import torch

from sklaplace._data.fields import Fields
from sklaplace._data.tables import is_named


def packed_rows(estimator: Any, X: Any, *, reset: bool, name: str) -> np.ndarray:
    """Return the inputs as one matrix, laid out as the estimator's ``_fields`` say."""
    known = None if reset else vars(estimator).get("_fields")
    if not is_named(X) or not (reset or known):
        raise ValueError(
            f"{name} {'is not' if known else 'is'} a dict, but the rows in fit "
            f"{'were' if known else 'were not'}. Pass them in the same form."
        )
    arrays = {key: _array(value, f"{name}[{key!r}]") for key, value in X.items()}
    sizes = {key: len(array) for key, array in arrays.items()}
    if len(set(sizes.values())) != 1 or not all(isinstance(key, str) for key in arrays):
        raise ValueError(f"{name} must map names to arrays of one length; got the lengths {sizes}.")
    columns = {key: tuple(map(str, getattr(value, "columns", ()))) for key, value in X.items()}
    if reset:
        known = estimator._fields = Fields.of(arrays, columns)
        estimator.n_features_in_ = sum(field.size for field in known.fields)
    assert known is not None
    shapes = {field.name: field.shape for field in known.fields}
    if shapes != (found := {key: array.shape[1:] for key, array in arrays.items()}):
        raise ValueError(
            f"{name} has rows of the shapes {found}, but those in fit were {shapes}. Pass the same "
            "inputs, and pad sequences to the same length."
        )
    for field in known.fields:
        values, labels = arrays[field.name], columns[field.name]
        if labels and field.columns and labels != field.columns:
            now, then = next(p for p in zip(labels, field.columns, strict=True) if p[0] != p[1])
            raise ValueError(
                f"Column {now!r} of {name}[{field.name!r}] is where {then!r} was in fit. Pass the "
                "same columns, in the same order."
            )
        if (
            field.kind != "f"
            and (values != values.astype(int if field.kind == "i" else bool)).any()
        ):
            kind = "integers" if field.kind == "i" else "booleans"
            raise ValueError(f"{name}[{field.name!r}] held {kind} in fit, and must do so now.")
    return known.pack(arrays)


def _array(value: Any, name: str) -> np.ndarray:
    array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    if array.dtype.kind not in "fiub" or not (array.ndim and array.size):
        raise ValueError(
            f"{name} must be a dense array of numbers with at least one row; got dtype "
            f"{array.dtype} and shape {array.shape}."
        )
    if not (
        fine := np.abs(array) < 2**53 if array.dtype.kind in "iu" else np.isfinite(array)
    ).all():
        raise ValueError(
            f"{name} contains NaN, infinity or an integer beyond 2**53, first in row "
            f"{np.argwhere(~fine)[0, 0]}. Impute, drop or renumber these values."
        )
    return array
