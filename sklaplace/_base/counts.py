"""Finish a regressor's model under the Poisson likelihood, which needs no noise model."""

from dataclasses import replace
from typing import cast

from sklaplace._base.model import Model
from sklaplace._base.regression_model import RegressionModel
from sklaplace._likelihoods.poisson import Poisson, counts_support
from sklaplace._likelihoods.regression.noise_model import NoiseDistribution
from sklaplace._likelihoods.regression.support import Support
from sklaplace._training.context import FitContext


def count_model(model: Model, context: FitContext, atoms: Support | None) -> RegressionModel:
    """Fit the dispersion again, now that the latent variance explains part of the errors."""
    held_out = model.posterior.held_out(context, model.likelihood)
    model = replace(model, likelihood=cast(Poisson, model.likelihood).dispersed(held_out))
    noise = NoiseDistribution.gaussian(counts_support(context.network.n_outputs))
    return RegressionModel(**vars(model), noise=noise, atoms=atoms)


def more_counts(
    earlier: RegressionModel, model: Model, context: FitContext, atoms: Support | None
) -> RegressionModel:
    """Do the same after rows have been added. Without validation rows, the dispersion stays."""
    if context.validation is not None:
        return count_model(model, context, atoms)
    return replace(earlier, **vars(replace(model, likelihood=earlier.likelihood)), atoms=atoms)
