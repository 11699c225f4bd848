"""The double-sided cubic spline kernel, and random functions that have it for their covariance."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._data.tensors import running_sum
from sklaplace._likelihoods.gaussian import Normals

#: Knots lie at 0, and then from ``_FIRST_KNOT`` on, each ``_RATIO`` times the last.
_FIRST_KNOT, _RATIO = 2**-5, 2**0.5


def spline_kernel(a: Tensor, b: Tensor) -> Tensor:
    """Return the ``(len(a), len(b))`` kernel matrix, at unit kernel variance.

    It is the mean over dimensions of ∫ relu(|x| − c) relu(|y| − c) dc where the signs agree. With
    m = min(|x|, |y|) that is m (3xy − m²) / 6, which is negative just where they do not.
    """
    matrix, sizes = a.new_empty((len(a), len(b))), b.abs()
    for part in slices(len(a), 32 * b.numel()):
        x = a[part, None]
        m = torch.minimum(x.abs(), sizes)
        matrix[part] = (m * torch.addcmul(3 * x * b, m, m, value=-1).relu()).sum(2)
    return matrix / (6 * max(a.shape[1], 1))


def spline_variance(z: Tensor) -> Tensor:
    """Return the diagonal of ``spline_kernel(z, z)``: the mean of |z|³/3, or 0 with no units."""
    return z.abs().pow_(3).sum(1) / (3 * max(z.shape[1], 1))


def knots_up_to(largest: float, device: torch.device) -> Tensor:
    """Return knots whose last one is beyond ``largest``."""
    count = 2 + int(math.log(max(largest / _FIRST_KNOT, 1), _RATIO))
    powers = torch.arange(count, dtype=torch.float64, device=device)
    return F.pad(_FIRST_KNOT * _RATIO**powers, (1, 0))


class RandomSplines:
    """Random functions of ``n_units`` numbers, whose covariance is ``spline_kernel``.

    On either side of zero, each unit's term is the integral of a Brownian motion. Its values and
    slopes are drawn exactly at the knots, and joined by cubics, which are its mean given those.
    That leaves out under 0.1% of the variance, or 2e-7 next to zero. In return the cost is linear
    in the rows, which can come a batch at a time.
    """

    def __init__(self, knots: Tensor, n_units: int, normals: Normals) -> None:
        self._knots, width = knots, knots.diff()
        rise, wobble = normals(n_units, 2, 2, len(width)).mul_(width.sqrt()).unbind(3)
        slopes = F.pad(running_sum(rise, -1), (1, 0))
        gains = width * (slopes[..., :-1] + rise / 2 + wobble / math.sqrt(12))
        table = torch.stack([F.pad(running_sum(gains, -1), (1, 0)), slopes], -1)
        table /= math.sqrt(n_units)
        # A row for each unit, side, knot, and value or slope; a column for each function.
        self._table = table.flatten(1).T.contiguous()

    @staticmethod
    def memory_cost(knots: Tensor, n_units: int) -> int:
        """Return how many numbers it holds for each function, while it draws them."""
        return 16 * n_units * len(knots)

    def __call__(self, z: Tensor) -> Tensor:
        """Return the functions' ``(n, normals.count)`` values."""
        knots, size = self._knots, z.abs()
        cell = (torch.bucketize(size, knots, right=True) - 1).clamp_max(len(knots) - 2)
        width = knots.diff()[cell]
        t = (size - knots[cell]) / width
        far, bend = t * t * (3 - 2 * t), width * t * (1 - t)
        hermite = torch.stack([1 - far, bend * (1 - t), far, -bend * t], 2)
        side = 2 * torch.arange(z.shape[1], device=z.device) + (z < 0)
        places = 2 * (side * len(knots) + cell)[..., None] + torch.arange(4, device=z.device)
        return F.embedding_bag(
            places.flatten(1), self._table, per_sample_weights=hermite.flatten(1), mode="sum"
        )
