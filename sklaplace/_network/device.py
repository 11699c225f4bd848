"""Which device a network runs on."""

import math
from typing import Any

import torch

from sklaplace._data.tables import count_rows

#: With fewer rows and fewer cells than these, a training step is too small to repay its launches.
_LEAST_ROWS, _LEAST_CELLS = 10_000, 1_000_000


def resolve_device(device: Any, X: Any = None) -> torch.device:
    """Return the CPU or a CUDA device that this machine has, for training on any table ``X``."""
    if isinstance(device, str) and device == "auto":
        worth_it = X is None or _is_large(X)
        return torch.device("cuda" if worth_it and torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or a CUDA device; got {device!r}.")
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={device!r} is not available on this machine.")
    return resolved


def _is_large(X: Any) -> bool:
    n_rows = count_rows(X)
    listed = n_rows and isinstance(X, list | tuple)
    cells = n_rows * count_rows(X[0]) if listed else math.prod(getattr(X, "shape", ()))
    return n_rows >= _LEAST_ROWS or cells >= _LEAST_CELLS
