"""Choose each target's noise model from a ``HeldOut``, and score that record under the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.stats import shapiro
from torch import Tensor

from sklaplace._data.duplicates import Duplicates, count_independent
from sklaplace._data.examples import Examples
from sklaplace._data.holdout import deal
from sklaplace._data.targets import Values
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.mixture import MixtureNoise
from sklaplace._likelihoods.regression.noise import Noise
from sklaplace._likelihoods.regression.noise_model import (
    Components,
    Covariates,
    GaussianNoise,
    HeldOutTarget,
    NoiseDistribution,
    NoiseModel,
)
from sklaplace._likelihoods.regression.normal import Normal
from sklaplace._likelihoods.regression.student import StudentNoise, scale_mixture
from sklaplace._network.network import Network

#: A mixture needs this many held-out rows. Dependent rows that are worth fewer get Student's t.
LEAST_ROWS = 50
_N_FOLDS = 5
#: The nats, over all the held-out rows, by which a mixture must beat the Gaussian.
_LEAST_GAIN = 5.0
#: A Gaussian will not do if it puts this share out of bounds, or spans this few whole numbers.
_MOST_OUTSIDE, _FEW_STEPS = 0.005, 10
#: A Gaussian will do from this many rows in all, if this many of them are held out.
_ENOUGH_ROWS, _ENOUGH_HELD_OUT = 30, 10
#: So few rows, and one more for each of a kernel's parameters, can seem explained by chance alone.
_FITTED_BY_CHANCE = 5


def by_target(
    held_out: HeldOut,
    network: Network,
    likelihood: Noise,
    units: Values,
    noise: NoiseDistribution,
) -> list[HeldOutTarget]:
    """Split the record by target, with the covariates that ``noise`` reads."""
    examples, support = held_out.examples, noise.support
    normal = likelihood.of_held_out(network, held_out).predictive(held_out.latent)
    gaussian = normal.rescaled(units.offset, units.scale)
    covariates = Covariates(
        examples.rows.array() if noise.reads_table else None,
        likelihood.held_out_ratios(network, held_out).cpu().numpy()
        if noise.reads_noise_ratio
        else None,
    )
    y = units.decode(examples.targets.cpu().numpy())
    for bound in (support.low, support.high):  # Undo the rounding error of scaling.
        y = np.where(np.isclose(y, bound, rtol=1e-14, atol=1e-12 * units.scale), bound, y)
    weights, fold = examples.weights.cpu().numpy(), _folds(examples)
    shrinkage = np.broadcast_to(held_out.shrinkage, len(units.scale)).tolist()
    return [
        HeldOutTarget(
            column,
            weights / weights.mean(),
            gaussian.of_target(j),
            covariates.of_target(j),
            support[j],
            shrinkage[j],
            fold,
            examples.holdout,
        )
        for j, column in enumerate(support.snap(y).T)
    ]


def _folds(examples: Examples) -> np.ndarray:
    """Deal the rows into folds, keeping groups, test sets or else copies together."""
    if examples.holdout is not None:
        return examples.holdout.blocks(_N_FOLDS)
    return deal(Duplicates.among(examples).leaders(_N_FOLDS), _N_FOLDS, np.random.default_rng(0))


def choose_mixture(
    held_out: HeldOutTarget, learn: Callable[[HeldOutTarget], MixtureNoise], *, force: bool
) -> NoiseModel:
    """Return the mixture that ``learn`` gives if it beats the Gaussian, or by ``force``."""
    y, support, holdout = held_out.y, held_out.support, held_out.holdout
    if not np.ptp(y):
        return GaussianNoise()
    normal = held_out.gaussian
    outside = np.mean(normal.cdf(support.low) + normal.sf(support.high)) > _MOST_OUTSIDE
    force = bool(force or outside or (support.whole and np.median(normal.std()) < _FEW_STEPS))
    if not force and _look_gaussian((y - normal.loc) / normal.std(), normal.loc):
        return GaussianNoise()

    def scores(model: NoiseModel) -> np.ndarray:
        # As it is learnt, a mixture describes the whole errors, the model's own among them.
        rows = replace(normal, latent=0 * normal.latent) if model.name == "flexible" else normal
        mixture = model.cross_validated(held_out).predictive(rows, held_out.covariates, support)
        return held_out.weights * held_out.log_likelihood(mixture)

    mixture = learn(held_out)
    if holdout and held_out.covariates.table is not None:
        # The columns tell groups and times apart, so a mixture can learn each one's own error.
        blind = learn(replace(held_out, covariates=held_out.covariates._replace(table=None)))
        mixture = mixture if holdout.confirms(scores(mixture) - scores(blind)) else blind
    if force:
        return mixture
    gains = scores(mixture) - scores(GaussianNoise())
    better = gains.sum() > _LEAST_GAIN and (holdout is None or holdout.confirms(gains))
    return mixture if better else GaussianNoise()


def _look_gaussian(errors: np.ndarray, predicted: np.ndarray) -> bool:
    """Test standardised errors together, and by thirds, since their shapes can cancel."""
    thirds = np.array_split(errors[predicted.argsort()], 3)
    parts = [errors, *(third for third in thirds if len(third) >= LEAST_ROWS)]
    return all(not np.ptp(part) or shapiro(part[:5000]).pvalue > 0.0025 for part in parts)


def choose_students(
    training: Examples,
    validation: Examples | None,
    units: Values,
    n_effective: float,
    n_kernel_parameters: int,
    n_earlier: float,
) -> tuple[StudentNoise, ...] | None:
    """Return Student's t for each target, or ``None`` if the rows are many.

    Dependent held-out rows are worth ``n_effective`` independent ones. ``n_earlier`` training rows
    came before these.
    """
    n_rows = n_earlier + count_independent(training, _ENOUGH_ROWS)
    n_errors = n_rows if validation is None else count_independent(validation, _ENOUGH_ROWS)
    n_rows = max(n_rows, n_errors)  # They may be the same rows, predicted out of fold.
    few_rows, few_units = n_rows < _ENOUGH_ROWS, n_effective < LEAST_ROWS
    if not (few_rows or few_units or n_errors < _ENOUGH_HELD_OUT):
        return None
    n_rows = min(n_rows, max(n_effective, 3))
    freedom = max(n_rows - 1, 1)
    # That of a new draw from the targets' own distribution: s² (1 + 1/n).
    null_variances = units.moments.deviation.numpy() ** 2 * (n_rows + 1) / freedom
    by_chance = _FITTED_BY_CHANCE + n_kernel_parameters * few_rows
    chance = min(by_chance / freedom, 1) if few_rows or few_units else 0.0
    scales = scale_mixture(freedom if validation is None else min(freedom, max(n_errors, 2)))
    return tuple(StudentNoise(variance, chance, *scales) for variance in null_variances.tolist())


@dataclass(frozen=True, kw_only=True)
class PredictiveLikelihood(Normal):
    """The held-out rows' likelihood under the noise models: the distribution that a user gets."""

    units: Values
    targets: tuple[HeldOutTarget, ...]
    models: tuple[NoiseModel, ...]

    @classmethod
    def of(
        cls, normal: Normal, units: Values, targets: list[HeldOutTarget], noise: NoiseDistribution
    ) -> Self:
        """Take the Gaussian likelihood of the same rows, whose noise tuning may scale."""
        models = tuple(m.cross_validated(t) for m, t in zip(noise.models, targets, strict=True))
        return cls(**vars(normal), units=units, targets=tuple(targets), models=models)

    def loss(self, latent: Gaussian, targets: Tensor) -> Tensor:
        logs = list(map(HeldOutTarget.log_likelihood, self.targets, self._mixtures(latent)))
        return -targets.new_tensor(np.sum(logs, axis=0))

    def unit_variance(self, latent: Gaussian, weights: Tensor) -> float:
        """Take the components' own variances where a long tail has inflated the Gaussian's."""
        mixtures = self._mixtures(Gaussian.certain(latent.mean))
        within = np.column_stack([(it.weights * it.scale**2).sum(1) for it in mixtures])
        variance = self.variance.new_tensor(within / self.units.scale**2).minimum(self.variance)
        return Normal(variance, self.link).unit_variance(latent, weights)

    def _mixtures(self, latent: Gaussian) -> list[Components]:
        gaussian = self.predictive(latent).rescaled(self.units.offset, self.units.scale)
        return [
            model.predictive(gaussian.of_target(j), own.covariates, own.support)
            for j, (model, own) in enumerate(zip(self.models, self.targets, strict=True))
        ]
