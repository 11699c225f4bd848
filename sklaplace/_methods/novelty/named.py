"""Dicts of inputs: a detector works on them as one matrix, and its model gets them by name."""

from itertools import accumulate
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sklaplace._data.fields import Fields
from sklaplace._saving.tags import saved


def spans(fields: Fields) -> list[slice]:
    """Return each input's columns in the matrix."""
    ends = accumulate(field.size for field in fields.fields)
    return [slice(end - field.size, end) for field, end in zip(fields.fields, ends, strict=True)]


@saved("novelty.by_name")
def by_name(matrix: np.ndarray, fields: Fields) -> dict[str, np.ndarray]:
    """Cut a matrix into arrays of the inputs' shapes."""
    pairs = zip(fields.fields, spans(fields), strict=True)
    return {field.name: matrix[:, span].reshape(-1, *field.shape) for field, span in pairs}


def taking_matrix(model: Any, fields: Fields) -> Pipeline:
    """Let a fitted model take the matrix."""
    return make_pipeline(FunctionTransformer(by_name, kw_args={"fields": fields}), model)
