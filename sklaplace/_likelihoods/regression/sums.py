"""The shape of a sum of independent targets, by numerical convolution, with no random draws.

A *shape* is a distribution of mean 0 and variance 1, held as its values at ``LEVELS``. Moments
would not do in its place: one rare large value gives a sum a skewness that says nothing of its
middle.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from sklaplace._data.rows import slices

#: Cells of probability, which are even on a normal's scale. The outer two reach to 0 and 1.
_EDGES = np.r_[0, ndtr(np.linspace(-4.2, 4.2, 31)), 1]
_MASSES = np.diff(_EDGES)
#: The standard normal's mean in each cell, and the levels of those means.
_SCORES = -np.diff(np.exp(-(ndtri(_EDGES) ** 2) / 2)) / np.sqrt(2 * np.pi) / _MASSES
LEVELS = ndtr(_SCORES)
NORMAL = _SCORES / np.sqrt(_MASSES @ _SCORES**2)
#: How many rows stand for a segment's shape. It is a power of two.
N_DELEGATES = 8


def delegates(variances: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Return ``(segments, N_DELEGATES)`` rows, which stand for equal parts of the variance.

    With a segment's rows in order of variance, they are those in the middles of the parts. A row
    with a large share of the variance comes several times.
    """
    order = np.lexsort([variances, segments])
    totals, sizes = np.bincount(segments, variances), np.bincount(segments)
    shares = np.where(totals[segments] > 0, variances / totals.clip(1e-300)[segments], 0)
    reached, ends = np.cumsum(shares[order]), sizes.cumsum()[:, None]
    before = np.r_[0, reached][ends - sizes[:, None]]
    places = reached.searchsorted(before + (np.arange(N_DELEGATES) + 0.5) / N_DELEGATES)
    return order[places.clip(ends - sizes[:, None], ends - 1)]


def standardized(quantiles: np.ndarray) -> np.ndarray:
    """Return the shapes of distributions, from their quantiles at ``LEVELS`` on the last axis."""
    centred = quantiles - (quantiles @ _MASSES)[..., None]
    largest = abs(centred).max(-1, keepdims=True)
    varies = largest > 1e-12 * abs(quantiles).max(-1, keepdims=True)
    centred = np.where(varies, centred / np.where(varies, largest, 1), NORMAL)
    return centred / np.sqrt(centred**2 @ _MASSES)[..., None]


def shape_of_row(quantiles: np.ndarray, together: np.ndarray) -> np.ndarray:
    """Return the shapes of rows' sums of targets, from their ``(targets, n, levels)`` quantiles.

    Those of targets that err as one add up, and independent ones are convolved. ``together`` says
    how far each row is from the second towards the first.
    """
    as_one = standardized(quantiles.sum(0))
    if (together == 1).all():
        return as_one
    variances = (quantiles - (quantiles @ _MASSES)[..., None]) ** 2 @ _MASSES
    shares, apart = variances / variances.cumsum(0).clip(1e-300), standardized(quantiles[0])
    for own, share in zip(quantiles[1:], shares[1:], strict=True):
        apart = added(apart, standardized(own), share)
    return standardized(apart + together[:, None] * (as_one - apart))


def shape_of_sum(rows: np.ndarray, shapes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return each segment's shape, from its ``delegates``, their shapes and their own variances.

    Those variances are ``shares`` of the segment's. A delegate is added to itself until it makes
    up the part that it stands for, to the nearest power of two.
    """
    same = rows[:, :, None] == rows[:, None, :]
    parts = np.where(same.argmax(2) == np.arange(N_DELEGATES), same.mean(2), 0)
    doublings = np.log2((parts / shares.clip(1e-9)).clip(1)).round()
    shapes = shapes.copy()
    for done in range(int(doublings.max())):
        some = shapes[more := doublings > done]
        shapes[more] = added(some, some, np.full(len(some), 0.5))
    while shapes.shape[1] > 1:
        both = parts[:, ::2] + parts[:, 1::2]
        shapes, parts = (
            added(shapes[:, ::2], shapes[:, 1::2], parts[:, 1::2] / both.clip(1e-9)),
            both,
        )
    return shapes[:, 0]


def added(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Return the shapes of independent sums, in which ``second`` has ``share`` of the variance."""
    result = np.where(share[..., None] < 0.5, first, second)
    mixed = (share > 0) & (share < 1)
    a, b = (
        np.sqrt(1 - share[mixed, None]) * first[mixed],
        np.sqrt(share[mixed, None]) * second[mixed],
    )
    parts = [_convolved(a[part], b[part]) for part in slices(len(a), 16 * len(LEVELS) ** 2)]
    result[mixed] = np.concatenate([a[:0], *parts])
    return result


def _convolved(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Add every value of one to every value of the other, and average the sums within each cell."""
    sums = (a[:, :, None] + b[:, None, :]).reshape(len(a), -1)
    order = sums.argsort(1)
    masses = np.outer(_MASSES, _MASSES).ravel()[order]
    start = ((0, 0), (1, 0))
    levels = np.pad(masses.cumsum(1), start)
    moments = np.pad((masses * np.take_along_axis(sums, order, 1)).cumsum(1), start)
    at_edges = [np.interp(_EDGES, *own) for own in zip(levels, moments, strict=True)]
    return standardized(np.diff(at_edges) / _MASSES)


def quantile(shapes: np.ndarray, level: float) -> np.ndarray:
    """Return the shapes' quantile, which is linear in the normal's between and beyond the cells."""
    score = ndtri(level)
    cell = int(np.clip(NORMAL.searchsorted(score), 1, len(NORMAL) - 1))
    step = (score - NORMAL[cell - 1]) / (NORMAL[cell] - NORMAL[cell - 1])
    return shapes[..., cell - 1] + step * (shapes[..., cell] - shapes[..., cell - 1])
