"""The one way in which a detector looks inside a model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._base.durable import DurableEstimator
from sklaplace._data.rows import Rows, batch_size
from sklaplace._methods.novelty.scatter import folded
from sklaplace._network.layers import code_columns, hidden_layers
from sklaplace._saving.tags import saved
from sklaplace._training.trained import TrainedNetwork
from sklaplace._unwrap import thaw
from sklaplace.nets._tabular.module import AveragedMembers
from sklaplace.preprocessing import TabularEncoder

#: Of a built-in network, the first members are run until they have this many units between them.
_N_UNITS = 96
_TILE = 512

Run = Callable[[Tensor], tuple[Tensor, Tensor]]


@saved("novelty.hidden_layer")
@dataclass(frozen=True)
class HiddenLayer:
    """A network's last hidden layer, of ``width`` units, and the outputs that follow it."""

    trained: TrainedNetwork
    name: str = ""
    width: int = 0

    @property
    def encoder(self) -> TabularEncoder | None:
        """What encodes raw rows for the network, if it takes those."""
        return getattr(self.trained.encoding, "encoder", None)

    def of_encoded(self, encoded: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the activations and outputs for what the encoder has made of some rows."""
        return self(self.trained.network.rows(encoded), slice(0, len(encoded)))

    def codes(self, X: Any) -> np.ndarray | None:
        """Mark the columns of the network's rows that an embedding looks up."""
        if self.encoder is not None:
            return None
        return code_columns(self.trained.network, self.trained.encode(X)).cpu().numpy()

    @torch.no_grad()
    def __call__(self, rows: Rows, part: slice) -> tuple[Tensor, Tensor]:
        """Return float64 activations and outputs, on the CPU. They may have overflowed."""
        module = self.trained.network.module
        run: Run = self._run_whole
        size = min(_TILE, batch_size(self.trained.network.memory_per_row))
        if isinstance(module, AveragedMembers):
            run, size = _first_members(module), _TILE
        results: list[Tensor] = []
        for start in range(part.start, part.stop, size):
            stop = min(start + size, part.stop)
            both = run(rows.tensor(slice(start, stop)))
            results = results or [_room_for(values, part.stop - part.start) for values in both]
            for result, values in zip(results, both, strict=True):
                result[start - part.start : stop - part.start] = values
        return results[0], results[1]

    def _run_whole(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, (activations,) = self.trained.network.activations(x, [self.name])
        return folded(activations), outputs


def _room_for(values: Tensor, n_rows: int) -> Tensor:
    """Return a float64 matrix for more such rows, laid out as they are to make copying quick."""
    room = torch.empty(n_rows * values.shape[1], dtype=torch.float64, device="cpu")
    return room.view(-1, n_rows).T if values.stride(1) > 1 else room.view(n_rows, -1)


def _first_members(module: AveragedMembers) -> Run:
    """Run a few members in float32, which finds novel rows as well as all do, and much sooner."""
    width = module.first.out_features // len(module.second)
    seconds: list[Any] = list(module.second)[: math.ceil(_N_UNITS / width)]
    units = slice(len(seconds) * width)
    pieces, n_plain = module.embedding, module.first.in_features - len(module.embedding.column)
    start, slope = pieces.start.float()[:, None], pieces.span.reciprocal().float()[:, None]
    weight = module.first.weight[units]
    on_pieces = weight[:, n_plain:] * pieces.height
    first = (
        _single(torch.cat([weight[:, :n_plain], on_pieces], 1)),
        _single(module.first.bias[units] - on_pieces @ pieces.center)[:, None],
    )
    second = _single(torch.stack([layer.weight for layer in seconds]))
    second_bias = _single(torch.stack([layer.bias for layer in seconds]))[:, :, None]
    last = _single(module.last.weight[:, units])
    # Rows lie along the second axis, where a column's pieces are copies of contiguous memory.
    tile = last.new_zeros(module.first.in_features, _TILE)

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        # A matrix product rounds by its shape, so full tiles give a row one result anywhere.
        tile[:n_plain, : len(x)] = x.T
        torch.index_select(tile[:n_plain], 0, pieces.column, out=tile[n_plain:])
        tile[n_plain:].sub_(start).mul_(slope).clamp_(0, 1)
        parts = module.hidden1(torch.addmm(first[1], first[0], tile)).view(len(second), width, -1)
        hidden = module.hidden2(torch.baddbmm(second_bias, second, parts)).flatten(0, 1)
        return folded(hidden.T[: len(x)]), (last @ hidden).T[: len(x)]

    return run


def _single(weights: Tensor) -> Tensor:
    """Return float32 weights, without those that have decayed to where a CPU is very slow."""
    return weights.where(weights.abs() > 1e-20, 0).float()


def find_hidden_layer(model: Any, X: Any) -> HiddenLayer | None:
    """Look in the model, in an ensemble's first member, and under a method on top.

    Return None if there is no network with a hidden layer.
    """
    inner = model
    while isinstance(inner, DurableEstimator):
        if hasattr(inner, "_model"):
            trained = inner._model.trained
            rows = trained.encode(X)
            if names := hidden_layers(trained.network, rows.sample()):
                layer = HiddenLayer(trained, names[-1])
                return replace(layer, width=layer(rows, slice(0, 1))[0].shape[1])
        below = next(iter(getattr(inner, "estimators_", ())), getattr(inner, "estimator_", None))
        inner = thaw(below)
    return None
