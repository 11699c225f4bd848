"""Rows that a net's ``train_split`` brings itself, as under skorch's ``predefined_split``.

They have the user's labels, while the net trains on codes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.dataset import Dataset
from skorch.helper import SliceDataset
from torch.utils.data import IterableDataset

from sklaplace._checks import on_host
from sklaplace._data.class_weights import row_factors
from sklaplace._data.fit_data import FitData, check_values
from sklaplace._data.wild_targets import tame_validation
from sklaplace._training.seeding import seeded

#: From rows and a user's targets, to the targets that the net takes and the rows' weights.
Recoder = Callable[[Any, np.ndarray], tuple[np.ndarray, np.ndarray]]


def brings_own_targets(net: NeuralNet, X: Any, y: np.ndarray, side: int) -> bool:
    """Tell whether a side of the net's split keeps its first target when all of ``y`` is shifted.

    One that is made from the rows of ``fit`` does not, and has codes already.
    """

    def first_target(y: np.ndarray) -> Any:
        with seeded(0):
            return next(_targets(type(net).get_split_datasets(net, X, y)[side]))

    try:
        return np.array_equal(first_target(y), first_target(y + np.ptp(y) + abs(y).max() + 1))
    except (IndexError, KeyError, RuntimeError, StopIteration, ValueError):  # It does read y.
        return False


def like_training(data: FitData, rows: Any, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Treat other rows' targets as those of ``data`` were, and return them with their weights."""
    targets, name = data.targets(), "the data set in the net's train_split"
    if not data.classifier:
        y = targets.encode(check_values(y, name, data.unit), name)
        kept = tame_validation(rows, y, data.y) if data.drops_wild else np.arange(len(y))
        return y, np.bincount(kept, minlength=len(y)).astype(float)
    y, labels = y.reshape(len(y)), set(y.ravel().tolist())
    if not labels <= set(targets.classes.tolist()) and labels <= set(range(len(targets.classes))):
        y = targets.classes[y.astype(int)]  # They are codes, as they must be if y has text.
    return targets.encode(y, name), row_factors(data.factors or [], y)


def recoded(dataset: Any, recode: Recoder, floats: torch.dtype) -> tuple[Any, np.ndarray | None]:
    """Return a data set with its targets as the net takes them, and its rows' weights."""
    given = np.array(list(_targets(dataset)))
    if not isinstance(dataset, IterableDataset):
        y, weights = recode(rows := SliceDataset(dataset), given)
        return _Recoded(rows[weights > 0], y[weights > 0], floats), weights[weights > 0]
    y, weights = recode(None, given)
    if np.array_equal(y, given) and (weights == 1).all():
        return dataset, None
    raise ValueError(
        "The net's train_split gives an IterableDataset, whose targets cannot be recoded, reshaped "
        "or weighted as those in y are. Pass a data set that can be indexed, such as skorch's."
    )


def _targets(dataset: Any) -> Iterator[Any]:
    stream = isinstance(dataset, IterableDataset)
    for _, target in dataset if stream else map(dataset.__getitem__, range(len(dataset))):
        yield on_host(target)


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
