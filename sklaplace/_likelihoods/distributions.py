"""Equal mixtures of Gaussians. The members are the first axis."""

import numpy as np
from scipy.special import ndtr, ndtri

from sklaplace._data.rows import slices

_N_HALVINGS = 64


def lower_quantile(means: np.ndarray, deviations: np.ndarray, probability: float) -> np.ndarray:
    """Return the value below which each row's mixture has ``probability``, at most one half."""
    parts = slices(means.shape[1], 4 * means[:, 0].size)
    return np.concatenate([_bisect(means[:, p], deviations[:, p], probability) for p in parts])


def _bisect(means: np.ndarray, deviations: np.ndarray, probability: float) -> np.ndarray:
    own = means + ndtri(probability) * deviations
    low, high = own.min(0), own.max(0)  # The mixture's quantile lies among the members'.
    for _ in range(_N_HALVINGS):
        middle = low / 2 + high / 2
        below = ndtr((middle - means) / deviations).mean(0) < probability
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return np.asarray(high)
