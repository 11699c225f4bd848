"""What ordinary rows look like, which is all that an explanation knows of the training rows."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from sklaplace._data.encoding import Encoding
from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows, batch_size
from sklaplace._saving.tags import saved

#: Wider rows are not explained, as each value takes two predictions.
MOST_VALUES = 10_000
_MOST_ROWS = 2000


def count_values(encoding: Encoding, rows: Rows) -> int:
    """Return how many values one of the user's rows has."""
    return encoding.n_features if encoding.raw else math.prod(rows.data.shape[1:])


@saved("typical")
@dataclass(frozen=True)
class ReferenceRow:
    """An encoded ``row`` from the middle of the training rows, and each of its numbers' range."""

    row: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n_rows: int = 0

    @classmethod
    def of(cls, encoding: Encoding, training: Examples) -> Self | None:
        """Measure some of the training rows, unless they are too wide to explain.

        An encoded table gives its mean, which blends the categories. A user's module may look its
        inputs up as codes, so it gets each one's lower median, a value that does occur.
        """
        if count_values(encoding, training.rows) > MOST_VALUES:
            return None
        count = min(_MOST_ROWS, batch_size(4 * math.prod(training.rows.data.shape[1:])))
        picked = np.random.default_rng(0).choice(len(training), min(count, len(training)), False)
        x = training.rows.take(np.sort(picked)).array().reshape(len(picked), -1)
        middle = (len(x) - 1) // 2
        row = x.mean(0) if encoding.raw else np.partition(x.T.copy(), middle)[:, middle]
        row, low, high = np.array([row, x.min(0), x.max(0)], dtype=np.float64)
        return cls(row, low, high, len(training))

    @classmethod
    def standard(cls, width: int) -> Self:
        """Return what will do for any encoded table, whose numbers are standardised."""
        return cls(np.zeros(width), np.full(width, -3.0), np.full(width, 3.0))

    def joined(self, other: Self, *, blend: bool) -> Self:
        """Take in further rows. Medians do not ``blend``, so the larger part's stands."""
        counts, rows = [self.n_rows, other.n_rows], [self.row, other.row]
        row = np.average(rows, axis=0, weights=counts) if blend else rows[np.argmax(counts)]
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return type(self)(row, low, high, sum(counts))

    def outside(self, x: np.ndarray) -> np.ndarray:
        """Return the square of the share of each number's way from ``row`` that is out of range."""
        way = np.where(x == self.row, np.inf, x - self.row)
        return ((x - x.clip(self.low, self.high)) / way).clip(0, 1) ** 2
