"""The values that a regression target can take: its bounds, and whether they are whole numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import skew

from sklaplace._saving.tags import saved

#: A pile is at least this many rows, and this share of them.
_PILE_ROWS, _PILE_SHARE = 10, 0.01


@saved("support")
@dataclass(frozen=True)
class Support:
    """A target is a real number, clipped to [``low``, ``high``] and, if ``whole``, rounded.

    Each attribute has one value a target. An open end is infinite.
    """

    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray

    @classmethod
    def of_atoms(cls, y: np.ndarray) -> "Support":
        """Find the values that the training targets, ``(n, k)``, take again and again."""
        ends, whole = [], []
        for column in y.T:
            values, counts = np.unique(column, return_counts=True)
            low = values[0] if _piles_up(counts) else -np.inf
            ends.append((low, values[-1] if _piles_up(counts[::-1]) else np.inf))
            # Whole numbers that seldom recur may be a coincidence of a regular design.
            recur = 1 < len(values) <= len(column) / 2
            whole.append(recur and (values == values.round()).all() and np.ptp(values) < 2**40)
        lows, highs = np.array(ends).T
        return cls(lows, highs, np.array(whole))

    def with_natural_zero(self, y: np.ndarray) -> "Support":
        """Bound at zero the counts that reach it, and the positive targets with a long tail."""
        low = self.low.copy()
        for j, column in enumerate(y.T):
            if low[j] == -np.inf and column.min() >= 0:
                counts = self.whole[j] and column.min() == 0
                low[j] = 0.0 if counts or _has_long_tail(column) else -np.inf
        return Support(low, self.high, self.whole)

    def __getitem__(self, targets: Any) -> "Support":
        return Support(self.low[targets], self.high[targets], self.whole[targets])

    @property
    def bounded(self) -> np.ndarray:
        """Which targets have a bound."""
        return np.isfinite(self.low) | np.isfinite(self.high)

    def snap(self, x: Any) -> np.ndarray:
        """Return the target that a real number becomes."""
        return np.where(self.whole, np.ceil(x - 0.5) + 0.0, x).clip(self.low, self.high)

    def upto(self, y: Any) -> np.ndarray:
        """Return the greatest real number that becomes a target of at most ``y``."""
        inside = np.where(self.whole, np.floor(y) + 0.5, y)
        return np.where(y < self.low, -np.inf, np.where(y >= self.high, np.inf, inside))

    def cell(self, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of the real numbers that become what ``y`` does; equal for a point."""
        y, half = self.snap(y), 0.5 * self.whole
        return np.where(y <= self.low, -np.inf, y - half), np.where(
            y >= self.high, np.inf, y + half
        )


def _piles_up(counts: np.ndarray) -> bool:
    """Tell whether rows stop at the first of the values that have these ``counts``.

    Were the counts to run on as they do, many rows would lie beyond it. Copies of rows raise
    all the counts, so the next value's is taken to be at least the typical one.
    """
    if len(counts) < 2 or counts[0] < max(_PILE_ROWS, _PILE_SHARE * counts.sum()):
        return False
    return bool(counts[0] ** 2 / max(counts[1], np.median(counts)) >= _PILE_ROWS)


def _has_long_tail(column: np.ndarray) -> bool:
    """Tell whether values are skewed to the right, and not by a few outliers alone."""
    low, median, high = np.quantile(column, [0.05, 0.5, 0.95])
    return bool(high - median > 1.5 * (median - low) and skew((column - median) / column.max()) > 1)
