"""The whole curvature, as a matrix over the weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._methods.laplace.structures.base import Structure, decompose, recompose
from sklaplace._network.blocks import Block, Dense, Factored, OutputBlock, Stored, concatenate
from sklaplace._network.jacobians import WeightLayout
from sklaplace._saving.tags import saved

_STRIP = 256


@saved("structure.full")
class Full(Structure):
    """H itself, ``(P, P)``. Only its lower triangle is summed."""

    exact = True

    @staticmethod
    def memory_cost(layout: WeightLayout, n_vectors: int) -> int:
        return layout.size**2

    def add(self, blocks: Sequence[Block | OutputBlock], weights: Tensor) -> None:
        size = self.layout.size
        if not hasattr(self, "_sum"):
            self._sum = weights.new_zeros((size, size))
        first = blocks[0]
        if not isinstance(first, OutputBlock):
            self._add_gram([b for b in blocks if not isinstance(b, OutputBlock)], weights, 1.0)
            return
        inputs, curvature = first.inputs, first.curvature
        if curvature.u is not None:
            self._add_gram([Factored(inputs, curvature.u[:, None])], weights, curvature.sign)
        if curvature.d is not None:
            width = inputs.shape[1]
            for output, scale in enumerate((curvature.d * weights[:, None]).T):
                own = slice(output * width, (output + 1) * width)
                self._sum[own, own] += (inputs.T * scale) @ inputs

    def _add_gram(self, blocks: Sequence[Block], weights: Tensor, sign: float) -> None:
        size = self.layout.size
        for part in slices(len(weights), blocks[0].shape[1] * size):
            J = (_dense(blocks, part) * weights[part, None, None].sqrt()).reshape(-1, size)
            for start in range(0, size, _STRIP):
                stop = start + _STRIP
                self._sum[start:stop, :stop].addmm_(J[:, start:stop].T, J[:, :stop], alpha=sign)

    def absorb(self, other: Self) -> None:
        is_open = hasattr(other, "_sum")
        term = other._sum if is_open else recompose(other.eigenvalues, other.basis)
        self._sum = term + getattr(self, "_sum", 0)

    def finish(self) -> None:
        self.eigenvalues, self.basis = decompose(self._sum)
        del self._sum

    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        variances = 1 / (self.eigenvalues + priors[:, None])
        return torch.cat([J.covariance(variances, joint) for J in self._rotated(blocks)], 1)

    def features(self, blocks: Sequence[Block]) -> list[Stored]:
        return [concatenate(list(self._rotated(blocks)))]

    def variances(self, prior: Tensor) -> list[Tensor]:
        return [1 / (self.eigenvalues + prior)]

    def _rotated(self, blocks: Sequence[Block]) -> Iterator[Dense]:
        """Yield the Jacobians in the eigenbasis, a few rows at a time."""
        n_rows, n_vectors = blocks[0].shape
        parts = slices(n_rows, n_vectors * self.layout.size)
        if self.layout.output_only and isinstance(blocks[0], Factored):
            inputs, basis = blocks[0].inputs, self._by_output(blocks[0].grads[0])
            return (Dense((inputs[part] @ basis).transpose(0, 1)) for part in parts)
        return (Dense(_dense(blocks, part) @ self.basis) for part in parts)

    def head_form(self, vectors: Tensor, prior: float, has_bias: bool) -> HeadForm | None:
        # An output's variance needs only its own block of the covariance: take that one's root.
        scaled = self._by_output(vectors) * (self.eigenvalues + prior).rsqrt()
        roots = torch.linalg.qr(scaled.mT, mode="r").R.flatten(0, 1).T
        return replace(HeadForm.of(roots, vectors, has_bias), mixing=None)

    def _by_output(self, vectors: Tensor) -> Tensor:
        """Return the output layer's basis, ``(K, inputs, P)``, for combinations of the outputs."""
        combined = vectors @ self.basis.reshape(vectors.shape[1], -1)
        return combined.reshape(len(vectors), -1, self.layout.size)


def _dense(blocks: Sequence[Block], part: slice) -> Tensor:
    return torch.cat([block[part].dense() for block in blocks], 2)
