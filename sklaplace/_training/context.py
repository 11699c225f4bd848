"""What a method is given to fit: a trained network and its encoded rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.duplicates import Duplicates
from sklaplace._data.examples import Examples, as_rates
from sklaplace._data.validation_scale import warn_if_rescaled
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._network.layout import Subset, WeightLayout
from sklaplace._network.network import Network
from sklaplace._training.cache import Memo
from sklaplace._training.held_out import cached_layout
from sklaplace._training.trained import TrainedNetwork

#: If copies take most validation rows and leave fewer than this, leave-one-out does better.
_ENOUGH_NEW = 40


@dataclass(frozen=True)
class FitContext:
    """It lives for one ``fit``, so that a fitted estimator need not keep the rows.

    Attributes
    ----------
    training
        The rows that the network trained on.
    validation
        Rows that it did not train on: ``X_val``, or else those its ``train_split`` kept back.
    memo
        Results that later fits on the same network and rows can reuse.
    """

    trained: TrainedNetwork
    training: Examples
    validation: Examples | None = None
    memo: Memo = field(default_factory=Memo)
    seed: int = 0

    @classmethod
    def of(cls, trained: TrainedNetwork, data: Any, split: Any = None) -> "FitContext":
        """Take ``FitData`` whose ``X`` is already encoded, and the ``Split`` that training made."""
        examples = _examples(trained, data.X, data.y, data.weights, "y", data.kept, data.exposure)
        if (holdout := data.holdout) is not None:
            kept = holdout if data.kept is None else holdout.take(data.kept)
            if trained.folds is not None:  # As the built-in net has done.
                kept = Duplicates.among(examples).kept_together(kept)
            examples = replace(examples, holdout=kept)
        training, validation = examples, None
        if split is not None and split.train is not None:
            training = examples.take(split.train)
        if data.X_val is not None:
            numbers = trained.encoding(data.X_val, "X_val")
            validation = _examples(
                trained, numbers, data.y_val, data.weights_val, "y_val", None, data.exposure_val
            )
            warn_if_rescaled(training.rows, validation.rows)
            validation = _unrecalled(
                replace(validation, holdout=data.validation_holdout()), trained
            )
        elif split is not None and split.held_out is not None:
            validation = _new_rows(examples, split)
        return cls(trained, training, validation)

    @property
    def network(self) -> Network:
        return self.trained.network

    @property
    def classifier(self) -> bool:
        return self.training.classifier

    @cached_property
    def sample(self) -> Tensor:
        """A few training rows."""
        return self.training.rows.sample()

    @cached_property
    def held_out(self) -> HeldOut:
        """The rows that tuning is done on, with the outputs of a network that has not seen them."""
        return self.trained.held_out(self.training, self.validation, self.memo)

    @property
    def own_columns(self) -> Tensor | None:
        """Marks the columns that are the data's own, where the encoding has put others first."""
        n_leading, rows = self.trained.encoding.n_leading, self.training.rows
        if not n_leading:
            return None
        return torch.arange(rows.data.shape[1], device=rows.device) >= n_leading

    def layout(self, subset: Subset) -> WeightLayout:
        """Return the layout of a subset of the weights."""
        return cached_layout(self.network, subset, self.training, self.memo)

    def mean_square(self, examples: Examples, outputs: Tensor) -> Tensor:
        """Return each target's mean squared error, kept above the outputs' rounding error."""
        dtype = next(self.network.module.parameters()).dtype
        size = examples.average(examples.targets.square())
        floor = max(torch.finfo(dtype).eps, 1e-8) ** 2 * size.where(size > 0, 1.0)
        return examples.average((examples.targets - self.trained.link(outputs)).square()).maximum(
            floor
        )


def _unrecalled(validation: Examples, trained: TrainedNetwork) -> Examples | None:
    """Return the validation rows that a built-in net does not know by heart.

    If they are too few, its own folds serve instead, where it has them.
    """
    if trained.partners is None or trained.partners.recall is None:
        return validation
    new = np.flatnonzero(trained.partners.recall.find(validation.rows.array()) < 0)
    if len(new) >= min(len(validation) / 2, _ENOUGH_NEW):
        return validation.take(new)
    return validation if trained.folds is None else None


def _new_rows(examples: Examples, split: Any) -> Examples | None:
    """Return the held-out examples that are not copies of training ones, if that is enough."""
    leaders = Duplicates.among(examples).leaders(n_folds=2)
    new = split.held_out[~np.isin(leaders[split.held_out], leaders[split.train])]
    usable = 2 * len(new) >= len(split.held_out) or len(np.unique(leaders[new])) >= _ENOUGH_NEW
    if examples.holdout is not None and not usable:  # Leaving one row out would leak far more.
        return examples.take(split.held_out)
    return examples.take(new) if usable else None


def _examples(
    trained: TrainedNetwork,
    numbers: Any,
    y: np.ndarray,
    weights: Any,
    name: str,
    kept: Any,
    exposure: np.ndarray | None,
) -> Examples:
    """Return the examples at ``kept``, or all. The rows keep their positions, for messages."""
    rows, weights = trained.network.rows(numbers), np.ones(len(y)) if weights is None else weights
    if exposure is not None:
        y, weights = as_rates(y, weights, exposure, trained.exposure.usual)
    if kept is not None:
        rows, y, weights = rows.take(kept), y[kept], weights[kept]
    arrays = map(np.ascontiguousarray, (trained.targets.encode(y, name), weights))
    targets, weights = (torch.tensor(array, device=rows.device) for array in arrays)
    if exposure is None:
        return Examples(rows, targets, weights)
    lengths = weights.new_tensor(exposure if kept is None else exposure[kept])
    return Examples(rows, targets, weights, exposure=lengths)
