"""The shares in which models are averaged, as their held-out rows choose them."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

#: The prior is worth so many nats, and gives half of the whole to the network.
_PRIOR = 4.0
#: A partner below this share is not worth its time and space.
_LEAST_SHARE = 0.05


def earned_shares(loss: Callable[[np.ndarray], float], means: np.ndarray) -> np.ndarray:
    """Return a share for each model, given their held-out ``means``. The network's come first.

    They minimise the ``loss`` of the average, in nats, under a Dirichlet prior.
    """
    shares, models = np.zeros(len(means)), np.arange(len(means))
    prior = _PRIOR * np.r_[1, np.full(len(means) - 1, 1 / max(len(means) - 1, 1))] / 2

    def objective(logs: np.ndarray) -> float:
        average = np.tensordot(softmax(logs), means[models], 1)
        return loss(average) - prior[models] @ log_softmax(logs)

    while len(models) > 1:
        bounds = [(-5, 5)] * len(models)
        found = softmax(minimize(objective, np.zeros(len(models)), bounds=bounds, tol=1e-6).x)
        if abs(loss(np.tensordot(found, means[models], 1)) - loss(means[0])) < 0.01:
            break  # They all agree.
        if found[1:].min() >= _LEAST_SHARE:
            shares[models] = found
            return shares
        models = np.delete(models, 1 + found[1:].argmin())
    shares[0] = 1
    return shares
