"""One layer's share of a batch of Jacobians, kept in factors where it has them.

A block stands for an array ``(n, K, p)``: the gradients, in ``p`` weights, of ``K`` combinations
of each row's outputs. A layer's weights are ordered as ``(outputs, inputs)``, the bias being the
last input. All tensors are float64.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sklaplace._network.output_curvature import OutputCurvature
from sklaplace._saving.tags import saved


def _second_moment(values: Tensor, weights: Tensor) -> Tensor:
    """Return Σ w v vᵀ over all axes but the last; the weights follow the first."""
    scaled = values * weights.sqrt().reshape(-1, *[1] * (values.ndim - 1))
    flat = scaled.reshape(-1, values.shape[-1])
    return flat.T @ flat


@saved("block.dense")
@dataclass(frozen=True)
class Dense:
    """A block with no factors."""

    jacobian: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        """``(n, K)``."""
        return self.jacobian.shape[0], self.jacobian.shape[1]

    def __getitem__(self, part: slice) -> "Dense":
        return Dense(self.jacobian[part])

    def dense(self) -> Tensor:
        """Return the ``(n, K, p)`` array."""
        return self.jacobian

    def squares(self, weights: Tensor) -> Tensor:
        """Return the ``(p,)`` diagonal of Σ w JᵀJ."""
        return weights @ self.jacobian.square().sum(1)

    def times(self, steps: Tensor) -> Tensor:
        """Return how far the outputs move, ``(n, K, m)``, for ``(m, p)`` steps in the weights."""
        return self.jacobian @ steps.T

    def between_rows(self, variances: Tensor) -> Tensor:
        """Return J diag(s) Jᵀ over the rows, ``(K, n, n)``, for ``(p,)`` variances s, or one."""
        J = self.jacobian.transpose(0, 1)
        return (J * variances) @ J.mT

    def covariance(self, variances: Tensor | None, joint: bool) -> Tensor:
        """Return J diag(s) Jᵀ, or its diagonal, for each row s of ``variances``.

        The result is ``(len(variances), n, K[, K])``. ``None`` stands for one row of ones.
        """
        J = self.jacobian
        if variances is None:
            return (J @ J.mT if joint else J.square().sum(2))[None]
        if joint and J.shape[1] > 1:
            return torch.stack([(J * s) @ J.mT for s in variances])
        diagonal = (J.square() @ variances.T).permute(2, 0, 1)
        return diagonal[..., None] if joint else diagonal


@saved("block.factored")
@dataclass(frozen=True)
class Factored:
    """A linear layer: J[n, k] = grads[n, k] ⊗ inputs[n].

    ``grads`` has one row where all rows share it, as they do in the output layer.
    """

    inputs: Tensor
    grads: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.inputs), self.grads.shape[1]

    def __getitem__(self, part: slice) -> "Factored":
        return Factored(self.inputs[part], self.grads if len(self.grads) == 1 else self.grads[part])

    def dense(self) -> Tensor:
        return (self.grads[..., None] * self.inputs[:, None, None, :]).flatten(2)

    def squares(self, weights: Tensor) -> Tensor:
        return ((self.grads.square().sum(1) * weights[:, None]).T @ self.inputs.square()).flatten()

    def factors(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted sums of the input-side and output-side Kronecker factors."""
        return _second_moment(self.inputs, weights), _second_moment(self.grads, weights)

    def rotated(self, input_basis: Tensor, output_basis: Tensor) -> "Factored":
        """Express the block in the Kronecker product of two bases."""
        return Factored(self.inputs @ input_basis, self.grads @ output_basis)

    def times(self, steps: Tensor) -> Tensor:
        moved = self.inputs @ steps.reshape(-1, self.inputs.shape[1]).T
        return self.grads @ moved.unflatten(1, (len(steps), self.grads.shape[2])).mT

    def between_rows(self, variances: Tensor) -> Tensor:
        a, g = self.inputs, self.grads.expand(len(self.inputs), -1, -1).transpose(0, 1)
        if variances.ndim == 0:
            return (g @ g.mT).mul_((variances * a) @ a.T)
        result, variances = a.new_zeros((len(g), len(a), len(a))), variances.view(g.shape[2], -1)
        for own, unit in zip(g.unbind(2), variances, strict=True):
            scaled = own[..., None] * a
            result.baddbmm_(scaled * unit, scaled.mT)
        return result

    def covariance(self, variances: Tensor | None, joint: bool) -> Tensor:
        g, squares = self.grads, self.inputs.square()
        if variances is None:
            shape = (1, -1, 1, 1) if joint else (1, -1, 1)
            return squares.sum(1).reshape(shape) * (g @ g.mT if joint else g.square().sum(2))
        # The variance of each of the layer's outputs, (len(variances), n, outputs).
        units = squares @ variances.reshape(len(variances), g.shape[2], -1).mT
        if joint:
            return torch.stack([(g * unit[:, None]) @ g.mT for unit in units])
        if len(g) == 1:
            return units @ g[0].square().T
        return torch.einsum("sno,nko->snk", units, g.square())


@dataclass(frozen=True)
class Unrolled:
    """A layer applied at T places in each row: a convolution, or a shared linear layer.

    J[n, k] = Σₜ grads[n, k, t] ⊗ inputs[n, t].
    """

    inputs: Tensor
    grads: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.inputs), self.grads.shape[1]

    def __getitem__(self, part: slice) -> "Unrolled":
        return Unrolled(self.inputs[part], self.grads[part])

    def dense(self) -> Tensor:
        return torch.einsum("nkto,nti->nkoi", self.grads, self.inputs).flatten(2)

    def squares(self, weights: Tensor) -> Tensor:
        return Dense(self.dense()).squares(weights)

    def factors(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Treat the places as uncorrelated, as K-FAC for convolutions does."""
        places = self.inputs.shape[1]
        return _second_moment(self.inputs, weights) / places, _second_moment(self.grads, weights)

    def rotated(self, input_basis: Tensor, output_basis: Tensor) -> "Unrolled":
        return Unrolled(self.inputs @ input_basis, self.grads @ output_basis)

    def covariance(self, variances: Tensor | None, joint: bool) -> Tensor:
        return Dense(self.dense()).covariance(variances, joint)


Block = Dense | Factored | Unrolled
Stored = Dense | Factored  # The forms in which blocks are kept, and set against other rows'.


@dataclass(frozen=True)
class OutputBlock:
    """The output layer's curvature, Λ ⊗ aaᵀ, summed without forming Λ or its square root."""

    inputs: Tensor
    curvature: OutputCurvature

    def squares(self, weights: Tensor) -> Tensor:
        return ((self.curvature.diagonal() * weights[:, None]).T @ self.inputs.square()).flatten()

    def factors(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        return _second_moment(self.inputs, weights), self.curvature.total(weights)


def stored(block: Block | OutputBlock) -> Stored:
    """Return a block in one of the two forms that are kept."""
    if isinstance(block, OutputBlock):
        return Factored(block.inputs, block.curvature.vectors())
    return block if isinstance(block, Factored) else Dense(block.dense())


def concatenate(parts: Sequence[Stored]) -> Stored:
    """Join the rows of one layer's blocks."""
    factored = [part for part in parts if isinstance(part, Factored)]
    if len(factored) < len(parts):
        return Dense(torch.cat([part.dense() for part in parts]))
    grads = [part.grads.expand(len(part.inputs), -1, -1) for part in factored]
    return Factored(torch.cat([part.inputs for part in factored]), torch.cat(grads))
