"""Distances to the nearest of some reference rows, by matrix products on the CPU."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.rows import batch_size
from sklaplace._saving.tags import saved

_ROWS_PER_CELL = 64
_N_CANDIDATES = 256
_N_GROUPS = 8
_N_NEAREST = 3
_N_FOR_SPACING = 10
#: This many squared distances stay in a processor's cache.
_BLOCK = 2**17


def nearest(x: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances to the ``count`` nearest of ``rows``, and their positions, exactly."""
    count, lengths = min(count, len(rows)), _lengths(rows)
    distances, positions = [], []
    for block in x.split(batch_size(max(len(rows), count * rows.shape[1]))):
        index = torch.addmm(lengths, block, rows.T, alpha=-2).topk(count, largest=False).indices
        distances.append((rows[index] - block[:, None]).norm(dim=2))
        positions.append(index)
    return torch.cat(distances), torch.cat(positions)


def _lengths(rows: Tensor) -> Tensor:
    """Return squared lengths, nudged so that a tie goes to the earlier row despite rounding."""
    lengths = rows.square().sum(1)
    nudges = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)
    return lengths + 1e-13 * lengths.median() * nudges


@saved("novelty.neighborhood")
@dataclass(frozen=True)
class Neighborhood:
    """Tells how far a row is from reference rows, as a z-score of the distance's logarithm.

    The distance is nearly the mean of those to the ``count`` nearest rows. Two shortcuts make it
    cheap, and can only lengthen it. A row is compared with the candidates of its cell alone; and
    these are split into eight groups, of which only each one's nearest row counts.

    Attributes
    ----------
    matrix
        Takes (x, |x|², 1) to the squared distance to each reference row, in units of its spacing.
    centers, candidates
        Each cell's centre, and the positions of the rows that are in it or nearest to it.
    mean, deviation
        Those of the logarithm for a reference row, among the others.
    """

    matrix: Tensor
    centers: Tensor
    candidates: list[Tensor]
    mean: float = 0.0
    deviation: float = 1.0
    count: int = _N_NEAREST

    @classmethod
    def of(
        cls, rows: Tensor, *, local: bool, broad: bool = False, common: Tensor | None = None
    ) -> Self:
        """Index rows that are in random order.

        With ``local``, a distance counts for less where the reference rows lie far apart. With
        ``broad``, eight neighbours count rather than three. A row that is marked as ``common``
        counts as all the neighbours of whatever is nearest to it.
        """
        centers = _cell_centers(rows)
        blocks = rows.split(max(16, _BLOCK // len(rows)))
        count = min(_N_FOR_SPACING + 1, len(rows))
        around = [torch.cdist(block, rows).topk(count, largest=False).values for block in blocks]
        spacing = torch.cat(around)[:, 1:].sum(1) / max(count - 1, 1)
        apart = spacing[spacing > 0] if bool(spacing.any()) else rows.new_ones(1)
        # The cap keeps a stray reference row from making all that is far away look near.
        low, typical, high = apart.quantile(apart.new_tensor([0.02, 0.5, 0.95])).tolist()
        reach = spacing.clamp_min(low)
        spacing = spacing.clamp(low, high) if local else torch.full_like(spacing, typical)
        candidates = [_candidates(rows, cell, reach, spacing) for cell in _members(rows, centers)]
        lengths = rows.square().sum(1, keepdim=True)
        matrix = torch.cat([-2 * rows, torch.ones_like(lengths), lengths], 1)
        # On a few rows, some group would hold nothing but the row itself.
        count = _N_GROUPS if broad and len(rows) >= 2 * _N_GROUPS else _N_NEAREST
        index = cls(matrix.div_(spacing[:, None].square()), centers, candidates, count=count)
        if len(rows) > _N_NEAREST:
            logs = index._logs(rows, themselves=True)
            index = replace(index, mean=float(logs.mean()), deviation=max(float(logs.std()), 0.1))
        if common is None or not bool(common.any()):
            return index
        return replace(index, candidates=[_with_copies(own, common, count) for own in candidates])

    def __call__(self, x: Tensor) -> Tensor:
        return (self._logs(x) - self.mean) / self.deviation

    def _logs(self, x: Tensor, *, themselves: bool = False) -> Tensor:
        n_groups = min(_N_GROUPS, len(self.matrix))
        order, sizes = _cells(x, self.centers)
        extended = x.new_ones(len(x), x.shape[1] + 2)
        extended[:, :-2] = x if len(sizes) == 1 else x.index_select(0, order)
        extended[:, -2] = extended[:, :-2].norm(dim=1).square()
        minima, stop = [], 0
        for size, candidates in zip(sizes, self.candidates, strict=True):
            if not size:
                continue
            matrix, stop = self.matrix.index_select(0, candidates), stop + size
            step = max(16, _BLOCK // matrix.shape[0])
            for start in range(stop - size, stop, step):
                block = slice(start, min(start + step, stop))
                squares = matrix @ extended[block].T
                if themselves:
                    squares[candidates[:, None] == order[block]] = math.inf
                minima.append(squares.view(-1, n_groups, squares.shape[1]).amin(0))
        least = _smallest(torch.cat(minima, 1), self.count)
        # The constant is a tenth of the spacing: a copy of a reference row is not endlessly near.
        logs = least.clamp_min_(0).add_(0.01).sqrt_().mean(0).log_()
        return torch.empty_like(logs).index_copy_(0, order, logs)


def _smallest(values: Tensor, count: int) -> Tensor:
    """Return each column's ``count`` smallest values. For short columns this outruns ``topk``."""
    if count >= len(values):
        return values
    kept: list[Tensor] = []
    for row in values:
        for rank, best in enumerate(kept):
            kept[rank], row = best.minimum(row), best.maximum(row)
        kept = [*kept, row][:count]
    return torch.stack(kept)


def _with_copies(candidates: Tensor, common: Tensor, count: int) -> Tensor:
    """Add each common candidate to ``count`` groups, and fill up the last round of groups."""
    copies = candidates[common[candidates]].unique().repeat_interleave(count)
    filling = copies[-1:].repeat(-len(copies) % min(_N_GROUPS, len(common)))
    return torch.cat([candidates, copies, filling])


def _cell_centers(rows: Tensor) -> Tensor:
    """Return the centres after two rounds of k-means, none with an empty cell."""
    centers = rows[: len(rows) // _ROWS_PER_CELL if len(rows) > 1.5 * _N_CANDIDATES else 1]
    for _ in range(2):
        centers = torch.stack([rows[cell].mean(0) for cell in _members(rows, centers) if len(cell)])
    return centers[[len(cell) > 0 for cell in _members(rows, centers)]]


def _cells(x: Tensor, centers: Tensor) -> tuple[Tensor, list[int]]:
    """Return the rows' positions in the order of their nearest centres, and how many each has."""
    if len(centers) == 1:
        return torch.arange(len(x), device=x.device), [len(x)]
    lengths, size = _lengths(centers), max(16, _BLOCK // len(centers))
    squares = (torch.addmm(lengths, block, centers.T, alpha=-2) for block in x.split(size))
    # NumPy does both steps several times sooner, and sorts small integers by their digits.
    cells = np.concatenate([block.numpy().argmin(1) for block in squares])
    order = cells.astype(np.min_scalar_type(len(centers))).argsort(kind="stable")
    return torch.from_numpy(order), np.bincount(cells, minlength=len(centers)).tolist()


def _members(x: Tensor, centers: Tensor) -> tuple[Tensor, ...]:
    """Return, for each centre, the positions of the rows to which it is the nearest."""
    order, sizes = _cells(x, centers)
    return order.split(sizes)


def _candidates(rows: Tensor, members: Tensor, reach: Tensor, spacing: Tensor) -> Tensor:
    """Return the members and the rows nearest to any of them, as a whole number of groups.

    A member with distant neighbours has a long ``reach``, so that they are not crowded out.
    """
    gaps = torch.full_like(spacing, math.inf)
    for block in members.split(max(16, _BLOCK // len(rows))):
        distances = torch.cdist(rows[block], rows) / spacing
        gaps = gaps.minimum((distances * (spacing / reach)[block, None]).amin(0))
    gaps[members] = -1
    wanted = len(rows) if len(members) == len(rows) else max(_N_CANDIDATES, 2 * len(members))
    chosen = gaps.argsort(stable=True)[:wanted]
    if len(chosen) <= _N_GROUPS:
        return chosen
    return torch.cat([chosen, chosen[-_N_GROUPS:][: -len(chosen) % _N_GROUPS]])
