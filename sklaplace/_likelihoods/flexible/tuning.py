"""Fit a trained mixture network to a posterior, and compare the result with the Gaussian."""

from dataclasses import replace

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from sklaplace._likelihoods.censored import censored_moments
from sklaplace._likelihoods.distributions import (
    NormalDistribution,
    log_difference,
    normal_log_density,
)
from sklaplace._likelihoods.flexible.network import Components, MixtureNetwork
from sklaplace._likelihoods.flexible.shape import (
    FlexibleNoise,
    Widening,
    heights,
    tilted,
    variance_of,
)
from sklaplace._likelihoods.flexible.training import Errors

#: The candidates for the share of held-out rows that the latent variance does not widen.
_ORDINARY = (0.75, 0.9, 0.97, 0.995)
#: Held-out rows cannot tell settings apart that differ by fewer nats than this, in all.
_TOLERANCE = 3.0
_MOST_TILT, _MOST_TAIL = 0.5, 0.04


def tune(
    network: MixtureNetwork, errors: Errors, normal: NormalDistribution, shrinkage: float
) -> tuple[FlexibleNoise, np.ndarray]:
    """Return the noise, and each row's gain over ``normal``, in nats, had it not trained on that.

    It takes in as much of the latent variance as those rows allow. The final network's errors
    are ``shrinkage`` times ``errors``, and ``normal`` has the variances that go with the latter.
    """
    rows, n = np.concatenate(errors.folds), len(errors.y)
    members = network.members(errors.features, errors.predicted)
    member = np.repeat(np.arange(len(errors.folds)), [len(fold) for fold in errors.folds])
    unseen = Components(*(part[member, rows] for part in members))
    noise, latent = normal.noise[rows], normal.latent[rows]

    def logs(widening: Widening) -> np.ndarray:
        mixture, _ = widening.widened(widening.errors(unseen), noise, latent)
        return _log_likelihood(mixture, errors, rows)

    fitted = network(errors.features, errors.predicted)
    thresholds = np.quantile(normal.latent / variance_of(fitted), _ORDINARY).tolist()
    count: float = n
    if errors.holdout is not None:
        count = errors.holdout.effective_count((errors.y - errors.predicted) / normal.std())
    tail = max(1 / n, min(1 / count, _MOST_TAIL))
    scores = {w: logs(w).sum() for w in (Widening(1.0, t, tail) for t in thresholds)}
    widening = next(w for w in scores if not scores[w] < max(scores.values()) - _TOLERANCE)

    deviation = normal.std()[rows, None]
    gaussian = Components(np.ones_like(deviation), np.zeros_like(deviation), deviation)
    gains = np.zeros(n)
    gains[rows] = logs(widening) - _log_likelihood(gaussian, errors, rows)
    # Shrinking a skewed mixture towards its peak moves its mean, so the tilt comes after.
    widening, square = replace(widening, factor=shrinkage), shrinkage**2
    final = NormalDistribution(normal.loc, square * normal.noise, square * normal.latent)
    return FlexibleNoise(network, widening, *_tilt(fitted, widening, errors, final)), gains


def _log_likelihood(mixture: Components, errors: Errors, rows: np.ndarray) -> np.ndarray:
    """Return each row's, times its relative weight."""
    weights, loc, scale = mixture
    below, above = (end[rows] - errors.predicted[rows] for end in errors.cells)
    a, b, cell = (below[:, None] - loc) / scale, (above[:, None] - loc) / scale, below < above
    logs = normal_log_density(b) - np.log(scale)
    logs[cell] = log_difference(a[cell], b[cell])
    return errors.weights[rows] * logsumexp(logs, axis=1, b=weights) / errors.weights.mean()


def _tilt(
    fitted: Components, widening: Widening, errors: Errors, normal: NormalDistribution
) -> tuple[float, float]:
    """Return the tilt at which the means add up to the targets, and the noise's deviation then.

    Likelihood is won in the bulk of a distribution, but a long tail decides its mean.
    """
    plain = widening.errors(fitted)
    logs = heights(plain, errors.predicted, errors.support)
    (_, loc, scale), share = widening.widened(plain, normal.noise, normal.latent)
    means, variances = censored_moments(errors.predicted[:, None] + loc, scale, errors.support)

    def excess(tilt: float) -> float:
        mean = (tilted(plain.weights, tilt * logs) * means).sum(1)
        return float(errors.weights @ (mean - errors.y))

    ends = -_MOST_TILT, _MOST_TILT
    bias = errors.weights * ((plain.weights * means).sum(1) - errors.y)
    if errors.holdout and not errors.holdout.confirms(np.sign(bias.sum()) * bias):
        tilt = 0.0  # The bias is that of these groups or months, and not of the next.
    elif excess(ends[0]) < 0 < excess(ends[1]):
        tilt = brentq(excess, *ends, xtol=1e-6)
    else:
        tilt = min(ends, key=lambda end: abs(excess(end)))
    weights = tilted(plain.weights, tilt * logs)
    spread = variances + (means - (weights * means).sum(1, keepdims=True)) ** 2
    aleatoric = (weights * spread).sum(1) * (1 - share)
    return tilt, float(np.sqrt(np.average(aleatoric, weights=errors.weights)))
