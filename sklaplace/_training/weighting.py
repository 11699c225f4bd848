"""Sample weights for a skorch net: they travel with each batch's rows, and scale its loss."""

from typing import Any

import numpy as np
from skorch import NeuralNet
from torch import Tensor, nn
from torch.utils.data import Dataset

_ROWS, _WEIGHT = "sklaplace_rows", "sklaplace_weight"


def weigh(rows: Any, weights: Any) -> dict[str, Any]:
    """Pack rows with their weights, in a form that loaders collate and skorch can count."""
    return {_ROWS: rows, _WEIGHT: weights}


def unweigh(x: Any) -> tuple[Any, Tensor | None]:
    """Return a batch's rows, and their weights if they have any."""
    return (x[_ROWS], x[_WEIGHT]) if isinstance(x, dict) and _WEIGHT in x else (x, None)


class Weighted(Dataset):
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
