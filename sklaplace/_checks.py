"""Checks of estimators' parameters, with messages that name the parameter and what it takes."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state


def _listing(options: Iterable[str]) -> str:
    return ", ".join(map(repr, options))


def check_option(name: str, value: Any, options: Iterable[str]) -> None:
    """Require one of some strings."""
    options = list(options)
    if not (isinstance(value, str) and value in options):
        raise ValueError(f"{name} must be one of {_listing(options)}; got {value!r}.")


def is_number(value: Any) -> bool:
    """Tell whether a value is one finite real number, and not a boolean."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_positive_or(name: str, value: Any, options: Iterable[str]) -> None:
    """Require a positive number, or one of some strings."""
    options = list(options)
    if not (value in options if isinstance(value, str) else is_number(value) and value > 0):
        raise ValueError(
            f"{name} must be a positive, finite number or one of {_listing(options)}; "
            f"got {value!r}."
        )


def check_numbers_or(name: str, value: Any, options: Iterable[str], *, zero: bool) -> None:
    """Require a positive number (or zero, if allowed), a list of them, or one of some strings."""
    options = list(options)
    if isinstance(value, str):
        valid = value in options
    else:
        items = list(value) if np.iterable(value) else [value]
        valid = bool(items) and all(is_number(v) and (v > 0 or (zero and v == 0)) for v in items)
    if not valid:
        raise ValueError(
            f"{name} must be a finite number {'of at least' if zero else 'above'} 0, a list of "
            f"them, or one of {_listing(options)}; got {value!r}."
        )


def broadcast(name: str, value: Any, size: int, unit: str) -> np.ndarray:
    """Return one number, or one for each ``unit``, as ``size`` numbers."""
    values = np.array(value, dtype=np.float64)
    if values.ndim and len(values) != size:
        raise ValueError(
            f"{name} has {len(values)} values, but needs one number, or {size}: one for {unit}."
        )
    return np.full(size, values)


def check_count(name: str, value: Any) -> None:
    """Require a positive integer."""
    if not (is_number(value) and isinstance(value, Integral) and int(value) > 0):
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")


def check_verbose(verbose: Any) -> None:
    """Require a boolean, or an integer that is not negative."""
    if not (isinstance(verbose, Integral | np.bool_) and int(verbose) >= 0):
        raise ValueError(f"verbose must be a boolean or an integer of at least 0; got {verbose!r}.")


def check_coverage(coverage: Any) -> None:
    """Require a probability strictly between 0 and 1."""
    if not (is_number(coverage) and 0 < coverage < 1):
        percent = is_number(coverage) and 1 < coverage < 100
        hint = f" For {coverage:g}%, pass {coverage / 100:g}." if percent else ""
        raise ValueError(f"coverage must lie strictly between 0 and 1; got {coverage!r}.{hint}")


def resolve_seed(random_state: Any) -> tuple[int, bool]:
    """Return a seed, and whether another fit would get the same one."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31 - 1)), False
    if is_number(random_state) and isinstance(random_state, Integral):
        seed = int(random_state)
        if 0 <= seed < 2**32:
            return seed, True
    raise ValueError(
        "random_state must be an integer from 0 to 2**32 - 1, a numpy.random.RandomState or None; "
        f"got {random_state!r}."
    )
