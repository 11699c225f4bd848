"""Read ``monotonic_cst``, and say what it asks of the encoded inputs."""

from numbers import Real
from typing import Any

import numpy as np

from sklaplace._data.frames import Table
from sklaplace.preprocessing._layout import Layout


def read_constraints(monotonic_cst: Any, X: Any) -> dict[int, int]:
    """Return 1 or −1 for each column of ``X`` that is constrained, by its position."""
    if monotonic_cst is None:
        return {}
    table = Table(X, "TabularEncoder")
    if hasattr(monotonic_cst, "items"):  # A pandas Series goes by its labels too.
        given = [
            (j, sign)
            for column, sign in monotonic_cst.items()
            for j in table.positions([column], "monotonic_cst")
        ]
    elif np.shape(np.asarray(monotonic_cst, object)) == (table.n_columns,):
        given = list(enumerate(monotonic_cst))
    else:
        raise ValueError(
            "monotonic_cst must be a dict from columns to 1 or -1, or an array with 1, 0 or -1 for "
            f"each of the {table.n_columns} columns of X; got {monotonic_cst!r}."
        )
    signs: dict[int, int] = {}
    for j, sign in given:
        if not isinstance(sign, Real) or sign not in (-1, 0, 1):
            raise ValueError(
                "monotonic_cst takes 1 for increasing, -1 for decreasing and 0 for no constraint; "
                f"got {sign!r} for column {table.name(j)!r}."
            )
        if signs.setdefault(j, int(float(sign))) != sign:
            raise ValueError(
                f"monotonic_cst names column {table.name(j)!r} twice, with different values."
            )
    return {j: sign for j, sign in signs.items() if sign}


def is_constrained(monotonic_cst: Any) -> bool:
    """Tell whether the parameter constrains any column."""
    if hasattr(monotonic_cst, "items"):
        monotonic_cst = [sign for _, sign in monotonic_cst.items()]
    return bool(np.asarray(monotonic_cst, object).astype(bool).any())


def signs_of_inputs(constraints: dict[int, int], layout: Layout) -> np.ndarray:
    """Return 1, 0 or −1 for each encoded input. A gap has no place in the order, so it is free."""
    return np.array([constraints.get(j, 0) for j in layout.origin.tolist()]) * layout.numeric
