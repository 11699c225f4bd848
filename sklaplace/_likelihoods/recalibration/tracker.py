"""Follow the coefficients of a regression that may change at any time, in a fixed space.

A tracker keeps the sums of weighted least squares several times over, each forgetting at its own
pace. Its estimate starts from zero, and goes from the longest memory to the shortest. Each moves it
only if its rows disagree by more than chance. So a small change is found from many rows, a large
one from the latest few, and no change leaves the estimate at zero.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sklaplace._saving.tags import saved

#: For each memory, the number of later rows after which a row's weight has fallen to 1/e.
_MEMORIES = 40.0 * 4.0 ** np.arange(6)
#: The χ² that chance is taken to explain.
_CHANCE = 5.0
#: Over about this many first rows, the estimate goes from zero to its full size.
_FEW_ROWS = 20.0
#: No row asks for a longer step than this: a great surprise counts as information.
_LONGEST_STEP = 10.0
_TINY = 1e-300


class Scores(NamedTuple):
    """What rows say of ``offset + slope * x``. Arrays broadcast to ``(rows, series, groups)``.

    A series is a regression of its own, with one slope, and with an offset for each group.

    Attributes
    ----------
    at
        The value at which the rest was computed.
    score, information, variance
        An estimating function; how fast its mean falls as the value rises; and its variance.
    """

    at: Any
    score: np.ndarray
    information: Any
    variance: Any
    x: Any = 0.0

    def tempered(self) -> "Scores":
        """Bound each row's Newton step, for a likelihood that is flat far from its peak."""
        least = abs(self.score) / _LONGEST_STEP
        return self._replace(information=np.maximum(self.information, least))


class Estimate(NamedTuple):
    """The ``offset`` and its ``variance``, ``(series, groups)``, and each series' ``slope``.

    ``doubt`` is that variance over a single row's: one over the number of rows that it rests on.
    """

    offset: np.ndarray
    slope: np.ndarray
    variance: np.ndarray
    doubt: np.ndarray


@saved("recalibration.tracker")
@dataclass(frozen=True)
class Tracker:
    """It never changes.

    Attributes
    ----------
    sums
        ``(memories, 4, 3, series, groups)``: the information, the information times the value that
        the row asks for, the variance and the squared score; each times 1, x and x².
    counts
        ``(memories, 2)``: the sums of the rows' discounts, and of their squares.
    """

    sums: np.ndarray
    counts: np.ndarray

    @classmethod
    def empty(cls, n_series: int, n_groups: int = 1) -> "Tracker":
        """Return one that has seen no rows."""
        size = len(_MEMORIES)
        return cls(np.zeros((size, 4, 3, n_series, n_groups)), np.zeros((size, 2)))

    def joined(self, rows: Scores, weights: np.ndarray) -> "Tracker":
        """Add rows of the same age, each of which counts ``weights`` times."""
        asked = rows.information * rows.at + rows.score
        terms = np.broadcast_arrays(rows.information, asked, rows.variance, rows.score**2)
        new = np.array([[np.tensordot(weights, t * rows.x**j, 1) for j in range(3)] for t in terms])
        age = weights.sum() / _MEMORIES[:, None]
        kept, entering = np.exp(-age), -np.expm1(-age) / age
        powers, column = np.array([1, 1, 2, 2]), (..., None, None, None)
        return Tracker(
            (kept**powers)[column] * self.sums + (entering**powers)[column] * new,
            kept ** powers[1:3] * self.counts + entering ** powers[1:3] * weights.sum(),
        )

    def estimate(self, caution: Any = 1) -> Estimate:
        """Return the coefficients as they now seem to be. No slope is below −1.

        A series' slope needs ``caution`` times the usual χ².
        """
        offset, variance, doubt = np.zeros((3, *self.sums.shape[-2:]))
        slope = np.zeros((len(offset), 1))
        for (h, asked, *both), (count, squares) in zip(
            self.sums[::-1], self.counts[::-1], strict=True
        ):
            total, spreads = h[0] + _TINY, np.array(both).swapaxes(0, 1)
            score, centre = asked[:2] - offset * h[:2] - slope * h[1:], h[1] / total

            # The slope goes first, with x centred, so that a change of level is not taken for it.
            tilt, information = _pooled(score[1] - centre * score[0]), _pooled(h[2] - centre * h[1])
            spread = _pooled(spreads[2] - 2 * centre * spreads[1] + centre**2 * spreads[0]).max(0)
            # A row's scores for its groups cancel, which at most doubles the variance of this sum.
            share = _beyond_chance(tilt, spread * caution * min(offset.shape[1], 2))
            varies = information > 1e-9 * _pooled(h[2])
            step = np.maximum(share * tilt / np.where(varies, information, np.inf), -1 - slope)

            spread = spreads[0].max(0)
            share = _beyond_chance(score[0], spread)
            offset, slope = offset + share * score[0] / total - step * centre, slope + step
            variance += share * (spread / total / total - variance)
            doubt += share * (squares / (count**2 + _TINY) - doubt)
        trust = -np.expm1(-self.counts[-1, 0] / _FEW_ROWS)
        return Estimate(trust * offset, trust * slope[:, 0], trust**2 * variance, trust**2 * doubt)


def _pooled(values: np.ndarray) -> np.ndarray:
    return values.sum(-1, keepdims=True)


def _beyond_chance(score: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the share of a step to take: none if chance explains it, and soon nearly all."""
    explained = _CHANCE * variance.clip(_TINY)
    return 1 - (explained / np.maximum(score**2, explained)) ** 2
