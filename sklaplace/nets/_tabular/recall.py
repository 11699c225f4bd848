"""Where training rows recur, new rows will too, and their own targets say most about them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from sklaplace._data.duplicates import row_hashes
from sklaplace._data.encoding import COUNTS, WITHOUT_COUNTS
from sklaplace._saving.tags import saved

#: So many held-out rows must recur, and recalling must gain so many nats on them.
_LEAST_ROWS, _LEAST_GAIN = 20, 3.0
_MOST_BYTES = 2e6


def keys_of(inputs: np.ndarray) -> np.ndarray:
    """Return a hash of each encoded row, which another machine's rounding leaves the same."""
    with np.errstate(over="ignore"):
        return row_hashes(inputs[:, WITHOUT_COUNTS].astype(np.float32))


def recurring(keys: np.ndarray) -> bool:
    """Tell whether enough rows have a twin for recall to be learnt."""
    _, counts = np.unique(keys, return_counts=True)
    return bool(counts[counts > 1].sum() >= _LEAST_ROWS)


@saved("tabular.recall")
@dataclass(frozen=True)
class Recall:
    """A credibility estimate for the rows that training saw: (Σy + κ·model) / (n + κ).

    Attributes
    ----------
    keys, totals, counts
        The distinct rows' sorted hashes, their weighted sums of targets, and their weights.
    strength
        κ, the number of rows that the model's own mean is worth.
    """

    keys: np.ndarray
    totals: np.ndarray
    counts: np.ndarray
    strength: float

    @classmethod
    def of(
        cls,
        keys: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        rows: np.ndarray,
        held_out: np.ndarray,
        loss: Callable[[np.ndarray], float],
    ) -> "Recall | None":
        """Choose κ by predicting each of the held-out ``rows`` with the help of its twins."""
        distinct, row = np.unique(keys, return_inverse=True)
        weighted, totals = weights[:, None] * targets, np.zeros((len(distinct), targets.shape[1]))
        np.add.at(totals, row, weighted)
        counts = np.bincount(row, weights)
        others, mass = (totals[row] - weighted)[rows], (counts[row] - weights)[rows, None]

        def of_twins(log_strength: float) -> float:
            strength = np.exp(log_strength)
            return loss((others + strength * held_out) / (mass + strength))

        best = minimize_scalar(of_twins, bounds=(-3, 5), options={"xatol": 0.05})
        if loss(held_out) - best.fun < _LEAST_GAIN:
            return None
        most = int(_MOST_BYTES / (16 + 8 * targets.shape[1]))
        kept = np.sort(np.argsort(-counts, kind="stable")[:most])
        return cls(distinct[kept], totals[kept], counts[kept], float(np.exp(best.x)))

    def find(self, inputs: np.ndarray) -> np.ndarray:
        """Return each encoded row's position among the keys, or −1."""
        keys = keys_of(inputs)
        at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where((self.keys[at] == keys) & ~inputs[:, COUNTS].any(axis=1), at, -1)

    def __call__(self, inputs: np.ndarray, means: np.ndarray) -> np.ndarray:
        at = self.find(inputs)
        mass = self.counts[at, None] + self.strength
        return np.where(at[:, None] < 0, means, (self.totals[at] + self.strength * means) / mass)
