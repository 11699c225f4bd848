"""What every structure of the curvature provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from sklaplace._data.rows import all_finite
from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._network.blocks import Block, OutputBlock
from sklaplace._network.jacobians import Layout


class Structure(ABC):
    """An approximation of H = Σ w JᵀΛJ, as a basis and eigenvalues.

    It is open at first: call ``add`` for each batch and then ``finish``. After that it never
    changes, so many posteriors, each with its own prior, can share it. One that is not a sum over
    rows, such as ``Flat``, needs only ``eigenvalues`` and ``covariance``.

    Attributes
    ----------
    eigenvalues
        Not negative. Zeros may be left out.
    exact
        Whether this is H itself, so that one row's term can be taken out again.
    keeps_rows
        Whether it holds something of each row, and so grows with them.
    """

    eigenvalues: Tensor
    exact = False
    keeps_rows = False

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @staticmethod
    def memory_cost(layout: Layout, n_vectors: int) -> int:
        """Return how many numbers it holds, given how many vectors are back-propagated in all."""
        raise NotImplementedError

    def add(self, blocks: Sequence[Block | OutputBlock], weights: Tensor) -> None:
        """Add a batch's term to the sum."""
        raise NotImplementedError

    def absorb(self, other: Self) -> None:
        """Add the sum of another, open or finished, and leave that one as it is."""
        raise NotImplementedError

    def finish(self) -> None:
        """Decompose the sum."""
        raise NotImplementedError

    def is_exact(self, proportional: bool) -> bool:
        """Tell whether it is H itself, given whether the rows' Λ differ only by a factor."""
        return self.exact

    def can_become(self, kind: type["Structure"]) -> bool:
        """Tell whether it can be converted to a structure of this kind."""
        return kind is type(self)

    def reopened(self, kind: type["Structure"]) -> "Structure":
        """Return a copy, converted to ``kind``, to which more rows can be added."""
        copy = kind(self.layout)
        copy.absorb(self)
        return copy

    @abstractmethod
    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        """Return J (H + λI)⁻¹ Jᵀ, or its diagonal, for each λ: ``(len(priors), n, K[, K])``."""

    def head_form(self, vectors: Tensor, prior: float, has_bias: bool) -> HeadForm | None:
        """For the output layer alone, return a quicker way to ``covariance``'s diagonal, if any.

        ``vectors`` are the ``(K, k)`` combinations of the outputs.
        """
        return None


def total(terms: Sequence[Tensor]) -> Tensor:
    """Sum tensors."""
    return sum(terms[1:], terms[0])


def diagonal_covariance(
    blocks: Sequence[Block], eigenvalues: Tensor, sizes: list[int], priors: Tensor, joint: bool
) -> Tensor:
    """Return ``Structure.covariance`` for blocks that are expressed in the eigenbasis."""
    pairs = zip(blocks, eigenvalues.split(sizes), strict=True)
    return total([block.covariance(1 / (part + priors[:, None]), joint) for block, part in pairs])


def prior_covariance(blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
    """Return ``Structure.covariance`` for H = 0."""
    unit = total([block.covariance(None, joint) for block in blocks])
    return unit / priors.reshape(-1, *[1] * (unit.ndim - 1))


def require_finite(curvature: Tensor) -> Tensor:
    """Return the curvature, or raise if it overflowed."""
    if not all_finite(curvature):
        raise ValueError(
            "The curvature overflows: the network's activations or gradients on the training "
            "rows are too large, or NaN. Scale the inputs and the targets."
        )
    return curvature


def recompose(eigenvalues: Tensor, basis: Tensor) -> Tensor:
    """Undo ``decompose``."""
    return (basis * eigenvalues) @ basis.T


def decompose(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, clipped at zero, and eigenvectors given by a lower triangle."""
    eigenvalues, basis = torch.linalg.eigh(require_finite(matrix))
    return eigenvalues.clamp_min(0), basis
