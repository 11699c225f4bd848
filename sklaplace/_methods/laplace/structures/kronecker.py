"""K-FAC: a Kronecker product for each layer."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._methods.laplace.structures.base import (
    MARGIN,
    OwnTerms,
    Structure,
    decompose,
    diagonal_covariance,
    recompose,
    require_finite,
    total,
)
from sklaplace._network.blocks import Block, Dense, Factored, OutputBlock, Stored
from sklaplace._network.jacobians import WeightLayout
from sklaplace._saving.tags import saved

_NODES_PER_DECADE, _MOST_DECADES = 3, 10


@saved("structure.kronecker")
class Kronecker(Structure):
    """Per layer, (Σ w aaᵀ) ⊗ (the weighted mean of the output-side factor).

    Weights outside linear and convolutional layers have no such factors, and keep their diagonal.
    """

    total_weight: Tensor

    def __init__(self, layout: WeightLayout) -> None:
        super().__init__(layout)
        self._sums: list[Tensor] = []
        self.spectra: list[tuple[Tensor, Tensor]] = []
        self.bases: list[tuple[Tensor, Tensor]] = []

    @staticmethod
    def memory_cost(layout: WeightLayout, n_vectors: int) -> int:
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
        rotated, sizes = self._rotated(blocks), self.layout.sizes
        return diagonal_covariance(rotated, self.eigenvalues, sizes, priors, joint)

    def path(
        self, blocks: Sequence[Block], priors: Tensor, joint: bool, own: OwnTerms | None = None
    ) -> Tensor:
        """Take each row out of the linear layers' input factors.

        Left in, a row of a short or wide table would get far less variance than a new one.
        """
        terms, weights = [], own.weights if own else None
        for i, block in enumerate(self._rotated(blocks)):
            if isinstance(block, Factored):
                terms.append(_layer_path(block, *self.spectra[i], priors, joint, weights))
            else:
                eigenvalues = self.eigenvalues.split(self.layout.sizes)[i]
                terms.append(block.covariance(1 / (eigenvalues + priors[:, None]), joint))
        return total(terms)

    def features(self, blocks: Sequence[Block]) -> list[Stored]:
        return super().features(self._rotated(blocks))

    def variances(self, prior: Tensor) -> list[Tensor]:
        return list((1 / (self.eigenvalues + prior)).split(self.layout.sizes))

    def _rotated(self, blocks: Sequence[Block]) -> list[Block]:
        return [
            block if isinstance(block, Dense) else block.rotated(*self.bases[i])
            for i, block in enumerate(blocks)
        ]

    def head_form(self, vectors: Tensor, prior: float, has_bias: bool) -> HeadForm | None:
        input_basis, output_basis = self.bases[0]
        variances = 1 / (self.eigenvalues.reshape(len(output_basis), -1) + prior)
        return HeadForm.of(input_basis, ((vectors @ output_basis).square() @ variances).T, has_bias)


def _layer_path(
    block: Factored,
    inputs: Tensor,
    outputs: Tensor,
    priors: Tensor,
    joint: bool,
    own: Tensor | None,
) -> Tensor:
    """Return one layer's part of ``path``, from its block in the eigenbasis and the two spectra.

    Along an output eigenvector of eigenvalue g, a row a has the variance u = aᵀ(gA + λI)⁻¹a.
    Without its own w aaᵀ in A, that is u / (1 − wgu).
    """
    g, squares = block.grads, block.grads.square()
    if not joint:
        outputs, squares = _on_fewer_nodes(outputs, squares)
    variances = 1 / (inputs[:, None, None] * outputs[:, None] + priors)
    units = (block.inputs.square() @ variances.flatten(1)).unflatten(1, variances.shape[1:])
    if own is not None:
        remainder = torch.addcmul(units.new_ones(()), units, (-own[:, None] * outputs)[..., None])
        units /= remainder.clamp_min_(MARGIN)
    if joint:
        return torch.stack([(g * unit[:, None]) @ g.mT for unit in units.unbind(2)])
    return (squares @ units).permute(2, 0, 1)


def _on_fewer_nodes(eigenvalues: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """Share each eigenvalue's ``squares`` between the two nearest nodes of a geometric grid.

    The shares are linear in 1/g, as a variance nearly is. It then errs by at most 4%.
    """
    least, most = float(eigenvalues[0]), float(eigenvalues[-1])
    decades = min(math.log10(most / least), _MOST_DECADES) if least > 0 else _MOST_DECADES
    count = math.ceil(decades * _NODES_PER_DECADE) + 2
    if most <= 0 or len(eigenvalues) <= max(count, _NODES_PER_DECADE * _MOST_DECADES):
        return eigenvalues, squares
    steps = torch.arange(1 - count, 1, dtype=eigenvalues.dtype, device=eigenvalues.device)
    nodes = most * 10 ** (steps / _NODES_PER_DECADE)
    values = eigenvalues.clamp(nodes[0], nodes[-1])
    upper = torch.searchsorted(nodes, values).clamp(1, count - 1)
    share = (1 / values - 1 / nodes[upper]) / (1 / nodes[upper - 1] - 1 / nodes[upper])
    shares = nodes.new_zeros(len(values), count)
    shares.scatter_(1, torch.stack([upper - 1, upper], 1), torch.stack([share, 1 - share], 1))
    return nodes, squares @ shares
