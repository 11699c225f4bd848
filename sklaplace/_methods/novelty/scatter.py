"""The second moments of features, and the linear maps that follow from them."""

import math

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.tensors import sums_by

#: Features are folded to at most this many, which bounds their covariance.
MAX_WIDTH = 1024


def folded(features: Tensor) -> Tensor:
    """Shorten long rows by a count sketch: add up their pieces under fixed random signs.

    That keeps squared distances in expectation, and to a few per cent in any one case.
    """
    width = features.shape[1]
    if width <= MAX_WIDTH:
        return features
    # NumPy promises that this generator's stream never changes, as saved models need.
    signs = features.new_tensor(2 * np.random.RandomState(0).randint(2, size=width) - 1)
    padded = torch.nn.functional.pad(features * signs, (0, -width % MAX_WIDTH))
    return padded.reshape(len(features), math.ceil(width / MAX_WIDTH), MAX_WIDTH).sum(1)


def class_means(features: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of each class. ``classes`` has every code from zero up."""
    count, shares = int(classes.max()) + 1, weights[:, None]
    return sums_by(classes, features * shares, count) / sums_by(classes, shares, count)


def principal_axes(centered: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances along the principal axes, largest first, and the axes as columns."""
    variances, axes = torch.linalg.eigh((centered.T * weights) @ centered / weights.sum())
    return variances.flip(0).clamp_min(0), axes.flip(1)


def whitening(centered: Tensor, weights: Tensor, ridge: float, power: float = 1.0) -> Tensor:
    """Return W such that W Wᵀ is the covariance to the power of minus ``power``.

    ``ridge`` times the mean variance is first added to every variance.
    """
    variances, axes = principal_axes(centered, weights)
    floor = ridge * (float(variances.mean()) or 1.0)
    return axes / (variances + floor) ** (power / 2)
