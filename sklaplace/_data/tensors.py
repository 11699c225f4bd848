"""Small operations on tensors, which stay on their device.

The sums add in a fixed order. On a GPU, torch's ``cumsum``, ``index_add_`` and ``bincount`` of
floats do not: fits would not repeat, and ``torch.use_deterministic_algorithms(True)`` would raise.
"""

import math

import torch
from torch import Tensor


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


def running_sum(values: Tensor, axis: int = 0) -> Tensor:
    """Return the cumulative sums along an axis."""
    return values.cpu().cumsum(axis).to(values.device)


def sums_by(codes: Tensor, values: Tensor, n_codes: int) -> Tensor:
    """Return, for each code from zero up, the sum of the rows of ``values`` that have it."""
    sums = values.new_zeros(n_codes, *values.shape[1:])
    return sums.index_put_((codes,), values, accumulate=True)
