"""Choose RGPR's kernel variances. The added variance is linear in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.stats import entropy
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.tensors import weighted_median
from sklaplace._likelihoods import links
from sklaplace._likelihoods.categorical import Categorical
from sklaplace._likelihoods.gaussian import Gaussian

#: On an average inlier the input's kernel adds at least this many ``unit``s. RGPR's guarantees
#: need it positive, and at this size it costs the inliers next to nothing.
INPUT_FLOOR = 0.01

#: The nats that "auto" gives up on an ordinary row, to be less sure on unfamiliar ones; and at most
#: these shares of what the network gains over the classes' frequencies, and of its own entropy.
_ALLOWANCE, _OF_GAIN, _OF_ENTROPY = 0.01, 0.02, 0.01
#: The nats that all a classifier's held-out rows must gain for their best σ² to be taken.
_LEAST_GAIN = 5.0
_INPUTS_SHARE = 0.1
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


def for_classes(
    inliers: LossTerm, likelihood: Categorical, examples: Examples, unit: float
) -> np.ndarray:
    """Return a classifier's "auto": as much doubt as ordinary rows can bear, or more if they ask.

    Their loss is nearly flat in σ², so its minimum is mostly chance. A little doubt costs them next
    to nothing, while rows unlike them gain much. The cost is the KL divergence from the network's
    own probabilities, and so includes the base's doubt. Each hidden layer adds the same mean
    variance. The input adds less, as its cubes are mostly those of rare values and quiet pixels.
    """
    best = tune_kernel_variance([inliers], unit)
    start = np.zeros_like(best)
    start[0] = INPUT_FLOOR * unit * float(inliers.unit_kernels()[0])
    if len(examples) * (inliers.at(start) - inliers.at(best)) > _LEAST_GAIN:
        start = best
    own, weights = links.log_softmax(inliers.latent.mean), inliers.weights

    def cross_entropy(latent: Gaussian) -> Tensor:
        return -(own.exp() * likelihood.predictive(latent).log_probabilities()).sum(1)

    shares = np.bincount(examples.targets.cpu().numpy(), examples.weights.cpu().numpy())
    least, gain = float(weights @ links.entropy(own)), entropy(shares) - inliers.at(start)
    limit = least + min(_ALLOWANCE, _OF_GAIN * gain, _OF_ENTROPY * least)
    expected, sizes = (
        replace(inliers, loss=cross_entropy),
        (weights @ inliers.variances).cpu().numpy(),
    )
    step = unit / np.where(sizes > 0, sizes, 1 / 3)
    step[0] *= _INPUTS_SHARE

    def excess(log_size: float) -> float:
        return expected.at(start + np.exp(log_size) * step) - limit

    low, high = np.log([1e-6, 100])
    if not excess(low) < 0:
        return start
    size = brentq(excess, low, high, xtol=1e-8) if excess(high) > 0 else high
    return np.asarray(start + np.exp(size) * step)


def for_values(inliers: LossTerm, unit: float) -> np.ndarray:
    """Return a regressor's "auto": the best σ² on the inliers.

    Rare events leave the loss flat, so a σ² above the floor must first earn its place.
    """
    return tune_kernel_variance([inliers], unit, _UNIT_PENALTY / len(inliers.weights))
