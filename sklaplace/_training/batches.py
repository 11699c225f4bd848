"""Slice each batch from the arrays at once. skorch would fetch single rows and stack them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from skorch import NeuralNet
from skorch.dataset import Dataset
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from sklaplace._training.weighting import Weighted, weigh

#: The loader's settings that do not change how a row is fetched.
_ORDINARY = {"batch_size", "shuffle", "drop_last", "generator", "pin_memory", "num_workers"}


def positions_in(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Return the data set under any ``Subset``s, and the positions that they pick from it."""
    positions = None
    while isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, dtype=np.intp)
        dataset, positions = dataset.dataset, indices if positions is None else indices[positions]
    return dataset, positions


def make_iterator(net: NeuralNet, dataset: Any, weights: np.ndarray | None, training: bool) -> Any:
    """Return the same batches as skorch's loader, each packed with its rows' ``weights``."""
    prefix = "iterator_train" if training else "iterator_valid"
    settings = {"batch_size": net.batch_size, **net.get_params_for(prefix)}
    stock = type(net).get_iterator is NeuralNet.get_iterator and getattr(net, prefix) is DataLoader
    unusual = settings.keys() - _ORDINARY or settings.get("num_workers")
    if not stock or unusual or settings["batch_size"] is None or not _holds_arrays(dataset):
        rows = dataset if weights is None else Weighted(dataset, weights)
        return type(net).get_iterator(net, rows, training=training)
    if settings["batch_size"] == -1:
        settings["batch_size"] = len(dataset)
    # torch's own loader still picks the rows, so it draws the same random numbers.
    return DataLoader(_Sliced(dataset, weights), collate_fn=list, **settings)


def _holds_arrays(dataset: Any) -> bool:
    """Tell whether fetching a row does nothing but index two arrays."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) is not Dataset or "transform" in vars(dataset):
        return False
    return all(
        (type(part) is np.ndarray or type(part) is kind) and part.dtype.kind in "fiub"
        for part, kind in ((dataset.X, sparse.csr_matrix), (dataset.y, np.ndarray))
    )


class _Sliced(torch.utils.data.Dataset):
    """A data set that answers a loader's list of indices with a finished batch."""

    def __init__(self, dataset: Any, weights: np.ndarray | None) -> None:
        self._source, self._positions = positions_in(dataset)
        self._size, self._weights = len(dataset), weights

    def __len__(self) -> int:
        return self._size

    def __getitems__(self, indices: Sequence[int]) -> tuple[Any, Tensor]:
        chosen = np.fromiter(indices, np.intp, len(indices))
        rows = chosen if self._positions is None else self._positions[chosen]
        x, y = _tensor(self._source.X[rows]), _tensor(self._source.y[rows])
        return x if self._weights is None else weigh(x, _tensor(self._weights[chosen])), y


def _tensor(block: Any) -> Tensor:
    """Copy into torch's own memory, as rounding can depend on a tensor's alignment."""
    dense = np.ascontiguousarray(block) if isinstance(block, np.ndarray) else block.toarray()
    return torch.from_numpy(dense).clone()
