"""Choose RGPR's kernel variances. The added variance is linear in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.stats import entropy
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.tensors import weighted_median
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.regression.fit import LEAST_ROWS

#: On an average inlier the input's kernel adds at least this many ``unit``s. RGPR's guarantees
#: need it positive, and at this size it costs the inliers next to nothing.
INPUT_FLOOR = 0.01

#: The nats that "auto" gives up on an ordinary row, to be less sure on unfamiliar ones; and at most
#: these shares of what the model gains over the classes' frequencies, and of its whole loss.
_ALLOWANCE, _OF_GAIN, _OF_LOSS = 0.01, 0.02, 0.15
#: A regressor gives up fewer nats, and adds at most this many ``unit``s to a typical row.
_REGRESSION_ALLOWANCE, _MOST_RAISED = 0.003, 0.02
#: The nats that all its held-out rows must gain for a kernel that adds a whole ``unit``.
_UNIT_PENALTY = 10.0


@dataclass(frozen=True)
class LossTerm:
    """One part of the objective: ``weights @ loss(latent, widened by variances @ σ²)``."""

    latent: Gaussian
    variances: Tensor
    weights: Tensor
    loss: Callable[[Gaussian], Tensor]

    def at(self, kernel_variance: np.ndarray) -> float:
        """Return its value under some σ²."""
        added = self.variances @ self.variances.new_tensor(kernel_variance)
        return float(self.weights @ self.loss(self.latent.widened(added)))

    def unit_kernels(self) -> Tensor:
        """Return the σ² at which each kernel adds a variance of 1 to a typical row."""
        # The median, since a few rare values have cubes that would set a mean by themselves.
        typical = weighted_median(self.variances, self.weights)
        typical = typical.maximum(1e-3 * self.weights @ self.variances)
        return 1 / typical.where(typical > 0, 1 / 3)


def tune_kernel_variance(
    terms: Sequence[LossTerm], unit: float, penalty: float = 0.0
) -> np.ndarray:
    """Return the σ² that minimise the sum of the terms, of which the first is the inliers'.

    ``unit`` is an added variance that would change a typical prediction markedly. Adding that much
    to a typical row costs the ``penalty``.
    """
    step = INPUT_FLOOR * unit * terms[0].unit_kernels()

    def kernel_variance(t: np.ndarray) -> Tensor:
        # Linear near zero, so that a layer can be switched on or off; logarithmic far from it.
        return step * step.new_tensor(np.expm1(t))

    def objective(t: np.ndarray) -> tuple[float, np.ndarray]:
        size = INPUT_FLOOR * np.expm1(t).sum()  # What a typical row gains, in units.
        value, gradient = 0.0, step.new_zeros(len(step))
        for term in terms:
            added = term.variances @ kernel_variance(t)
            # A row's loss depends on one number, so one difference gives the whole gradient.
            nudge = 1e-6 * (added + unit)
            loss = term.loss(term.latent.widened(added))
            slope = (term.loss(term.latent.widened(added + nudge)) - loss) / nudge
            value += float(term.weights @ loss)
            gradient += (term.weights * slope) @ term.variances
        slopes = (gradient * step).cpu().numpy() + penalty * INPUT_FLOOR
        return value + penalty * size, slopes * np.exp(t)

    lower = np.zeros(len(step))
    lower[0] = np.log(2)
    starts = [lower + shift for shift in (0.0, 2.0, 5.0, 8.0, 12.0)]
    start = min(starts, key=lambda t: objective(t)[0])
    bounds = [(bound, 30.0) for bound in lower]
    options = {"maxiter": 100, "ftol": 1e-8, "gtol": 1e-7}
    result = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return kernel_variance(result.x).cpu().numpy()


def for_classes(inliers: LossTerm, examples: Examples, unit: float) -> np.ndarray:
    """Return a classifier's "auto": the best σ² on the inliers, with every layer's raised alike."""
    best = tune_kernel_variance([inliers], unit)
    least, step = inliers.at(best), unit * inliers.unit_kernels().cpu().numpy()
    shares = np.bincount(examples.targets.cpu().numpy(), examples.weights.cpu().numpy())
    allowance = min(_ALLOWANCE, _OF_GAIN * (entropy(shares) - least), _OF_LOSS * least)
    return _raised(best, step, inliers, allowance, 10)


def for_values(inliers: LossTerm, unit: float) -> np.ndarray:
    """Return a regressor's "auto": the best σ² on the inliers, with the input's raised a little.

    Rare events leave the loss flat, so a σ² above the floor must first earn its place.
    """
    n_rows = len(inliers.weights)
    best = tune_kernel_variance([inliers], unit, _UNIT_PENALTY / n_rows)
    if n_rows < LEAST_ROWS:  # Standardised on so few, every new row is far out already.
        return best
    step = unit * inliers.unit_kernels().cpu().numpy() * (np.arange(len(best)) == 0)
    return _raised(best, step, inliers, _REGRESSION_ALLOWANCE, _MOST_RAISED)


def _raised(
    best: np.ndarray, step: np.ndarray, inliers: LossTerm, allowance: float, most: float
) -> np.ndarray:
    """Add up to ``most`` times ``step``, until the inliers' loss has risen by the ``allowance``.

    That loss is nearly flat in σ², so its minimum leaves RGPR nearly off. A little past it the
    inliers lose next to nothing, while rows unlike them gain much.
    """
    limit = inliers.at(best) + allowance

    def excess(log_size: float) -> float:
        return inliers.at(best + np.exp(log_size) * step) - limit

    low, high = np.log([1e-6, most])
    if not excess(low) < 0:
        return best
    size = brentq(excess, low, high, xtol=1e-8) if excess(high) > 0 else high
    return np.asarray(best + np.exp(size) * step)
