"""From raw rows to what the methods score."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import Tensor

from sklaplace._core.progress import bar
from sklaplace._core.rows import batch_size
from sklaplace._core.scatter import folded
from sklaplace._estimators.novelty.hidden import HiddenLayer
from sklaplace._estimators.novelty.inputs import InputSpace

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


@dataclass(frozen=True)
class Reader:
    """The input space, and the hidden layer of ``model`` if one is to be used."""

    space: InputSpace
    model: Any
    layer: HiddenLayer | None

    def __call__(
        self, X: Any, name: str = "X"
    ) -> Iterator[tuple[slice, Features, np.ndarray]]:
        """Yield each batch's place, its features, and a mask of its surprising cells."""
        self.space.check(X, name)
        layer, n_rows = self.layer, X.shape[0]
        rows = None if layer is None else layer.rows(self.model, X, name)
        size = min(_MOST_ROWS, batch_size(self.space.size + (layer.numbers_per_row if layer else 0)))
        with bar(n_rows, "Scoring rows", "row", wanted=n_rows > size) as done:
            for start in range(0, n_rows, size):
                part = slice(start, min(start + size, n_rows))
                points, surprising = self.space(X, part)
                tensors = [torch.from_numpy(points)]
                if layer is not None and rows is not None:
                    tensors += layer(rows, part)[: 1 + is_classifier(layer.owner)]
                yield part, Features(*map(_bounded, tensors)), surprising
                done.update(part.stop - start)


def _bounded(values: Tensor) -> Tensor:
    if float(values.norm()) < _LIMIT:
        return values
    return values.nan_to_num(_LIMIT).clamp(-_LIMIT, _LIMIT)
