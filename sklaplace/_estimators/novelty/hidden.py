"""The one way in which a detector looks inside a model."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sklaplace._bridge.adapter import sample_of
from sklaplace._core.anatomy import code_columns, hidden_layers
from sklaplace._core.network import Network
from sklaplace._core.rows import Rows, batch_size
from sklaplace._core.scatter import folded
from sklaplace._estimators.base import GaussianEstimator, thaw
from sklaplace._estimators.durable import DurableEstimator
from sklaplace.nets._module import AveragedMembers

#: Of a built-in network, the first members are run until they have this many units between them.
_N_UNITS = 96
_TILE = 512

Run = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class HiddenLayer:
    """The last hidden layer of the network in ``owner``, and the outputs that follow it."""

    owner: GaussianEstimator
    tap: str
    width: int = 0

    @property
    def _network(self) -> Network:
        return self.owner._adapter.network

    def codes(self, X: Any) -> np.ndarray | None:
        """Mark the columns of the owner's rows that an embedding looks up."""
        if self.owner._takes_raw():
            return None
        size = min(256, max(2, batch_size(self._network.numbers_per_row)))
        return code_columns(self._network, sample_of(self.owner._rows(X), size)).cpu().numpy()

    @torch.no_grad()
    def __call__(self, rows: Rows, part: slice) -> tuple[Tensor, Tensor]:
        """Return float64 activations and outputs, on the CPU. They may have overflowed."""
        module = self._network.module
        run: Run = self._run_whole
        size = min(_TILE, batch_size(self._network.numbers_per_row))
        if isinstance(module, AveragedMembers):
            run, size = _first_members(module), _TILE
        results: list[Tensor] = []
        for start in range(part.start, part.stop, size):
            stop = min(start + size, part.stop)
            both = run(rows.tensor(slice(start, stop)))
            shapes = ((part.stop - part.start, values.shape[1]) for values in both)
            results = results or [torch.empty(s, dtype=torch.float64, device="cpu") for s in shapes]
            for result, values in zip(results, both, strict=True):
                result[start - part.start : stop - part.start] = values
        return results[0], results[1]

    def _run_whole(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, (activations,) = self._network.activations(x, [self.tap])
        return folded(activations), outputs


def _first_members(module: AveragedMembers) -> Run:
    """Run a few members in float32, which finds novel rows as well as all do, and much sooner."""
    width = module.first.out_features // len(module.second)
    seconds: list[Any] = list(module.second)[: math.ceil(_N_UNITS / width)]
    units = slice(len(seconds) * width)
    embedding = copy.deepcopy(module.embedding).float()
    first = module.first.weight[units].float(), module.first.bias[units].float()
    second = [(layer.weight.float(), layer.bias.float()) for layer in seconds]
    last = module.last.weight[:, units].float()

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        # A matrix product rounds by its shape, so padding gives a row one result in any company.
        tile = F.pad(x.float(), (0, 0, 0, _TILE - len(x)))
        parts = module.hidden1(F.linear(embedding(tile), *first)).chunk(len(second), 1)
        layers = [F.linear(part, *weights) for part, weights in zip(parts, second, strict=True)]
        hidden = module.hidden2(torch.cat(layers, 1))
        return folded(hidden[: len(x)]), F.linear(hidden, last)[: len(x)]

    return run


def find_hidden_layer(model: Any, X: Any) -> HiddenLayer | None:
    """Look in the model, in an ensemble's first member, and under a method on top.

    Return None if there is no network with a hidden layer.
    """
    inner = model
    while isinstance(inner, DurableEstimator):
        if isinstance(inner, GaussianEstimator):
            rows = inner._rows(X)
            if taps := hidden_layers(inner._adapter.network, sample_of(rows)):
                layer = HiddenLayer(inner, taps[-1])
                return replace(layer, width=layer(rows, slice(0, 1))[0].shape[1])
        below = next(iter(getattr(inner, "estimators_", ())), getattr(inner, "estimator_", None))
        inner = thaw(below)
    return None
