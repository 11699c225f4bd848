"""Checks of training settings."""

import math
from numbers import Integral, Real
from typing import Any

import torch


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


def resolve_device(device: Any) -> torch.device:
    """Return the CPU or a CUDA device that this machine has."""
    if is_auto(device):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or a CUDA device; got {device!r}.")
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={device!r} is not available on this machine.")
    return resolved
