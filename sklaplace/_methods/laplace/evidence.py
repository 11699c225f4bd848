"""The Laplace approximation of the marginal likelihood, and its maximiser."""

import math
from dataclasses import dataclass

import torch
from scipy.optimize import brentq
from torch import Tensor

from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._saving.tags import saved

_LOG_RANGE = 100 * math.log(10)
_LEAST_PRIOR, _GREATEST_PRIOR = 1e-30, 1e30

#: The least multiple of the noise in a curvature that the evidence may choose.
_LEAST_NOISE = 1e-12


@saved("laplace.hyperparameters")
@dataclass(frozen=True)
class Hyperparameters:
    """The prior precision λ, and a multiple s of the noise variance that the curvature holds."""

    prior: float
    noise: float = 1.0

    def scale(self, curvature: Curvature) -> float:
        """Return c, where the posterior's covariance is c (H + cλI)⁻¹."""
        return float(self.noise**curvature.power)


def log_evidence(curvature: Curvature, at: Hyperparameters) -> float:
    """Return log p(D | θ) − λ‖θ‖²/2 − ½ Σ log(1 + e/λ), over the curvature's eigenvalues e."""
    log_likelihood = curvature.log_likelihood
    log_likelihood += 0.5 * sum(curvature.misfit) * (1 - 1 / at.noise)
    log_likelihood -= 0.5 * curvature.count * len(curvature.misfit) * math.log(at.noise)
    ratios = curvature.structure.eigenvalues / (at.prior * at.scale(curvature))
    penalty = at.prior * curvature.structure.layout.squared_norm + float(ratios.log1p().sum())
    return log_likelihood - 0.5 * penalty


def effective_weights(eigenvalues: Tensor, prior: float) -> float:
    """Return γ = Σ e/(e + λ): how many weights the data determine."""
    return float(torch.sum(eigenvalues / (eigenvalues + prior)))


def maximize_evidence(
    curvature: Curvature, *, prior: float | None = None, fit_noise: bool = False
) -> Hyperparameters:
    """Maximise the evidence over λ, unless it is given, and over the noise, if asked.

    The evidence is concave in (log λ, log s), and depends on the eigenvalues only through
    τ = λ s^power. So its stationary point is the one root of an increasing function of τ, which is
    bracketed. (Iterating the stationary conditions fails where γ passes the number of rows.)
    """
    if prior is not None and not fit_noise:
        return Hyperparameters(prior)
    structure, power = curvature.structure, curvature.power
    count = curvature.count * len(curvature.misfit)
    misfit = max(sum(curvature.misfit), _LEAST_NOISE * count)

    def solve(log_tau: float) -> tuple[Hyperparameters, float]:
        gamma = effective_weights(structure.eigenvalues, math.exp(log_tau))
        best = prior or _bounded(gamma / max(structure.layout.squared_norm, 1e-300))
        log_ratio = log_tau - math.log(best)
        if not fit_noise:
            return Hyperparameters(best), log_ratio
        noise = math.exp(min(max(log_ratio / power, -_LOG_RANGE), _LOG_RANGE))
        return Hyperparameters(best, noise), math.asinh(count - power * gamma - misfit / noise)

    centre = math.log(prior or 1.0)
    low, high = max(centre - _LOG_RANGE, -700), min(centre + _LOG_RANGE, 700)
    return solve(brentq(lambda log_tau: solve(log_tau)[1], low, high, xtol=1e-10))[0]


def identity_prior(n_weights: int, squared_norm: float) -> float:
    """Return the evidence's maximiser for H = I: the root of λ(λ + 1) = P/‖θ‖²."""
    ratio = n_weights / max(squared_norm, 1e-200)
    return _bounded(2 * ratio / (1 + math.sqrt(1 + 4 * ratio)))


def _bounded(prior: float) -> float:
    """Keep λ finite where the curvature or the weights are zero, and there is no maximum."""
    return min(max(prior, _LEAST_PRIOR), _GREATEST_PRIOR)
