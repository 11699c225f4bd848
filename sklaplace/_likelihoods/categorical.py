"""The likelihood of classes."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._likelihoods import links
from sklaplace._likelihoods.base import Likelihood, LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian, View
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._network.network import Network
from sklaplace._network.output_curvature import CurvatureKind, OutputCurvature
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved

Link = Literal["probit", "centered_probit", "mc"]
_LEAST_CURVATURE = 0.01


@saved("likelihood.categorical")
@dataclass(frozen=True)
class Categorical(Likelihood, LikelihoodModel):
    """Classes, drawn from the softmax of the logits, or the sigmoid of a single one.

    Any ``intercepts``, one for each class, join the logits in a prediction. Doubt shrinks them with
    the logits, so they keep the classes' rates near the data and vanish far from it.
    """

    link: Link
    draws: Tensor  # (samples, logits) standard normal points.
    intercepts: Tensor | None = None
    affects_curvature = False

    @property
    def view(self) -> View:
        if self.link == "mc":
            return "joint"
        # A single logit is a difference already: it has no common part to take out.
        centered = self.link == "centered_probit" and self.draws.shape[1] > 1
        return "centered" if centered else "marginal"

    def at(self, network: Network, rows: Rows) -> Self:
        return self

    def of_batch(self, batch: Batch) -> Self:
        return self

    def of_held_out(self, network: Network, held_out: HeldOut) -> Self:
        return self if self.view == held_out.latent.view else self.without_sampling()

    def without_sampling(self) -> Self:
        return replace(self, link="centered_probit") if self.link == "mc" else self

    def attributes(self, targets: Any) -> dict[str, Any]:
        return {"classes_": targets.classes, "link_": self.link}

    def predictive(self, latent: Gaussian) -> "ClassDistribution":
        if (b := self.intercepts) is not None:
            latent = replace(
                latent, mean=latent.mean + (b if latent.mean.shape[1] > 1 else b.diff())
            )
        return ClassDistribution(self, latent)

    def loss(self, latent: Gaussian, targets: Tensor) -> Tensor:
        return -self.predictive(latent).log_probabilities().gather(1, targets[:, None])[:, 0]

    def outlier_loss(self, latent: Gaussian, training: Examples) -> Tensor:
        """Return each row's mean loss over all classes, which is least for a uniform prediction."""
        return -self.predictive(latent).log_probabilities().mean(1)

    def unit_variance(self, latent: Gaussian, weights: Tensor) -> float:
        return 8 / math.pi

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return links.log_softmax(outputs).gather(1, targets[:, None])[:, 0]

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        p = links.log_softmax(outputs).exp()
        return (F.one_hot(targets, p.shape[1]) - p)[:, -outputs.shape[1] :]

    def curvature(
        self, outputs: Tensor, targets: Tensor, kind: CurvatureKind
    ) -> tuple[OutputCurvature, Tensor | float]:
        if kind == "ef":
            return OutputCurvature(u=self.gradient(outputs, targets)), 1.0
        p = links.log_softmax(outputs).exp()
        if outputs.shape[1] == 1:
            return OutputCurvature(d=p.prod(1, keepdim=True)), 1.0
        return OutputCurvature(d=p, u=p), 1.0

    def draw_targets(self, outputs: Tensor) -> Tensor:
        return torch.multinomial(links.log_softmax(outputs).exp(), 1)[:, 0]

    def draw_gradients(self, outputs: Tensor) -> Tensor:
        p, k = links.log_softmax(outputs).exp(), outputs.shape[1]
        draws = (p if k > 1 else p.prod(1, keepdim=True)).sqrt() * torch.randn_like(outputs)
        if k > 1:
            draws = draws - p * draws.sum(1, keepdim=True)
        # A saturated softmax has no curvature, but gains some as soon as the weights move.
        return draws + math.sqrt(_LEAST_CURVATURE / k) * torch.randn_like(outputs)


@dataclass(frozen=True)
class ClassDistribution:
    """Each row's distribution over the classes."""

    likelihood: Categorical
    latent: Gaussian

    def log_probabilities(self) -> Tensor:
        """Return them as ``(n, classes)``."""
        if self.likelihood.link == "mc":
            return links.monte_carlo(self.latent, self.likelihood.draws)[0]
        return links.probit(self.latent.narrowed(self.likelihood.view))

    def uncertainty(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the log-probabilities, their entropy, and its aleatoric and epistemic parts.

        Samples of the logits decide each part's share, so this needs the joint view.
        """
        log_mean, expected = links.monte_carlo(self.latent, self.likelihood.draws)
        sampled = links.entropy(log_mean)
        share = ((sampled - expected) / sampled.clamp_min(1e-300)).clamp(0, 1)
        logs = log_mean if self.likelihood.link == "mc" else self.log_probabilities()
        total = links.entropy(logs)
        return logs, total, total - total * share, total * share
