"""What the Gaussian process estimators share: caching the fit, and finding the noise."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from sklaplace._base.estimator import GaussianEstimator, Inference
from sklaplace._base.noise import noise_features
from sklaplace._likelihoods.factor_search import best_factor
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.noise import Noise
from sklaplace._likelihoods.regression.normal import Normal
from sklaplace._likelihoods.regression.varying_noise import fit_varying_noise
from sklaplace._methods.gp.inference.points import Points
from sklaplace._methods.gp.inference.processes import Processes
from sklaplace._methods.gp.posterior import HeldOutLatent, ProcessPosterior, Sample, tuning_size
from sklaplace._training.cache import Memo
from sklaplace._training.context import FitContext

# Left out of the cache key: what the memo's scope covers, and what the fit does not depend on.
_IN_MEMO = {"estimator", "cv", "device", "random_state"}
_NOT_IN_KEY = _IN_MEMO | {"link", "n_mc_samples", "ood_score", "memory", "verbose"}


@dataclass(frozen=True)
class FittedGP:
    """A fitted process. ``weights`` are the network's, if they were trained along with it."""

    points: Points
    processes: Processes
    left_out: HeldOutLatent
    weights: dict[str, Tensor] | None = None

    def as_posterior(self, context: FitContext) -> tuple[FitContext, ProcessPosterior]:
        """Return the context under these weights, and the posterior over its network."""
        if self.weights:  # Cached results belong to the old weights.
            trained = context.trained.with_state(self.weights)
            context = replace(context, trained=trained, memo=Memo())
        posterior = ProcessPosterior(context.network, self.points, self.processes, self.left_out)
        return context, posterior.with_surprise(context)


class ProcessEstimator(GaussianEstimator):
    """Predicts with a Gaussian process. A method supplies ``_learn``."""

    _takes_trees = False
    _link_scale = False  # Its inference is for Gaussian noise on the outputs themselves.

    def _learn(self, context: FitContext, noise: Tensor | None) -> tuple[FittedGP, Sample]:
        """Fit the process, under a noise variance if one is given, and return its left-out rows."""
        raise NotImplementedError

    def _infer(self, context: FitContext) -> Inference:
        params = self.get_params(deep=False)
        settings = sorted((name, params[name]) for name in params.keys() - _NOT_IN_KEY)
        # A given noise is in the targets' own units, which the context's rows have lost.
        key = type(self), settings, context.seed, context.trained.targets
        fitted, noise = context.memo(key, lambda: self._fit_process(context))
        self.n_inducing_ = max(len(process.mean) for process in fitted.processes.processes)
        if "max_iter" in params:
            self.n_iter_ = int(params["max_iter"])
        likelihood = noise or self._estimate_likelihood(context).model
        return Inference(*fitted.as_posterior(context), likelihood)

    def _fit_process(self, context: FitContext) -> tuple[FittedGP, Noise | None]:
        """Fit the process, and the noise if that is not given. The result is cached."""
        setting = getattr(self, "noise", None)
        if not isinstance(setting, str):
            given: Any = None if context.classifier else self._estimate_likelihood(context).model
            return self._learn(context, given and given.level)[0], None
        fitted, sample = self._learn(context, None)
        (context, posterior), latent = fitted.as_posterior(context), fitted.left_out.latent
        if context.validation is not None:
            size = tuning_size(context.network.n_outputs)
            sample, latent = posterior.held_out_sample(context, size)
        return fitted, _fit_noise(context, sample, latent, setting)


def _fit_noise(context: FitContext, sample: Sample, latent: Gaussian, setting: str) -> Noise:
    """Return the noise that, added to the latent variance, best explains held-out errors."""
    examples = sample.examples
    level = context.mean_square(examples, latent.mean)
    options = [(Noise(level), Normal(level.expand(len(examples), -1)))]
    if setting != "constant":
        errors = HeldOut(examples, latent, "estimate", log_variance=sample.log_variance)
        source, force = noise_features(context), setting != "auto"
        if varying := fit_varying_noise(context.network, source, errors, Noise(level), force=force):
            options = [varying] if force else [*options, varying]

    def loss(normal: Normal, j: int, factor: float) -> Tensor:
        column = Gaussian(latent.mean[:, j, None], latent.variance[:, j, None])
        scaled = Normal(factor * normal.variance[:, j, None])
        return examples.average(scaled.loss(column, examples.targets[:, j, None]))

    def rescaled(noise: Noise, normal: Normal) -> tuple[float, Noise]:
        factors = [best_factor(partial(loss, normal, j), 1e-3, 10) for j in range(len(level))]
        total = sum(float(loss(normal, j, factor)) for j, factor in enumerate(factors))
        return total, noise.scaled(level.new_tensor(factors))

    return min((rescaled(*option) for option in options), key=lambda pair: pair[0])[1]
