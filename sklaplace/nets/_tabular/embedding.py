"""A piecewise-linear embedding of numeric columns, and the axes in which it is trained."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sklaplace._data.encoding import COUNTS, WITHOUT_COUNTS
from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.spikes import MOST_SPIKES, find_spikes

#: The kinds of input: an encoded column, a long or a short wave along one, and a single value.
PLAIN, COARSE, FINE, SPIKE = range(4)

# The Laplace step decomposes a matrix as wide as the embedding.
_MAX_PIECES = 256
_N_COARSE = 3
_PIECES_BESIDE_SPIKES = 16
_ROWS_PER_PASS = 4096

Piece = tuple[int, float, float, float]  # Its column, start, span and height.


@saved("tabular.encoding")
class PiecewiseLinearEncoding(nn.Module):
    """Append pieces to the input, each rising linearly between two knots of one column.

    A linear layer on the result is piecewise linear in each column. The pieces are bounded and
    the columns themselves pass through, so far from the data it is linear. Each piece is centred
    on ``inputs``, the encoded training rows.

    A ``held`` column stops at the ends of its training range. See ``average_blanks`` for what
    becomes of a category that has no indicator.
    """

    column: Tensor
    start: Tensor
    span: Tensor
    center: Tensor
    height: Tensor
    held: Tensor
    ends: Tensor
    #: Each column's indicators, padded by repeats; and each input's column and mean among those.
    blanks: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def __init__(self, inputs: np.ndarray, pieces: list[Piece], held: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("held", torch.tensor(held, dtype=torch.int64, device="cpu"))
        values = inputs[:, list(held)]
        self.register_buffer("ends", torch.from_numpy(np.stack([values.min(0), values.max(0)])))
        centred = [
            (j, start, span, np.clip((inputs[:, j] - start) / span, 0, 1).mean(), height)
            for j, start, span, height in pieces
        ]
        table = torch.tensor(centred, dtype=torch.float64, device="cpu").reshape(-1, 5).T
        self.register_buffer("column", table[0].long())
        for name, row in zip(("start", "span", "center", "height"), table[1:], strict=True):
            self.register_buffer(name, row.contiguous())

    def average_blanks(self, inputs: np.ndarray, columns: Sequence[np.ndarray]) -> None:
        """From now on, read a column whose indicators are all zero as their mean over ``inputs``.

        Every training row had one set, and no counts. So the data say nothing of the weights in
        those two directions, and the doubt about a row that lay along them would be the prior's.
        """
        owner, means = np.zeros(inputs.shape[1], np.int64), np.zeros(inputs.shape[1])
        for number, own in enumerate(columns):
            owner[own], means[own] = number, inputs[:, own].mean(0)
        most = max(map(len, columns))
        self.blanks = np.stack([np.resize(own, most) for own in columns]), owner, means

    def forward(self, inputs: Tensor) -> Tensor:
        if self.blanks is not None:
            slots, owner, means = (torch.tensor(it, device=inputs.device) for it in self.blanks)
            blank = (inputs == 0)[:, slots].all(2)
            inputs = torch.where(blank[:, owner] & (means > 0), means.to(inputs.dtype), inputs)
            counts = inputs[:, COUNTS] * ~blank.any(1, keepdim=True)
            inputs = torch.cat([inputs[:, WITHOUT_COUNTS], counts], dim=1)
        if len(self.held):
            inputs = inputs.index_copy(1, self.held, _columns(inputs, self.held).clamp(*self.ends))
        pieces = _columns(inputs, self.column).sub_(self.start).div_(self.span).clamp(0, 1)
        return torch.cat([inputs, pieces.sub_(self.center).mul_(self.height)], dim=1)


def _columns(inputs: Tensor, positions: Tensor) -> Tensor:
    # On a GPU, index_select's backward pass adds in any order, so that fits would not repeat.
    return inputs[:, positions] if inputs.is_cuda else inputs.index_select(1, positions)


class Embedded(NamedTuple):
    """The training rows as the members take them: the columns, then the pieces along ``axes``.

    Attributes
    ----------
    inputs : Tensor of shape (n, d + a)
    axes : Tensor of shape (pieces, a)
        Waves along one column, which do not correlate; and spikes, each one piece less the next.
    kind : Tensor of shape (d + a,)
    group : Tensor of shape (a,)
        Numbers the axes that are of one column and one kind.
    """

    module: PiecewiseLinearEncoding
    inputs: Tensor
    axes: Tensor
    kind: Tensor
    group: Tensor


def embed(
    inputs: np.ndarray,
    targets: np.ndarray,
    numeric: np.ndarray,
    n_pieces: int,
    device: torch.device,
    held: Sequence[int] = (),
    monotone: Sequence[int] = (),
) -> Embedded:
    """Cut each ``numeric`` column into at most ``n_pieces``, and give its spikes two more each.

    A spike goes up and down again, so the ``monotone`` columns have none.
    """
    columns = [j for j in np.flatnonzero(numeric) if len(_knots(inputs[:, j], 2)) > 2]
    n_pieces = min(n_pieces, _MAX_PIECES // max(len(columns), 1))
    waves, spikes = [], []
    for j in map(int, columns if n_pieces > 1 else []):
        values = inputs[:, j]
        knots = _knots(values, n_pieces)
        # Equal weights on all pieces then make a random walk of one size in any column.
        height = 2 / np.sqrt(len(knots) - 1)
        waves.append([(j, *piece, height) for piece in zip(knots, np.diff(knots), strict=False)])
        few = _knots(values, min(n_pieces, _PIECES_BESIDE_SPIKES))
        if j not in monotone:
            spikes += [(spike, j) for spike in find_spikes(values, few, targets)]
    tents = [
        [(j, value - reach, reach, 2.0), (j, value, reach, 2.0)]
        for (_, value, reach), j in sorted(spikes, reverse=True)[:MOST_SPIKES]
    ]
    module = PiecewiseLinearEncoding(inputs, [it for run in waves + tents for it in run], held)

    (n, d), n_all = inputs.shape, len(module.to(device).column)
    table = torch.empty(n, d + n_all, dtype=torch.float32, device=device)
    for start in range(0, n, _ROWS_PER_PASS):
        part = slice(start, start + _ROWS_PER_PASS)
        table[part] = module(torch.tensor(inputs[part], device=device))
    blocks, labels, start = [table.new_zeros(0, 0)], [], d
    for run in waves:
        pieces, start = table[:, start : start + len(run)], start + len(run)
        blocks.append(torch.linalg.eigh(pieces.T @ pieces).eigenvectors)
        labels += [(run[0][0], FINE if i > _N_COARSE else COARSE) for i in range(len(run), 0, -1)]
    blocks += [table.new_tensor([[1], [-1]])] * len(tents)
    labels += [(tent[0][0], SPIKE) for tent in tents]
    axes = torch.block_diag(*blocks)
    table[:, d : d + len(labels)] = table[:, d:] @ axes

    kind = torch.tensor([PLAIN] * d + [kind for _, kind in labels], device=device)
    groups = sorted(set(labels))
    group = torch.tensor([groups.index(it) for it in labels], dtype=torch.int64, device=device)
    return Embedded(module, table[:, : len(kind)].contiguous(), axes, kind, group)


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
