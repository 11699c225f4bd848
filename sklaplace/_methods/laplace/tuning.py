"""Choose the prior precision and the noise by held-out negative log-likelihood."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.moments import Moments
from sklaplace._likelihoods.base import Likelihood
from sklaplace._likelihoods.factor_search import best_factor
from sklaplace._likelihoods.gaussian import Gaussian, View
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.link import MeanLink
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.evidence import Hyperparameters
from sklaplace._methods.laplace.variances import covariances, left_out_covariances
from sklaplace._network.network import Network

#: The standard deviation of log λ around an anchor, before the rows have their say.
_WIDE_ANCHOR, NARROW_ANCHOR = math.log(30), math.log(2)
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class VariancePath:
    """The held-out J (H + τI)⁻¹ Jᵀ at a ladder of τ, from which any other τ is read off.

    Between rungs it is linear in 1/τ, which is exact for each eigenvalue far from τ, and within
    4% for the others. Only tuning uses it: predictions are computed at the chosen prior.
    """

    priors: list[float]
    covariances: Tensor
    view: View

    def at(self, tau: float) -> Tensor:
        """Return the covariance at τ."""
        if tau >= self.priors[-1]:
            return self.covariances[-1] * (self.priors[-1] / tau)
        upper = max(1, bisect.bisect(self.priors, tau))
        near, far = 1 / self.priors[upper], 1 / self.priors[upper - 1]
        share = (1 / tau - near) / (far - near)
        return torch.lerp(self.covariances[upper], self.covariances[upper - 1], share)

    def latent(self, outputs: Tensor, curvature: Curvature, at: Hyperparameters) -> Gaussian:
        """Return the Gaussian around ``outputs`` under some hyperparameters."""
        scale = at.scale(curvature)
        return Gaussian(outputs, scale * self.at(at.prior * scale), self.view)


def variance_path(
    network: Network,
    curvature: Curvature,
    held_out: HeldOut,
    likelihood: Likelihood,
    view: View,
) -> VariancePath:
    """Compute the path in one pass; ``likelihood`` is the curvature's, for the held-out rows."""
    priors = _ladder(curvature)
    if held_out.source != "validation":
        examples = held_out.examples
        if held_out.left_out is not None:
            examples = replace(examples, weights=held_out.left_out)
        batches = left_out_covariances(network, curvature, examples, likelihood, priors, view)
    else:
        batches = covariances(network, curvature.structure, held_out.examples.rows, priors, view)
    return VariancePath(priors, torch.cat([covariance for _, _, covariance in batches], 1), view)


def split_variance_path(
    network: Network,
    curvature: Curvature,
    examples: Examples,
    curvature_of_split: Callable[[int], Curvature],
    view: View,
) -> VariancePath:
    """Compute each example's path under the curvature of the rows that its split trains on.

    Leaving out the row alone would leave its group in, or the rows after it. Its variance would
    then be far below a new row's, and the noise would be tuned to make up for that.
    """
    assert examples.holdout is not None
    priors, tester, parts = _ladder(curvature), examples.holdout.tester, []
    for split in np.unique(tester):
        structure = curvature_of_split(split).structure
        rows = examples.rows.take(np.flatnonzero(tester == split))
        parts += [part for _, _, part in covariances(network, structure, rows, priors, view)]
    order = torch.tensor(tester.argsort(kind="stable").argsort(), device=parts[0].device)
    return VariancePath(priors, torch.cat(parts, 1)[:, order], view)


def _ladder(curvature: Curvature) -> list[float]:
    eigenvalues = curvature.structure.eigenvalues
    largest = float(eigenvalues.max()) if len(eigenvalues) else 0.0
    return (largest * np.logspace(-12, 2, 43)).tolist() if largest > 1e-200 else [1e-6, 1.0]


