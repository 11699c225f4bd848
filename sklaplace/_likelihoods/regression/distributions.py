"""Predictive distributions of regression targets, one for each row and target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri

#: So many values of a distribution function cost about as much as one.
_POINTS_AT_ONCE = 128


def normal_log_density(z: np.ndarray) -> np.ndarray:
    """Return the standard normal's log-density."""
    return -(z**2 + np.log(2 * np.pi)) / 2


def log_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return log(Φ(b) − Φ(a)), accurately in either tail."""
    mirror = a > -b
    lower, upper = log_ndtr(np.where(mirror, -b, a)), log_ndtr(np.where(mirror, -a, b))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(a >= b, -np.inf, upper + np.log(-np.expm1(lower - upper)))


class Distribution(ABC):
    """``(n, k)`` distributions, with SciPy's names. Arguments broadcast against that shape."""

    @property
    def is_gaussian(self) -> bool:
        """Whether a score may use a Gaussian's closed forms."""
        return False

    @abstractmethod
    def mean(self) -> np.ndarray:
        """Return the means."""

    @abstractmethod
    def var(self) -> np.ndarray:
        """Return the variances."""

    def std(self) -> np.ndarray:
        """Return the standard deviations."""
        return np.sqrt(self.var())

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

    @abstractmethod
    def log_density(self, y: Any) -> np.ndarray:
        """Return the log-density, before any rounding, and without the mass at a bound."""

    def log_mass(self, y: Any) -> np.ndarray:
        """Return log P(Y = y)."""
        return np.full(self.cdf(y).shape, -np.inf)

    def logpdf(self, y: Any) -> np.ndarray:
        """Return ``log_mass`` where a value has mass, and ``log_density`` elsewhere."""
        return self.log_density(y)

    def log_between(self, low: Any, high: Any) -> np.ndarray:
        """Return log P(low < Y ≤ high)."""
        mass = np.where(
            self.cdf(low) < 0.5, self.cdf(high) - self.cdf(low), self.sf(low) - self.sf(high)
        )
        with np.errstate(divide="ignore"):
            return np.log(mass.clip(0))

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return ``(size, n, k)`` independent draws."""
        return self.ppf(rng.random((size, *self.mean().shape)))

    def interval(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of the central intervals."""
        return self.ppf((1 - confidence) / 2), self.isf((1 - confidence) / 2)

    def rescaled(self, offset: np.ndarray, scale: np.ndarray) -> "Distribution":
        """Return the distribution of ``offset + scale * Y``."""
        return Rescaled(self, offset, scale)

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

    is_gaussian = True

    def rescaled(self, offset: np.ndarray, scale: np.ndarray) -> "NormalDistribution":
        square = scale**2
        return NormalDistribution(
            self.loc * scale + offset, self.noise * square, self.latent * square
        )

    def of_target(self, j: int) -> "NormalDistribution":
        """Return one target's Gaussians, as flat arrays."""
        return NormalDistribution(self.loc[:, j], self.noise[:, j], self.latent[:, j])

    def mean(self) -> np.ndarray:
        return self.loc

    def var(self) -> np.ndarray:
        return self.noise + self.latent

    def cdf(self, y: Any) -> np.ndarray:
        return ndtr((y - self.loc) / self.std())

    def sf(self, y: Any) -> np.ndarray:
        return ndtr((self.loc - y) / self.std())

    def ppf(self, q: Any) -> np.ndarray:
        return self.loc + ndtri(q) * self.std()

    def isf(self, q: Any) -> np.ndarray:
        return self.loc - ndtri(q) * self.std()

    def log_density(self, y: Any) -> np.ndarray:
        return normal_log_density((y - self.loc) / self.std()) - np.log(self.std())

    def log_between(self, low: Any, high: Any) -> np.ndarray:
        return log_difference((low - self.loc) / self.std(), (high - self.loc) / self.std())


@dataclass(frozen=True)
class Rescaled(Distribution):
    """``offset + scale * Y``, which goes from the outputs' units to the targets'."""

    base: Distribution
    offset: np.ndarray
    scale: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        bases = [part.base for part in parts]
        return cls(type(bases[0]).concatenate(bases), parts[0].offset, parts[0].scale)

    def mean(self) -> np.ndarray:
        return self.base.mean() * self.scale + self.offset

    def var(self) -> np.ndarray:
        return self.base.var() * self.scale**2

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

    def log_density(self, y: Any) -> np.ndarray:
        return self.base.log_density((y - self.offset) / self.scale) - np.log(self.scale)

    def log_between(self, low: Any, high: Any) -> np.ndarray:
        return self.base.log_between(*((end - self.offset) / self.scale for end in (low, high)))


