"""The diagonal of the curvature, and no curvature at all."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._methods.laplace.structures.base import (
    Structure,
    diagonal_covariance,
    prior_covariance,
    require_finite,
)
from sklaplace._network.blocks import Block, OutputBlock
from sklaplace._network.jacobians import WeightLayout
from sklaplace._saving.tags import saved


@saved("structure.diagonal")
class Diagonal(Structure):
    """The weights are independent."""

    @staticmethod
    def memory_cost(layout: WeightLayout, n_vectors: int) -> int:
        return layout.size

    def add(self, blocks: Sequence[Block | OutputBlock], weights: Tensor) -> None:
        term = torch.cat([block.squares(weights) for block in blocks])
        self.eigenvalues = term + getattr(self, "eigenvalues", 0)

    def absorb(self, other: Self) -> None:
        self.eigenvalues = other.eigenvalues + getattr(self, "eigenvalues", 0)

    def finish(self) -> None:
        require_finite(self.eigenvalues)

    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        return diagonal_covariance(blocks, self.eigenvalues, self.layout.sizes, priors, joint)

    def variances(self, prior: Tensor) -> list[Tensor]:
        return list((1 / (self.eigenvalues + prior)).split(self.layout.sizes))

    def head_form(self, vectors: Tensor, prior: float, has_bias: bool) -> HeadForm | None:
        variances = 1 / (self.eigenvalues.reshape(vectors.shape[1], -1) + prior)
        return HeadForm.of(None, (vectors.square() @ variances).T, has_bias)


@saved("structure.flat")
class Flat(Structure):
    """H = 0: the posterior's covariance is the prior's, whatever the data."""

    def __init__(self, layout: WeightLayout, device: torch.device) -> None:
        super().__init__(layout)
        self.eigenvalues = torch.zeros(0, dtype=torch.float64, device=device)

    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        return prior_covariance(blocks, priors, joint)

    def variances(self, prior: Tensor) -> list[Tensor]:
        return [(1 / prior).expand(size) for size in self.layout.sizes]

    def head_form(self, vectors: Tensor, prior: float, has_bias: bool) -> HeadForm | None:
        return HeadForm.of(None, vectors.square().sum(1)[None] / prior, has_bias)
