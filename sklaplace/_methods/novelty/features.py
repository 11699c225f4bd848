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
from sklaplace._base.model import Model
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
        memory = self.trained.network.memory_per_row
        if isinstance(module, AveragedMembers):
            run, memory = _first_members(module), 1
        some = rows.take(np.arange(part.start, part.stop))
        results: list[Tensor] = []
        for own, both in some.map(lambda own, x: (own, run(x)), memory, _TILE):
            results = results or [
                torch.empty(len(some), it.shape[1], dtype=torch.float64, device="cpu")
                for it in both
            ]
            for result, values in zip(results, both, strict=True):
                result[own] = values
        return results[0], results[1]

    def _run_whole(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, (activations,) = self.trained.network.activations(x, [self.name])
        return folded(activations), outputs


def _first_members(module: AveragedMembers) -> Run:
    """Run a few members in float32, which finds novel rows as well as all do, and much sooner."""
    few = module.first_members(math.ceil(_N_UNITS / module.width)).float()
    for weights in few.parameters():  # A CPU is very slow on those that have decayed this far.
        weights[weights.abs() < 1e-20] = 0
    tile = few.last.weight.new_zeros(_TILE, few.first.in_features - len(few.embedding.column))

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        # A matrix product rounds by its shape, so full tiles give a row one result anywhere.
        tile[: len(x)] = x
        hidden = few.features(tile)
        return folded(hidden[: len(x)]), few.last(hidden)[: len(x)]

    return run


def find_hidden_layer(model: Any, X: Any) -> HiddenLayer | None:
    """Search the model, an ensemble's first member, and any wrapped estimator, in that order.

    Return None if there is no network with a hidden layer.
    """
    inner = model
    while isinstance(inner, DurableEstimator):
        if isinstance(getattr(inner, "_model", None), Model):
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
    """Finite float64 descriptions of some rows, on the CPU. Only a classifier has ``logits``.

    ``unknown`` marks the inputs that only stand in for a gap or a surprise.
    """

    inputs: Tensor
    unknown: np.ndarray
    hidden: Tensor | None = None
    logits: Tensor | None = None

    @property
    def deepest(self) -> Tensor:
        """The hidden layer, or the input where there is none."""
        return folded(self.inputs) if self.hidden is None else self.hidden


@saved("novelty.reader")
@dataclass(frozen=True)
class FeatureReader:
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
                unknown = self.space.unknown(inputs.numpy(), surprising)
                features = Features(inputs, unknown, hidden, logits if classifier else None)
                yield part, features, surprising
                done.update(part.stop - start)


def _clipped(values: Tensor) -> Tensor:
    if float(values.norm()) < _LIMIT:
        return values
    return values.nan_to_num(_LIMIT).clamp(-_LIMIT, _LIMIT)
