"""Regression noise: constant, or log-linear in features that the network provides."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.moments import Moments
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.link import IDENTITY, MeanLink
from sklaplace._likelihoods.regression.normal import Normal
from sklaplace._network.network import Network
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved


@saved("noise.features")
@dataclass(frozen=True)
class NoiseFeatures:
    """What noise may depend on: the named layers' activations, followed by the network's outputs.

    With a ``head``, a module that was trained to predict the noise's logarithm, they are that
    module's outputs instead. It reads the one named layer, or with none runs a network of its own.
    """

    layer_names: tuple[str, ...] = ()
    head: Any = None

    @torch.no_grad()
    def of_batch(self, batch: Batch) -> Tensor:
        """Return a batch's features."""
        activations = [batch.recording.layer(name).double() for name in self.layer_names]
        if self.head is None:
            return torch.cat([*activations, batch.recording.outputs().double()], 1)
        return self.head.of_features(*activations) if activations else self.head(batch.x)

    def at(self, network: Network, rows: Rows) -> Tensor:
        """Return the features of all the rows."""
        memory = 2 * network.memory_per_row
        return torch.cat(list(network.map(self.of_batch, rows, self.layer_names, memory)))


@saved("noise.log_linear")
@dataclass(frozen=True)
class LogLinear:
    """log(variance / level) = features @ slope + intercept, clamped to [low, high]."""

    features: NoiseFeatures
    slope: Tensor
    intercept: Tensor
    low: Tensor
    high: Tensor

    def of_batch(self, batch: Batch) -> Tensor:
        """Return a batch's variance / level."""
        return self.of_features(self.features.of_batch(batch))

    def of_features(self, features: Tensor) -> Tensor:
        """Return variance / level, given the rows' features."""
        return (features @ self.slope + self.intercept).clamp(self.low, self.high).exp()

    def at(self, network: Network, rows: Rows) -> Tensor:
        """Return variance / level for all the rows."""
        names, memory = self.features.layer_names, 2 * network.memory_per_row
        return torch.cat(list(network.map(self.of_batch, rows, names, memory)))


@saved("likelihood.noise")
@dataclass(frozen=True)
class Noise(LikelihoodModel):
    """Each target's Gaussian noise variance, in the units of the scaled targets.

    It is the likelihood under which the curvature is taken, and sets the scale of the noise. A
    ``NoiseModel`` gives that noise its distribution.

    Attributes
    ----------
    ratios
        Where the variance has a ``shape``, the moments of variance / level on the training rows.
    """

    level: Tensor
    link: MeanLink = IDENTITY
    shape: LogLinear | None = None
    ratios: Moments | None = None

    @property
    def layer_names(self) -> tuple[str, ...]:
        return () if self.shape is None else self.shape.features.layer_names

    def at(self, network: Network, rows: Rows) -> Normal:
        if self.shape is None:
            return Normal(self.level.expand(len(rows), -1), self.link)
        return Normal(self.level * self.shape.at(network, rows), self.link)

    def of_batch(self, batch: Batch) -> Normal:
        if self.shape is None:
            return Normal(self.level.expand(len(batch.x), -1), self.link)
        return Normal(self.level * self.shape.of_batch(batch), self.link)

    def of_held_out(self, network: Network, held_out: HeldOut) -> Normal:
        shrinkage = self.level.new_tensor(held_out.shrinkage)
        return Normal(self.level * self.held_out_ratios(network, held_out), self.link, shrinkage)

    def held_out_ratios(self, network: Network, held_out: HeldOut) -> Tensor:
        """Return variance / level, as estimated by any members that left the rows out."""
        if self.shape is None:
            return torch.ones_like(held_out.outputs)
        if held_out.log_variance is None:
            return self.shape.at(network, held_out.examples.rows)
        return self.shape.of_features(held_out.log_variance)

    def scaled(self, factor: float | Tensor) -> "Noise":
        return replace(self, level=self.level * factor)

    def is_proportional(self, n_outputs: int) -> bool:
        return n_outputs == 1 or (self.shape is None and type(self.link) is MeanLink)

    def measured(self, network: Network, training: Examples, earlier: Any = None) -> "Noise":
        if (shape := self.shape) is None:
            return self
        ratios = training.reduce(
            lambda part: Moments.of(shape.at(network, part.rows), part.weights), Moments.joined
        )
        return replace(self, ratios=ratios if earlier is None else earlier.ratios.joined(ratios))

    def attributes(self, targets: Any) -> dict[str, Any]:
        variance = self.level if self.ratios is None else self.level * self.ratios.mean
        return {
            "noise_": variance.sqrt().cpu().numpy() * targets.scale,
            "noise_model_": "constant" if self.shape is None else "heteroscedastic",
        }
