"""Λ, a likelihood's curvature in the network's outputs. The weights' curvature is Σ w Jᵀ Λ J."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sklaplace._data.tensors import identity

CurvatureKind = Literal["ggn", "ef"]


@dataclass(frozen=True)
class OutputCurvature:
    """Λ for each row: diag(d), or uuᵀ, or the softmax's diag(p) − ppᵀ, given as d = u = p.

    ``d`` and ``u`` are ``(n, k)``, or ``None`` where the term is absent.
    """

    d: Tensor | None = None
    u: Tensor | None = None

    @property
    def sign(self) -> float:
        """The sign of the term uuᵀ."""
        return 1.0 if self.d is None else -1.0

    def vectors(self) -> Tensor:
        """Return S, ``(n, K, k)``, with SᵀS = Λ: the vectors to back-propagate."""
        if self.d is None:
            assert self.u is not None
            return self.u[:, None]
        if self.u is None:
            return torch.diag_embed(self.d.sqrt())
        p = self.u
        if p.shape[1] == 2:
            root = p.prod(1).sqrt()
            return torch.stack([root, -root], 1)[:, None]
        return p.sqrt()[..., None] * (identity(p.shape[1], p) - p[:, None])

    def diagonal(self) -> Tensor:
        """Return the ``(n, k)`` diagonals."""
        if self.u is None:
            assert self.d is not None
            return self.d
        return self.u.square() if self.d is None else self.u * (1 - self.u)

    def total(self, weights: Tensor) -> Tensor:
        """Return Σ w Λ, ``(k, k)``."""
        total = torch.diag(weights @ self.diagonal())
        if self.u is not None:
            total += (self.sign * (self.u * weights[:, None]).T @ self.u).fill_diagonal_(0)
        return total
