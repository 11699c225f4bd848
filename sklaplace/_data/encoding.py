"""The contract of whatever turns a user's rows into a network's input."""

from abc import ABC, abstractmethod
from typing import Any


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
