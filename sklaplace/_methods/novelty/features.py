"""What the methods score of a row: its inputs, a model's last hidden layer, and its logits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import Tensor

from sklaplace._base.durable import DurableEstimator
from sklaplace._data.rows import Rows, batch_size
from sklaplace._data.tables import take_rows
from sklaplace._methods.novelty.inputs import InputSpace
from sklaplace._methods.novelty.scatter import folded
from sklaplace._network.layers import code_columns, hidden_layers
from sklaplace._progress import bar
from sklaplace._saving.tags import saved
from sklaplace._training.trained import TrainedNetwork
from sklaplace._unwrap import thaw, unwrap
from sklaplace.nets._tabular.module import AveragedMembers
from sklaplace.preprocessing import TabularEncoder

#: Of a built-in network, the first members are run until they have this many units between them.
_N_UNITS = 96
_TILE = 512

Run = Callable[[Tensor], tuple[Tensor, Tensor]]
#: Features are clipped here, so that no square overflows. What did overflow is put here too.
_LIMIT = 1e30
_MOST_ROWS = 16_384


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
            results = results or [_empty_like(values, part.stop - part.start) for values in both]
            for result, values in zip(results, both, strict=True):
                result[start - part.start : stop - part.start] = values
        return results[0], results[1]

    def _run_whole(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, (activations,) = self.trained.network.activations(x, [self.name])
        return folded(activations), outputs


def _empty_like(values: Tensor, n_rows: int) -> Tensor:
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
        _float32(torch.cat([weight[:, :n_plain], on_pieces], 1)),
        _float32(module.first.bias[units] - on_pieces @ pieces.center)[:, None],
    )
    second = _float32(torch.stack([layer.weight for layer in seconds]))
    second_bias = _float32(torch.stack([layer.bias for layer in seconds]))[:, :, None]
    last = _float32(module.last.weight[:, units])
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


def _float32(weights: Tensor) -> Tensor:
    """Return float32 weights, without those that have decayed to where a CPU is very slow."""
    return weights.where(weights.abs() > 1e-20, 0).float()


def find_hidden_layer(model: Any, X: Any) -> HiddenLayer | None:
    """Search the model, an ensemble's first member, and any wrapped estimator, in that order.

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


@dataclass(frozen=True)
class Features:
    """Finite float64 descriptions of some rows, on the CPU. Only a classifier has ``logits``."""

    inputs: Tensor
    hidden: Tensor | None = None
    logits: Tensor | None = None

    @property
    def deepest(self) -> Tensor:
        """The hidden layer, or the input where there is none."""
        return folded(self.inputs) if self.hidden is None else self.hidden


@saved("novelty.reader")
@dataclass(frozen=True)
class Reader:
    """The input space, and whatever ``model`` has to add: a hidden layer, or else its logits."""

    space: InputSpace
    model: Any = None
    layer: HiddenLayer | None = None

    def __call__(self, X: Any, name: str = "X") -> Iterator[tuple[slice, Features, np.ndarray]]:
        """Yield each batch's slice, its features, and a mask of its surprising cells."""
        self.space.check(X, name)
        n_rows, hidden, logits = X.shape[0], None, None
        model, rows = unwrap(self.model, X)
        classifier = model is not None and is_classifier(model)
        cost = self.space.size + (len(model.classes_) if classifier else 0)
        layer = self.layer
        if layer is not None:
            cost += layer.width
            shares_encoder = layer.encoder is self.space.encoder
            numbers = None if shares_encoder else layer.trained.encode(rows, name)
        size = min(_MOST_ROWS, batch_size(cost))
        with bar(n_rows, "Scoring rows", "row", wanted=n_rows > size) as done:
            for start in range(0, n_rows, size):
                part = slice(start, min(start + size, n_rows))
                encoded, surprising = self.space.encode(X, part)
                if layer is not None:
                    if numbers is None:
                        both = layer(layer.trained.network.rows(encoded), slice(0, len(encoded)))
                    else:
                        both = layer(numbers, part)
                    hidden, logits = map(_clipped, both)
                elif classifier:
                    block = take_rows(rows, np.arange(part.start, part.stop))
                    logits = _clipped(torch.from_numpy(model.predict_log_proba(block)))
                inputs = _clipped(torch.from_numpy(self.space.points(encoded, surprising)))
                yield part, Features(inputs, hidden, logits if classifier else None), surprising
                done.update(part.stop - start)


def _clipped(values: Tensor) -> Tensor:
    if float(values.norm()) < _LIMIT:
        return values
    return values.nan_to_num(_LIMIT).clamp(-_LIMIT, _LIMIT)
