"""Let the errors of the rows that ``partial_fit`` adds count towards a noise that is not Gaussian.

The earlier rows are gone, but were best fitted by the noise as it is. At f times its variance they
are taken to lose what as many Gaussian errors would. For Gaussian noise that gives the mean square
of all the errors, which the Laplace approximation has among its sums.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sklaplace._base.regression_model import RegressionModel
from sklaplace._likelihoods.factor_search import best_factor
from sklaplace._likelihoods.poisson import Poisson
from sklaplace._likelihoods.regression.mixture import MixtureNoise
from sklaplace._likelihoods.regression.rates import Rates
from sklaplace._training.context import FitContext

#: The nats by which wider noise must be likelier. Otherwise it would creep up by chance.
_LEAST_GAIN = 3.0


def covering_errors(
    model: RegressionModel, context: FitContext, n_earlier: float
) -> RegressionModel:
    """Widen each target's noise as far as the context's training rows call for."""
    own_size = isinstance(model.likelihood, Poisson | Rates)
    targets = [j for j, it in enumerate(model.noise.models) if own_size or it.name == "flexible"]
    if not targets or context.validation is not None:
        return model
    rows = model.posterior.held_out(replace(context, validation=context.training), model.likelihood)
    weights = rows.examples.weights * context.training.weights.sum() / rows.examples.weights.sum()

    def loss(model: RegressionModel, j: int, centred: bool, factor: float) -> float:
        likelihood = _widened(model, j, factor, centred).held_out_likelihood(rows)
        new = float(weights @ likelihood.loss(rows.latent, rows.examples.targets))
        return new + n_earlier * (math.log(factor) + 1 / factor) / 2

    for j in targets:
        least, unchanged = loss(model, j, True, 1.0), model
        if loss(model, j, True, 1.01) >= least:
            continue
        for centred in (True,) if own_size else (True, False):
            own = partial(loss, unchanged, j, centred)
            best = best_factor(own, 1, 1e12, n_grid=7, tolerance=1e-2)
            if (found := own(best)) < least - _LEAST_GAIN:
                least, model = found, _widened(unchanged, j, best, centred)
    return model


def _widened(model: RegressionModel, j: int, factor: float, centred: bool) -> RegressionModel:
    """Multiply a target's noise variance. For counts, that is the variance at their mean.

    A mixture that stays ``centred`` on the net's mean, next to a bound, cannot reach far from it.
    """
    likelihood: Any = model.likelihood
    if isinstance(likelihood, Poisson):
        mean, dispersion = model.trained.targets.moments.mean.numpy(), likelihood.dispersion.copy()
        dispersion[j] += (factor - 1) * (dispersion[j] + 1 / np.maximum(mean[j], 1e-12))
        return replace(model, likelihood=replace(likelihood, dispersion=dispersion))
    if isinstance(likelihood, Rates):
        accruals = list(likelihood.accruals)
        own = accruals[j]
        excess = factor * own.dispersion + (factor - 1) * (own.family == "counts")
        accruals[j] = replace(own, dispersion=excess, heterogeneity=factor * own.heterogeneity)
        return replace(model, likelihood=replace(likelihood, accruals=tuple(accruals)))
    noises = list(model.noise.models)
    if isinstance(it := noises[j], MixtureNoise):
        sizes = {"level": factor * it.level, "deviation": factor**0.5 * it.deviation}
        noises[j] = replace(it, **sizes, most_tilt=it.most_tilt * centred)
    return replace(model, noise=replace(model.noise, models=tuple(noises)))
