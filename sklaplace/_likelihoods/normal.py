"""The Gaussian likelihood of regression targets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.tensors import weighted_median
from sklaplace._likelihoods.base import Likelihood
from sklaplace._likelihoods.distributions import NormalDistribution
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._network.output_curvature import CurvatureKind, OutputCurvature


@dataclass(frozen=True)
class Normal(Likelihood):
    """Targets, with independent Gaussian noise of ``variance``, which is ``(n, k)``."""

    variance: Tensor

    def __getitem__(self, rows: slice | Tensor) -> "Normal":
        return Normal(self.variance[rows])

    def scaled(self, factor: float) -> "Normal":
        return Normal(self.variance * factor)

    def predictive(self, latent: Gaussian) -> NormalDistribution:
        parts = latent.mean, self.variance, latent.variance
        return NormalDistribution(*(part.cpu().numpy() for part in parts))

    def loss(self, latent: Gaussian, targets: Tensor) -> Tensor:
        return _normal_loss((targets - latent.mean).square(), self.variance + latent.variance)

    def outlier_loss(self, latent: Gaussian, training: Examples) -> Tensor:
        """Return each row's expected loss if its target were any training row's, at random.

        That is least where the variance equals the expected squared error. A still wider variance
        is not held against an outlier.
        """
        mean = training.average(training.targets)
        error = (latent.mean - mean).square() + training.average((training.targets - mean).square())
        error = error.maximum(self.variance)
        return _normal_loss(error, (self.variance + latent.variance).minimum(error))

    def unit_variance(self, latent: Gaussian, weights: Tensor) -> float:
        return float(weighted_median(self.variance + latent.variance, weights).min())

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -_normal_loss((targets - outputs).square(), self.variance)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (targets - outputs) / self.variance

    def curvature(
        self, outputs: Tensor, targets: Tensor, kind: CurvatureKind
    ) -> tuple[OutputCurvature, Tensor | float]:
        # The row's overall precision goes into its weight, and so into both Kronecker factors.
        precision = (-self.variance.log().mean(1, keepdim=True)).exp()
        if kind == "ef":
            scaled = self.gradient(outputs, targets) * precision.rsqrt()
            return OutputCurvature(u=scaled), precision[:, 0]
        return OutputCurvature(d=1 / (self.variance * precision)), precision[:, 0]

    def misfit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (targets - outputs).square() / self.variance

    def excess_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.misfit(outputs, targets).sum(1) / 2

    def draw_targets(self, outputs: Tensor) -> Tensor:
        return outputs + self.variance.sqrt() * torch.randn_like(outputs)

    def draw_gradients(self, outputs: Tensor) -> Tensor:
        return self.variance.rsqrt() * torch.randn_like(outputs)


def _normal_loss(squared_error: Tensor, variance: Tensor) -> Tensor:
    return 0.5 * (squared_error / variance + torch.log(2 * math.pi * variance)).sum(1)
