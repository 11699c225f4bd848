"""Move and stretch a distribution within its own family, so that bounds and whole numbers hold."""

from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from sklaplace._likelihoods.negative_binomial import NegativeBinomial
from sklaplace._likelihoods.regression.censored import CensoredMixture
from sklaplace._likelihoods.regression.compound import CompoundGamma
from sklaplace._likelihoods.regression.distributions import (
    Distribution,
    Mixture,
    NormalDistribution,
)
from sklaplace._likelihoods.regression.rates import Accrued


class Move(NamedTuple):
    """y → ``shift`` + ``factor`` · (``centre`` + ``width`` · (y − ``centre``)), each ``(n, k)``.

    A target that stops at zero has no shift, and any other has a factor of one.
    """

    centre: np.ndarray
    shift: np.ndarray
    factor: np.ndarray
    width: np.ndarray

    def __call__(self, y: Any) -> np.ndarray:
        return self.shift + self.factor * (y + (self.width - 1) * (y - self.centre))

    @property
    def stretch(self) -> np.ndarray:
        """What it multiplies deviations by."""
        return self.factor * self.width

    def at(self, *index: Any) -> "Move":
        """Index all of its arrays."""
        return Move(*(part[index] for part in self))


@singledispatch
def moved(distribution: Distribution, move: Move) -> Distribution:
    """Return the distribution after the move."""
    return distribution.rescaled(move(0.0), move.stretch)


@moved.register
def _censored(distribution: CensoredMixture, move: Move) -> Distribution:
    """Move the Gaussians, before they are clipped and rounded, and stretch them about their mean.

    A spike or a pile is where it is, however wide the rest. So each Gaussian's distance from the
    mean is stretched by a power of the width, which is near zero if it is narrow and far out.
    """
    weights, loc, scale = distribution.weights, distribution.loc, distribution.scale
    move = move.at(..., None)
    gaps = loc - (weights * loc).sum(-1, keepdims=True)
    growth = np.expm1(np.log(move.width) * (scale / np.hypot(scale, gaps)) ** 2)
    pulls = weights * abs(growth)
    pivot = (pulls * gaps).sum(-1, keepdims=True) / pulls.sum(-1, keepdims=True).clip(1e-300)
    loc = move.shift + move.factor * (loc + growth * (gaps - pivot))
    return replace(distribution, loc=loc, scale=move.stretch * scale)


@moved.register
def _counts(distribution: NegativeBinomial, move: Move) -> Distribution:
    rate, excess = distribution.rate * move.factor, distribution.excess * move.factor**2
    return NegativeBinomial(*_dispersed(rate, excess, move.width))


@moved.register
def _amounts(distribution: CompoundGamma, move: Move) -> Distribution:
    events, excess = _dispersed(distribution.events, distribution.excess, move.width)
    return CompoundGamma(events, excess, distribution.shape, distribution.scale * move.factor)


@moved.register
def _mixture(distribution: Mixture, move: Move) -> Distribution:
    return replace(distribution, members=[moved(it, move) for it in distribution.members])


@moved.register
def _accrued(distribution: Accrued, move: Move) -> Distribution:
    targets = [moved(it, move.at(..., j)) for j, it in enumerate(distribution.targets)]
    return replace(distribution, targets=targets)


@moved.register
def _normal(distribution: NormalDistribution, move: Move) -> Distribution:
    square = move.stretch**2
    noise, latent = distribution.noise * square, distribution.latent * square
    return NormalDistribution(move(distribution.loc), noise, latent)


def _dispersed(rate: np.ndarray, excess: np.ndarray, width: np.ndarray) -> tuple[Any, Any]:
    """Widen counts through the variance of their rate, and never narrow them beyond Poisson's.

    A gamma rate whose deviation passed twice its mean would only pile up at zero. From there on
    the mean grows instead, as that of a clipped Gaussian does.
    """
    wider = (excess + (width**2 - 1) * (excess + np.minimum(rate, rate**2))).clip(0)
    most = np.maximum(4 * rate**2, excess).clip(1e-300)
    return rate * np.sqrt(wider / most).clip(1), wider


@dataclass(frozen=True)
class ZeroModified(Distribution):
    """The mass above zero is ``base``'s times ``factor``, and the rest lies at zero.

    The factor is one for a target that may be negative.
    """

    base: Distribution
    factor: np.ndarray

    def mean(self) -> np.ndarray:
        return self.factor * self.base.mean()

    def var(self) -> np.ndarray:
        return (self.factor * (self.base.var() + (1 - self.factor) * self.base.mean() ** 2)).clip(0)

    def cdf(self, y: Any) -> np.ndarray:
        own = self.base.cdf(y)
        return np.where(self._changes(y), (1 - self.factor * (1 - own)).clip(0, 1), own)

    def sf(self, y: Any) -> np.ndarray:
        own = self.base.sf(y)
        return np.where(self._changes(y), (self.factor * own).clip(0, 1), own)

    def ppf(self, q: Any) -> np.ndarray:
        return self.base.ppf(((q + (self.factor - 1)) / self.factor).clip(0, 1))

    def isf(self, q: Any) -> np.ndarray:
        return self.base.isf((q / self.factor).clip(0, 1))

    def log_density(self, y: Any) -> np.ndarray:
        return self.base.log_density(y) + np.log(self.factor)

    def log_mass(self, y: Any) -> np.ndarray:
        return self._logs(self.base.log_mass(y), y)

    def logpdf(self, y: Any) -> np.ndarray:
        return self._logs(self.base.logpdf(y), y)

    def _changes(self, y: Any) -> np.ndarray:
        return (self.factor != 1) & np.greater_equal(y, 0)

    def _logs(self, logs: np.ndarray, y: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            at_zero = np.log(self.cdf(np.zeros(1)))
        return np.where(self._changes(y) & np.equal(y, 0), at_zero, logs + np.log(self.factor))
