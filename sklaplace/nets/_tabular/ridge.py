"""A ridge-penalised linear model, which beats the members where many columns each add a little."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

from sklaplace._data.holdout import Folds
from sklaplace._data.rows import slices
from sklaplace._likelihoods.regression.link import SoftplusLink
from sklaplace.nets._tabular.losses import USUAL_POWER, GaussianLoss, TweedieLoss, tweedie_deviance

#: Each fold decomposes a matrix whose side is the lesser of the rows and the columns.
_MOST_SIDE = 1000
_N_REWEIGHTINGS = 3
#: A positive target is additive if a line has under this share of a log-linear model's deviance.
_ADDITIVE = 0.7
_PENALTIES = np.logspace(-3, 4, 22)


class RidgeFit(NamedTuple):
    """The fit to all rows, ``(d, k)`` and ``(k,)``, and the folds' predictions for their rows."""

    slope: np.ndarray
    intercept: np.ndarray
    held_out: np.ndarray


def fit_linear(
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: Folds,
    loss: GaussianLoss,
    signs: np.ndarray,
) -> tuple[GaussianLoss, RidgeFit | None]:
    """Return the loss to train under, and a linear model under it unless that costs too much.

    A fold is a mask of the rows that train, and the positions of those that are tested. A positive
    target is taken to be additive if a line clearly beats a log-linear model on the folds. Slopes
    keep to the inputs' ``signs``, where those are not zero.
    """
    if min(inputs.shape) > _MOST_SIDE or not folds:
        return loss, None
    line = _fit_ridge(inputs, targets, weights, folds, signs)
    if not (isinstance(loss, TweedieLoss) and isinstance(loss.link, SoftplusLink)):
        return loss, line
    y = torch.from_numpy(targets)
    zero = torch.zeros_like(y[0])
    centre, slope = loss.link(zero).numpy(), loss.link.slope(zero).numpy()
    line = RidgeFit(line.slope, line.intercept - centre, line.held_out - centre)
    # Iteratively reweighted least squares, whose first step from outputs of zero is the line.
    curve = RidgeFit(*(part / slope for part in line))
    for _ in range(_N_REWEIGHTINGS):
        outputs = torch.from_numpy(inputs @ curve.slope + curve.intercept).clamp(-4, 4)
        information = loss.information(outputs)
        working = (outputs - loss.deviance(outputs, y)[1] / information).numpy()
        each = [
            _fit_ridge(inputs, column[:, None], weights * own / own.mean(), folds, signs)
            for column, own in zip(working.T, information.numpy().T, strict=True)
        ]
        curve = RidgeFit(*(np.concatenate(parts, axis=-1) for parts in zip(*each, strict=True)))

    rows, positive = np.concatenate([test for _, test in folds]), loss.link.positive
    # A line may dip below zero, and a target may never rise above it.
    least = np.where(targets > 0, targets, targets.max(0).clip(1)).min(0)
    means = loss.link(torch.from_numpy(curve.held_out)).numpy()
    curved, straight = (
        weights[rows] @ tweedie_deviance(torch.from_numpy(own.clip(least)), y[rows])[0].numpy()
        for own in (means, line.held_out + centre)
    )
    additive = positive & (straight < _ADDITIVE * curved)
    fit = RidgeFit(*(np.where(additive, *pair) for pair in zip(line, curve, strict=True)))
    power = np.where(
        (targets > 0).all(0), _variance_power(means.clip(least), targets[rows]), USUAL_POWER
    )
    return type(loss)(targets, weights, positive, additive, power), fit


def _variance_power(means: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the power of the mean that squared errors grow as, by Park's regression.

    It is kept between the usual one and 1.75. Only means whose logarithms have a deviation over one
    can show it, and only among those would the usual power neglect the cheap items.
    """
    logs = np.log(means.clip(1e-300))
    logs, errors = logs - logs.mean(0), np.log((means - targets) ** 2 + 1e-300)
    slope = (logs * errors).mean(0) / logs.var(0).clip(1)
    return np.where(logs.var(0) > 1, slope.clip(USUAL_POWER, 1.75), USUAL_POWER)


def _fit_ridge(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, folds: Folds, signs: np.ndarray
) -> RidgeFit:
    """Choose each target's penalty on the ``folds``."""
    (n, d), k = inputs.shape, targets.shape[1]
    constrained = np.flatnonzero(signs)
    rising = signs[constrained, None] * (constrained[:, None] == np.arange(d))
    # The slope lies in the span of the rows and the constraints.
    basis = np.linalg.qr(np.vstack([inputs, rising]).T)[0] if d > n else None
    X, rising = (inputs, rising) if basis is None else (inputs @ basis, rising @ basis)

    def of_batch(rows: np.ndarray) -> np.ndarray:
        table = np.column_stack([np.ones(len(rows)), X[rows], targets[rows]])
        return (table.T * weights[rows]) @ table

    def products(rows: np.ndarray) -> np.ndarray:
        return reduce(np.add, (of_batch(rows[part]) for part in slices(len(rows), d + k)))

    whole, paths = products(np.arange(n)), []
    for trains, test in folds:
        slopes, intercepts = _path(whole - products(np.flatnonzero(~trains)), k, rising)
        paths.append(X[test] @ slopes + intercepts[:, None])
    rows, held_out = np.concatenate([test for _, test in folds]), np.concatenate(paths, axis=1)
    best, each = (weights[rows] @ (held_out - targets[rows]) ** 2).argmin(axis=0), np.arange(k)
    slopes, intercepts = _path(whole, k, rising)
    slope = slopes[best, :, each].T
    slope = (slope if basis is None else basis @ slope) * np.c_[inputs.any(axis=0)]
    slope[slope * signs[:, None] < 0] = 0  # Rounding leaves some just beyond it.
    return RidgeFit(slope, intercepts[best, each], held_out[best, :, each].T)


def _path(products: np.ndarray, k: int, rising: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each penalty's slopes and intercepts, from the sums of products of [1, X, y].

    They are the best for which ``rising @ slopes`` is not negative.
    """
    means = products[0, 1:] / products[0, 0]
    centred = products[1:, 1:] - np.outer(products[0, 1:], means)
    values, vectors = np.linalg.eigh(centred[:-k, :-k])
    shrunk = vectors.T @ centred[:-k, -k:] / (values.clip(0) + _PENALTIES[:, None])[..., None]
    rising = rising @ vectors
    for i, j in zip(*np.nonzero((rising @ shrunk < 0).any(axis=1)), strict=True):
        # In units where the loss is a squared distance, this projects on the constraints' cone.
        root = np.sqrt(values.clip(0) + _PENALTIES[i])
        normals = (rising / root).T
        shrunk[i, :, j] += normals @ nnls(normals, -root * shrunk[i, :, j])[0] / root
    slopes = vectors @ shrunk
    return slopes, means[-k:] - means[:-k] @ slopes
