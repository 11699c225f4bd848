"""The distribution of a cost: a random number of events, each with a random size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import gammainc, gammaincc, gammaln, logsumexp

from sklaplace._likelihoods.negative_binomial import NegativeBinomial
from sklaplace._likelihoods.regression.distributions import Distribution

#: Sums of fewer events than this are exact. All the larger ones are taken as one gamma,
#: which moves the cdf by less than 0.01.
_N_TERMS = 16
#: A term is left out if it has less than this share of the mass above zero.
_NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class CompoundGamma(Distribution):
    """The sum of N independent gammas of one ``shape`` and ``scale``, which is zero if N is.

    N has the mean ``events``, and the variance ``events + excess``. Without an excess it is
    Poisson, and this is Tweedie's distribution. The arrays are flat, with one value a row.
    """

    events: np.ndarray
    excess: np.ndarray
    shape: np.ndarray
    scale: np.ndarray

    def mean(self) -> np.ndarray:
        return self.events * self.shape * self.scale

    def var(self) -> np.ndarray:
        return self.shape * self.scale**2 * (self.events + self.shape * (self.events + self.excess))

    def cdf(self, y: Any) -> np.ndarray:
        y, rows = self._with_rows(y)
        below = np.exp(self._log_zero)[rows] + self._mass(gammainc, y.clip(0), rows)
        return np.where(y < 0, 0, below.clip(max=1))

    def sf(self, y: Any) -> np.ndarray:
        y, rows = self._with_rows(y)
        return np.where(y < 0, 1, self._mass(gammaincc, y.clip(0), rows).clip(max=1))

    def ppf(self, q: Any) -> np.ndarray:
        return self.isf(1 - np.asarray(q))

    def isf(self, q: Any) -> np.ndarray:
        q, rows = self._with_rows(q)
        found = np.where(q == 0, np.inf, 0.0)
        above_zero = (q > 0) & (q < -np.expm1(self._log_zero)[rows])
        q, rows = q[above_zero], rows[above_zero]
        top = np.log(self.mean()[rows] + self.std()[rows] * np.sqrt(1 / q))  # Cantelli's bound.

        def gap(log_y: np.ndarray, q: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return self._mass(gammaincc, np.exp(log_y), rows.astype(int)) - q

        root = find_root(gap, (top - 100, top), args=(q, rows), tolerances={"xatol": 1e-11})
        found[above_zero] = np.where(root.success, np.exp(root.x), 0)  # Or it is lower still.
        return found

    def log_density(self, y: Any) -> np.ndarray:
        y, rows = self._with_rows(y)
        found, inside = np.full(y.shape, -np.inf), (y > 0) & (y < np.inf)
        parts = self.events, self.excess, self.shape, self.scale
        weights, shapes, scales = CompoundGamma(*(it[rows[inside]] for it in parts))._terms
        z = y[inside] / scales
        logs = shapes * np.log(z) - z - gammaln(shapes)
        found[inside] = logsumexp(logs, axis=0, b=weights) - np.log(y[inside])
        return found

    def log_mass(self, y: Any) -> np.ndarray:
        return np.where(y == 0, self._log_zero, -np.inf)

    def logpdf(self, y: Any) -> np.ndarray:
        return np.where(y == 0, self._log_zero, self.log_density(y))

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        counts = NegativeBinomial(self.events, self.excess).sample(size, rng)
        return rng.gamma(counts * self.shape) * self.scale

    @cached_property
    def _odds(self) -> np.ndarray:
        return (self.excess / self.events).clip(1e-100)

    @cached_property
    def _log_zero(self) -> np.ndarray:
        return -self.events * (np.log1p(self._odds) / self._odds)

    @cached_property
    def _terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weights, shapes and scales of the gammas for N = 1, 2, ..., each ``(terms, n)``.

        The last stands for all the larger N, and has their mass, mean and variance.
        """
        counts, odds = np.arange(1.0, _N_TERMS)[:, None], self._odds
        ratios = (self.events + (counts - 1) * odds) / (counts * (1 + odds))
        weights = np.exp(self._log_zero + np.log(ratios).cumsum(0))
        some = -np.expm1(self._log_zero)
        rest = some - weights.sum(0)
        rest = np.where(rest > _NEGLIGIBLE * some, rest, 0)
        share = np.where(rest > 0, rest, np.inf)
        count = ((self.events - (weights * counts).sum(0)) / share).clip(_N_TERMS)
        # The law of total variance about the mean of N, less the terms that are known.
        known = np.exp(self._log_zero) * self.events**2 + (
            weights * (counts - self.events) ** 2
        ).sum(0)
        spread = (self.events + self.excess - known) / share - (count - self.events) ** 2
        stretch = 1 + self.shape * spread.clip(0) / count
        return (
            np.vstack([weights, rest]),
            self.shape * np.vstack([np.broadcast_to(counts, weights.shape), count / stretch]),
            self.scale * np.vstack([np.ones_like(weights), stretch]),
        )

    def _with_rows(self, values: Any) -> tuple[np.ndarray, np.ndarray]:
        """Broadcast values against the rows, and give each one its row's number."""
        values, rows = np.broadcast_arrays(values, np.arange(len(self.events)))
        return values.astype(float), rows

    def _mass(self, side: Callable[..., Any], y: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the gammas' mass on one ``side`` of each ``y``."""
        total, least = np.zeros(y.shape), -_NEGLIGIBLE * np.expm1(self._log_zero)
        for weight, shape, scale in zip(*self._terms, strict=True):
            counted = (weight > least)[rows]
            own = rows[counted]
            total[counted] += weight[own] * side(shape[own], y[counted] / scale[own])
        return total
