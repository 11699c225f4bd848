"""A Laplace regressor's noise: its ratios between targets, and its least size on few rows."""

from dataclasses import replace

import torch

from sklaplace._base.noise import training_noise
from sklaplace._data.duplicates import count_independent
from sklaplace._data.examples import Examples
from sklaplace._likelihoods.regression.noise import Noise
from sklaplace._methods.laplace.approximation import Approximation
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.evidence import (
    Hyperparameters,
    effective_weights,
    log_evidence,
    maximize_evidence,
)
from sklaplace._methods.laplace.posterior import LaplacePosterior
from sklaplace._methods.laplace.variances import covariances
from sklaplace._training.context import FitContext

#: Below the first, Student's t has the targets' whole spread already, which covers any residual.
_FEWEST_ROWS, _FEW_ROWS = 7, 50


def evidence_noise(context: FitContext, approximation: Approximation) -> Noise:
    """Return constant noise whose ratios between the targets maximise the evidence.

    The ratios change the curvature's eigenvectors, so each step is a pass over the data. It is an
    EM step: exact for the full and the diagonal structure, and kept only if the evidence rises.
    """
    noise = training_noise(context)
    if len(noise.level) == 1:
        return noise

    def climb() -> Noise:
        best, value, candidate = noise, -torch.inf, noise
        for _ in range(30):
            curvature = approximation.compute(context, candidate)
            at = maximize_evidence(curvature, fit_noise=True)
            gain = log_evidence(curvature, at) - value
            if gain > 0:
                best, value = candidate, log_evidence(curvature, at)
            if gain < 1e-6:
                break
            candidate = _em_step(context, curvature, candidate, at)
        return best

    return context.memo(("evidence noise", approximation), climb)


def _em_step(context: FitContext, curvature: Curvature, noise: Noise, at: Hyperparameters) -> Noise:
    """Charge each target its share of the effective number of weights, γ."""
    network, scale = context.network, at.scale(curvature)

    def leverages(examples: Examples) -> torch.Tensor:
        likelihood = noise.scaled(at.noise).at(network, examples.rows)
        total = torch.zeros_like(noise.level)
        rows, priors = examples.rows, [at.prior * scale]
        for part, outputs, V in covariances(network, curvature.structure, rows, priors, "joint"):
            matrix, factor = likelihood[part].curvature(
                outputs, examples.targets[part], curvature.kind
            )
            S = matrix.vectors()
            total += (examples.weights[part] * factor) @ (S * (S @ (scale * V[0]))).sum(1)
        return total

    shares = context.training.reduce(leverages, torch.add)
    gamma = effective_weights(curvature.structure.eigenvalues, at.prior * scale)
    shares = (shares * gamma / shares.sum()).nan_to_num(0.0).clamp_min(0)
    misfit = shares.new_tensor(curvature.misfit) / at.noise
    factors = (misfit + curvature.power * shares) / curvature.count
    return noise.scaled(at.noise * factors.clamp_min(1e-3))


def covering_residuals(
    at: Hyperparameters, posterior: LaplacePosterior, context: FitContext
) -> Hyperparameters:
    """On few rows, raise the noise to the size of a built-in network's training residuals.

    Held-out rows then lie far from all others, so tuning may put their whole error down to doubt
    about the weights. That doubt vanishes next to the training rows. But the network is smoothed,
    and still errs there, and only the noise is left to say so.
    """
    training, curvature = context.training, posterior.curvature
    n_earlier = posterior.n_rows - len(training)
    if not context.trained.encoding.raw:
        return at
    if not _FEWEST_ROWS <= n_earlier + count_independent(training, _FEW_ROWS) < _FEW_ROWS:
        return at
    misfit = sum(curvature.misfit) / (len(curvature.misfit) * curvature.count)
    return replace(at, noise=max(at.noise, misfit))
