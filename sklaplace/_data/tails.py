"""Gaps in a tail, and how unlikely even a power law would be to leave them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

#: A gap is judged only if at least this many others follow it.
LEAST_TAIL = 15


class Gap(NamedTuple):
    """A gap between two neighbours among sorted distances, on a logarithmic scale.

    Attributes
    ----------
    middle, n_beyond
        A distance inside it, and the number of different distances beyond it.
    spacings
        The gaps that follow, each times its rank as if nothing lay beyond this one.
    """

    width: float
    middle: float
    n_beyond: int
    spacings: np.ndarray

    def is_rarer_than(self, chance: float, rank: int = 1) -> bool:
        """Test the gap, taken to be the ``rank``-th from the top, against those that follow it.

        In a power-law tail, i log(dᵢ / dᵢ₊₁) are independent exponentials of one mean (Rényi). The
        ratio of one to the sum of m others passes x with chance (1 + x)⁻ᵐ.
        """
        ratio = rank * self.width / max(self.spacings.sum(), 1e-9)
        return bool(len(self.spacings) * np.log1p(ratio) > -np.log(chance))


def wide_gaps(distances: np.ndarray, least_ratio: float, most: int, size: int) -> Iterator[Gap]:
    """Yield the gaps that have at ``most`` so many distances beyond them, the innermost first.

    Each has up to ``size`` spacings.
    """
    logs = np.log(np.sort(distances[distances > 0])[::-1])
    gaps = -np.diff(logs)
    most = max(min(most, len(gaps) - LEAST_TAIL), 0)
    for last in np.flatnonzero(gaps[:most] >= np.log(least_ratio))[::-1]:
        following = gaps[last + 1 :][:size]
        yield Gap(
            width=gaps[last],
            middle=np.exp(logs[last] - gaps[last] / 2),
            n_beyond=len(np.unique(logs[: last + 1])),
            spacings=following * np.arange(1, len(following) + 1),
        )
