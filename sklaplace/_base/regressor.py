"""A regressor with one model: its noise, the choice of its distribution, and its predictions."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags

from sklaplace._base.bounds import (
    given_support,
    open_support,
    parse_bounds,
    warn_of_spikes,
    with_whole_numbers,
)
from sklaplace._base.counts import count_model, more_counts
from sklaplace._base.distribution_regressor import DistributionRegressor
from sklaplace._base.estimator import GaussianEstimator
from sklaplace._base.later_errors import covering_errors
from sklaplace._base.model import Model
from sklaplace._base.noise import (
    choose_mixtures,
    estimate_noise,
    fit_noise,
    noise_likelihood,
    poisson,
    students_t,
    training_likelihood,
    with_piles,
)
from sklaplace._base.off_scale import warn_if_off_scale
from sklaplace._base.rates import (
    RateModel,
    estimate_rates,
    more_rates,
    rate_model,
    refuse_noise_settings,
)
from sklaplace._base.regression_model import RegressionModel
from sklaplace._checks import check_numbers_or, is_auto
from sklaplace._data.fit_data import FitData
from sklaplace._likelihoods.base import Likelihood, LikelihoodEstimate, LikelihoodModel
from sklaplace._likelihoods.poisson import Poisson
from sklaplace._likelihoods.regression.fit import LEAST_ROWS
from sklaplace._likelihoods.regression.noise import Noise
from sklaplace._likelihoods.regression.noise_model import NoiseDistribution
from sklaplace._likelihoods.regression.support import Support
from sklaplace._training.context import FitContext
from sklaplace.nets import TabularNetRegressor

#: "auto" stays Gaussian with more targets, as each mixture has a network of its own.
_MOST_TARGETS = 10


class GaussianRegressor(DistributionRegressor, GaussianEstimator):
    """The likelihood that all Gaussian regressors share, and their model's predictions."""

    _model: RegressionModel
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
        if data.exposure is not None:
            refuse_noise_settings(self.noise, self.distribution, self.target_bounds)
        if (pairs := parse_bounds(self.target_bounds)) is not None:
            given_support(pairs, data.y if data.kept is None else data.y[data.kept])
            if data.y_val is not None and data.y_val.shape[1] == data.y.shape[1]:
                given_support(pairs, data.y_val)

    def _estimate_likelihood(self, context: FitContext) -> LikelihoodEstimate:
        if context.trained.exposure:
            return LikelihoodEstimate(estimate_rates(context, self.noise, self.distribution))
        if self._takes_counts(context):
            return LikelihoodEstimate(poisson(context).dispersed(context.held_out))
        return estimate_noise(context, self.noise)

    def _takes_counts(self, context: FitContext) -> bool:
        """Tell whether a net's Poisson loss, whole targets and the parameters all say so."""
        if not (context.trained.poisson and is_auto(self.noise) and is_auto(self.distribution)):
            return False
        bounds, parts = parse_bounds(self.target_bounds), (context.training, context.validation)
        unbounded = bounds is None or bool((bounds.clip(0) == [0, np.inf]).all())
        return unbounded and not any(part.targets.frac().any() for part in parts if part)

    def _training_likelihood(self, context: FitContext) -> Likelihood:
        if context.trained.exposure:
            return estimate_rates(context, "auto", "auto").at(
                context.network, context.training.rows
            )
        return training_likelihood(context)

    def _finish(self, model: Model, context: FitContext, data: FitData) -> RegressionModel:
        """Choose the noise model: a mixture if it is better, else Student's t or the Gaussian."""
        y, weights = _all_targets(data)
        if context.trained.exposure:
            rates = estimate_rates(context, self.noise, self.distribution)
            return rate_model(model, context, rates, Support.of_atoms(y, weights))
        if isinstance(model.likelihood, Poisson):
            return count_model(model, context, Support.of_atoms(y, weights))
        if isinstance(self.estimator, FrozenEstimator) and not context.trained.encoding.raw:
            warn_if_off_scale(model, context.training)
        atoms, given, noise = Support.of_atoms(y, weights), self._given_bounds(y), None
        n_rows = max(len(context.training), len(getattr(context.trained.folds, "positions", ())))
        affordable = n_rows >= LEAST_ROWS and y.shape[1] <= _MOST_TARGETS
        if self._learns_noise(model) and (affordable or self.distribution == "flexible"):
            bounds = atoms.with_natural_zero(y) if is_auto(self.target_bounds) else given
            if noise := self._choose_mixtures(model, context, with_whole_numbers(bounds, atoms), y):
                warn_of_spikes(noise.support, y)
        return self._with_noise(model, context, noise or NoiseDistribution.gaussian(given), atoms)

    def _finish_more(self, model: Model, context: FitContext, data: FitData) -> RegressionModel:
        n_earlier = float(self._model.trained.targets.moments.count)
        return covering_errors(self._with_earlier_noise(model, context, data), context, n_earlier)

    def _with_earlier_noise(
        self, model: Model, context: FitContext, data: FitData
    ) -> RegressionModel:
        """Drop the bounds that new targets break, and choose the noise again if it was retuned."""
        earlier, y = self._model, _all_targets(data)[0]
        earlier.require_possible(y)
        atoms = earlier.atoms and earlier.atoms.loosened(y)
        if isinstance(earlier, RateModel):
            return more_rates(earlier, model, context, atoms)
        if isinstance(earlier.likelihood, Poisson):
            return more_counts(earlier, model, context, atoms)
        kept, noise = earlier.noise.loosened(y), None
        levels = (cast(Noise, each.likelihood).level for each in (earlier, model))
        if atoms and self._learns_noise(model) and len(context.validation or ()) >= LEAST_ROWS:
            noise = self._choose_mixtures(
                model, context, with_whole_numbers(kept.support, atoms), y
            )
        elif earlier.noise.name != "student" or torch.equal(*levels):
            return replace(earlier, **vars(model), noise=kept, atoms=atoms)
        noise = noise or NoiseDistribution.gaussian(
            kept.limits.continuous() if is_auto(self.target_bounds) else self._given_bounds(y)
        )
        return self._with_noise(
            model, context, noise, atoms, float(earlier.trained.targets.moments.count)
        )

    def _learns_noise(self, model: Model) -> bool:
        learnt = isinstance(self.noise, str) and isinstance(model.likelihood, Noise)
        return learnt and self.distribution != "normal"

    def _choose_mixtures(
        self, model: Model, context: FitContext, support: Support, y: np.ndarray
    ) -> NoiseDistribution | None:
        force, varying = self.distribution == "flexible", self.noise != "constant"
        noise = choose_mixtures(model, context, support, force=force, varying=varying)
        return (
            with_piles(model, context, noise, y) if noise and is_auto(self.target_bounds) else noise
        )

    def _with_noise(
        self,
        model: Model,
        context: FitContext,
        noise: NoiseDistribution,
        atoms: Support | None,
        n_earlier: float = 0,
    ) -> RegressionModel:
        """Tune the model under its mixtures. Without any, take Student's t if the rows are few."""
        if noise.name == "flexible":

            def scorer(likelihood: LikelihoodModel) -> Likelihood:
                held_out = model.posterior.held_out(context, likelihood)
                return noise_likelihood(held_out, replace(model, likelihood=likelihood), noise)

            if found := self._retune(context, model.posterior, scorer):
                likelihood = replace(
                    cast(Noise, model.likelihood), level=cast(Noise, found.likelihood).level
                )
                model = replace(model, posterior=found.posterior, likelihood=likelihood)
        elif self._learns_noise(model) and (students := students_t(model, context, n_earlier)):
            noise = NoiseDistribution(noise.support, students)
        return RegressionModel(**vars(model), noise=fit_noise(model, context, noise), atoms=atoms)

    def _given_bounds(self, y: np.ndarray) -> Support:
        pairs = parse_bounds(self.target_bounds)
        return open_support(y.shape[1]) if pairs is None else given_support(pairs, y)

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
