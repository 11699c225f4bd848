"""The Gaussian likelihood of regression targets."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.tensors import weighted_median
from sklaplace._likelihoods.base import Likelihood
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.regression.distributions import NormalDistribution
from sklaplace._likelihoods.regression.link import IDENTITY, MeanLink
from sklaplace._network.output_curvature import CurvatureKind, OutputCurvature


@dataclass(frozen=True)
class Normal(Likelihood):
    """Targets are ``link(outputs)`` plus independent Gaussian noise of ``variance``, ``(n, k)``.

    For held-out rows, ``shrinkage`` is the record's: errors are multiplied by it before they count.
    """

    variance: Tensor
    link: MeanLink = IDENTITY
    shrinkage: Tensor | float = 1.0

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, variance=self.variance[rows])

    def scaled(self, factor: float) -> Self:
        return replace(self, variance=self.variance * factor)

    def predictive(self, latent: Gaussian) -> NormalDistribution:
        parts = self.link(latent.mean), self.variance, self.link.variance(latent)
        return NormalDistribution(*torch.stack(parts).cpu().numpy())

    def loss(self, latent: Gaussian, targets: Tensor) -> Tensor:
        squares = self._errors(latent.mean, targets).square()
        return _normal_loss(squares, self.variance + self.link.variance(latent))

    def outlier_loss(self, latent: Gaussian, training: Examples) -> Tensor:
        """Return each row's expected loss if its target were any training row's, at random.

        That is least where the variance equals the expected squared error. A still wider variance
        is not held against an outlier.
        """
        mean = training.average(training.targets)
        spread = training.average((training.targets - mean).square())
        error = ((self.link(latent.mean) - mean).square() + spread).maximum(self.variance)
        return _normal_loss(error, (self.variance + self.link.variance(latent)).minimum(error))

    def unit_variance(self, latent: Gaussian, weights: Tensor) -> float:
        noise = self.link.equivalent_variance(latent.mean, self.variance)
        return float(weighted_median(noise + latent.variance, weights).min())

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -_normal_loss(self._errors(outputs, targets).square(), self.variance)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._errors(outputs, targets) * self.link.slope(outputs) / self.variance

    def curvature(
        self, outputs: Tensor, targets: Tensor, kind: CurvatureKind
    ) -> tuple[OutputCurvature, Tensor | float]:
        # The row's overall precision goes into its weight, and so into both Kronecker factors.
        information = (self.link.slope(outputs).square() / self.variance).clamp_min(1e-150)
        precision = information.log().mean(1, keepdim=True).exp()
        if kind == "ef":
            scaled = self.gradient(outputs, targets) * precision.rsqrt()
            return OutputCurvature(u=scaled), precision[:, 0]
        return OutputCurvature(d=information / precision), precision[:, 0]

    def misfit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._errors(outputs, targets).square() / self.variance

    def excess_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.misfit(outputs, targets).sum(1) / 2

    def draw_targets(self, outputs: Tensor) -> Tensor:
        return self.link(outputs) + self.variance.sqrt() * torch.randn_like(outputs)

    def draw_gradients(self, outputs: Tensor) -> Tensor:
        return self.link.slope(outputs) * self.variance.rsqrt() * torch.randn_like(outputs)

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (targets - self.link(outputs)) * self.shrinkage


def _normal_loss(squared_error: Tensor, variance: Tensor) -> Tensor:
    return 0.5 * (squared_error / variance + torch.log(2 * math.pi * variance)).sum(1)
