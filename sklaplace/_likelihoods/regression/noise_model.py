"""The contract of a noise model, the Gaussian one, and the distribution that they predict.

A target is its mean, plus the model's own error, plus noise, clipped to its bounds and rounded if
it is whole. The posterior gives the variance of the error, and a noise model the distribution of
the noise. All of this is in the targets' own units.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from sklaplace._data.holdout import Holdout
from sklaplace._likelihoods.regression.censored import CensoredMixture
from sklaplace._likelihoods.regression.distributions import (
    Distribution,
    Mixture,
    NormalDistribution,
    log_difference,
    normal_log_density,
)
from sklaplace._likelihoods.regression.piles import Piles
from sklaplace._likelihoods.regression.support import Support
from sklaplace._saving.tags import saved


class Components(NamedTuple):
    """A mixture of Gaussians for each row. Components are on the last axis."""

    weights: np.ndarray
    loc: np.ndarray
    scale: np.ndarray


class Covariates(NamedTuple):
    """What a noise model may read of the rows, beside their means.

    Attributes
    ----------
    table
        The encoded rows, or ``None``.
    noise_ratio
        The Gaussian noise's variance over its usual level, or ``None``.
    """

    table: np.ndarray | None = None
    noise_ratio: np.ndarray | None = None

    def of_target(self, j: int) -> "Covariates":
        """Keep one target's."""
        return (
            self if self.noise_ratio is None else self._replace(noise_ratio=self.noise_ratio[:, j])
        )


@dataclass(frozen=True)
class HeldOutTarget:
    """One target's part of a ``HeldOut``, as flat arrays in its own units.

    Attributes
    ----------
    gaussian
        The held-out means, with the variances of the finished network's noise and error.
    fold
        Each row's fold, for a noise model that is itself cross-validated.
    """

    y: np.ndarray
    weights: np.ndarray
    gaussian: NormalDistribution
    covariates: Covariates
    support: Support
    shrinkage: float
    fold: np.ndarray
    holdout: Holdout | None

    @cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the real numbers that become each target; equal where only one does.

        Rounding that is fine beside the errors is ignored.
        """
        support, coarse = self.support, np.median(abs(self.y - self.gaussian.loc)) < 10
        return Support(support.low, support.high, support.whole & coarse).cell(self.y)

    def log_likelihood(self, mixture: Components) -> np.ndarray:
        """Return each row's, under the finished network's mixture widened to a lone member's."""
        (below, above), scale = self.cells, mixture.scale / self.shrinkage
        z, cell = (above[:, None] - mixture.loc) / scale, below < above
        logs = normal_log_density(z) - np.log(scale)
        if cell.any():
            logs[cell] = log_difference(
                (below[cell, None] - mixture.loc[cell]) / scale[cell], z[cell]
            )
        logs += np.log(mixture.weights.clip(1e-300))
        top = logs.max(1).clip(-1e300)
        return top + np.log(np.exp(logs - top[:, None]).sum(1).clip(1e-300))


class NoiseModel(ABC):
    """One target's noise. It never changes."""

    #: What ``distribution_`` calls it.
    name: ClassVar[str]

    @property
    def is_biased(self) -> bool:
        """Whether the noise may have a mean other than zero, where the network is biased."""
        return False

    @abstractmethod
    def fit(self, held_out: HeldOutTarget) -> "NoiseModel":
        """Return the noise that, with the model's own error, accounts for the held-out errors."""

    @abstractmethod
    def predictive(
        self, gaussian: NormalDistribution, covariates: Covariates, support: Support
    ) -> Components:
        """Return the target's distribution before ``support`` clips and rounds it."""

    def cross_validated(self, held_out: HeldOutTarget) -> "NoiseModel":
        """Return the form of it that is scored on the rows that it was fitted to."""
        return self

    def bias(self, mean: np.ndarray, covariates: Covariates, support: Support) -> np.ndarray:
        """Return the noise's own mean."""
        return np.zeros_like(mean)


