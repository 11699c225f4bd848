"""What a fitted regressor says of rows, in the targets' units."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from scipy.special import ndtr

from sklaplace._base.model import Model
from sklaplace._base.noise import noise_likelihood
from sklaplace._likelihoods.base import Likelihood
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.poisson import Poisson
from sklaplace._likelihoods.regression.censored import censored_moments
from sklaplace._likelihoods.regression.distributions import (
    Distribution,
    Mixture,
    NormalDistribution,
)
from sklaplace._likelihoods.regression.link import CurvedLink
from sklaplace._likelihoods.regression.mixture import MixtureNoise
from sklaplace._likelihoods.regression.noise import Noise
from sklaplace._likelihoods.regression.noise_model import Covariates, NoiseDistribution
from sklaplace._likelihoods.regression.support import Support
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved

Pair = tuple[np.ndarray, np.ndarray]


class Regression(ABC):
    """The predictions of one model, or of an ensemble. Results for rows are ``(n, k)``."""

    @abstractmethod
    def predict(self, X: Any) -> np.ndarray:
        """Return the means."""

    @abstractmethod
    def predict_distribution(self, X: Any) -> Distribution:
        """Return the targets' distribution."""

    @abstractmethod
    def predict_latent(self, X: Any) -> Pair:
        """Return the means, and the variances of the noise-free targets."""

    @abstractmethod
    def standardized_latent(self, X: Any) -> Pair:
        """Return ``predict_latent`` in units of the targets' spread, and before any link."""

    @abstractmethod
    def predict_variances(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the means, the variances of the noise, and those of the noise-free targets."""

    @abstractmethod
    def latent_covariance(self, X: Any) -> np.ndarray:
        """Return the noise-free targets' covariance between the rows, ``(k, n, n)``."""

    @abstractmethod
    def sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the noise-free targets, jointly over the rows: ``(count, n, k)``."""


@dataclass(frozen=True)
class NoiseFree:
    """The noise-free targets of some rows: Gaussians, clipped to the ``bounds``.

    Attributes
    ----------
    loc, variance
        The network's means, and the posterior's variance carried through the link.
    bias
        How far the held-out errors put the true means from ``loc``. All rows share that error.
    """

    loc: np.ndarray
    variance: np.ndarray
    bias: np.ndarray
    bounds: Support

    @property
    def deviation(self) -> np.ndarray:
        """That before clipping. It is kept above zero, so that one may divide by it."""
        return np.sqrt(self.variance + self.bias**2).clip(1e-150)

    def var(self) -> np.ndarray:
        """Return the variances after clipping."""
        plain = self.variance + self.bias**2
        if not self.bounds.bounded.any():
            return plain
        with np.errstate(over="ignore"):
            return np.minimum(censored_moments(self.loc, self.deviation, self.bounds)[1], plain)

    def stretch(self, variance: np.ndarray) -> np.ndarray:
        """Return the factors that turn deviations of the outputs, of this variance, into ours."""
        return np.sqrt(self.variance / np.where(variance > 0, variance, np.inf))

    def clipped(self, covariance: np.ndarray) -> None:
        """Turn ``(k, n, n)`` covariances before clipping into those after it, in place.

        The result is a power series in the correlation ρ. Its term in ρ is computed exactly, and
        all the remaining variance is given to the term in ρ².
        """
        deviation, variance = self.deviation, self.var()
        low, high = ((end - self.loc) / deviation for end in (self.bounds.low, self.bounds.high))
        linear = deviation * (ndtr(high) - ndtr(low))
        rest = np.sqrt((variance - linear**2).clip(0))
        for j in np.flatnonzero(self.bounds.bounded):
            rho = covariance[j] / deviation[:, j] / deviation[:, j, None]
            covariance[j] = rho * (
                np.outer(*[linear[:, j]] * 2) + rho * np.outer(*[rest[:, j]] * 2)
            )


@saved("model.regression")
@dataclass(frozen=True, eq=False, kw_only=True)
class RegressionModel(Model, Regression):
    """A model whose ``noise`` turns the likelihood's Gaussian into the targets' distribution.

    Attributes
    ----------
    atoms
        The values that the training targets took again and again.
    """

    noise: NoiseDistribution
    atoms: Support | None

    def require_possible(self, y: np.ndarray) -> None:
        """Refuse later targets that a model of counts or of amounts cannot have."""
        if not isinstance(self.likelihood, Noise) and (odd := y != self.noise.limits.snap(y)).any():
            raise ValueError(
                f"The earlier targets were counts or amounts, which cannot be {y[odd][0]:g} as one "
                "of these is. Mend them, or call fit on all the rows."
            )

    def predict(self, X: Any) -> np.ndarray:
        return self._point(self._means(self.outputs(X)))

    def predict_distribution(self, X: Any) -> Distribution:
        parts = [self._predictive(*each) for each in self._batches(X, noise=True)]
        return type(parts[0]).concatenate(parts)

    def predict_latent(self, X: Any) -> Pair:
        free = self._noise_free(X)[0]
        return self._point(free.loc), free.var()

    def standardized_latent(self, X: Any) -> Pair:
        free, outputs = self._noise_free(X)
        link, unit = self.trained.link, self.trained.targets.deviation
        own = free.loc / unit, free.var() / unit**2
        mean, variance = np.where(isinstance(link, CurvedLink) and link.positive, outputs, own)
        return mean, variance

    def predict_variances(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        parts = []
        for latent, likelihood, covariates in self._batches(X, noise=True):
            free = self._of_batch(latent, covariates)
            found, epistemic = self._predictive(latent, likelihood, covariates), free.var()
            if isinstance(found, NormalDistribution):  # Far away, a difference would lose it.
                aleatoric = found.noise
            else:
                aleatoric = (found.var() + free.bias**2 - epistemic).clip(0)
            parts.append([self._point(free.loc), aleatoric, epistemic])
        mean, aleatoric, epistemic = np.concatenate(parts, axis=1)
        return mean, aleatoric, epistemic

    def latent_covariance(self, X: Any) -> np.ndarray:
        (free, (_, variance)), covariance = self._noise_free(X), self.covariance(X)
        for own, stretch, bias in zip(
            covariance, free.stretch(variance).T, free.bias.T, strict=True
        ):
            own *= stretch
            own *= stretch[:, None]
            own += np.outer(bias, bias)
        free.clipped(covariance)
        return covariance

    def sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        (free, (_, variance)), draws = self._noise_free(X), self.deviations(X, count, rng)
        draws *= free.stretch(variance)
        for draw in draws:
            draw += free.loc + free.bias * rng.standard_normal(draw.shape[1])
        return draws.clip(free.bounds.low, free.bounds.high, out=draws)

    def held_out_likelihood(self, held_out: HeldOut) -> Likelihood:
        return noise_likelihood(held_out, self, self.noise)

    def attributes(self) -> dict[str, Any]:
        found = super().attributes()
        for j, noise in enumerate(self.noise.models):
            if isinstance(noise, MixtureNoise):
                found["noise_"][j] = noise.deviation
                found["noise_model_"] = "heteroscedastic" if noise.network.varies else "constant"
        return found

    def _means(self, outputs: torch.Tensor) -> np.ndarray:
        return self.trained.targets.decode(self.trained.link(outputs).cpu().numpy())

    def _point(self, means: np.ndarray) -> np.ndarray:
        """Keep the means within the bounds, unless they are the outputs of a user's own net."""
        support, piles = self.noise.support, self.noise.piles
        if not self.trained.encoding.raw:
            return means
        return piles.held_back(means, support) if piles else means.clip(support.low, support.high)

    def _batches(self, X: Any, *, noise: bool) -> Iterator[tuple[Gaussian, Any, Covariates]]:
        """Yield each batch's Gaussian and, with ``noise``, its likelihood and its covariates."""
        posterior, likelihood = self.posterior, self.likelihood

        def work(batch: Batch) -> tuple[Gaussian, Any, Covariates]:
            latent = self.marginals(batch, "marginal")
            if not noise:
                return latent, None, Covariates()
            local: Any = likelihood.of_batch(batch)
            table = ratio = None
            if self.noise.reads_table:
                table = batch.rows.array(batch.part)
            if self.noise.reads_noise_ratio:
                ratio = (local.variance / cast(Noise, likelihood).level).cpu().numpy()
            return latent, local, Covariates(table, ratio)

        names = posterior.layer_names + likelihood.layer_names * noise
        memory = posterior.memory_per_row("marginal")
        memory += (600 + 200 * len(self.noise.models)) * (noise and not self.noise.is_gaussian)
        return posterior.network.map(work, self.trained.encode(X), names, memory)

    def _predictive(
        self, latent: Gaussian, local: Likelihood, covariates: Covariates
    ) -> Distribution:
        if isinstance(local, Poisson):  # It has no scale, and no noise but its own.
            return local.predictive(latent)
        units = self.trained.targets
        found = local.predictive(latent).rescaled(units.offset, units.scale)
        return found if self.noise.is_gaussian else self.noise.predictive(found, covariates)

    def _of_batch(self, latent: Gaussian, covariates: Covariates | None) -> NoiseFree:
        loc, support = self._means(latent.mean), self.noise.limits
        variance = self.trained.link.variance(latent).cpu().numpy() * self.trained.targets.scale**2
        bias = np.zeros_like(loc) if covariates is None else self.noise.bias(loc, covariates)
        return NoiseFree(loc, variance, bias, support.continuous())

    def _noise_free(self, X: Any) -> tuple[NoiseFree, Pair]:
        """Return the rows' noise-free targets, and the means and variances of their outputs."""
        biased = self.noise.is_biased
        parts = []
        for latent, _, covariates in self._batches(X, noise=biased):
            free = self._of_batch(latent, covariates if biased else None)
            outputs = (part.cpu().numpy() for part in (latent.mean, latent.variance))
            parts.append([free.loc, free.variance, free.bias, *outputs])
        loc, variance, bias, *of_outputs = np.concatenate(parts, axis=1)
        return NoiseFree(loc, variance, bias, free.bounds), (of_outputs[0], of_outputs[1])


@saved("model.ensemble")
@dataclass(frozen=True, eq=False)
class EnsembleModel(Regression):
    """An equal mixture of models. Their disagreement about the mean is part of its doubt."""

    members: tuple[RegressionModel, ...]

    def predict(self, X: Any) -> np.ndarray:
        return np.mean([member.predict(X) for member in self.members], axis=0)

    def predict_distribution(self, X: Any) -> Distribution:
        return Mixture([member.predict_distribution(X) for member in self.members])

    def predict_latent(self, X: Any) -> Pair:
        return _pooled([member.predict_latent(X) for member in self.members])

    def standardized_latent(self, X: Any) -> Pair:
        return _pooled([member.standardized_latent(X) for member in self.members])

    def predict_variances(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        each = [member.predict_variances(X) for member in self.members]
        means, aleatoric, epistemic = np.stack(each, axis=1)
        return means.mean(0), aleatoric.mean(0), epistemic.mean(0) + means.var(0)

    def latent_covariance(self, X: Any) -> np.ndarray:
        means = np.array([member.predict(X) for member in self.members])
        gaps = (means - means.mean(0)).T
        total = gaps @ gaps.transpose(0, 2, 1)
        for member in self.members:
            total += member.latent_covariance(X)
        return np.divide(total, len(means), out=total)

    def sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw each function from one member, picked at random."""
        picked, draws = rng.integers(len(self.members), size=count), None
        for i in np.unique(picked):
            own = self.members[i].sample_latent(X, int(np.sum(picked == i)), rng)
            draws = np.empty((count, *own.shape[1:])) if draws is None else draws
            draws[picked == i] = own
        return cast(np.ndarray, draws)


def _pooled(moments: list[Pair]) -> Pair:
    """Return the mean and the variance of an equal mixture."""
    means, variances = np.stack(moments, axis=1)
    return means.mean(0), variances.mean(0) + means.var(0)
