"""The whole curvature, as a kernel over the training rows: cheaper where they are few."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._likelihoods.gaussian import Normals
from sklaplace._methods.laplace.structures.base import (
    Structure,
    decompose,
    prior_covariance,
    shrunk_draws,
)
from sklaplace._network.blocks import (
    Block,
    Dense,
    Factored,
    OutputBlock,
    Stored,
    concatenate,
    stored,
)
from sklaplace._network.jacobians import WeightLayout
from sklaplace._saving.tags import saved


@saved("structure.kernel")
class FunctionSpace(Structure):
    """H = BᵀB, where B stacks the m weighted Jacobian rows, held as B and the kernel BBᵀ.

    With BBᵀ = U diag(e) Uᵀ, (H + λI)⁻¹ = (I − BᵀU diag(1/(e + λ)) UᵀB)/λ. B's factors include
    the first layer's inputs, so this structure keeps the training rows.
    """

    exact = keeps_rows = True

    def __init__(self, layout: WeightLayout) -> None:
        super().__init__(layout)
        self._batches: list[list[Stored]] = []
        self._weights: list[Tensor] = []
        self.blocks: list[Stored] = []

    @staticmethod
    def memory_cost(layout: WeightLayout, n_vectors: int) -> int:
        inputs = sum(layer.n_inputs for layer in layout.layers)
        return n_vectors * (n_vectors + inputs + layout.memory_per_vector)

    def add(self, blocks: Sequence[Block | OutputBlock], weights: Tensor) -> None:
        self._weights.append(weights)
        self._batches.append([_scaled(stored(block), weights.sqrt()) for block in blocks])

    def absorb(self, other: Self) -> None:
        self._weights += other._weights
        self._batches += other._batches or [other.blocks]

    def can_become(self, kind: type[Structure]) -> bool:
        # A convolution is held as a dense Jacobian, which has lost its Kronecker factors.
        layers = self.blocks[: len(self.layout.layers)]
        return kind.exact or all(isinstance(block, Factored) for block in layers)

    def reopened(self, kind: type[Structure]) -> Structure:
        if kind is FunctionSpace:
            return super().reopened(kind)
        copy, weights = kind(self.layout), torch.cat(self._weights)
        copy.add([_scaled(block, weights.rsqrt()) for block in self.blocks], weights)
        return copy

    def finish(self) -> None:
        self.blocks = [concatenate(parts) for parts in zip(*self._batches, strict=True)]
        self._batches, self._weights = [], [torch.cat(self._weights)]
        kernel = torch.cat(
            [self._cross_kernel(self.blocks, part) for part in self._parts(self.blocks)]
        )
        self.eigenvalues, self.basis = decompose(kernel.flatten(0, 1))

    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        rows = list(map(stored, blocks))
        shrinkage = 1 / (priors[:, None] * (self.eigenvalues + priors[:, None]))
        explained = [
            Dense(self._cross_kernel(rows, part) @ self.basis).covariance(shrinkage, joint)
            for part in self._parts(rows)
        ]
        return prior_covariance(rows, priors, joint) - torch.cat(explained, 1)

    def features(self, blocks: Sequence[Block]) -> list[Stored]:
        rows = list(map(stored, blocks))
        kernel = torch.cat([self._cross_kernel(rows, part) for part in self._parts(rows)])
        return [*rows, Dense(kernel @ self.basis)]

    def variances(self, prior: Tensor) -> list[Tensor]:
        return [1 / prior] * len(self.blocks) + [-1 / (prior * (self.eigenvalues + prior))]

    def draw(self, prior: Tensor, normals: Normals) -> list[Tensor]:
        draws, shrinkage = shrunk_draws(self, self.blocks, self.basis, prior, normals)
        return [*draws, shrinkage]

    def _parts(self, blocks: Sequence[Stored]) -> list[slice]:
        (n_rows, n_vectors), (m_rows, m_vectors) = blocks[0].shape, self.blocks[0].shape
        return list(slices(n_rows, 2 * n_vectors * m_rows * m_vectors))

    def _cross_kernel(self, blocks: Sequence[Stored], part: slice) -> Tensor:
        """Return J Bᵀ, ``(rows, K, m)``, for some of the rows."""
        terms = (inner(new[part], old) for new, old in zip(blocks, self.blocks, strict=True))
        kernel = next(terms)
        for term in terms:
            kernel += term
        return kernel


def _scaled(block: Stored, factors: Tensor) -> Stored:
    if isinstance(block, Factored):
        return Factored(block.inputs, block.grads * factors[:, None, None])
    return Dense(block.jacobian * factors[:, None, None])


def inner(new: Stored, old: Stored) -> Tensor:
    """Return the inner products of two blocks' Jacobians, ``(n, K, m)``."""
    if not (isinstance(new, Factored) and isinstance(old, Factored)):
        return new.dense() @ old.dense().flatten(0, 1).T
    grads = (new.grads @ old.grads.flatten(0, 1).T).unflatten(2, old.shape)
    return (grads * (new.inputs @ old.inputs.T)[:, None, :, None]).flatten(2)
