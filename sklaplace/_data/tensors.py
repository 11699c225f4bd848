"""Small operations on tensors, which stay on their device."""

import math

import torch
from torch import Tensor

from sklaplace._data.sums import running_sum


def identity(size: int, like: Tensor) -> Tensor:
    """Return an identity matrix with the dtype and device of ``like``."""
    return torch.eye(size, dtype=like.dtype, device=like.device)


def weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Return the lower median of each column of ``(n, k)`` values."""
    ordered, order = values.sort(0)
    below = running_sum(weights[order]) < (0.5 - 1e-9) * weights.sum()
    return ordered.gather(0, below.sum(0, keepdim=True))[0]


def all_finite(values: Tensor) -> bool:
    """Tell whether all values are finite, in one cheap pass where they are."""
    return math.isfinite(values.sum()) or bool(values.isfinite().all())
