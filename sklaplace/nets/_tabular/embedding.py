"""A piecewise-linear embedding of numeric columns."""

import numpy as np
import torch
from torch import Tensor, nn

# The Laplace step decomposes a matrix as wide as the embedding.
_MAX_RAMPS = 256
_N_COARSE = 3


class RampEmbedding(nn.Module):
    """Append ramps to the input, each rising between two neighbouring knots of one column.

    A linear layer on the result is piecewise linear in each column. The ramps are bounded and
    the columns themselves pass through, so far from the data it is linear.

    Parameters
    ----------
    inputs : ndarray of shape (n, d)
        The encoded training rows.
    numeric : ndarray of shape (d,)
        Which columns may get ramps.
    n_ramps : int
        The most ramps that one column gets; fewer where there are many columns.
    """

    column: Tensor
    start: Tensor
    span: Tensor
    center: Tensor
    height: Tensor

    def __init__(self, inputs: np.ndarray, numeric: np.ndarray, n_ramps: int) -> None:
        super().__init__()
        candidates = [j for j in np.flatnonzero(numeric) if len(_knots(inputs[:, j], 2)) > 2]
        n_ramps = min(n_ramps, _MAX_RAMPS // max(len(candidates), 1))
        ramps = []
        for j in candidates if n_ramps > 1 else []:
            knots = _knots(inputs[:, j], n_ramps)
            for start, span in zip(knots[:-1], np.diff(knots), strict=True):
                center = np.clip((inputs[:, j] - start) / span, 0, 1).mean()
                # Equal weights on all ramps then make a random walk of the same size in any column.
                ramps.append((j, start, span, center, 2 / np.sqrt(len(knots) - 1)))
        table = torch.tensor(ramps, dtype=torch.float64, device="cpu").reshape(-1, 5).T
        self.register_buffer("column", table[0].long())
        for name, values in zip(("start", "span", "center", "height"), table[1:], strict=True):
            self.register_buffer(name, values.contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        ramps = ((inputs.index_select(1, self.column) - self.start) / self.span).clamp(0, 1)
        return torch.cat([inputs, (ramps - self.center) * self.height], dim=1)


def principal_axes(ramps: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rotation that decorrelates each column's ramps, and which of its axes are fine.

    The axes are waves along the column. The fine ones are all but the longest few.
    """
    is_fine = torch.zeros_like(column, dtype=torch.bool)
    axes = torch.zeros(len(column), len(column), dtype=ramps.dtype, device=ramps.device)
    start = 0
    for size in column.unique_consecutive(return_counts=True)[1].tolist():
        block = slice(start, start + size)
        axes[block, block] = torch.linalg.eigh(ramps[:, block].T @ ramps[:, block]).eigenvectors
        is_fine[block][:-_N_COARSE] = True
        start += size
    return axes, is_fine


def _knots(values: np.ndarray, n_ramps: int) -> np.ndarray:
    """Return values of the column that cut it into at most ``n_ramps`` pieces of like size."""
    # Rounding keeps a ramp from telling apart values that differ by rounding error alone.
    levels, counts = np.unique(values.round(6), return_counts=True)
    if len(levels) <= n_ramps + 1:
        return levels
    # Square roots keep one very common value, often zero, from taking all the knots.
    mass = np.sqrt(counts)
    rank = mass.cumsum() - mass / 2
    chosen = np.interp(np.linspace(rank[0], rank[-1], n_ramps + 1), rank, np.arange(len(rank)))
    return levels[np.unique(chosen.round().astype(int))]
