"""Predictive distributions of regression targets, one for each row and target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri

_N_HALVINGS = 64


class Distribution(ABC):
    """``(n, k)`` distributions, with SciPy's names. Arguments broadcast against that shape."""

    @abstractmethod
    def mean(self) -> np.ndarray:
        """Return the means."""

    @abstractmethod
    def variances(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the aleatoric and the epistemic part of the variance."""

    def std(self) -> np.ndarray:
        """Return the standard deviations."""
        return np.sqrt(np.add(*self.variances()))

    @abstractmethod
    def cdf(self, y: Any) -> np.ndarray:
        """Return P(Y ≤ y)."""

    @abstractmethod
    def sf(self, y: Any) -> np.ndarray:
        """Return P(Y > y), which stays accurate in the upper tail."""

    @abstractmethod
    def ppf(self, q: Any) -> np.ndarray:
        """Invert ``cdf``."""

    @abstractmethod
    def isf(self, q: Any) -> np.ndarray:
        """Invert ``sf``."""

    def interval(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of the central intervals."""
        return self.ppf((1 - confidence) / 2), self.isf((1 - confidence) / 2)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the rows of several batches. This serves a dataclass of arrays."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class NormalDistribution(Distribution):
    """Gaussians, whose variance is the ``noise``'s plus the ``latent`` one."""

    loc: np.ndarray
    noise: np.ndarray
    latent: np.ndarray

    def mean(self) -> np.ndarray:
        return self.loc

    def variances(self) -> tuple[np.ndarray, np.ndarray]:
        return self.noise, self.latent

    def cdf(self, y: Any) -> np.ndarray:
        return ndtr((y - self.loc) / self.std())

    def sf(self, y: Any) -> np.ndarray:
        return ndtr((self.loc - y) / self.std())

    def ppf(self, q: Any) -> np.ndarray:
        return self.loc + ndtri(q) * self.std()

    def isf(self, q: Any) -> np.ndarray:
        return self.loc - ndtri(q) * self.std()


@dataclass(frozen=True)
class Rescaled(Distribution):
    """``offset + scale * Y``, which goes from the outputs' units to the targets'."""

    base: Distribution
    offset: np.ndarray
    scale: np.ndarray

    def mean(self) -> np.ndarray:
        return self.base.mean() * self.scale + self.offset

    def variances(self) -> tuple[np.ndarray, np.ndarray]:
        aleatoric, epistemic = self.base.variances()
        return aleatoric * self.scale**2, epistemic * self.scale**2

    def std(self) -> np.ndarray:
        return self.base.std() * self.scale

    def cdf(self, y: Any) -> np.ndarray:
        return self.base.cdf((y - self.offset) / self.scale)

    def sf(self, y: Any) -> np.ndarray:
        return self.base.sf((y - self.offset) / self.scale)

    def ppf(self, q: Any) -> np.ndarray:
        return self.base.ppf(q) * self.scale + self.offset

    def isf(self, q: Any) -> np.ndarray:
        return self.base.isf(q) * self.scale + self.offset


@dataclass(frozen=True)
class Mixture(Distribution):
    """An equal mixture. The members' disagreement about the mean counts as epistemic."""

    members: Sequence[Distribution]

    def _each(self, method: str, *arguments: Any) -> np.ndarray:
        return np.array([getattr(member, method)(*arguments) for member in self.members])

    def mean(self) -> np.ndarray:
        return self._each("mean").mean(0)

    def variances(self) -> tuple[np.ndarray, np.ndarray]:
        aleatoric, epistemic = self._each("variances").mean(0)
        return aleatoric, epistemic + self._each("mean").var(0)

    def cdf(self, y: Any) -> np.ndarray:
        return self._each("cdf", y).mean(0)

    def sf(self, y: Any) -> np.ndarray:
        return self._each("sf", y).mean(0)

    def ppf(self, q: Any) -> np.ndarray:
        return _bisect(lambda y: self.cdf(y) < q, self._each("ppf", q))

    def isf(self, q: Any) -> np.ndarray:
        return _bisect(lambda y: self.sf(y) > q, self._each("isf", q))


def _bisect(too_low: Callable[[np.ndarray], np.ndarray], own: np.ndarray) -> np.ndarray:
    """Find a mixture's quantile, which lies among the members' ``own``."""
    low, high = own.min(0), own.max(0)
    for _ in range(_N_HALVINGS):
        middle = low / 2 + high / 2
        below = too_low(middle)
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return np.asarray(high)
