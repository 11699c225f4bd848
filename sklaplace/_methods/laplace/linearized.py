"""What the estimators with a Gaussian posterior over weights have in common."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sklaplace._base.estimator import Unseen
from sklaplace._base.held_out import tuning_set
from sklaplace._base.incremental import IncrementalEstimator
from sklaplace._base.problem import Problem
from sklaplace._base.surprise import Surprise
from sklaplace._data.moments import Moments
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import Likelihood, LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian, View, concatenate
from sklaplace._likelihoods.noise import Noise
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.evidence import Hyperparameters
from sklaplace._methods.laplace.tuning import tune
from sklaplace._methods.laplace.variances import latents
from sklaplace._training.builtin import BuiltinNet


class LinearizedEstimator(IncrementalEstimator):
    """Predicts with the linearised network, and tunes its prior out of sample."""

    prior_precision: Any
    last_layer_name: Any
    _surprise: Surprise | None
    _outputs: Moments | None = None

    def _hold(self, curvature: Curvature, key: object, model: LikelihoodModel) -> None:
        """Take a curvature, known to the memo by ``key``, and the likelihood that it is under."""
        self._curvature, self._key, self._folded = curvature, key, model

    def _last_layer_name(self) -> Any:
        return self.last_layer_name

    def _fixed_prior(self) -> float | None:
        return None if isinstance(self.prior_precision, str) else float(self.prior_precision)

    def _tune(
        self, problem: Problem, *, likelihood: Likelihood | None = None, **options: Any
    ) -> Hyperparameters:
        """Minimise the out-of-sample loss, under ``likelihood`` if that is not the curvature's."""

        def search() -> Hyperparameters:
            found = tuning_set(problem, self._curvature, self._key, self._folded)
            local = likelihood or found.likelihood
            return tune(self._curvature, found.path, found.sample, local, **options)

        self._note_tuning(problem)
        link = None if isinstance(self._folded, Noise) else self._folded  # The key has any noise.
        return problem.memo(("tuned", self._key, link, options), search)

    def _settle(self, at: Hyperparameters) -> None:
        self._hyperparameters, self.prior_precision_ = at, at.prior

    def _measure_surprise(self, problem: Problem, earlier: Moments | None = None) -> None:
        """Size the variance for unseen values. ``earlier`` describes other rows' outputs."""
        self._surprise = self._outputs = None
        if isinstance(self.net_, BuiltinNet):
            training = problem.training
            few = training.take(np.unique(np.linspace(0, len(training) - 1, 64).astype(int)))
            latent = problem.memo(
                ("typical", self._key, self._hyperparameters),
                lambda: concatenate(g for _, g in self._latents(few.rows, "marginal")),
            )
            outputs = Moments.of(
                latent.mean, few.weights * training.weights.sum() / few.weights.sum()
            )
            self._outputs = outputs if earlier is None else earlier.joined(outputs)
            self._surprise = Surprise.of(latent, few.weights, self.n_features_in_, self._outputs)

    def _latents(self, rows: Rows, view: View) -> Iterator[tuple[slice, Gaussian]]:
        network, surprise = self._adapter.network, self._surprise
        for part, latent in latents(network, self._curvature, self._hyperparameters, rows, view):
            yield part, latent if surprise is None else surprise.widen(latent, rows, part)

    def _unseen(self, problem: Problem) -> Unseen:
        found = tuning_set(problem, self._curvature, self._key, self._folded)
        at, sample = self._hyperparameters, found.sample
        latent = found.path.latent(sample.outputs, self._curvature, at)
        return Unseen(sample.examples, latent, found.likelihood.scaled(at.noise))
