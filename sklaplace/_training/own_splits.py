"""Rows that a net's ``train_split`` brings itself, as under skorch's ``predefined_split``.

They have the user's labels, while the net trains on codes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.dataset import Dataset
from skorch.helper import SliceDataset
from skorch.utils import to_numpy

from sklaplace._training.seeding import seeded

#: From a user's targets to those that the net trains on, and their rows' weights if any.
Recoder = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]


def brings_own_targets(net: NeuralNet, X: Any, y: np.ndarray, side: int) -> bool:
    """Tell whether a side of the net's split has the same target when all of ``y`` is shifted.

    A split that makes new data sets from the rows that it is given has been given codes already.
    """
    found = []
    for shift in (0, np.ptp(y) + abs(y).max() + 1):
        with seeded(0):
            part = type(net).get_split_datasets(net, X, y + np.array(shift, y.dtype))[side]
            found.append(_target(part, 0))
    return bool(np.array_equal(*found))


def recoded(dataset: Any, recode: Recoder, floats: torch.dtype) -> tuple[Any, np.ndarray | None]:
    """Return a data set with its targets as the net takes them, and its rows' weights."""
    y, weights = recode(np.array([_target(dataset, i) for i in range(len(dataset))]))
    return _Recoded(SliceDataset(dataset), y, floats), weights


def _target(dataset: Any, position: int) -> Any:
    target = dataset[position][1]
    return to_numpy(target) if isinstance(target, torch.Tensor) else target


class _Recoded(Dataset):
    """Gives the rows the module's precision too, as the training rows have been given it."""

    def __init__(self, X: SliceDataset, y: np.ndarray, floats: torch.dtype) -> None:
        super().__init__(X, y)
        self.floats = floats

    def transform(self, X: Any, y: Any) -> tuple[Any, Any]:
        return self._cast(X), y

    def _cast(self, row: Any) -> Any:
        if isinstance(row, dict):
            return {name: self._cast(part) for name, part in row.items()}
        if isinstance(row, np.ndarray | np.floating) and row.dtype.kind == "f":
            row = torch.tensor(row, device="cpu")
        is_float = isinstance(row, torch.Tensor) and row.is_floating_point()
        return row.to(self.floats) if is_float else row
