"""Distances to the nearest of some reference rows, by matrix products."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sklaplace._core.rows import batch_size

_N_GROUPS = 8
_N_NEAREST = 3
_N_FOR_SPACING = 5
#: Below this share of a row's squared length, a float32 squared distance is mostly rounding.
_TRUSTED = 1e-4


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Apply a function to tiles of exactly ``size`` rows, padding the last.

    A matrix product rounds by its shape, so this keeps a row's result the same in any company.
    """
    results = []
    for tile in x.split(size):
        count = len(tile)
        if count < size:
            tile = torch.cat([tile, tile.new_zeros(size - count, *tile.shape[1:])])
        results.append(function(tile)[:count])
    return torch.cat(results)


def tile_size(like: Tensor) -> int:
    """Return how many rows stay in a processor's cache, or keep a GPU busy."""
    return 4096 if like.is_cuda else 384


def nearest(x: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances to the ``count`` nearest of ``rows``, and their positions, exactly."""
    count, lengths = min(count, len(rows)), rows.square().sum(1)
    distances, positions = [], []
    for block in x.split(batch_size(max(len(rows), count * rows.shape[1]))):
        index = torch.addmm(lengths, block, rows.T, alpha=-2).topk(count, largest=False).indices
        distances.append((rows[index] - block[:, None]).norm(dim=2))
        positions.append(index)
    return torch.cat(distances), torch.cat(positions)


@dataclass(frozen=True)
class Neighborhood:
    """Tells how far a row is from reference rows, as a z-score of the distance's logarithm.

    The rows are dealt into eight groups, and the distance is the mean of the three smallest
    distances to a group: nearly that to the three nearest rows, at a fraction of the cost.

    Attributes
    ----------
    rows
        The reference rows, about the origin.
    spacing
        For each of them, the unit in which the distance to it is measured.
    center, spread
        The mean and deviation of the logarithm for a reference row, among the others.
    """

    rows: Tensor
    spacing: Tensor
    center: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, rows: Tensor, *, local: bool) -> "Neighborhood":
        """With ``local``, a distance counts for less where the reference rows lie far apart."""
        own = nearest(rows, rows, _N_FOR_SPACING + 1)[0][:, 1:].mean(1)
        own = own.nan_to_num(0.0)  # A lone row has no neighbour.
        apart = own[own > 0] if bool((own > 0).any()) else own.new_ones(1)
        # The cap keeps a stray reference row from making all that is far away look near.
        low, typical, high = apart.quantile(apart.new_tensor([0.02, 0.5, 0.95])).tolist()
        spacing = own.clamp(low, high) if local else torch.full_like(own, typical)
        plain = cls(rows, spacing)
        if len(rows) < 3:
            return plain
        logs = plain._logs(plain._among_themselves())
        return cls(rows, spacing, float(logs.mean()), max(float(logs.std()), 0.1))

    def __call__(self, x: Tensor) -> Tensor:
        groups = self._groups()
        single = [group.float() for group in groups]
        size = min(tile_size(x), max(16, batch_size(x.shape[1]) // 16 * 16))
        lengths = x.square().sum(1, keepdim=True)
        extended = torch.cat([x, lengths, torch.ones_like(lengths)], 1)
        squares = in_tiles(lambda tile: _least(tile, single), extended.float(), size).double()
        # Where float32 overflows, or rounds by too much of the distance, do it again.
        rounding = _TRUSTED * lengths[:, 0] / self.spacing.median() ** 2
        trusted = squares.isfinite().all(1) & (squares[:, -1] > rounding)
        if not bool(trusted.all()):
            again = extended[~trusted].split(size)
            squares[~trusted] = torch.cat([_least(tile, groups) for tile in again])
        return (self._logs(squares) - self.center) / self.spread

    def _groups(self) -> list[Tensor]:
        """Return matrices that take (x, |x|², 1) to squared distances, in units of the spacing."""
        lengths = self.rows.square().sum(1, keepdim=True)
        extended = torch.cat([-2 * self.rows, torch.ones_like(lengths), lengths], 1)
        extended /= self.spacing[:, None].square()
        return list(extended.tensor_split(min(_N_GROUPS, len(extended))))

    def _among_themselves(self) -> Tensor:
        """Return ``_least`` for each reference row, as if it were not one."""
        lengths = self.rows.square().sum(1, keepdim=True)
        extended = torch.cat([self.rows, lengths, torch.ones_like(lengths)], 1)
        minima, start = [], 0
        for group in self._groups():
            squares = extended @ group.T
            squares.diagonal(-start).fill_(math.inf)
            minima.append(squares.amin(1))
            start += len(group)
        return torch.stack(minima, 1).sort(1).values[:, : min(_N_NEAREST, len(self.rows) - 1)]

    @staticmethod
    def _logs(squares: Tensor) -> Tensor:
        # The constant is a tenth of the spacing: a copy of a reference row is not endlessly near.
        return (squares.clamp_min(0) + 0.01).sqrt().mean(1).log()


def _least(extended: Tensor, groups: list[Tensor]) -> Tensor:
    minima = torch.stack([(group @ extended.T).amin(0) for group in groups], 1)
    return minima.topk(min(_N_NEAREST, len(groups)), largest=False).values
