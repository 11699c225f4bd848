"""What ``class_weight`` comes to: a factor on the weight of each class's rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sklaplace._checks import is_number
from sklaplace._data.targets import few

#: Pairs of a label and its factor. As a dict's keys, booleans would not survive skops.
ClassFactors = list[tuple[Any, float]]


def class_factors(
    class_weight: Any, y: np.ndarray, weights: np.ndarray | None
) -> ClassFactors | None:
    """Return scikit-learn's weights for the classes. ``"balanced"`` keeps the rows' total."""
    if class_weight is None:
        return None
    _check(class_weight)
    labels, codes = np.unique(y, return_inverse=True)
    totals = dict(zip(labels.tolist(), np.bincount(codes, weights).tolist(), strict=True))
    if isinstance(class_weight, str):
        share = sum(totals.values()) / np.count_nonzero(list(totals.values()))
        factors = {label: float(share / total) for label, total in totals.items() if total}
    else:
        unknown = [label for label in class_weight if label not in totals]
        # As in scikit-learn, a fold may lack a class if the dict leaves none of the others out.
        if unknown and any(label not in class_weight for label in totals):
            raise ValueError(
                f"class_weight has the keys {unknown}, which are not among the classes "
                f"{few(labels)}. Use the labels as they are in y; if some rows may lack a class, "
                "give every class a weight."
            )
        factors = {k: float(class_weight.get(k, 1)) for k, total in totals.items() if total}
    return list(factors.items())


def row_factors(factors: ClassFactors, y: np.ndarray) -> np.ndarray:
    """Return each row's factor. A label that has none is left to the check of the labels."""
    labels, codes = np.unique(y, return_inverse=True)
    known = dict(factors)
    return np.array([known.get(label, 1.0) for label in labels.tolist()])[codes]


def _check(class_weight: Any) -> None:
    if isinstance(class_weight, Mapping):
        if not all(is_number(value) and value > 0 for value in class_weight.values()):
            raise ValueError(
                f"class_weight must hold positive, finite numbers; got {class_weight!r}. To leave "
                "a class out, drop its rows."
            )
    elif not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise ValueError(
            "class_weight must be None, 'balanced' or a dict from labels to weights; got "
            f"{class_weight!r}."
        )
