"""The parts of a ``TrainedNetwork`` for a Gaussian process that has no skorch net under it."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from sklaplace._data.fit_data import FitData
from sklaplace._data.inputs import TableEncoding, require_table
from sklaplace._data.targets import Values
from sklaplace._network.network import Network
from sklaplace._saving.tags import saved
from sklaplace._training.regressors import predictions
from sklaplace.preprocessing._encoder import fit_for_model


def fit_encoding(data: FitData) -> TableEncoding:
    """Fit an encoder to the rows of positive weight."""
    require_table(data.X)
    X, y, weights = data.X, data.y, data.weights
    return TableEncoding(fit_for_model(None, X, y, weights, data.holdout, classes=data.classifier))


@saved("encoding.regressor")
@dataclass(frozen=True)
class RegressorEncoding(TableEncoding):
    """A scikit-learn regressor's standardised predictions, followed by the encoded table."""

    model: Any
    targets: Values

    @property
    def n_leading(self) -> int:  # type: ignore[override]
        return len(self.targets.scale)

    def __call__(self, X: Any, name: str = "X") -> np.ndarray:
        return self.with_predictions(X, super().__call__(X, name))

    def of_training(self, X: Any) -> np.ndarray:
        return self.with_predictions(X, super().of_training(X))

    def with_predictions(self, X: Any, encoded: np.ndarray) -> np.ndarray:
        """Put the predictions before rows that are already encoded."""
        return np.hstack([self.targets.encode(predictions(self.model, X, self.n_leading)), encoded])


def prior_mean_network(width: int, n_outputs: int, device: torch.device, *, given: bool) -> Network:
    """Return a network whose outputs are ``given`` in the leading columns, or else zero."""
    weight = torch.zeros((n_outputs, width), dtype=torch.float64, device=device)
    weight.diagonal().fill_(float(given))
    layer = nn.Linear(width, n_outputs, bias=False, device="meta")  # It draws no random numbers.
    layer.weight = nn.Parameter(weight)
    module = nn.Sequential(OrderedDict(prior_mean=layer))
    return Network(module, weight.new_zeros((2, width)), classifier=False)