def least_plausible_prior(held_out: HeldOut, path: VariancePath, link: MeanLink) -> float:
    """Return the λ at which the held-out means' latent variance averages their variance over rows.

    Under a looser prior, a row's mean would be no better known than if its columns were unknown.
    """
    examples, outputs = held_out.examples, held_out.outputs
    spread = Moments.of(link(outputs), examples.weights).deviation.square().mean().clamp_min(1e-12)

    def mismatch(prior: float) -> Tensor:
        doubt = examples.average(link.variance(Gaussian(outputs, path.at(prior)))).mean()
        return (doubt / spread).clamp_min(1e-300).log().abs()

    return best_factor(mismatch, path.priors[0], 1e6 * path.priors[-1], tolerance=0.1)


def tune(
    curvature: Curvature,
    path: VariancePath,
    held_out: HeldOut,
    likelihood: Likelihood,
    *,
    prior: float | None = None,
    fit_noise: bool = False,
    anchor: float | None = None,
    width: float = _WIDE_ANCHOR,
    pulls_to: float = 0.0,
) -> Hyperparameters:
    """Minimise the held-out loss over λ, unless it is given, and over the noise, if asked.

    With an ``anchor``, log λ has a normal prior of that ``width`` around it. That decides where the
    loss is flat, as it is for a net that is not overconfident, or where the rows are few. Below
    ``pulls_to`` that prior is flat.
    """
    examples = held_out.examples
    count = float(examples.weights.sum())

    def loss(at: Hyperparameters) -> float:
        latent = path.latent(held_out.outputs, curvature, at)
        value = float(examples.weights @ likelihood.scaled(at.noise).loss(latent, examples.targets))
        if anchor is None:
            return value / count
        # However small its weight, a row is one observation.
        doubt = 0.5 * (math.log(max(at.prior, pulls_to) / anchor) / width) ** 2
        return value / count + doubt / max(count, len(examples))

    # The noise that would explain all the error by itself: the best one is not much above it.
    whole = 1.0
    if fit_noise:
        errors = likelihood.misfit(held_out.outputs, examples.targets)
        whole = max(float(examples.average(errors).mean()), 1e-12)

    least, most = 1e-4 * whole, 4 * whole
    if prior is not None:
        if not fit_noise:
            return Hyperparameters(prior)
        noise = best_factor(lambda s: loss(Hyperparameters(prior, s)), least, most, 12, _TOLERANCE)
        return Hyperparameters(prior, noise)

    # Go on to where the variance is too small to change a prediction.
    last = path.latent(held_out.outputs, curvature, Hyperparameters(path.priors[-1]))
    plain = Gaussian(held_out.outputs, torch.zeros_like(held_out.outputs))
    unit = likelihood.unit_variance(plain, examples.weights)
    excess = float(examples.average(last.variance).mean()) * whole ** (curvature.power - 1) / unit
    low, high = path.priors[0], path.priors[-1] * max(1.0, 1e6 * excess)
    if not fit_noise:
        return Hyperparameters(
            best_factor(lambda tau: loss(Hyperparameters(tau)), low, high, 24, _TOLERANCE)
        )

    def at(logs: np.ndarray) -> Hyperparameters:
        tau, noise = np.exp(logs).tolist()
        return Hyperparameters(tau / noise**curvature.power, noise)

    # The loss can have several dips in τ, so the simplex starts from the best point of a grid.
    bounds = np.log([(low, high), (least, most)])
    grid = np.log(list(product(np.geomspace(low, high, 16), (0.1 * whole, 0.7 * whole))))
    start = min(grid, key=lambda logs: loss(at(logs))).clip(*bounds.T)
    inwards = np.sign(bounds.mean(1) - start)
    options = {
        "initial_simplex": [start, *(start + np.diag(inwards))],
        "xatol": 0.02,
        "fatol": 1e-5,
    }
    return at(
        minimize(
            lambda logs: loss(at(logs)), start, method="Nelder-Mead", bounds=bounds, options=options
        ).x
    )
