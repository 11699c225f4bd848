"""What every structure of the curvature provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sklaplace._data.tensors import all_finite, identity
from sklaplace._likelihoods.gaussian import Normals
from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._network.blocks import Block, OutputBlock, Stored, stored
from sklaplace._network.jacobians import WeightLayout

#: Keeps 1 − leverage above the rounding error of a row that the network interpolates.
MARGIN = 1e-6


class OwnTerms(NamedTuple):
    """Each row's own term in H: w (SJ)ᵀSJ, for its ``weights`` w and ``vectors`` S.

    S is made only on request, since it has a number for each pair of classes.
    """

    weights: Tensor
    vectors: Callable[[], Tensor]

    def taken_out(self, V: Tensor) -> Tensor:
        """Turn the rows' joint covariances into what they would be without these terms."""
        S = self.vectors() * self.weights.sqrt()[:, None, None]
        SV = S @ V
        leverage = SV @ S.mT
        if leverage.shape[-1] == 1:
            solved = SV / (1 - leverage).clamp_min(MARGIN)
        else:
            remainder = (1 + MARGIN) * identity(S.shape[1], S) - leverage
            solved = torch.linalg.solve_ex(remainder, SV).result.nan_to_num(0.0, 0.0, 0.0)
        return V + SV.mT @ solved


class Structure(ABC):
    """An approximation of H = Σ w JᵀΛJ, as a basis and eigenvalues.

    It is open at first: call ``add`` for each batch and then ``finish``. After that it never
    changes, so many posteriors, each with its own prior, can share it. One that is not a sum over
    rows, such as ``Flat``, needs only ``eigenvalues`` and ``covariance``. For results that are
    joint over rows, ``features`` and ``variances`` give that same covariance in factors.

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

    def __init__(self, layout: WeightLayout) -> None:
        self.layout = layout

    @classmethod
    def start(cls, layout: WeightLayout, sample: Callable[[int], Sequence[Block]]) -> Self:
        """Return an empty one. ``sample`` gives the Jacobians of so many random training rows."""
        return cls(layout)

    def emptied(self) -> Self:
        """Return an empty one, whose sum this one can absorb."""
        return type(self)(self.layout)

    @staticmethod
    def memory_cost(layout: WeightLayout, n_vectors: int) -> int:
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
        """Return a copy of a ``kind`` that it can become, to which more rows can be added."""
        copy = self.emptied()
        copy.absorb(self)
        return copy

    @abstractmethod
    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        """Return J (H + λI)⁻¹ Jᵀ, or its diagonal, for each λ: ``(len(priors), n, K[, K])``."""

    def path(
        self, blocks: Sequence[Block], priors: Tensor, joint: bool, own: OwnTerms | None = None
    ) -> Tensor:
        """Return ``covariance`` for tuning, where the priors are many and some per cent will do.

        ``own`` is given if the rows are in H. A structure that is not exact takes out what it can.
        """
        return self.covariance(blocks, priors, joint)

    def features(self, blocks: Sequence[Block]) -> list[Stored]:
        """Return blocks F for which J (H + λI)⁻¹ Jᵀ = Σ F diag(s) Fᵀ, s being ``variances``."""
        return list(map(stored, blocks))

    def variances(self, prior: Tensor) -> list[Tensor]:
        """Return s for each block of ``features``: a number for each column, or one for all."""
        raise NotImplementedError(f"{type(self).__name__} has no covariance between rows.")

    def draw(self, prior: Tensor, normals: Normals) -> list[Tensor]:
        """Return random ``(m, p)`` steps w for the blocks, so that Σ F w has that covariance.

        ``normals(p)`` gives standard ones. A structure with negative ``variances`` overrides this.
        """
        return [normals(len(part)).mul_(part.sqrt()) for part in self.variances(prior)]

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


def shrunk_draws(
    structure: Structure, rows: Sequence[Stored], basis: Tensor, prior: Tensor, normals: Normals
) -> tuple[list[Tensor], Tensor]:
    """Return draws from the prior, and the steps along Zᵀ ``basis`` that make them the posterior's.

    Z is the Jacobian of ``rows``. The steps are for directions whose squared length is their
    eigenvalue e. They multiply a draw's part along each by √(λ / (e + λ)).
    """
    draws = [normals(size).mul_(prior.rsqrt()) for size in structure.layout.sizes]
    along = total([block.times(draw) for block, draw in zip(rows, draws, strict=True)])
    root = (structure.eigenvalues + prior).sqrt()
    return draws, -(along.flatten(0, 1).T @ basis) / (root * (root + prior.sqrt()))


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
