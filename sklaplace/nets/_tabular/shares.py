"""The shares in which models are averaged, as their held-out rows choose them."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

#: The prior is worth so many nats, and gives half of the whole to the network.
_PRIOR = 4.0
#: A partner below this share is not worth its time and space.
_LEAST_SHARE = 0.05


def earned_shares(
    loss: Callable[[np.ndarray], float], means: np.ndarray, least_gain: float = 0.0
) -> np.ndarray:
    """Return a share for each model, given their held-out ``means``. The network's come first.

    They minimise the ``loss`` of the average, in nats, under a Dirichlet prior. Partners go, the
    weakest first, until each has a share worth keeping, and gains ``least_gain`` over the rest.
    """
    prior = _PRIOR * np.r_[1, np.full(len(means) - 1, 1 / max(len(means) - 1, 1))] / 2

    @cache
    def fit(models: tuple[int, ...]) -> tuple[np.ndarray, float]:
        own, weights = means[list(models)], prior[list(models)]

        def objective(logs: np.ndarray) -> float:
            return loss(np.tensordot(softmax(logs), own, 1)) - weights @ log_softmax(logs)

        bounds = [(-5, 5)] * len(models)
        found = softmax(minimize(objective, np.zeros(len(models)), bounds=bounds, tol=1e-6).x)
        return found, loss(np.tensordot(found, own, 1))

    models = tuple(range(len(means)))
    while len(models) > 1:
        fewer = [models[:at] + models[at + 1 :] for at in range(1, len(models))]
        shares, value = fit(models)
        if shares[1:].min() < _LEAST_SHARE:
            models = fewer[shares[1:].argmin()]
        elif (
            least_gain
            and fit(best := min(fewer, key=lambda it: fit(it)[1]))[1] < value + least_gain
        ):
            models = best
        else:
            break
    shares = np.zeros(len(means))
    shares[list(models)] = fit(models)[0]
    return shares
