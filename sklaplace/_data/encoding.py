"""The contract of whatever turns a user's rows into a network's input."""

import warnings
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sklaplace._data.rows import Rows, batch_size


class Encoding(ABC):
    """Checks rows against those of ``fit``, and returns them as numbers.

    Attributes
    ----------
    raw
        Whether it takes raw tables. Its last two columns then count each row's unseen values.
    n_leading
        How many columns it puts before the data's own.
    """

    raw = False
    n_leading = 0

    @property
    def n_features(self) -> int:
        """The number of the user's columns."""
        return int(self.columns()["n_features_in_"])

    @property
    def most_surprises(self) -> int:
        """What the two counts come to for a row of which nothing is known."""
        return self.n_features

    @abstractmethod
    def columns(self) -> dict[str, Any]:
        """Return ``n_features_in_``, and any ``feature_names_in_`` and ``readings_``."""

    @abstractmethod
    def __call__(self, X: Any, name: str = "X") -> Any:
        """Return an array, a CSR matrix or Dask partitions. Messages call ``X`` ``name``."""

    def of_training(self, X: Any) -> Any:
        """Encode rows that the encoding may have learnt from, without leaking their targets."""
        return self(X)


def warn_if_rescaled(training: Rows, validation: Rows) -> None:
    """Warn of validation rows that seem to have missed, or had, a step of preprocessing."""
    most = min(1000, batch_size(int(np.prod(training.data.shape[1:]))))
    train, valid = (
        rows.sample(min(len(rows), most)).double().flatten(1) for rows in (training, validation)
    )
    deviation = train.std(0, correction=0)
    varies = deviation > 0
    if not bool(varies.any()):
        return
    squares = ((valid - train.mean(0)) / deviation)[:, varies].square().mean(0)
    if bool(squares.median() > 9) or (len(valid) >= 10 and bool(squares.mean() < 0.04)):
        warnings.warn(
            "X_val is on a far different scale from X. It must be in this estimator's own input "
            "space: in a Pipeline, set transform_input=['X_val'].",
            stacklevel=2,
        )
