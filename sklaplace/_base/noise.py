"""Hand a regressor's network, rows and cache to the functions that fit its noise."""

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from sklaplace._base.model import Model
from sklaplace._checks import broadcast
from sklaplace._data.duplicates import count_independent
from sklaplace._likelihoods.base import Likelihood, LikelihoodEstimate
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.poisson import Poisson
from sklaplace._likelihoods.regression.fit import (
    LEAST_ROWS,
    PredictiveLikelihood,
    by_target,
    choose_mixture,
    choose_students,
)
from sklaplace._likelihoods.regression.mixture import MixtureNoise
from sklaplace._likelihoods.regression.noise import Noise, NoiseFeatures
from sklaplace._likelihoods.regression.noise_model import (
    HeldOutTarget,
    NoiseDistribution,
    NoiseModel,
)
from sklaplace._likelihoods.regression.normal import Normal
from sklaplace._likelihoods.regression.piles import Piles
from sklaplace._likelihoods.regression.support import Support
from sklaplace._likelihoods.regression.varying_noise import fit_varying_noise
from sklaplace._network.layers import last_layers_if_any
from sklaplace._network.recording import INPUT_SUFFIX
from sklaplace._training.context import FitContext
from sklaplace._training.fingerprint import digest


def estimate_noise(context: FitContext, setting: Any) -> LikelihoodEstimate:
    """Return the noise that was given, or noise that varies as the held-out errors do."""
    if not isinstance(setting, str):
        scale = context.trained.targets.scale
        deviation = broadcast("noise", setting, len(scale), "each target") / scale
        level = context.training.weights.new_tensor(deviation**2)
        return LikelihoodEstimate(Noise(level, context.trained.link))

    def fit() -> LikelihoodEstimate:
        network, held_out = context.network, context.held_out
        level = context.mean_square(held_out.examples, held_out.outputs)
        constant = Noise(level * level.new_tensor(held_out.shrinkage) ** 2, context.trained.link)
        if setting != "constant":
            features, force = noise_features(context), setting != "auto"
            if varying := fit_varying_noise(network, features, held_out, constant, force=force):
                return LikelihoodEstimate(varying[0], True, varying[1])
        return LikelihoodEstimate(constant, True)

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
        return Noise(context.mean_square(training, outputs), context.trained.link)

    return context.memo("training noise", measure)


def poisson(context: FitContext) -> Poisson:
    """Return the likelihood of counts at the network's rates, with no overdispersion."""
    return Poisson(context.trained.link, np.zeros(context.network.n_outputs))


def training_likelihood(context: FitContext) -> Likelihood:
    """Return the noise that the network was trained under, which no parameter affects."""
    if context.trained.poisson:
        return poisson(context)
    network, rows, head = context.network, context.training.rows, context.trained.noise_features
    if head is None:
        return training_noise(context).at(network, rows)
    return Normal(head.at(network, rows).exp(), context.trained.link)


def choose_mixtures(
    model: Model, context: FitContext, support: Support, *, force: bool, varying: bool
) -> NoiseDistribution | None:
    """Give each target a mixture where that does better, or by ``force``.

    Return ``None`` if the rows are too few to tell, or no target needs more than a Gaussian.
    ``varying`` lets the noise depend on the row.
    """
    held_out = model.posterior.held_out(context, model.likelihood)
    examples, trained = held_out.examples, context.trained
    if (n := min(len(examples), count_independent(examples, LEAST_ROWS))) < LEAST_ROWS:
        if force:
            raise ValueError(
                f"distribution='flexible' needs {LEAST_ROWS} held-out rows to learn a shape from, "
                f"but there are {n:.0f}, copies aside. Pass more rows, or use distribution='auto'."
            )
        return None
    # A row's own target must not leak in. An estimate differs from the network's output by that
    # row's error, which the columns would give away, as they would groups that are not known. A
    # noise head has trained on that row too.
    unseen, shape = held_out.source != "estimate", cast(Noise, model.likelihood).shape
    guessed = examples.holdout is not None and examples.holdout.is_guess
    noise = replace(
        NoiseDistribution.gaussian(support),
        reads_table=varying and unseen and trained.encoding.raw and not guessed,
        reads_noise_ratio=shape is not None
        and (unseen or held_out.log_variance is not None or shape.features.head is None),
    )

    def learn(own: HeldOutTarget) -> MixtureNoise:
        key = digest([own.y, own.gaussian.loc, *own.covariates, own.support, varying, context.seed])
        options = {"varying": varying, "centred": trained.encoding.raw}
        return context.memo(
            ("mixture", key), lambda: MixtureNoise.learnt(own, context.seed, **options)
        )

    models = tuple(
        choose_mixture(own, learn, force=force) for own in _by_target(held_out, model, noise)
    )
    flexible = np.array([isinstance(model, MixtureNoise) for model in models])
    support = replace(support, whole=support.whole & flexible)
    noise = (
        replace(noise, support=support, models=models)
        if flexible.any()
        else NoiseDistribution.gaussian(support)
    )
    return None if noise.is_gaussian else noise


def with_piles(
    model: Model, context: FitContext, noise: NoiseDistribution, y: np.ndarray
) -> NoiseDistribution:
    """Let targets pass those ends of a support found in ``y`` that are only piles."""
    if not noise.support.bounded.any():
        return noise
    held_out, units = model.posterior.held_out(context, model.likelihood), model.trained.targets
    gaussian = cast(Normal, model.held_out_likelihood(held_out)).predictive(held_out.latent)
    piles = Piles.of(noise.support, y, gaussian.rescaled(units.offset, units.scale))
    return replace(noise, piles=piles)


def fit_noise(model: Model, context: FitContext, noise: NoiseDistribution) -> NoiseDistribution:
    """Size the noise to what the model's latent variance leaves of the held-out errors."""
    if noise.name == "normal":
        return noise
    targets = _by_target(model.posterior.held_out(context, model.likelihood), model, noise)
    return replace(
        noise, models=tuple(it.fit(own) for it, own in zip(noise.models, targets, strict=True))
    )


def noise_likelihood(held_out: HeldOut, model: Model, noise: NoiseDistribution) -> Likelihood:
    """Return the held-out rows' likelihood under the noise models."""
    normal = model.likelihood.of_held_out(model.posterior.network, held_out)
    if noise.name == "normal":
        return normal
    targets = _by_target(held_out, model, noise)
    return PredictiveLikelihood.of(cast(Normal, normal), model.trained.targets, targets, noise)


def _by_target(held_out: HeldOut, model: Model, noise: NoiseDistribution) -> list[HeldOutTarget]:
    likelihood = cast(Noise, model.likelihood)
    return by_target(held_out, model.posterior.network, likelihood, model.trained.targets, noise)


def students_t(
    model: Model, context: FitContext, n_earlier: float
) -> tuple[NoiseModel, ...] | None:
    """Return ``choose_students``, counting dependent held-out rows for what they are worth."""
    n_effective = math.inf
    if (context.validation or context.training).holdout is not None:
        held_out = model.posterior.held_out(context, model.likelihood)
        normal, examples = (
            model.held_out_likelihood(held_out).predictive(held_out.latent),
            held_out.examples,
        )
        errors = (examples.targets.cpu().numpy() - normal.mean()) / normal.std()
        if examples.holdout:
            n_effective = min(map(examples.holdout.effective_count, errors.T))
    units, n_parameters = model.trained.targets, model.posterior.n_kernel_parameters
    return choose_students(
        context.training, context.validation, units, n_effective, n_parameters, n_earlier
    )
