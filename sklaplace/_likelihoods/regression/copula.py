"""Draw a row's targets together, each from its own distribution."""

import numpy as np
from scipy.special import ndtr

from sklaplace._likelihoods.correlation import matrix_root
from sklaplace._likelihoods.regression.distributions import Distribution, Mixture


def sample_together(
    distribution: Distribution, correlation: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return ``(size, n, k)`` draws under the Gaussian copula of this ``correlation``."""
    normals = rng.standard_normal((size, *distribution.mean().shape)) @ matrix_root(correlation)
    return _at_levels(distribution, ndtr(normals).clip(1e-16, 1 - 1e-16), rng)


def _at_levels(
    distribution: Distribution, levels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return its quantiles. A mixture's are those of one member for all of a row's targets."""
    if not isinstance(distribution, Mixture):
        return distribution.ppf(levels)
    members, weights = distribution.members, distribution.weights
    left, result = rng.random((*levels.shape[:2], 1)), np.empty_like(levels)
    for i, member in enumerate(members):
        np.copyto(result, _at_levels(member, levels, rng), where=left >= 0)
        left = left - (1 / len(members) if weights is None else weights[i])
    return result
