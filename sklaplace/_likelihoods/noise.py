"""Regression noise: constant, or log-linear in features that the network provides."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import Normal
from sklaplace._likelihoods.gaussian import View
from sklaplace._network.network import Network


@dataclass(frozen=True)
class NoiseFeatures:
    """What noise may depend on: the outputs of ``head``, a module that was trained to predict its
    logarithm; or, without one, the activations at ``layer_names`` followed by the network's outputs.
    """

    layer_names: tuple[str, ...] = ()
    head: nn.Module | None = None

    @torch.no_grad()
    def of(self, network: Network, x: Tensor) -> Tensor:
        """Return a batch's features."""
        if self.head is not None:
            return self.head(x)
        outputs, activations = network.activations(x, self.layer_names)
        return torch.cat([*activations, outputs], 1)


@dataclass(frozen=True)
class LogLinear:
    """log(variance / level) = features @ slope + intercept, clamped to [low, high]."""

    features: NoiseFeatures
    slope: Tensor
    intercept: Tensor
    low: Tensor
    high: Tensor


@dataclass(frozen=True)
class Noise:
    """Each target's noise variance, in the units of the network's outputs."""

    level: Tensor
    shape: LogLinear | None = None
    view: ClassVar[View] = "marginal"

    def scaled(self, factor: float | Tensor) -> "Noise":
        """Multiply the variance."""
        return replace(self, level=self.level * factor)

    def at(self, network: Network, rows: Rows) -> Normal:
        """Return the likelihood for some rows."""
        shape = self.shape
        if shape is None:
            return Normal(self.level.expand(len(rows), -1))
        logs = [
            shape.features.of(network, x) @ shape.slope + shape.intercept
            for _, x in rows.batches(2 * network.memory_per_row)
        ]
        return Normal(self.level * torch.cat(logs).clamp(shape.low, shape.high).exp())
