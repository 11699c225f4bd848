"""Sums that add in a fixed order on any device.

On a GPU, torch's ``cumsum``, ``index_add_`` and ``bincount`` of floats do not. Fits would not
repeat, and ``torch.use_deterministic_algorithms(True)`` would raise.
"""

from torch import Tensor


def running_sum(values: Tensor, axis: int = 0) -> Tensor:
    """Return the cumulative sums along an axis."""
    return values.cpu().cumsum(axis).to(values.device)


def sums_by(codes: Tensor, values: Tensor, n_codes: int) -> Tensor:
    """Return, for each code from zero up, the sum of the rows of ``values`` that have it."""
    sums = values.new_zeros(n_codes, *values.shape[1:])
    return sums.index_put_((codes,), values, accumulate=True)
