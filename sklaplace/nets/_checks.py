"""Checks of training settings."""

import math
from numbers import Integral, Real
from typing import Any


def is_auto(value: Any) -> bool:
    """Tell whether a setting was left open."""
    return isinstance(value, str) and value == "auto"


def is_count(value: Any) -> bool:
    """Tell whether a value is a positive integer."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def check_size(name: str, value: Any) -> int | None:
    """Return a positive integer, or ``None`` for ``"auto"``."""
    if is_auto(value):
        return None
    if not is_count(value):
        raise ValueError(f"{name} must be 'auto' or a positive integer; got {value!r}.")
    return int(value)


def check_amount(name: str, value: Any) -> float:
    """Return a finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0; got {value!r}.")
    return float(value)
