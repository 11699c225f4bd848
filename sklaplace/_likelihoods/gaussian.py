"""The Gaussian over a network's outputs: what every method makes and every likelihood reads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._data.tensors import identity
from sklaplace._saving.tags import saved

#: How much of the covariance V is wanted: its diagonal; the diagonal of ΠVΠ, with
#: Π = I − 11ᵀ/k; or all of it.
View = Literal["marginal", "centered", "joint"]

#: Each chunk of draws takes a pass over the rows, so it may hold as much as this many batches.
_BATCHES_OF_DRAWS = 4


def directions(view: View, outputs: Tensor) -> Tensor:
    """Return, as rows, the combinations of outputs whose variances a view holds."""
    eye = identity(outputs.shape[1], outputs)
    return eye - 1 / len(eye) if view == "centered" else eye


@saved("gaussian")
@dataclass(frozen=True)
class Gaussian:
    """One Gaussian a row, in float64.

    ``mean`` is ``(n, k)``, and so is ``covariance``, but for ``(n, k, k)`` in the joint view.
    """

    mean: Tensor
    covariance: Tensor
    view: View = "marginal"

    @property
    def variance(self) -> Tensor:
        """The ``(n, k)`` variances, never negative."""
        diagonal = (
            self.covariance.diagonal(dim1=1, dim2=2) if self.view == "joint" else self.covariance
        )
        return diagonal.clamp_min(0)

    @classmethod
    def independent(cls, mean: Tensor, variance: Tensor, view: View) -> "Gaussian":
        """Return a view of outputs that are independent of each other."""
        k = mean.shape[1]
        if view == "centered":
            variance = variance * (1 - 2 / k) + variance.mean(1, keepdim=True) / k
        return cls(mean, variance.diag_embed() if view == "joint" else variance, view)

    @classmethod
    def certain(cls, mean: Tensor, view: View = "marginal") -> "Gaussian":
        """Return a Gaussian of zero variance."""
        return cls.independent(mean, mean.new_zeros(mean.shape), view)

    def narrowed(self, view: View) -> "Gaussian":
        """Return the same Gaussian in ``view``, which must be its own unless that is joint."""
        return (
            self if view == self.view else Gaussian(self.mean, narrow(self.covariance, view), view)
        )

    def widened(self, extra: Tensor) -> "Gaussian":
        """Add independent variance ``extra[i]`` to every output of row ``i``."""
        k = self.mean.shape[1]
        if self.view == "joint":
            return replace(
                self, covariance=self.covariance + extra[:, None, None] * identity(k, extra)
            )
        share = 1 - 1 / k if self.view == "centered" else 1
        return replace(self, covariance=self.covariance + share * extra[:, None])


@dataclass(frozen=True)
class Normals:
    """Standard normal numbers, ``count`` of each. A seed gives the same ones on any device."""

    rng: np.random.Generator
    count: int
    device: torch.device

    def __call__(self, *shape: int) -> Tensor:
        """Return ``(count, *shape)`` new ones."""
        return torch.from_numpy(self.rng.standard_normal((self.count, *shape))).to(self.device)

    def chunks(self, memory_per_draw: int) -> Iterator[tuple[slice, "Normals"]]:
        """Yield sources of fewer draws, with their places, for work that holds so much for each."""
        for part in slices(self.count, memory_per_draw // _BATCHES_OF_DRAWS):
            yield part, replace(self, count=part.stop - part.start)


def narrow(covariance: Tensor, view: View) -> Tensor:
    """Reduce covariances ``(..., k, k)`` to a view's covariance."""
    if view == "joint":
        return covariance
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    if view == "marginal":
        return diagonal.clone()
    means = covariance.mean(-1)
    return diagonal - 2 * means + means.mean(-1, keepdim=True)


def concatenate(parts: Iterable[Gaussian]) -> Gaussian:
    """Join the Gaussians of several batches."""
    parts = list(parts)
    means, covariances = [part.mean for part in parts], [part.covariance for part in parts]
    return Gaussian(torch.cat(means), torch.cat(covariances), parts[0].view)
