"""The distribution of a Poisson count whose rate is itself uncertain."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import betaln
from scipy.stats import nbinom

from sklaplace._likelihoods.regression.distributions import Distribution

#: Larger counts are taken in bundles, as SciPy's quantiles slow down and then fail.
_LARGEST = 1e9
#: The least excess variance, as a share of the mean. SciPy's parameters cannot say "none".
_LEAST_EXCESS = 1e-8


@dataclass(frozen=True)
class NegativeBinomial(Distribution):
    """Poisson counts under gamma rates, of the mean ``rate`` and the variance ``excess``."""

    rate: np.ndarray
    excess: np.ndarray

    @cached_property
    def _parameters(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """SciPy's n and p, for counts of bundles; and a bundle's size, which is nearly always 1."""
        bundle = np.ceil((self.rate + np.sqrt(self.excess)) / _LARGEST).clip(1)
        rate = (self.rate / bundle).clip(1e-100)
        p = 1 / (1 + (self.excess / bundle**2 / rate).clip(_LEAST_EXCESS))
        return rate * p / (1 - p), p, bundle

    def mean(self) -> np.ndarray:
        return self.rate

    def var(self) -> np.ndarray:
        return self.rate + self.excess

    def cdf(self, y: Any) -> np.ndarray:
        n, p, bundle = self._parameters
        return nbinom.cdf(y / bundle, n, p)

    def sf(self, y: Any) -> np.ndarray:
        n, p, bundle = self._parameters
        return nbinom.sf(y / bundle, n, p)

    def ppf(self, q: Any) -> np.ndarray:
        n, p, bundle = self._parameters
        return nbinom.ppf(q, n, p).clip(0) * bundle

    def isf(self, q: Any) -> np.ndarray:
        n, p, bundle = self._parameters
        return nbinom.isf(q, n, p).clip(0) * bundle

    def log_density(self, y: Any) -> np.ndarray:
        """Return the log-mass, continued between the whole numbers."""
        n, p, bundle = self._parameters
        k = np.maximum(y, 0) / bundle
        logs = n * np.log(p) + k * np.log1p(-p) - betaln(n, k + 1) - np.log((n + k) * bundle)
        return np.where(y < 0, -np.inf, logs)

    def log_mass(self, y: Any) -> np.ndarray:
        return np.where(y > np.floor(y), -np.inf, self.log_density(y))

    def logpdf(self, y: Any) -> np.ndarray:
        return self.log_mass(y)

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        n, p, bundle = self._parameters
        return rng.poisson(rng.gamma(n, (1 - p) / p, (size, *n.shape))) * bundle
