"""Mixtures of Gaussians that are clipped to a target's bounds, and rounded if it is whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri

from sklaplace._likelihoods.regression.distributions import (
    Distribution,
    log_difference,
    normal_log_density,
)
from sklaplace._likelihoods.regression.support import Support

_ROOTS_AT_ONCE = 20_000
#: Rounded Gaussians narrower than this are summed over six deviations' worth of whole numbers.
_NARROW, _REACH = 2.0, 12


@dataclass(frozen=True)
class CensoredMixture(Distribution):
    """What ``support`` makes of a mixture of Gaussians. Components are on the last axis."""

    weights: np.ndarray
    loc: np.ndarray
    scale: np.ndarray
    support: Support

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        arrays = zip(*((p.weights, p.loc, p.scale) for p in parts), strict=True)
        weights, loc, scale = map(np.concatenate, arrays)
        return cls(weights, loc, scale, parts[0].support)

    @cached_property
    def component_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each component's mean and variance, once it is clipped and rounded."""
        return censored_moments(self.loc, self.scale, self.support[:, None])

    def mean(self) -> np.ndarray:
        return (self.weights * self.component_moments[0]).sum(-1)

    def var(self) -> np.ndarray:
        means, variances = self.component_moments
        return (self.weights * (variances + (means - self.mean()[..., None]) ** 2)).sum(-1)

    def cdf(self, y: Any) -> np.ndarray:
        return self._share(self._standardized(self.support.upto(y)))

    def sf(self, y: Any) -> np.ndarray:
        return self._share(-self._standardized(self.support.upto(y)))

    def ppf(self, q: Any) -> np.ndarray:
        return self._exact(self._quantile(ndtri(q)), lambda k: self.cdf(k) >= q)

    def isf(self, q: Any) -> np.ndarray:
        return self._exact(self._quantile(-ndtri(q)), lambda k: self.sf(k) <= q)

    def interval(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Find both ends in one search, which for a few rows takes no longer than one end."""
        q = (1 - confidence) / 2
        low, high = self._quantile(ndtri(q) * np.reshape([1, -1], (2, 1, 1)))
        return self._exact(low, lambda k: self.cdf(k) >= q), self._exact(
            high, lambda k: self.sf(k) <= q
        )

    def log_mass(self, y: Any) -> np.ndarray:
        below, above = self.support.cell(y)
        mass = self._log_sum(log_difference(self._standardized(below), self._standardized(above)))
        return np.where(self.support.snap(y) == y, mass, np.where(np.isnan(y), np.nan, -np.inf))

    def log_density(self, y: Any) -> np.ndarray:
        density = self._log_sum(normal_log_density(self._standardized(y)) - np.log(self.scale))
        return np.where((y < self.support.low) | (y > self.support.high), -np.inf, density)

    def logpdf(self, y: Any) -> np.ndarray:
        below, above = self.support.cell(y)
        return np.where(below < above, self.log_mass(y), self.log_density(y))

    def log_between(self, low: Any, high: Any) -> np.ndarray:
        ends = (self._standardized(self.support.upto(end)) for end in (low, high))
        return self._log_sum(log_difference(*ends))

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        chances = rng.random((size, *self.loc.shape[:2]))
        picked = np.zeros(chances.shape, int)
        for passed in np.moveaxis(self.weights.cumsum(-1), -1, 0)[:-1]:
            picked += chances > passed
        rows, targets = np.indices(self.loc.shape[:2])
        loc, scale = self.loc[rows, targets, picked], self.scale[rows, targets, picked]
        return self.support.snap(rng.normal(loc, scale))

    def _standardized(self, x: Any) -> np.ndarray:
        return (np.asarray(x)[..., None] - self.loc) / self.scale

    def _share(self, z: np.ndarray) -> np.ndarray:
        """Divide by the weights' own sum, so that certainty is exactly 1."""
        return (self.weights * ndtr(z)).sum(-1) / self.weights.sum(-1)

    def _log_sum(self, logs: np.ndarray) -> np.ndarray:
        return logsumexp(logs, axis=-1, b=np.broadcast_to(self.weights, logs.shape))

    def _quantile(self, z: Any) -> np.ndarray:
        """Return the quantile at the level Φ(z)."""
        n, k, n_components = self.loc.shape
        z = z + np.zeros((n, k))
        parts = [part.reshape(-1, n_components) for part in (self.weights, self.loc, self.scale)]
        roots, wanted = z.flatten(), np.flatnonzero(np.isfinite(z))
        for start in range(0, len(wanted), _ROOTS_AT_ONCE):
            some = wanted[start : start + _ROOTS_AT_ONCE]
            rows = some % (n * k)
            roots[some] = _mixture_quantile(roots[some], *(part[rows] for part in parts))
        return self.support.snap(roots.reshape(z.shape))

    def _exact(self, y: np.ndarray, reached: Any) -> np.ndarray:
        """Move whole numbers by one where rounding error put the root across a step."""
        if not (support := self.support).whole.any():
            return y
        moved = np.where(reached(y - 1), y - 1, np.where(reached(y), y, y + 1))
        return np.where(support.whole, moved.clip(support.low, support.high), y)


def _mixture_quantile(
    z: np.ndarray, weights: np.ndarray, loc: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Solve F(x) = Φ(z) for one mixture a row. The root lies among the components' own.

    Φ⁻¹(F(x)) is nearly a line, so Newton's method takes a few steps where SciPy's bracketing
    takes a dozen. A step that leaves the bracket, or does not shrink, gives way to bisection.
    """
    sign = np.where(z > 0, -1.0, 1.0)  # Mirror the upper half, where F loses its digits.
    z, loc = sign * z, sign[:, None] * loc
    own = loc + z[:, None] * scale
    low, high = own.min(1), own.max(1)
    x, step = (weights * own).sum(1).clip(low, high), np.full(len(z), np.inf)
    roots, rows = x.copy(), np.arange(len(z))
    while len(rows):
        standard = (x[:, None] - loc) / scale
        level = ndtri((weights * ndtr(standard)).sum(1).clip(1e-320, 1 - 1e-16))
        low, high = np.where(level < z, x, low), np.where(level < z, high, x)
        with np.errstate(all="ignore"):
            slope = (weights / scale * np.exp((level[:, None] ** 2 - standard**2) / 2)).sum(1)
            newton = x - (level - z) / slope
        trusted = (low < newton) & (newton < high) & (abs(newton - x) < 0.7 * step)
        moved = np.where(trusted, newton, low / 2 + high / 2)
        roots[rows], step, x = x, abs(moved - x), moved
        going = (abs(level - z) > 1e-13) & (low < x) & (x < high)
        if not going.all():
            parts = rows, x, step, low, high, z, weights, loc, scale
            rows, x, step, low, high, z, weights, loc, scale = (part[going] for part in parts)
    return sign * roots


def censored_moments(
    loc: np.ndarray, scale: np.ndarray, support: Support
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of what ``support`` makes of each Gaussian."""
    if not (support.bounded | support.whole).any():
        return loc, scale**2
    # Moments are taken about a value that the target can have, where they do not cancel.
    centre = support.snap(loc)
    shift = loc - centre
    low = np.maximum(support.low - centre, np.minimum(shift - 40 * scale, 0))
    high = np.minimum(support.high - centre, np.maximum(shift + 40 * scale, 0))
    a, b = (low - shift) / scale, (high - shift) / scale
    below, above = ndtr(a), ndtr(-b)
    at_low, at_high = np.exp(normal_log_density(a)), np.exp(normal_log_density(b))
    inside = np.where(a > 0, ndtr(-a) - above, ndtr(b) - below)
    slope = scale * (at_low - at_high)
    first = shift * inside + slope
    second = (shift**2 + scale**2) * inside + 2 * shift * slope
    second += scale**2 * (a * at_low - b * at_high)
    flat = high - low < 1e-3 * scale  # Those terms cancel, but the density is then even.
    first = np.where(flat, inside * (low + high) / 2, first)
    second = np.where(flat, inside * (low**2 + low * high + high**2) / 3, second)
    first, second = first + low * below + high * above, second + low**2 * below + high**2 * above

    if support.whole.any():  # Sheppard's correction, with Euler-Maclaurin's terms for the ends.
        first += support.whole * (at_high - at_low) / (24 * scale)
        second += support.whole * (inside + (high * at_high - low * at_low) / scale) / 12
    if (narrow := support.whole & (scale < _NARROW)).any():
        ends = (np.broadcast_to(end - centre, loc.shape) for end in (support.low, support.high))
        parts = (part[narrow] for part in (shift, scale, *ends))
        first[narrow], second[narrow] = _summed_moments(*parts)
    return centre + first, (second - first**2).clip(0)


def _summed_moments(
    loc: np.ndarray, scale: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return E[Y] and E[Y²] of rounded Gaussians whose mass lies near zero, step by step."""
    first, second = np.zeros_like(loc), np.zeros_like(loc)
    for step in np.arange(_REACH) + 0.5:
        up = np.where(step < high, ndtr((loc - step) / scale), 0)
        down = np.where(-step > low, ndtr((-step - loc) / scale), 0)
        first += up - down
        second += 2 * step * (up + down)
    return first, second
