"""The one way in which a detector looks inside a model."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import Tensor

from sklaplace._bridge.adapter import sample_of
from sklaplace._core.anatomy import code_columns, hidden_layers
from sklaplace._core.neighbors import in_tiles, tile_size
from sklaplace._core.network import Network
from sklaplace._core.rows import Rows, batch_size
from sklaplace._core.scatter import folded
from sklaplace._estimators.base import thaw
from sklaplace._estimators.durable import DurableEstimator
from sklaplace._unwrap import unwrap
from sklaplace.nets._module import AveragedMembers


@dataclass(frozen=True)
class HiddenLayer:
    """The last hidden layer of the network in ``model``, and the outputs that follow it.

    ``fast`` is a float32 copy of a built-in network: distances do not need its float64.
    """

    model: Any
    tap: str
    fast: Network | None

    @property
    def network(self) -> Network:
        """The network that is run."""
        return self.fast or self.model._adapter.network

    @property
    def device(self) -> torch.device:
        """Where it is run."""
        return next(self.network.module.parameters()).device

    def rows(self, model: Any, X: Any, name: str = "X") -> Rows:
        """Validate rows of ``model``, which is or holds this layer's, and wrap them."""
        return self.model._rows(unwrap(model, X)[1], name)

    def codes(self, model: Any, X: Any) -> np.ndarray | None:
        """Mark the columns of ``X`` that an embedding looks up, if they reach it as they are."""
        if unwrap(model, X)[1] is not X or self.fast is not None:
            return None
        size = min(256, max(2, batch_size(self.network.numbers_per_row)))
        sample = sample_of(self.rows(model, X), size)
        if sample.shape[1:] != X.shape[1:]:
            return None
        return code_columns(self.network, sample).cpu().numpy()

    def __call__(self, rows: Rows, part: slice) -> tuple[Tensor, Tensor]:
        """Return the float64 activations and outputs of some rows. They may have overflowed."""
        if self.fast is not None:
            x = rows.tensor(part).float()
            both = in_tiles(self._joined, x, tile_size(x))
        else:
            size = batch_size(self.network.numbers_per_row)
            starts = range(part.start, part.stop, size)
            parts = (slice(start, min(start + size, part.stop)) for start in starts)
            both = torch.cat([self._joined(rows.tensor(piece)) for piece in parts])
        return both[:, self.network.n_outputs :], both[:, : self.network.n_outputs]

    def _joined(self, x: Tensor) -> Tensor:
        outputs, (activations,) = self.network.activations(x, [self.tap])
        return torch.cat([outputs, folded(activations)], 1)


def find_hidden_layer(model: Any, X: Any) -> HiddenLayer | None:
    """Look through pipelines, into an ensemble's first member, and under a method on top.

    Return None if there is no network with a hidden layer.
    """
    inner, X = unwrap(model, X)
    while isinstance(inner, DurableEstimator):
        if hasattr(inner, "_adapter") and hasattr(inner, "_rows"):
            network, sample = inner._adapter.network, sample_of(inner._rows(X))
            if taps := hidden_layers(network, sample):
                return HiddenLayer(inner, taps[-1], _in_float32(inner, network, sample))
        below = next(iter(getattr(inner, "estimators_", ())), getattr(inner, "estimator_", None))
        inner = thaw(below)
    return None


def _in_float32(model: Any, network: Network, sample: Tensor) -> Network | None:
    if not isinstance(network.module, AveragedMembers):
        return None
    module = copy.deepcopy(network.module).float()
    return Network(module, sample.float(), classifier=is_classifier(model))
