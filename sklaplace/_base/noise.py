"""Find the shape of the regression noise, over targets and inputs, before its overall size."""

from typing import Any

import torch

from sklaplace._checks import broadcast
from sklaplace._likelihoods.base import Likelihood, LikelihoodEstimate
from sklaplace._likelihoods.noise import Noise, NoiseFeatures
from sklaplace._likelihoods.normal import Normal
from sklaplace._likelihoods.varying_noise import fit_varying_noise
from sklaplace._network.layers import last_layers_if_any
from sklaplace._network.recording import INPUT_SUFFIX
from sklaplace._training.context import FitContext


def estimate_noise(context: FitContext, setting: Any) -> LikelihoodEstimate:
    """Return the noise that was given, or noise in the shape of the held-out errors."""
    if not isinstance(setting, str):
        scale = context.trained.targets.scale
        deviation = broadcast("noise", setting, len(scale), "each target") / scale
        return LikelihoodEstimate(Noise(context.training.weights.new_tensor(deviation**2)))

    def fit() -> LikelihoodEstimate:
        network, held_out = context.network, context.held_out
        level = context.mean_square(held_out.examples, held_out.outputs)
        if setting != "constant":
            features, force = noise_features(context), setting != "auto"
            if varying := fit_varying_noise(network, features, held_out, level, force=force):
                return LikelihoodEstimate(varying[0], True, varying[1])
        return LikelihoodEstimate(Noise(level), True)

    return context.memo(("noise", setting), fit)


def noise_features(context: FitContext) -> NoiseFeatures:
    """Return the network's own noise head, or else what its last layers receive."""
    if context.trained.noise_features is not None:
        return context.trained.noise_features
    layers = last_layers_if_any(context.network, context.sample)
    return NoiseFeatures(tuple(name + INPUT_SUFFIX for name in layers))


def training_noise(context: FitContext) -> Noise:
    """Return the training residuals' mean square."""
    network, training = context.network, context.training

    def measure() -> Noise:
        outputs = training.reduce(
            lambda part: network.outputs(part.rows), lambda a, b: torch.cat([a, b])
        )
        return Noise(context.mean_square(training, outputs))

    return context.memo("training noise", measure)


def training_likelihood(context: FitContext) -> Likelihood:
    """Return the noise that the network was trained under, which no parameter affects."""
    network, rows, head = context.network, context.training.rows, context.trained.noise_features
    if head is None:
        return training_noise(context).at(network, rows)
    return Normal(head.at(network, rows).exp())
