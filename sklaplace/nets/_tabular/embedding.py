"""A piecewise-linear embedding of numeric columns."""

import numpy as np
import torch
from torch import Tensor, nn

from sklaplace._saving.tags import saved

# The Laplace step decomposes a matrix as wide as the embedding.
_MAX_PIECES = 256
_N_COARSE = 3


@saved("tabular.encoding")
class PiecewiseLinearEncoding(nn.Module):
    """Append pieces to the input, each rising linearly between two knots of one column.

    A linear layer on the result is piecewise linear in each column. The pieces are bounded and
    the columns themselves pass through, so far from the data it is linear.

    Parameters
    ----------
    inputs : ndarray of shape (n, d)
        The encoded training rows.
    numeric : ndarray of shape (d,)
        Which columns may get pieces.
    n_pieces : int
        The most pieces that one column gets; fewer where there are many columns.
    """

    column: Tensor
    start: Tensor
    span: Tensor
    center: Tensor
    height: Tensor

    def __init__(self, inputs: np.ndarray, numeric: np.ndarray, n_pieces: int) -> None:
        super().__init__()
        candidates = [j for j in np.flatnonzero(numeric) if len(_knots(inputs[:, j], 2)) > 2]
        n_pieces = min(n_pieces, _MAX_PIECES // max(len(candidates), 1))
        pieces = []
        for j in candidates if n_pieces > 1 else []:
            knots = _knots(inputs[:, j], n_pieces)
            for start, span in zip(knots[:-1], np.diff(knots), strict=True):
                center = np.clip((inputs[:, j] - start) / span, 0, 1).mean()
                # Equal weights on all pieces then make a random walk of one size in any column.
                pieces.append((j, start, span, center, 2 / np.sqrt(len(knots) - 1)))
        table = torch.tensor(pieces, dtype=torch.float64, device="cpu").reshape(-1, 5).T
        self.register_buffer("column", table[0].long())
        for name, values in zip(("start", "span", "center", "height"), table[1:], strict=True):
            self.register_buffer(name, values.contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        pieces = ((inputs.index_select(1, self.column) - self.start) / self.span).clamp(0, 1)
        return torch.cat([inputs, (pieces - self.center) * self.height], dim=1)


def principal_axes(pieces: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rotation that decorrelates each column's pieces, and which of its axes are fine.

    The axes are waves along the column. The fine ones are all but the longest few.
    """
    is_fine = torch.zeros_like(column, dtype=torch.bool)
    axes = torch.zeros(len(column), len(column), dtype=pieces.dtype, device=pieces.device)
    start = 0
    for size in column.unique_consecutive(return_counts=True)[1].tolist():
        block = slice(start, start + size)
        axes[block, block] = torch.linalg.eigh(pieces[:, block].T @ pieces[:, block]).eigenvectors
        is_fine[block][:-_N_COARSE] = True
        start += size
    return axes, is_fine


def _knots(values: np.ndarray, n_pieces: int) -> np.ndarray:
    """Return values of the column that cut it into at most ``n_pieces`` pieces of like size."""
    # Rounding keeps a piece from telling apart values that differ by rounding error alone.
    levels, counts = np.unique(values.round(6), return_counts=True)
    if len(levels) <= n_pieces + 1:
        return levels
    # Square roots keep one very common value, often zero, from taking all the knots.
    mass = np.sqrt(counts)
    rank = mass.cumsum() - mass / 2
    chosen = np.interp(np.linspace(rank[0], rank[-1], n_pieces + 1), rank, np.arange(len(rank)))
    return levels[np.unique(chosen.round().astype(int))]
