"""How a regressor of format 2 predicts, if it has a mixture, Student's t or bounds.

No new fit makes these classes. They are frozen, so that such a model predicts what it did.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import softmax
from scipy.stats import chi2

from sklaplace._base.model import Model
from sklaplace._base.regression_model import EnsembleModel, Pair, RegressionModel
from sklaplace._data.encoding import WITHOUT_COUNTS
from sklaplace._likelihoods.base import Likelihood
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.censored import CensoredMixture, censored_moments
from sklaplace._likelihoods.regression.distributions import Distribution, NormalDistribution
from sklaplace._likelihoods.regression.mixture_network import Columns, MixtureNetwork
from sklaplace._likelihoods.regression.noise import LogLinear
from sklaplace._likelihoods.regression.noise_model import Components, side_by_side
from sklaplace._likelihoods.regression.support import Support
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved

#: One target's mixture, and the epistemic share of its variance.
_Split = tuple[Components, np.ndarray]


def _moments(mixture: Components) -> Pair:
    weights, loc, scale = mixture
    mean = (weights * loc).sum(1, keepdims=True)
    return mean, (weights * (scale**2 + (loc - mean) ** 2)).sum(1, keepdims=True)


@saved("flexible.widening")
@dataclass(frozen=True)
class Widening:
    """The mixture shrinks by ``factor``, and gains a wide component of weight ``tail``.

    Latent variance is added only beyond ``threshold`` times the mixture's own.
    """

    factor: float
    threshold: float
    tail: float

    def errors(self, fitted: Components) -> Components:
        (weights, loc, scale), (centre, variance) = fitted, _moments(fitted)
        sharpness = weights / scale**2
        peak = (sharpness * loc).sum(1, keepdims=True) / sharpness.sum(1, keepdims=True)
        return Components(
            np.hstack([weights * (1 - self.tail), np.full_like(centre, self.tail)]),
            self.factor * np.hstack([loc, centre]) + (1 - self.factor) * peak,
            self.factor * np.hstack([scale, 5 * np.sqrt(variance)]),
        )

    def widened(self, errors: Components, noise: np.ndarray, latent: np.ndarray) -> _Split:
        (weights, loc, scale), variance = errors, _moments(errors)[1][:, 0]
        usual = np.minimum(self.threshold * variance, latent)
        added = latent - usual * (usual / np.where(latent > 0, latent, 1))
        squares, within = scale**2, (weights * scale**2).sum(1)
        grown = added[:, None] * ((squares + added[:, None]) / (within + added)[:, None])
        ordinary = latent / (latent + noise) / (weights / squares).sum(1)
        share = (added + ordinary) / (added + variance)
        return Components(weights, loc, np.sqrt(squares + grown)), share


@saved("flexible.noise")
@dataclass(frozen=True)
class TiltedMixture:
    """One target's mixture. ``tilt`` moves weight to its higher components, or its lower."""

    network: MixtureNetwork
    widening: Widening
    tilt: float
    deviation: float
    reads_columns: bool = True

    def components(
        self, features: np.ndarray, normal: NormalDistribution, bounds: Support
    ) -> _Split:
        errors, mean = self.widening.errors(self.network(features, normal.loc)), normal.loc[:, None]
        means, _ = censored_moments(mean + errors.loc, errors.scale, bounds)
        above = means - (errors.weights * means).sum(1, keepdims=True)
        heights = (above / np.sqrt(_moments(errors)[1])).clip(-10, 10)
        weights = errors.weights * np.exp(self.tilt * heights)
        errors = errors._replace(weights=weights / weights.sum(1, keepdims=True))
        (weights, loc, scale), share = self.widening.widened(errors, normal.noise, normal.latent)
        return Components(weights, mean + loc, scale), share


@saved("flexible.shape")
@dataclass(frozen=True)
class Mixtures:
    """Each target's mixture, or ``None`` for a Gaussian, with what the mixtures read."""

    support: Support
    noises: tuple[TiltedMixture | None, ...]
    columns: Columns | None
    noise_ratio: LogLinear | None
    piles = None
    models = ()  # It has no ``NoiseModel`` for partial_fit to widen.

    @property
    def limits(self) -> Support:
        return self.support

    def loosened(self, y: np.ndarray) -> "Mixtures":
        return replace(self, support=self.support.loosened(y))

    @property
    def name(self) -> str:
        return "flexible" if any(self.noises) else "normal"

    def components(self, batch: Batch, normal: NormalDistribution) -> Iterator[_Split]:
        table = self.columns and self.columns(batch.rows.array(batch.part)[:, WITHOUT_COUNTS])
        ratio: Any = self.noise_ratio and self.noise_ratio.of_batch(batch).cpu().numpy()
        for j, noise in enumerate(self.noises):
            own = normal.of_target(j)
            if noise is None:
                loc, scale = own.loc[:, None], own.std()[:, None]
                yield Components(1 + 0 * loc, loc, scale), own.latent / own.var()
                continue
            parts: list[Any] = [np.empty((len(own.loc), 0))]
            parts += [table] if table is not None and noise.reads_columns else []
            parts += [] if ratio is None else [np.log(ratio[:, j]) / 2]
            yield noise.components(np.column_stack(parts), own, self.support[j].continuous())


