"""From raw rows to what the methods score."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import Tensor

from sklaplace._data.rows import batch_size
from sklaplace._data.tables import take_rows
from sklaplace._methods.novelty.hidden import HiddenLayer
from sklaplace._methods.novelty.inputs import InputSpace
from sklaplace._methods.novelty.scatter import folded
from sklaplace._progress import bar
from sklaplace._saving.tags import saved
from sklaplace._unwrap import unwrap

#: Features are clipped here, so that no square overflows. What did overflow is put here too.
_LIMIT = 1e30
_MOST_ROWS = 16_384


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
        """Yield each batch's place, its features, and a mask of its surprising cells."""
        self.space.check(X, name)
        n_rows, hidden, logits = X.shape[0], None, None
        model, rows = unwrap(self.model, X)
        classifier = model is not None and is_classifier(model)
        cost = self.space.size + (len(model.classes_) if classifier else 0)
        layer = self.layer
        if layer is not None:
            cost += layer.width
            numbers = (
                None if layer.encoder is self.space.encoder else layer.trained.encode(rows, name)
            )
        size = min(_MOST_ROWS, batch_size(cost))
        with bar(n_rows, "Scoring rows", "row", wanted=n_rows > size) as done:
            for start in range(0, n_rows, size):
                part = slice(start, min(start + size, n_rows))
                encoded, surprising = self.space.encode(X, part)
                if layer is not None:
                    both = layer.of_encoded(encoded) if numbers is None else layer(numbers, part)
                    hidden, logits = map(_bounded, both)
                elif classifier:
                    block = take_rows(rows, np.arange(part.start, part.stop))
                    logits = _bounded(torch.from_numpy(model.predict_log_proba(block)))
                inputs = _bounded(torch.from_numpy(self.space.points(encoded, surprising)))
                yield part, Features(inputs, hidden, logits if classifier else None), surprising
                done.update(part.stop - start)


def _bounded(values: Tensor) -> Tensor:
    if float(values.norm()) < _LIMIT:
        return values
    return values.nan_to_num(_LIMIT).clamp(-_LIMIT, _LIMIT)
