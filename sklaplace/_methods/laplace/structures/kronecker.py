"""K-FAC: a Kronecker product for each layer."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._methods.laplace.structures.base import (
    Structure,
    decompose,
    diagonal_covariance,
    recompose,
    require_finite,
)
from sklaplace._network.blocks import Block, Dense, OutputBlock
from sklaplace._network.jacobians import Layout
from sklaplace._saving.tags import saved


@saved("structure.kronecker")
class Kronecker(Structure):
    """Per layer, (Σ w aaᵀ) ⊗ (the weighted mean of the output-side factor).

    Weights outside linear and convolutional layers have no such factors, and keep their diagonal.
    """

    total_weight: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._sums: list[Tensor] = []
        self.spectra: list[tuple[Tensor, Tensor]] = []
        self.bases: list[tuple[Tensor, Tensor]] = []

    @staticmethod
    def memory_cost(layout: Layout, n_vectors: int) -> int:
        return layout.size + sum(k.n_inputs**2 + k.n_outputs**2 for k in layout.layers)

    def is_exact(self, proportional: bool) -> bool:
        return proportional and self.layout.output_only  # Σ w (Λ ⊗ aaᵀ) is then one product.

    def add(self, blocks: Sequence[Block | OutputBlock], weights: Tensor) -> None:
        terms = [weights.sum()]
        for block in blocks:
            terms += (
                [block.squares(weights)] if isinstance(block, Dense) else block.factors(weights)
            )
        self._add(terms)

    def absorb(self, other: Self) -> None:
        self._add(other._sums or other._recomposed())

    def _add(self, terms: list[Tensor]) -> None:
        self._sums = list(map(torch.add, self._sums, terms)) if self._sums else terms

    def _recomposed(self) -> list[Tensor]:
        sums = [self.total_weight]
        for (inputs, outputs), bases in zip(self.spectra, self.bases, strict=True):
            sums += [recompose(inputs, bases[0]), recompose(outputs * self.total_weight, bases[1])]
        return sums + [self.eigenvalues[-self.layout.n_others :]] * bool(self.layout.others)

    def finish(self) -> None:
        sums = iter(self._sums)
        self.total_weight = next(sums)
        eigenvalues = []
        for _ in self.layout.layers:
            input_values, input_basis = decompose(next(sums))
            output_values, output_basis = decompose(next(sums) / self.total_weight)
            self.spectra.append((input_values, output_values))
            self.bases.append((input_basis, output_basis))
            eigenvalues.append(torch.outer(output_values, input_values).flatten())
        self.eigenvalues = require_finite(torch.cat([*eigenvalues, *sums]))
        self._sums = []

    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        rotated = [
            block if isinstance(block, Dense) else block.rotated(*self.bases[i])
            for i, block in enumerate(blocks)
        ]
        return diagonal_covariance(rotated, self.eigenvalues, self.layout.sizes, priors, joint)

    def head_form(self, vectors: Tensor, prior: float, has_bias: bool) -> HeadForm | None:
        input_basis, output_basis = self.bases[0]
        variances = 1 / (self.eigenvalues.reshape(len(output_basis), -1) + prior)
        return HeadForm.of(input_basis, ((vectors @ output_basis).square() @ variances).T, has_bias)