@dataclass(frozen=True)
class Mixture(Distribution):
    """A mixture of distributions, with ``(members, n, k)`` ``weights`` or else equal ones."""

    members: Sequence[Distribution]
    weights: np.ndarray | None = None

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        members = zip(*(part.members for part in parts), strict=True)
        weights = [part.weights for part in parts if part.weights is not None]
        joined = [type(own[0]).concatenate(own) for own in members]
        return cls(joined, np.concatenate(weights, axis=1) if weights else None)

    def _each(self, method: str, *arguments: Any) -> np.ndarray:
        return np.array([getattr(member, method)(*arguments) for member in self.members])

    def _shares(self, each: np.ndarray) -> np.ndarray:
        """Return the weights, with the axes of the members' stacked results."""
        if self.weights is None:
            return np.full((len(each), *[1] * (each.ndim - 1)), 1 / len(each))
        return self.weights[:, *[None] * (each.ndim - 3)]

    def _average(self, each: np.ndarray) -> np.ndarray:
        return each.mean(0) if self.weights is None else (self._shares(each) * each).sum(0)

    def mean(self) -> np.ndarray:
        return self._average(self._each("mean"))

    def var(self) -> np.ndarray:
        means = self._each("mean")
        return self._average(self._each("var")) + self._average((means - self._average(means)) ** 2)

    def cdf(self, y: Any) -> np.ndarray:
        return self._average(self._each("cdf", y))

    def sf(self, y: Any) -> np.ndarray:
        return self._average(self._each("sf", y))

    def ppf(self, q: Any) -> np.ndarray:
        return _bisect(lambda y: self.cdf(y) < q, self._each("ppf", q))

    def isf(self, q: Any) -> np.ndarray:
        return _bisect(lambda y: self.sf(y) > q, self._each("isf", q))

    def log_density(self, y: Any) -> np.ndarray:
        return self._log_mean("log_density", y)

    def log_mass(self, y: Any) -> np.ndarray:
        return self._log_mean("log_mass", y)

    def logpdf(self, y: Any) -> np.ndarray:
        mass = self.log_mass(y)
        return np.where(mass > -np.inf, mass, self._log_mean("logpdf", y))

    def log_between(self, low: Any, high: Any) -> np.ndarray:
        return self._log_mean("log_between", low, high)

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        draws = self._each("sample", size, rng)
        if self.weights is None:
            picked = rng.integers(len(draws), size=draws.shape[1:])
        else:
            picked = (rng.random(draws.shape[1:]) > self._shares(draws).cumsum(0)[:-1]).sum(0)
        return np.take_along_axis(draws, picked[None], 0)[0]

    def _log_mean(self, method: str, *arguments: Any) -> np.ndarray:
        logs = self._each(method, *arguments)
        return logsumexp(logs, axis=0, b=np.broadcast_to(self._shares(logs), logs.shape))


def _bisect(too_low: Callable[[np.ndarray], np.ndarray], own: np.ndarray) -> np.ndarray:
    """Find a mixture's quantile, which lies among the members' ``own``.

    It cuts the floats' ranks rather than their values, and so lands exactly on an atom. For a few
    rows it tries many cuts at once, which takes fewer rounds.
    """
    low, high = _ranks(own.min(0).view(np.int64)) - 1, _ranks(own.max(0).view(np.int64))
    n_parts = max(_POINTS_AT_ONCE // max(low.size, 1), 2)
    places = np.arange(1, n_parts, dtype=np.uint64).reshape(-1, *[1] * low.ndim)
    while (low + 1 < high).any():
        width = (high - low).view(np.uint64)  # It overflows a signed integer.
        steps = np.minimum(places * ((width - 1) // n_parts + 1), width)
        cuts = low + steps.view(np.int64)
        below = too_low(_ranks(cuts).view(np.float64)) & (cuts < high)
        high = np.where(below, high, cuts).min(0)
        low = np.where(cuts < high, cuts, low).max(0)
    return _ranks(high).view(np.float64)


def _ranks(bits: np.ndarray) -> np.ndarray:
    """Turn floats' bits into integers of the same order, or back."""
    return np.where(bits < 0, -(2**63) - bits, bits)
