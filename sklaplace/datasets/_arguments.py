"""Checks of the arguments that the functions here share."""

from numbers import Integral, Real
from typing import Any

import numpy as np


def check_positive(value: Any, name: str) -> None:
    """Refuse anything but a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}.")


def make_rng(random_state: Any) -> np.random.Generator:
    """Return a generator. None gets fresh entropy, and never NumPy's global state."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31 - 1)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "random_state must be None, an integer from 0 up, or a NumPy Generator or "
            f"RandomState; got {random_state!r}."
        ) from error


def draw_rows(n_rows: int, n_samples: Any, rng: np.random.Generator) -> np.ndarray:
    """Choose the row that each outlier starts from. By default, every row in order."""
    if n_samples is None:
        return np.arange(n_rows)
    if isinstance(n_samples, bool) or not isinstance(n_samples, Integral) or n_samples < 1:
        raise ValueError(f"n_samples must be a positive integer or None; got {n_samples!r}.")
    return np.resize(rng.permutation(n_rows), int(n_samples))
