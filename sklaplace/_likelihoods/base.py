"""Likelihoods: what a Gaussian over the outputs says about the targets.

A likelihood is for a fixed set of rows, and slices along with them. A *likelihood model* gives
the likelihood for any rows: ``Categorical`` is its own model, and ``Normal``'s is ``Noise``.
"""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sklaplace._data.rows import Examples, Rows, weighted_median
from sklaplace._likelihoods import links
from sklaplace._likelihoods.gaussian import Gaussian, View
from sklaplace._network.network import Network
from sklaplace._network.output_curvature import CurvatureKind, OutputCurvature

Link = Literal["probit", "centered_probit", "mc"]


@dataclass(frozen=True)
class Categorical:
    """Classes, drawn from the softmax of the logits, or the sigmoid of a single one."""

    link: Link
    draws: Tensor  # (samples, logits) standard normal points.

    def at(self, network: Network, rows: Rows) -> "Categorical":
        return self

    def __getitem__(self, part: slice) -> "Categorical":
        return self

    def scaled(self, factor: float) -> "Categorical":
        """Multiply the noise variance, of which classes have none."""
        return self

    @property
    def view(self) -> View:
        """How much of the latent covariance the link reads."""
        if self.link == "mc":
            return "joint"
        # A single logit is a difference already: it has no common part to take out.
        centered = self.link == "centered_probit" and self.draws.shape[1] > 1
        return "centered" if centered else "marginal"

    def log_probabilities(self, latent: Gaussian) -> Tensor:
        """Return the ``(n, classes)`` predictive log-probabilities."""
        if self.link == "mc":
            return links.monte_carlo(latent, self.draws)[0]
        return links.probit(latent)

    def epistemic_share(self, latent: Gaussian) -> Tensor:
        """Return mutual information over total entropy, from samples of a joint Gaussian."""
        log_mean, aleatoric = links.monte_carlo(latent, self.draws)
        total = links.entropy(log_mean)
        return ((total - aleatoric) / total.clamp_min(1e-300)).clamp(0, 1)

    def loss(self, latent: Gaussian, targets: Tensor) -> Tensor:
        """Return each row's predictive negative log-likelihood."""
        return -self.log_probabilities(latent).gather(1, targets[:, None])[:, 0]

    def outlier_loss(self, latent: Gaussian, training: Examples) -> Tensor:
        """Return each row's mean loss over all classes, which is least for a uniform prediction."""
        return -self.log_probabilities(latent).mean(1)

    def unit_variance(self, latent: Gaussian, weights: Tensor) -> float:
        """Return the added variance at which a typical prediction changes markedly."""
        return 8 / math.pi

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's log-likelihood under the plain network."""
        return links.log_softmax(outputs).gather(1, targets[:, None])[:, 0]

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the gradient of ``log_likelihood`` in the outputs."""
        p = links.log_softmax(outputs).exp()
        return (F.one_hot(targets, p.shape[1]) - p)[:, -outputs.shape[1] :]

    def curvature(
        self, outputs: Tensor, targets: Tensor, kind: CurvatureKind
    ) -> tuple[OutputCurvature, Tensor | float]:
        """Return Λ as a product: a matrix, and a factor for each row."""
        if kind == "ef":
            return OutputCurvature(u=self.gradient(outputs, targets)), 1.0
        p = links.log_softmax(outputs).exp()
        if outputs.shape[1] == 1:
            return OutputCurvature(d=p.prod(1, keepdim=True)), 1.0
        return OutputCurvature(d=p, u=p), 1.0


@dataclass(frozen=True)
class Normal:
    """Targets, with independent Gaussian noise of ``variance``, which is ``(n, k)``."""

    variance: Tensor
    view: View = "marginal"

    def __getitem__(self, part: slice) -> "Normal":
        return Normal(self.variance[part])

    def scaled(self, factor: float) -> "Normal":
        return Normal(self.variance * factor)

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


def _normal_loss(squared_error: Tensor, variance: Tensor) -> Tensor:
    return 0.5 * (squared_error / variance + torch.log(2 * math.pi * variance)).sum(1)


Likelihood = Categorical | Normal


class LikelihoodModel(Protocol):
    """Gives the likelihood for any rows."""

    @property
    def view(self) -> View: ...

    def at(self, network: Network, rows: Rows) -> Likelihood: ...
