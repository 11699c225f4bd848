"""The likelihood of counts, for a net that was trained under Poisson's loss."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import Likelihood, LikelihoodModel
from sklaplace._likelihoods.factor_search import best_factor
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.negative_binomial import NegativeBinomial
from sklaplace._likelihoods.regression.censored import censored_moments
from sklaplace._likelihoods.regression.link import MeanLink
from sklaplace._likelihoods.regression.normal import Normal
from sklaplace._likelihoods.regression.support import Support
from sklaplace._network.network import Network
from sklaplace._network.output_curvature import CurvatureKind, OutputCurvature
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved

#: The nats, over all the held-out rows, by which overdispersion must beat Poisson's own variance.
_LEAST_GAIN = 2.0


def counts_support(n_targets: int) -> Support:
    """Return the whole numbers from zero up."""
    return Support(np.zeros(n_targets), np.full(n_targets, np.inf), np.ones(n_targets, bool))


@saved("likelihood.poisson")
@dataclass(frozen=True)
class Poisson(Likelihood, LikelihoodModel):
    """Targets are Poisson counts at the rates μ = ``link(outputs)``.

    The curvature and the evidence are Poisson's. A prediction has the variance μ + αμ² for each
    target's ``dispersion`` α, and that of the doubt about μ as well.
    """

    link: MeanLink
    dispersion: np.ndarray
    affects_curvature = False

    @property
    def name(self) -> str:
        """What ``distribution_`` calls it."""
        return "negative binomial" if self.dispersion.any() else "poisson"

    def at(self, network: Network, rows: Rows) -> Self:
        return self

    def of_batch(self, batch: Batch) -> Self:
        return self

    def is_proportional(self, n_outputs: int) -> bool:
        return n_outputs == 1

    def attributes(self, targets: Any) -> dict[str, Any]:
        mean, alpha = targets.moments.mean.numpy(), self.dispersion
        squares = (targets.moments.deviation.numpy() ** 2 + mean**2 - mean) / (1 + alpha)  # E[μ²]
        return {"noise_": np.sqrt(mean + alpha * squares), "noise_model_": "heteroscedastic"}

    def dispersed(self, held_out: HeldOut) -> Self:
        """Return it with the dispersion that the latent variance leaves of the held-out errors."""
        examples = held_out.examples
        y, weights = examples.targets.cpu().numpy(), examples.weights.cpu().numpy()
        weights = weights / min(weights.mean(), 1)  # However small its weight, a row is one.
        rates = zip(y.T, *(part.T for part in self._rate_moments(held_out.latent)), strict=True)
        return replace(self, dispersion=np.array([_dispersion(weights, *each) for each in rates]))

    def predictive(self, latent: Gaussian) -> NegativeBinomial:
        return _counts(*self._rate_moments(latent), self.dispersion)

    def loss(self, latent: Gaussian, targets: Tensor) -> Tensor:
        logs = self.predictive(latent).log_density(targets.cpu().numpy())
        return -targets.new_tensor(logs.sum(1))

    def outlier_loss(self, latent: Gaussian, training: Examples) -> Tensor:
        return self._normal(latent.mean).outlier_loss(latent, training)

    def unit_variance(self, latent: Gaussian, weights: Tensor) -> float:
        normal = self._normal(latent.mean)
        wider = normal.variance * (1 + normal.variance * weights.new_tensor(self.dispersion))
        return replace(normal, variance=wider).unit_variance(latent, weights)

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        rates = self._rates(outputs)
        return (targets.xlogy(rates) - rates - (targets + 1).lgamma()).sum(1)

    def excess_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        rates = self._rates(outputs)
        return (targets.xlogy(targets / rates) + rates - targets).sum(1)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._normal(outputs).gradient(outputs, targets)

    def curvature(
        self, outputs: Tensor, targets: Tensor, kind: CurvatureKind
    ) -> tuple[OutputCurvature, Tensor | float]:
        return self._normal(outputs).curvature(outputs, targets, kind)

    def draw_targets(self, outputs: Tensor) -> Tensor:
        return torch.poisson(self._rates(outputs))

    def draw_gradients(self, outputs: Tensor) -> Tensor:
        return self._normal(outputs).draw_gradients(outputs)

    def _rates(self, outputs: Tensor) -> Tensor:
        return self.link(outputs).clamp_min(1e-12)

    def _normal(self, outputs: Tensor) -> Normal:
        """Return the Gaussian of variance μ, which has Poisson's score and Fisher information."""
        return Normal(self._rates(outputs), self.link)

    def _rate_moments(self, latent: Gaussian) -> tuple[np.ndarray, np.ndarray]:
        """Return the moments of the rates, which are Gaussians clipped at zero like any mean."""
        rates, variances = torch.stack([self._rates(latent.mean), self.link.variance(latent)]).cpu()
        bounds = counts_support(rates.shape[1]).continuous()
        return censored_moments(rates.numpy(), variances.sqrt().numpy().clip(1e-100), bounds)


def _counts(rate: np.ndarray, variance: np.ndarray, dispersion: Any) -> NegativeBinomial:
    return NegativeBinomial(rate, variance + dispersion * (rate**2 + variance))


def _dispersion(
    weights: np.ndarray, y: np.ndarray, rate: np.ndarray, variance: np.ndarray
) -> float:
    """Return one target's most likely α, or zero if that is hardly less likely."""

    def loss(dispersion: float) -> float:
        return -float(weights @ _counts(rate, variance, dispersion).log_density(y))

    best = best_factor(loss, 1e-8, 1e3)
    return best if loss(0.0) - loss(best) > _LEAST_GAIN else 0.0
