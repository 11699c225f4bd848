"""Find the shape of the regression noise, over targets and inputs, before its overall size."""

import copy
from typing import Any

import numpy as np
import torch

from sklaplace._base.held_out import out_of_sample
from sklaplace._base.problem import Problem
from sklaplace._checks import broadcast
from sklaplace._data.rows import Examples
from sklaplace._likelihoods.base import Normal
from sklaplace._likelihoods.noise import Noise, NoiseFeatures
from sklaplace._likelihoods.varying_noise import fit_varying_noise
from sklaplace._methods.laplace.approximation import Approximation
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.evidence import (
    Hyperparameters,
    effective_weights,
    log_evidence,
    maximize_evidence,
)
from sklaplace._methods.laplace.variances import latents
from sklaplace._network.layers import NoLastLayerError, last_layers
from sklaplace._network.network import INPUT_SUFFIX


def given_noise(problem: Problem, deviation: Any, scale: np.ndarray) -> Noise:
    """Return the noise of a deviation in the targets' units; an output of 1 is ``scale``."""
    deviation = broadcast("noise", deviation, len(scale), "each target") / scale
    return Noise(problem.training.weights.new_tensor(deviation**2))


def resolve_noise(problem: Problem, setting: Any, scale: np.ndarray) -> tuple[Noise, Normal | None]:
    """Return the noise that a setting stands for, and what to tune its size with, if anything."""
    if isinstance(setting, str):
        return out_of_sample_noise(problem, setting)
    return given_noise(problem, setting, scale), None


def training_noise(problem: Problem) -> Noise:
    """Return the training residuals' mean square."""
    network, training = problem.network, problem.training

    def measure() -> Noise:
        outputs = training.reduce(
            lambda part: network.outputs(part.rows), lambda a, b: torch.cat([a, b])
        )
        return Noise(problem.mean_square(training, outputs))

    return problem.memo("training noise", measure)


def out_of_sample_noise(problem: Problem, setting: str) -> tuple[Noise, Normal | None]:
    """Return noise in the shape of the out-of-sample errors, and what to tune its size with."""

    def fit() -> tuple[Noise, Normal | None]:
        network, sample = problem.network, out_of_sample(problem)
        level = problem.mean_square(sample.examples, sample.outputs)
        if setting != "constant":
            source = noise_features(problem)
            if varying := fit_varying_noise(
                network, source, sample, level, force=setting != "auto"
            ):
                return varying
        return Noise(level), None

    return problem.memo(("noise", setting), fit)


def noise_features(problem: Problem) -> NoiseFeatures:
    if problem.noise_head is not None:
        return NoiseFeatures(head=copy.deepcopy(problem.noise_head).eval().requires_grad_(False))
    try:
        layers = last_layers(problem.network, problem.sample)
    except NoLastLayerError:
        layers = []
    return NoiseFeatures(tuple(name + INPUT_SUFFIX for name in layers))


def evidence_noise(problem: Problem, approximation: Approximation) -> Noise:
    """Return constant noise whose ratios between the targets maximise the evidence.

    The ratios change the curvature's eigenvectors, so each step is a pass over the data. It is an
    EM step: exact for the full and the diagonal structure, and kept only if the evidence rises.
    """
    noise = training_noise(problem)
    if len(noise.level) == 1:
        return noise

    def climb() -> Noise:
        best, value, candidate = noise, -torch.inf, noise
        for _ in range(30):
            curvature = approximation.compute(problem, candidate)
            at = maximize_evidence(curvature, fit_noise=True)
            gain = log_evidence(curvature, at) - value
            if gain > 0:
                best, value = candidate, log_evidence(curvature, at)
            if gain < 1e-6:
                break
            candidate = _em_step(problem, curvature, candidate, at)
        return best

    return problem.memo(("evidence noise", approximation), climb)


def _em_step(problem: Problem, curvature: Curvature, noise: Noise, at: Hyperparameters) -> Noise:
    """Charge each target its share of the effective number of weights, γ."""
    network = problem.network

    def leverages(examples: Examples) -> torch.Tensor:
        likelihood = noise.scaled(at.noise).at(network, examples.rows)
        total = torch.zeros_like(noise.level)
        for part, latent in latents(network, curvature, at, examples.rows, "joint"):
            matrix, factor = likelihood[part].curvature(
                latent.mean, examples.targets[part], curvature.kind
            )
            S = matrix.vectors()
            total += (examples.weights[part] * factor) @ (S * (S @ latent.covariance)).sum(1)
        return total

    shares = problem.training.reduce(leverages, torch.add)
    gamma = effective_weights(curvature.structure.eigenvalues, at.prior * at.scale(curvature))
    shares = (shares * gamma / shares.sum()).nan_to_num(0.0).clamp_min(0)
    misfit = shares.new_tensor(curvature.misfit) / at.noise
    factors = (misfit + curvature.power * shares) / curvature.count
    return noise.scaled(at.noise * factors.clamp_min(1e-3))
