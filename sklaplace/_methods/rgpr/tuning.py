"""Choose RGPR's kernel variances. The added variance is linear in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from torch import Tensor

from sklaplace._data.rows import weighted_median
from sklaplace._likelihoods.gaussian import Gaussian

#: On an average inlier the input's kernel adds at least this many ``unit``s. RGPR's guarantees
#: need it positive, and at this size it costs the inliers next to nothing.
INPUT_FLOOR = 0.01


@dataclass(frozen=True)
class Term:
    """One part of the objective: ``weights @ loss(latent, widened by variances @ σ²)``."""

    latent: Gaussian
    variances: Tensor
    weights: Tensor
    loss: Callable[[Gaussian], Tensor]


def tune_kernel_variance(terms: Sequence[Term], unit: float) -> np.ndarray:
    """Return the σ² that minimise the sum of the terms, of which the first is the inliers'.

    ``unit`` is an added variance that would change a typical prediction markedly.
    """
    inliers = terms[0]
    # The median, since a few rare values have cubes that would set a mean by themselves.
    typical = weighted_median(inliers.variances, inliers.weights)
    typical = typical.maximum(1e-3 * inliers.weights @ inliers.variances)
    step = INPUT_FLOOR * unit / typical.where(typical > 0, 1 / 3)

    def kernel_variance(t: np.ndarray) -> Tensor:
        # Linear near zero, so that a layer can be switched on or off; logarithmic far from it.
        return step * step.new_tensor(np.expm1(t))

    def objective(t: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = 0.0, step.new_zeros(len(step))
        for term in terms:
            added = term.variances @ kernel_variance(t)
            # A row's loss depends on one number, so one difference gives the whole gradient.
            nudge = 1e-6 * (added + unit)
            loss = term.loss(term.latent.widened(added))
            slope = (term.loss(term.latent.widened(added + nudge)) - loss) / nudge
            value += float(term.weights @ loss)
            gradient += (term.weights * slope) @ term.variances
        return value, (gradient * step).cpu().numpy() * np.exp(t)

    lower = np.zeros(len(step))
    lower[0] = np.log(2)
    starts = [lower + shift for shift in (0.0, 2.0, 5.0, 8.0, 12.0)]
    start = min(starts, key=lambda t: objective(t)[0])
    bounds = [(bound, 30.0) for bound in lower]
    options = {"maxiter": 100, "ftol": 1e-8, "gtol": 1e-7}
    result = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return kernel_variance(result.x).cpu().numpy()
