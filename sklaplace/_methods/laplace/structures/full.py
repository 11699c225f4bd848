"""The whole curvature, as a matrix over the weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from sklaplace._data.rows import batch_size, slices
from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._methods.laplace.structures.base import Structure, decompose, recompose
from sklaplace._network.blocks import Block, Dense, Factored, OutputBlock, Stored, concatenate
from sklaplace._network.jacobians import WeightLayout
from sklaplace._saving.tags import saved

_STRIP = 256
#: The rows and the columns of a tile that stays in a CPU's cache.
_TILE = 256, 4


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
        if isinstance(first := blocks[0], OutputBlock):
            self._add_output_layer(first, weights)
            return
        plain = [block for block in blocks if not isinstance(block, OutputBlock)]
        for part in slices(len(weights), first.shape[1] * size):
            J = (_dense(plain, part) * weights[part, None, None].sqrt()).reshape(-1, size)
            for start in range(0, size, _STRIP):
                stop = start + _STRIP
                self._sum[start:stop, :stop].addmm_(J[:, start:stop].T, J[:, :stop])

    def _add_output_layer(self, block: OutputBlock, weights: Tensor) -> None:
        """Add Σ w Λ ⊗ aaᵀ, where a is the layer's input, a block for each pair of outputs."""
        inputs, d, u = block.inputs, block.curvature.d, block.curvature.u
        width = inputs.shape[1]
        k = len(self._sum) // width
        by_pair = self._sum.view(k, width, k, width).transpose(1, 2)
        if u is None:
            first = second = torch.arange(k, device=inputs.device)
            entries = block.curvature.diagonal()
        else:
            first, second = torch.tril_indices(k, k, 0 if d is None else -1, device=inputs.device)
            entries = block.curvature.sign * u[:, first] * u[:, second]
        sums = _weighted_grams(inputs, entries * weights[:, None])
        by_pair[first, second] += sums
        if d is not None and u is not None:  # The rows of a softmax's Λ sum to zero.
            outputs = torch.arange(k, device=inputs.device)[:, None]
            touches = ((outputs == first) | (outputs == second)).to(sums.dtype)
            by_pair.diagonal().sub_(torch.tensordot(touches, sums, 1).permute(1, 2, 0))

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


def _weighted_grams(inputs: Tensor, weights: Tensor) -> Tensor:
    """Return Σ w aaᵀ over the rows a, for each column of weights, by summing lower triangles."""
    (n, width), m = inputs.shape, weights.shape[1]
    sums = inputs.new_zeros((width, m, width))
    on_cpu = inputs.device.type == "cpu" and m > 1
    n_rows, step = _TILE if on_cpu else (batch_size(m * width), width)
    for row in range(0, n, n_rows):
        a, w = (part[row : row + n_rows].T.contiguous() for part in (inputs, weights))
        for start in range(0, width, step):
            stop = start + step
            scaled = (a[start:stop, None] * w).flatten(0, 1)
            sums[start:stop].flatten(0, 1)[:, :stop].addmm_(scaled, a[:stop].T)
    lower = torch.ones_like(sums[:, 0], dtype=torch.bool).tril_()
    return sums.transpose(0, 1).where(lower, sums.permute(1, 2, 0))


def _dense(blocks: Sequence[Block], part: slice) -> Tensor:
    return torch.cat([block[part].dense() for block in blocks], 2)
