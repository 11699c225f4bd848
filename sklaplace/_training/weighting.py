"""A skorch net's batches, with sample weights that travel with the rows and scale the loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from skorch import NeuralNet
from skorch.dataset import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

_ROWS, _WEIGHT = "sklaplace_rows", "sklaplace_weight"
#: The loader's settings that do not change how a row is fetched.
_ORDINARY = {"batch_size", "shuffle", "drop_last", "generator", "pin_memory", "num_workers"}


def weigh(rows: Any, weights: Any) -> dict[str, Any]:
    """Pack rows with their weights, in a form that loaders collate and skorch can count."""
    return {_ROWS: rows, _WEIGHT: weights}


def unweigh(x: Any) -> tuple[Any, Tensor | None]:
    """Return a batch's rows, and their weights if they have any."""
    return (x[_ROWS], x[_WEIGHT]) if isinstance(x, dict) and _WEIGHT in x else (x, None)


class _Weighted(torch.utils.data.Dataset):
    """A data set, with a weight packed into each row as it is fetched."""

    def __init__(self, dataset: Any, weights: np.ndarray) -> None:
        self.dataset, self.weights = dataset, weights

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, index: Any) -> tuple[dict[str, Any], Any]:
        x, y = self.dataset[index]
        return weigh(x, self.weights[index]), y


def weighted_loss(net: NeuralNet, y_pred: Any, y_true: Any, X: Any, training: bool) -> Tensor:
    """Return the loss of the net's class, with each row's part multiplied by its weight."""
    (rows, weights), criterion = unweigh(X), net.criterion_
    if weights is None:
        if training:
            raise ValueError(
                "sample_weight was lost on the way to the loss. The net's iterator must fetch its "
                "rows by indexing the data set, and pass them on as they are."
            )
        return type(net).get_loss(net, y_pred, y_true, X=X, training=training)
    reduction = getattr(criterion, "reduction", None)
    if reduction in ("mean", "sum"):
        criterion.reduction = "none"
        try:
            loss = type(net).get_loss(net, y_pred, y_true, X=rows, training=training)
        finally:
            criterion.reduction = reduction
        if loss.shape[:1] == weights.shape:
            weights = weights.to(loss)
            weighted = loss.reshape(len(loss), -1) * weights[:, None]
            if reduction == "sum":
                return weighted.sum()
            return weighted.mean() / _mean_class_weight(criterion, y_true, weights)
    raise ValueError(
        f"sample_weight needs a loss for each row, which {type(criterion).__name__} under this "
        "net does not give. Use a criterion that honours reduction='none', as torch's do."
    )


def _mean_class_weight(criterion: Any, y_true: Any, weights: Tensor) -> Tensor | float:
    """Return what torch divides a mean loss by, where the criterion weighs the classes."""
    if not isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) or criterion.weight is None:
        return 1.0
    if y_true.is_floating_point() or y_true.shape != weights.shape:
        return 1.0
    return (criterion.weight[y_true.to(weights.device)] * weights).sum() / weights.sum()


def positions_in(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Return the data set under any ``Subset``s, and the positions that they pick from it."""
    positions = None
    while isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, dtype=np.intp)
        dataset, positions = dataset.dataset, indices if positions is None else indices[positions]
    return dataset, positions


def make_iterator(net: NeuralNet, dataset: Any, weights: np.ndarray | None, training: bool) -> Any:
    """Return the same batches as skorch's loader, each packed with its rows' ``weights``.

    Where it can, it slices a batch from the arrays at once. skorch would stack single rows.
    """
    prefix = "iterator_train" if training else "iterator_valid"
    settings = {"batch_size": net.batch_size, **net.get_params_for(prefix)}
    stock = type(net).get_iterator is NeuralNet.get_iterator and getattr(net, prefix) is DataLoader
    unusual = settings.keys() - _ORDINARY or settings.get("num_workers")
    if not stock or unusual or settings["batch_size"] is None or not _holds_arrays(dataset):
        rows = dataset if weights is None else _Weighted(dataset, weights)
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
