"""The whole curvature within a few hundred directions of the weights, and none outside them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from sklaplace._likelihoods.gaussian import Normals
from sklaplace._methods.laplace.structures.base import (
    OwnTerms,
    Structure,
    decompose,
    prior_covariance,
    shrunk_draws,
    total,
)
from sklaplace._methods.laplace.structures.kernel import inner
from sklaplace._network.blocks import Block, Dense, Factored, OutputBlock, Stored, stored
from sklaplace._network.jacobians import WeightLayout
from sklaplace._saving.tags import saved

#: There are as many anchors as hold so many numbers, within a range. With fewer, much of an
#: ordinary row lies outside their span, tuning tightens the prior, and new rows lose their doubt.
_NUMBERS_IN_ANCHORS, _FEWEST_ANCHORS, _MOST_ANCHORS = 600_000, 256, 640
#: The most directions: an anchor has one for each output.
_MOST_RANK = 768
#: Of the anchors' kernel, over the largest. Rounding decides those below it.
_LEAST_EIGENVALUE = 1e-13
_POOL, _N_NEIGHBORS = 768, 3


@saved("structure.low_rank")
class LowRank(Structure):
    """QQᵀH QQᵀ, where the orthonormal Q spans the Jacobians Z of some anchors.

    It is a sparse Gaussian process on the network's tangent kernel. Q = ZᵀW is never formed, since
    Z has the layers' factors. An anchor blends the factors of a row and its nearest neighbours, so
    no row is kept. What a Jacobian has outside Q keeps the prior's variance.

    Attributes
    ----------
    anchors, basis
        Z, and W. Once finished, W also turns Q to the eigenvectors.
    """

    def __init__(self, layout: WeightLayout, anchors: list[Stored], basis: Tensor) -> None:
        super().__init__(layout)
        self.anchors, self.basis = anchors, basis
        self._sum = basis.new_zeros(basis.shape[1], basis.shape[1])

    @classmethod
    def start(cls, layout: WeightLayout, sample: Callable[[int], Sequence[Block]]) -> Self:
        pool = [stored(block) for block in sample(_POOL)]
        n_rows, n_outputs = pool[0].shape
        size = sum(part[0].numel() for block in pool for part in vars(block).values())
        count = min(max(_NUMBERS_IN_ANCHORS // size, _FEWEST_ANCHORS), _MOST_ANCHORS)
        count = min(count, n_rows, max(_MOST_RANK // n_outputs, 1))
        first = [_summed(block) for block in pool]  # The outputs' sum tells rows apart.
        lengths = total([block.covariance(None, False)[0, :, 0] for block in first])
        products = total([inner(block[:count], block)[:, 0] for block in first])
        distances = lengths[:count, None] + lengths - 2 * products
        # A copy of the row is no neighbour, or the blend would be that row.
        distances[distances <= 1e-9 * lengths] = torch.inf
        nearest = distances.topk(min(_N_NEIGHBORS, n_rows), largest=False).indices
        shares = torch.zeros_like(distances).scatter_(1, nearest, 0.5 / nearest.shape[1])
        shares.diagonal().add_(0.5)
        anchors = [_blended(block, shares) for block in pool]
        values, vectors = decompose(total([inner(z, z) for z in anchors]).flatten(0, 1))
        kept = values > _LEAST_EIGENVALUE * values[-1]
        if _hides_an_input(anchors):
            warnings.warn(
                "A layer's inputs differ so much in size that the low-rank structure loses the "
                "smaller ones, and gives too much variance. Standardise the columns of X, or set "
                "hessian_structure='kron'.",
                stacklevel=2,
            )
        return cls(layout, anchors, vectors[:, kept] * values[kept].rsqrt())

    def emptied(self) -> Self:
        return type(self)(self.layout, self.anchors, self.basis)

    @staticmethod
    def memory_cost(layout: WeightLayout, n_vectors: int) -> int:
        inputs = sum(layer.n_inputs for layer in layout.layers)
        k = next((layer.n_outputs for layer in layout.layers if layer.is_output), 1)
        return _POOL * (_POOL + inputs + k * layout.memory_per_vector)

    def add(self, blocks: Sequence[Block | OutputBlock], weights: Tensor) -> None:
        scaled = (self._coordinates(blocks) * weights.sqrt()[:, None, None]).flatten(0, 1)
        self._sum.addmm_(scaled.T, scaled)

    def absorb(self, other: Self) -> None:
        # Both have one basis: only ``emptied`` copies meet.
        self._sum += other._sum if hasattr(other, "_sum") else other.eigenvalues.diag()

    def finish(self) -> None:
        self.eigenvalues, rotation = decompose(self._sum)
        self.basis = self.basis @ rotation
        del self._sum

    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        return self.path(blocks, priors, joint)

    def path(
        self, blocks: Sequence[Block], priors: Tensor, joint: bool, own: OwnTerms | None = None
    ) -> Tensor:
        within = Dense(self._coordinates(blocks))
        outside = prior_covariance(blocks, priors.new_ones(1), joint) - within.covariance(
            None, joint
        )
        (outside.diagonal(dim1=2, dim2=3) if joint else outside).clamp_min_(0)
        inside = within.covariance(1 / (self.eigenvalues + priors[:, None]), joint or bool(own))
        if own:
            inside = own.taken_out(inside)
            inside = inside if joint else inside.diagonal(dim1=2, dim2=3)
        return inside + outside / priors.reshape(-1, *[1] * (outside.ndim - 1))

    def features(self, blocks: Sequence[Block]) -> list[Stored]:
        rows = list(map(stored, blocks))
        return [*rows, Dense(self._coordinates(rows))]

    def variances(self, prior: Tensor) -> list[Tensor]:
        return [1 / prior] * len(self.anchors) + [1 / (self.eigenvalues + prior) - 1 / prior]

    def draw(self, prior: Tensor, normals: Normals) -> list[Tensor]:
        draws, shrinkage = shrunk_draws(self, self.anchors, self.basis, prior, normals)
        return [*draws, shrinkage * self.eigenvalues]

    def _coordinates(self, blocks: Sequence[Block | OutputBlock]) -> Tensor:
        """Return JQ, ``(n, K, rank)``."""
        pairs = zip(map(stored, blocks), self.anchors, strict=True)
        return total([inner(new, anchor) for new, anchor in pairs]) @ self.basis


def _hides_an_input(anchors: list[Stored]) -> bool:
    """Tell whether some input is so large that the kernel has no digits left for a unit one."""
    sizes = [z.inputs.square().mean(0).max() for z in anchors if isinstance(z, Factored)]
    return any(float(size) * _LEAST_EIGENVALUE > 1e-2 for size in sizes)


def _summed(block: Stored) -> Stored:
    """Return the Jacobian of the outputs' sum."""
    if isinstance(block, Dense):
        return Dense(block.jacobian.sum(1, keepdim=True))
    return Factored(block.inputs, block.grads.sum(1, keepdim=True))


def _blended(block: Stored, shares: Tensor) -> Stored:
    """Mix a block's rows, factor by factor. Rounded, they save in half the room."""
    return type(block)(
        *(torch.tensordot(shares, part, 1).float().double() for part in vars(block).values())
    )
