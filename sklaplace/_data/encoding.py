"""The contract of whatever turns a user's rows into a network's input."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

#: An encoded table ends in two counts for each row: of unseen values, and of unexpected gaps.
#: These select those two columns, and all the others.
COUNTS, WITHOUT_COUNTS = slice(-2, None), slice(-2)


class Surprises(NamedTuple):
    """A table's unseen values and unexpected gaps, with an entry of each array for each such cell.

    Attributes
    ----------
    rows, columns
        Where the cell is.
    causes
        Numbers from 0 up. Cells with the same unseen value in one column have the same.
    sizes, is_gap
        How much it adds to one of its row's counts, and whether to the second.
    """

    rows: np.ndarray
    columns: np.ndarray
    causes: np.ndarray
    sizes: np.ndarray
    is_gap: np.ndarray


class Encoding(ABC):
    """Checks rows against those of ``fit``, and returns them as numbers.

    Attributes
    ----------
    raw
        Whether it takes raw tables. Its last two columns are then the ``COUNTS``.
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

    def origin(self, width: int) -> np.ndarray:
        """Return the user's value behind each of an encoded row's ``width`` numbers, or −1."""
        return np.arange(width)

    def unbounded(self, width: int) -> np.ndarray:
        """Mark the encoded numbers that can leave their training range with nothing to count it."""
        return np.ones(width, bool)

    def surprises(self, X: Any) -> Surprises:
        """Return the cells that the two counts are made of."""
        none = np.empty(0, int)
        return Surprises(none, none, none, np.empty(0), np.empty(0, bool))

    def like_rows(self, values: np.ndarray) -> Any:
        """Give a matrix, with a column for each of a row's values, the form of the user's rows."""
        return values

    def of_training(self, X: Any) -> Any:
        """Encode rows that the encoding may have learnt from, without leaking their targets."""
        return self(X)