@saved("student")
@dataclass(frozen=True, kw_only=True)
class Students(Mixtures):
    """Student's t, whose variance moves towards the ``plain`` one by the share ``luck``."""

    freedom: float
    plain: np.ndarray
    luck: float

    @property
    def name(self) -> str:
        return "student"

    def components(self, batch: Batch, normal: NormalDistribution) -> Iterator[_Split]:
        freedom = self.freedom
        squares = np.geomspace(chi2.ppf(1e-5, freedom), chi2.isf(1e-5, freedom), 32)
        weights = softmax((freedom * np.log(squares) - squares) / 2)
        for plain, ((_, loc, scale), share) in zip(
            self.plain, super().components(batch, normal), strict=True
        ):
            room = (np.sqrt(plain) / scale).clip(1)
            growth = np.minimum(room, np.sqrt(1 + self.luck) * room ** (self.luck**2))
            scales = scale * growth * np.sqrt(freedom / squares)
            yield Components(*np.broadcast_arrays(weights, loc, scales)), share


@saved("format2.model")
@dataclass(frozen=True, eq=False, kw_only=True)
class Format2Model(RegressionModel):
    """``predict`` is the distribution's mean, unless the net is a user's own.

    The latent Gaussian is the posterior's as it stands, and the epistemic variance is a share of
    the distribution's.
    """

    noise: Any  # Mixtures or Students.

    def predict(self, X: Any) -> np.ndarray:
        if self.trained.encoding.raw:
            return self.predict_distribution(X).mean()
        return self.trained.targets.decode(self.means(X))

    def predict_distribution(self, X: Any) -> Distribution:
        return self._split(X)[0]

    def predict_latent(self, X: Any) -> Pair:
        (mean, variance), targets = self.latent(X), self.trained.targets
        return targets.decode(mean), variance * targets.scale**2

    def standardized_latent(self, X: Any) -> Pair:
        (mean, variance), unit = self.predict_latent(X), self.trained.targets.deviation
        return mean / unit, variance / unit**2

    def predict_variances(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (found, share), mean = self._split(X), self.predict(X)
        return mean, found.var() * (1 - share), found.var() * share + (mean - found.mean()) ** 2

    def latent_covariance(self, X: Any) -> np.ndarray:
        (found, share), covariance = self._split(X), self.covariance(X)
        latent, bias = np.einsum("kii->ki", covariance), (self.predict(X) - found.mean()).T
        factors = np.sqrt((found.var() * share).T / np.where(latent > 0, latent, np.inf))
        covariance *= factors[:, None]
        covariance *= factors[..., None]
        covariance += bias[:, None] * bias[..., None]
        return covariance

    def sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.predict(X) + self.deviations(X, count, rng) * self.trained.targets.scale

    def held_out_likelihood(self, held_out: HeldOut) -> Likelihood:
        return Model.held_out_likelihood(self, held_out)

    def attributes(self) -> dict[str, Any]:
        found = Model.attributes(self)
        for j, noise in enumerate(self.noise.noises):
            if noise is not None:
                found["noise_"][j] = noise.deviation
                found["noise_model_"] = "heteroscedastic" if noise.network.varies else "constant"
        return found

    def _split(self, X: Any) -> tuple[Distribution, np.ndarray]:
        """Return the distribution, and the epistemic share of its variance."""
        posterior, units, ratio = self.posterior, self.trained.targets, self.noise.noise_ratio

        def work(batch: Batch) -> tuple[CensoredMixture, np.ndarray]:
            latent = posterior.marginals(batch, "marginal")
            normal = self.likelihood.of_batch(batch).predictive(latent)
            each = list(self.noise.components(batch, normal.rescaled(units.offset, units.scale)))
            shares = np.column_stack([share for _, share in each])
            return side_by_side([mixture for mixture, _ in each], self.noise.support), shares

        names = posterior.layer_names + self.likelihood.layer_names
        names += () if ratio is None else ratio.features.layer_names
        memory = posterior.memory_per_row("marginal") + 600 + 200 * len(units.scale)
        found, shares = zip(
            *posterior.network.map(work, self.trained.encode(X), names, memory), strict=True
        )
        return CensoredMixture.concatenate(found), np.concatenate(shares)


@saved("format2.ensemble")
@dataclass(frozen=True, eq=False)
class Format2Ensemble(EnsembleModel):
    """Its members disagree by their distributions' means, which over a user's net are biased."""

    def predict_variances(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (mean, aleatoric, epistemic), (gaps, biases) = super().predict_variances(X), self._biases(X)
        return mean, aleatoric, epistemic + 2 * (gaps * biases).mean(0)

    def latent_covariance(self, X: Any) -> np.ndarray:
        gaps, biases = self._biases(X)
        crossed = gaps.T @ biases.transpose(2, 0, 1) / len(gaps)
        return super().latent_covariance(X) + crossed + crossed.transpose(0, 2, 1)

    def _biases(self, X: Any) -> Pair:
        """Return how far each member's ``predict`` is from their mean, and its own mean from it."""
        means = np.array([member.predict(X) for member in self.members])
        biases = np.zeros_like(means)
        for i, member in enumerate(self.members):
            if isinstance(member, Format2Model) and not member.trained.encoding.raw:
                biases[i] = member.predict_distribution(X).mean() - means[i]
        return means - means.mean(0), biases
