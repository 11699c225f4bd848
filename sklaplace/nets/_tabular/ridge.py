"""Ridge regression, which beats the members where many columns each add a little."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from sklaplace._data.holdout import Folds
from sklaplace._data.rows import slices

#: Each fold decomposes a matrix whose side is the lesser of the rows and the columns.
_MOST_SIDE = 1000
_PENALTIES = np.logspace(-3, 4, 22)
#: Ridge must be ahead by this many standard errors.
_LEAD = 2.0
#: Or, where it need not lead, a blend must remove this share of the squared error.
_LEAST_GAIN = 0.01
#: The members keep a part, or the nets of an ensemble would all be the same ridge.
_MOST_SHARE = 0.95


class RidgeFit(NamedTuple):
    """The fit to all rows, ``(d, k)`` and ``(k,)``, and the folds' predictions for their rows."""

    slope: np.ndarray
    intercept: np.ndarray
    held_out: np.ndarray


def fit_ridge(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, folds: Folds
) -> RidgeFit | None:
    """Choose each target's penalty on the ``folds``; or return ``None`` if that costs too much.

    A fold is a mask of the rows that train, and the positions of those that are tested.
    """
    (n, d), k = inputs.shape, targets.shape[1]
    if min(n, d) > _MOST_SIDE:
        return None
    basis = np.linalg.qr(inputs.T)[0] if d > n else None  # The slope lies in the rows' span.
    X = inputs if basis is None else inputs @ basis

    def of_batch(rows: np.ndarray) -> np.ndarray:
        table = np.column_stack([np.ones(len(rows)), X[rows], targets[rows]])
        return (table.T * weights[rows]) @ table

    def products(rows: np.ndarray) -> np.ndarray:
        return reduce(np.add, (of_batch(rows[part]) for part in slices(len(rows), d + k)))

    whole, paths = products(np.arange(n)), []
    for trains, test in folds:
        slopes, intercepts = _path(whole - products(np.flatnonzero(~trains)), k)
        paths.append(X[test] @ slopes + intercepts[:, None])
    rows, held_out = np.concatenate([test for _, test in folds]), np.concatenate(paths, axis=1)
    best, each = (weights[rows] @ (held_out - targets[rows]) ** 2).argmin(axis=0), np.arange(k)
    slopes, intercepts = _path(whole, k)
    slope = slopes[best, :, each].T
    slope = (slope if basis is None else basis @ slope) * np.c_[inputs.any(axis=0)]
    return RidgeFit(slope, intercepts[best, each], held_out[best, :, each].T)


def _path(products: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each penalty's slopes and intercepts, from the sums of products of [1, X, y]."""
    means = products[0, 1:] / products[0, 0]
    centred = products[1:, 1:] - np.outer(products[0, 1:], means)
    values, vectors = np.linalg.eigh(centred[:-k, :-k])
    shrunk = vectors.T @ centred[:-k, -k:] / (values.clip(0) + _PENALTIES[:, None])[..., None]
    slopes = vectors @ shrunk
    return slopes, means[-k:] - means[:-k] @ slopes


def linear_share(
    own: np.ndarray, linear: np.ndarray, weights: np.ndarray, *, must_lead: bool
) -> np.ndarray:
    """Return ridge's best share of each prediction, from the network's errors and its own.

    With ``must_lead``, it is zero unless ridge clearly does better alone. Without, it is zero
    unless the blend gains something: two models can agree on the held-out rows, as on all the
    days before a sudden change, and only the network can follow what comes after.
    """
    weights = weights / weights.sum()
    gains = own**2 - linear**2
    gain = weights @ gains
    ahead = gain > _LEAD * np.sqrt(weights**2 @ (gains - gain) ** 2)
    best = weights @ (own * (own - linear)) / (weights @ (own - linear) ** 2 + 1e-300)
    best = best.clip(0, _MOST_SHARE)
    helps = weights @ (own + best * (linear - own)) ** 2 < (1 - _LEAST_GAIN) * weights @ own**2
    return np.where(ahead if must_lead else helps, best, 0.0)
