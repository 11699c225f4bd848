"""The values that a regression target can take: its bounds, and whether they are whole numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import skew

from sklaplace._saving.tags import saved

#: A pile counts as at least this many rows, and this share of them.
_PILE_ROWS, _PILE_SHARE = 10, 0.01
#: A pile of this share is a bound even if a few rows, at most the second share, lie beyond it.
_GREAT_PILE, _STRAYS = 0.1, 0.005
#: In a stream, that share is of about this many of the latest rows.
_RECENT_ROWS = 1000
#: Whole numbers that start at 0 or 1, and go no further than this, may be a rating scale.
_TOP_RATING = 10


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
    def of_atoms(cls, y: np.ndarray, weights: np.ndarray | None = None) -> "Support":
        """Find the values at which the targets, ``(n, k)``, stop; and whether they are whole."""
        ends, wholes = [], []
        for column in y.T:
            values, inverse, rows = np.unique(column, return_inverse=True, return_counts=True)
            counts = np.where(rows > 2, np.bincount(inverse, weights), rows)
            # Whole numbers that seldom recur may be a coincidence of a regular design.
            recur = 1 < len(values) <= len(column) / 2
            whole = recur and (values == values.round()).all() and np.ptp(values) < 2**40
            counted = whole and values[0] in (0, 1)
            low = _pile(values, counts, natural=counted)
            high = -_pile(
                -values[::-1], counts[::-1], natural=counted and values[-1] <= _TOP_RATING
            )
            ends.append((low, high) if low < high else (-np.inf, np.inf))
            wholes.append(whole)
        lows, highs = np.array(ends).T
        return cls(lows, highs, np.array(wholes))

    def with_natural_zero(self, y: np.ndarray) -> "Support":
        """Bound at zero the counts that reach it, and the targets of one sign with a long tail."""
        low, high = self.low.copy(), self.high.copy()
        for j, column in enumerate(y.T):
            if low[j] == -np.inf and column.min() >= 0:
                counts = self.whole[j] and column.min() == 0
                low[j] = 0.0 if counts or _has_long_tail(column) else -np.inf
            elif high[j] == np.inf and column.max() <= 0 and _has_long_tail(-column):
                high[j] = 0.0
        return Support(low, high, self.whole)

    def loosened(self, y: np.ndarray) -> "Support":
        """Give up whatever more targets, ``(n, k)``, contradict."""
        return Support(
            np.where((y < self.low).mean(0) > _STRAYS, -np.inf, self.low),
            np.where((y > self.high).mean(0) > _STRAYS, np.inf, self.high),
            self.whole & (y == y.round()).all(0),
        )

    def straying(
        self, y: np.ndarray, weights: np.ndarray, earlier: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count a stream's recent targets beyond each end, ``(2, k)``, given the ``earlier`` count.

        Also return ``y``, clipped to the ends that too few have passed for them to be given up.
        """
        n_rows, beyond = weights.sum(), np.array([y < self.low, y > self.high])
        strays = earlier * np.exp(-n_rows / _RECENT_ROWS) + weights @ beyond
        holds = strays <= _STRAYS * max(n_rows, _RECENT_ROWS)
        return strays, y.clip(*np.where(holds, [self.low, self.high], [[-np.inf], [np.inf]]))

    def __getitem__(self, targets: Any) -> "Support":
        return Support(self.low[targets], self.high[targets], self.whole[targets])

    def continuous(self) -> "Support":
        """Return the bounds alone."""
        return Support(self.low, self.high, np.zeros_like(self.whole))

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


def _pile(values: np.ndarray, counts: np.ndarray, *, natural: bool) -> float:
    """Return the least of sorted values if rows pile up there, and else minus infinity.

    A pile stands out from the next value, and from the typical one, which copies of rows raise.
    At a ``natural`` end it is enough that many rows would lie beyond, were the counts to run on.
    """
    total = counts.sum()
    for i, count in enumerate(counts[:-1]):
        if i and counts[:i].sum() > max(_STRAYS * total, 1):
            break
        if count >= max(_PILE_ROWS, (_GREAT_PILE if i else _PILE_SHARE) * total):
            usual = max(counts[i + 1], np.median(counts))
            stands_out = count >= max(2 * usual, usual + 4 * np.sqrt(usual))
            if stands_out or (natural and not i and count**2 / usual >= _PILE_ROWS):
                return float(values[i])
    return -np.inf


def _has_long_tail(column: np.ndarray) -> bool:
    """Tell whether values are skewed to the right, and not by a few outliers alone."""
    low, median, high = np.quantile(column, [0.05, 0.5, 0.95])
    return bool(high - median > 1.5 * (median - low) and skew((column - median) / column.max()) > 1)
