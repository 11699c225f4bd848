"""A regressor's model where the built-in network has an ``exposure``, and so predicts rates."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from sklaplace._base.bounds import parse_bounds
from sklaplace._base.model import Model
from sklaplace._base.regression_model import NoiseFree, Pair, RegressionModel
from sklaplace._data.examples import Examples
from sklaplace._data.inputs import TableEncoding
from sklaplace._data.splits import subsample
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.accrual import Accrual, Exposed, Observed, choose_accrual
from sklaplace._likelihoods.regression.distributions import Distribution
from sklaplace._likelihoods.regression.noise_model import NoiseDistribution
from sklaplace._likelihoods.regression.rates import Accrued, Rates, exposure_of
from sklaplace._likelihoods.regression.support import Support
from sklaplace._saving.tags import saved
from sklaplace._training.context import FitContext
from sklaplace._training.trained import TrainedNetwork

#: The noise is fitted to so many rows that are not zero, if there are any more to be had.
_ENOUGH_EVENTS = 500
#: It is fitted to at most so many training rows.
_MOST_ROWS = 50_000


@saved("model.rates")
@dataclass(frozen=True, eq=False, kw_only=True)
class RateModel(RegressionModel):
    """What it inherits describes the rates. It multiplies those by each row's exposure.

    ``standardized_latent`` stays that of the rate, so a row is no stranger for its exposure.
    """

    likelihood: Rates

    def predict(self, X: Any) -> np.ndarray:
        return super().predict(X) * self._exposure(X)

    def predict_distribution(self, X: Any) -> Distribution:
        free, exposure = self._noise_free(X)[0], self._exposure(X)[:, 0]
        rows = self._exposed(free, np.where(exposure > 0, exposure, self.likelihood.usual))
        return Accrued(list(map(Accrual.predictive, self.likelihood.accruals, rows)), exposure == 0)

    def predict_latent(self, X: Any) -> Pair:
        (mean, variance), exposure = super().predict_latent(X), self._exposure(X)
        return mean * exposure, variance * exposure**2

    def predict_variances(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        free, exposure = self._noise_free(X)[0], self._exposure(X)
        pairs = zip(self.likelihood.accruals, self._exposed(free, exposure[:, 0]), strict=True)
        noise = np.column_stack([sum(it.variances(rows.rate, rows.exposure)) for it, rows in pairs])
        return self._point(free.loc) * exposure, noise, free.var() * exposure**2

    def latent_covariance(self, X: Any) -> np.ndarray:
        covariance, exposure = super().latent_covariance(X), self._exposure(X)
        covariance *= exposure
        covariance *= exposure.T
        return covariance

    def sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        draws = super().sample_latent(X, count, rng)
        return np.multiply(draws, self._exposure(X), out=draws)

    def _exposed(self, free: NoiseFree, exposure: np.ndarray) -> list[Exposed]:
        return self.likelihood.exposed(free.loc, free.variance, exposure)

    def _exposure(self, X: Any) -> np.ndarray:
        """Return a column, ``(n, 1)``."""
        return exposures(self.trained, X)[:, None]


def exposures(trained: TrainedNetwork, X: Any) -> np.ndarray:
    """Return each row's exposure, for a network that has one."""
    return trained.exposure.read(cast(TableEncoding, trained.encoding).encoder._table(X))


def refuse_noise_settings(noise: Any, distribution: str, bounds: Any) -> None:
    """Refuse the parameters that say nothing of how a target grows with its exposure."""
    pairs, what = parse_bounds(bounds), None
    ends = (-np.inf, np.inf) if distribution == "normal" else (-np.inf, 0, np.inf)
    if not isinstance(noise, str):
        what = "noise cannot be a number"
    elif distribution == "flexible":
        what = "distribution cannot be 'flexible'"
    elif pairs is not None and not (np.isin(pairs, ends).all() and pairs[:, 1].all()):
        what = f"target_bounds cannot be {bounds!r}"
    if what is not None:
        raise ValueError(
            f"The net has an exposure, so {what}: the target's spread and range follow from the "
            "exposure. Leave it as 'auto'."
        )


def estimate_rates(context: FitContext, noise: str, distribution: str) -> Rates:
    """Choose each target's family, and fit its noise to the whole of the held-out errors."""

    def fit() -> Rates:
        trained, training = context.trained, context.training
        usual = trained.exposure.usual
        typical = float(exposure_of(training) @ (weights := training.weights.cpu().numpy()))
        y = trained.targets.decode(training.targets.cpu().numpy())
        blank = [
            Accrual("normal", signed, signed or noise == "constant", size or 1.0)
            for signed, size in zip(
                (y < 0).any(0).tolist(), np.average(abs(y), 0, weights).tolist(), strict=True
            )
        ]
        rates = Rates(tuple(blank), trained.link, trained.targets, usual, typical / weights.sum())
        y = y * exposure_of(training)[:, None]
        whole = np.isclose(y, y.round(), 1e-12, 0).all(0)
        each = zip(blank, _evidence(rates, context, context.held_out), whole.tolist(), strict=True)
        normal = distribution == "normal"
        return replace(rates, accruals=tuple(choose_accrual(*own, normal=normal) for own in each))

    return context.memo(("rates", noise, distribution), fit)


def all_events(context: FitContext, held_out: HeldOut) -> Examples | None:
    """Return the training rows to learn the noise from, if the held-out ones have too few events.

    They are a sample of a large table, and may hold only a few dozen rare events. The network
    cannot overfit those by much, as nearly all their error is noise.
    """
    training, examples = context.training, held_out.examples
    if context.validation or training.exposure is None or len(training) < 2 * len(examples):
        return None
    events = context.trained.targets.decode(examples.targets.cpu().numpy()) != 0
    if events.sum(0).max() >= min(_ENOUGH_EVENTS, len(events) / 4):
        return None
    return training.take(subsample(len(training), 1, _MOST_ROWS))


def _evidence(rates: Rates, context: FitContext, held_out: HeldOut) -> list[Observed]:
    if (more := all_events(context, held_out)) is not None:
        held_out = HeldOut(more, Gaussian.certain(context.network.outputs(more.rows)), "estimate")
    return rates.observed(held_out)


def rate_model(model: Model, context: FitContext, rates: Rates, atoms: Support | None) -> RateModel:
    """Fit the noise again, now that the latent variance explains part of the errors."""
    seen = _evidence(rates, context, model.posterior.held_out(context, model.likelihood))
    rates = replace(rates, accruals=tuple(map(Accrual.fitted, rates.accruals, seen)))
    if atoms is not None:  # However few zeros there were, a short exposure gives them mass.
        atoms = replace(atoms, low=np.where(rates.support.bounded, 0, atoms.low))
    noise = NoiseDistribution.gaussian(rates.support)
    return RateModel(**vars(replace(model, likelihood=rates)), noise=noise, atoms=atoms)


def more_rates(
    earlier: RateModel, model: Model, context: FitContext, atoms: Support | None
) -> RateModel:
    """Do the same after rows have been added. Without validation rows, the noise stays."""
    rates = earlier.likelihood
    if context.validation is not None:
        return rate_model(model, context, rates, atoms)
    return replace(earlier, **vars(replace(model, likelihood=rates)), atoms=atoms)
