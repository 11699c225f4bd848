"""A regressor with one model: its noise, the choice of its distribution, and its predictions."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from sklearn.utils import Tags

from sklaplace._base.bounds import (
    given_support,
    open_support,
    parse_bounds,
    warn_of_misfits,
    with_whole_numbers,
)
from sklaplace._base.distribution_regressor import DistributionRegressor
from sklaplace._base.estimator import GaussianEstimator, Latent
from sklaplace._base.few_rows import fit_student
from sklaplace._base.model import Model
from sklaplace._base.noise import estimate_noise, training_likelihood
from sklaplace._base.shape import LEAST_ROWS, fit_shape
from sklaplace._checks import check_numbers_or, is_auto
from sklaplace._data.fit_data import FitData
from sklaplace._likelihoods.base import Likelihood, LikelihoodEstimate
from sklaplace._likelihoods.distributions import Distribution
from sklaplace._likelihoods.flexible.shape import Shape
from sklaplace._likelihoods.noise import Noise
from sklaplace._likelihoods.student import Student
from sklaplace._likelihoods.support import Support
from sklaplace._training.context import FitContext
from sklaplace.nets import TabularNetRegressor


class GaussianRegressor(DistributionRegressor, GaussianEstimator):
    """The likelihood that all Gaussian regressors share, and their model's predictions."""

    noise: Any
    noise_: np.ndarray
    _builtin_type = TabularNetRegressor

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_numbers_or("noise", self.noise, ("auto", "constant", "heteroscedastic"), zero=False)
        self._check_distribution()
        if self.distribution == "flexible" and not isinstance(self.noise, str):
            raise ValueError(
                "distribution='flexible' learns the noise, so noise cannot be a number as well. "
                "Leave one of the two as 'auto'."
            )

    def _check_targets(self, data: FitData) -> None:
        if (pairs := parse_bounds(self.target_bounds)) is not None:
            given_support(pairs, data.y if data.kept is None else data.y[data.kept])
            if data.y_val is not None and data.y_val.shape[1] == data.y.shape[1]:
                given_support(pairs, data.y_val)

    def _finish(self, context: FitContext, data: FitData) -> None:
        """Choose the distribution. The Gaussian noise has set the curvature, and stays for it."""
        y, weights = _all_targets(data)
        atoms, pairs, shape = Support.of_atoms(y, weights), parse_bounds(self.target_bounds), None
        given = None if pairs is None else given_support(pairs, y)
        if self._learns_shape():
            support = with_whole_numbers(given or atoms.with_natural_zero(y), atoms)
            if shape := self._fit_shape(context, support):
                warn_of_misfits(support, y)
        shape = shape or self._plain_shape(context, given or open_support(y.shape[1]))
        self._finish_like(replace(self._model, shape=shape, atoms=atoms))

    def _finish_more(self, earlier: Model, context: FitContext, data: FitData) -> None:
        """Drop the bounds that new targets break, and learn the shape anew on validation rows."""
        y, shape = _all_targets(data)[0], earlier.shape
        atoms = earlier.atoms and earlier.atoms.loosened(y)
        shape = shape and replace(shape, support=shape.support.loosened(y))
        if atoms and self._learns_shape() and len(context.validation or ()) >= LEAST_ROWS:
            bounds = shape.support if shape else open_support(y.shape[1])
            shape = self._fit_shape(context, with_whole_numbers(bounds, atoms))
            shape = shape or self._plain_shape(context, self._given_bounds(y), earlier)
        elif isinstance(shape, Student) and self._has_new_noise(earlier):
            bounds = shape.support if is_auto(self.target_bounds) else self._given_bounds(y)
            shape = self._plain_shape(context, bounds, earlier)
        self._finish_like(replace(earlier, shape=shape, atoms=atoms))

    def _learns_shape(self) -> bool:
        learnt = isinstance(self.noise, str) and isinstance(self._model.likelihood, Noise)
        return learnt and self.distribution != "normal"

    def _fit_shape(self, context: FitContext, support: Support) -> Shape | None:
        force, varying = self.distribution == "flexible", self.noise != "constant"
        shape = fit_shape(self._model, context, support, force=force, varying=varying)
        if shape and not any(shape.noises):  # Bounds alone make the noise no better known.
            return self._plain_shape(context, shape.support)
        return shape

    def _given_bounds(self, y: np.ndarray) -> Support:
        pairs = parse_bounds(self.target_bounds)
        return open_support(y.shape[1]) if pairs is None else given_support(pairs, y)

    def _plain_shape(
        self, context: FitContext, bounds: Support, earlier: Model | None = None
    ) -> Shape | None:
        """Return what stands in for a mixture: Student's t on few rows, within the bounds."""
        n_earlier = float(earlier.trained.targets.moments.count) if earlier else 0
        if self._learns_shape() and (t := fit_student(self._model, context, bounds, n_earlier)):
            return t
        return Shape.gaussian(bounds) if bounds.bounded.any() else None

    def _has_new_noise(self, earlier: Model) -> bool:
        before, now = cast(Noise, earlier.likelihood), cast(Noise, self._model.likelihood)
        return not torch.equal(before.level, now.level)

    def _finish_like(self, other: Model) -> None:
        self._model = replace(self._model, shape=other.shape, atoms=other.atoms)
        for j, noise in enumerate(other.shape.noises if other.shape else ()):
            if noise is not None:
                self.noise_[j] = noise.deviation
                self.noise_model_ = "heteroscedastic" if noise.varies else "constant"

    def _estimate_likelihood(self, context: FitContext) -> LikelihoodEstimate:
        return estimate_noise(context, self.noise)

    def _training_likelihood(self, context: FitContext) -> Likelihood:
        return training_likelihood(context)

    def _distribution(self, X: Any) -> Distribution:
        return self._model.distribution(X)

    def _mean(self, X: Any) -> np.ndarray:
        model = self._model
        if model.shape and model.trained.encoding.raw:
            rows = model.trained.encode(X)
            return np.concatenate(
                list(model.predictive(rows, "marginal", lambda each: each.mean()))
            )
        return self._targets().decode(model.means(X))

    def _latent(self, X: Any) -> Latent:
        (mean, variance), targets = self._model.latent(X), self._targets()
        return Latent(targets.decode(mean), variance * targets.scale**2)

    def _sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        # Under a skewed noise the network's output is not the mean, and would not add up to totals.
        mean, draws = self.predict(X), self._model.deviations(X, count, rng)
        draws *= self._targets().scale
        draws += np.reshape(mean, draws.shape[1:])
        return draws

    def _covariance(self, X: Any, distribution: Distribution) -> np.ndarray:
        # The posterior gives the correlations. Bounds and a flexible noise change only the sizes.
        covariance = self._model.covariance(X)
        latent = np.einsum("kii->ki", covariance)
        squares = distribution.variances()[1].T / np.where(latent > 0, latent, np.inf)
        covariance *= np.sqrt(squares)[:, None]
        covariance *= np.sqrt(squares)[..., None]
        return covariance

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _all_targets(data: FitData) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets of positive weight, those for validation too, and their weights."""
    y, weights = data.y, data.row_weights
    if data.y_val is not None:
        y, weights = np.vstack([y, data.y_val]), np.append(weights, np.ones(len(data.y_val)))
    return y[weights > 0], weights[weights > 0]