@saved("noise_model.gaussian")
@dataclass(frozen=True)
class GaussianNoise(NoiseModel):
    """The Gaussian likelihood's own noise."""

    name = "normal"

    def fit(self, held_out: HeldOutTarget) -> "GaussianNoise":
        """Do nothing: its size is tuned along with the posterior."""
        return self

    def predictive(
        self, gaussian: NormalDistribution, covariates: Covariates, support: Support
    ) -> Components:
        loc = gaussian.loc[:, None]
        return Components(np.ones_like(loc), loc, gaussian.std()[:, None])


@saved("noise_distribution")
@dataclass(frozen=True)
class NoiseDistribution:
    """Each target's noise model and support.

    Attributes
    ----------
    reads_table, reads_noise_ratio
        Which ``Covariates`` the models were fitted with.
    piles
        The ends of the support that a target may yet pass, if there are any.
    """

    support: Support
    models: tuple[NoiseModel, ...]
    reads_table: bool = False
    reads_noise_ratio: bool = False
    piles: Piles | None = None

    @classmethod
    def gaussian(cls, support: Support) -> "NoiseDistribution":
        """Return Gaussian noise for every target."""
        return cls(support, (GaussianNoise(),) * len(support.low))

    @property
    def limits(self) -> Support:
        """The values that a target can take in any row."""
        return replace(self.piles.limits, whole=self.support.whole) if self.piles else self.support

    def loosened(self, y: np.ndarray) -> "NoiseDistribution":
        """Give up the bounds that more targets, ``(n, k)``, contradict."""
        piles = self.piles and replace(self.piles, limits=self.piles.limits.loosened(y))
        return replace(self, support=self.support.loosened(y), piles=piles)

    @property
    def name(self) -> str:
        """The name of the first model that is not Gaussian, if any is not."""
        return next((model.name for model in self.models if model.name != "normal"), "normal")

    @property
    def is_biased(self) -> bool:
        """Whether any of the models is."""
        return any(model.is_biased for model in self.models)

    @property
    def is_gaussian(self) -> bool:
        """Whether the likelihood's prediction stands as it is."""
        return self.name == "normal" and not (self.support.bounded | self.support.whole).any()

    def predictive(self, gaussian: NormalDistribution, covariates: Covariates) -> Distribution:
        """Return the targets' distribution. One that passes a pile has the Gaussian's."""
        each = [
            model.predictive(gaussian.of_target(j), covariates.of_target(j), self.support[j])
            for j, model in enumerate(self.models)
        ]
        held = side_by_side(each, self.support)
        if self.piles is None:
            return held
        loc, chance = gaussian.loc[..., None], self.piles.chance_of_passing(gaussian)
        free = CensoredMixture(np.ones_like(loc), loc, gaussian.std()[..., None], self.limits)
        return Mixture([held, free], np.stack([1 - chance, chance]))

    def bias(self, mean: np.ndarray, covariates: Covariates) -> np.ndarray:
        """Return each model's ``bias``, ``(n, k)``."""
        each = [
            model.bias(mean[:, j], covariates.of_target(j), self.support[j])
            for j, model in enumerate(self.models)
        ]
        return np.column_stack(each)


def side_by_side(mixtures: list[Components], support: Support) -> CensoredMixture:
    """Join the targets' mixtures, filling the smaller ones up with components of no weight."""
    size = max(mixture.weights.shape[1] for mixture in mixtures)
    weights, loc, scale = arrays = np.zeros((3, len(mixtures[0].loc), len(mixtures), size))
    for j, mixture in enumerate(mixtures):
        loc[:, j], scale[:, j] = mixture.loc[:, :1], mixture.scale[:, :1]
        arrays[:, :, j, : mixture.weights.shape[1]] = mixture
    return CensoredMixture(weights, loc, scale, support)
