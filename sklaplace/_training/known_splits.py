"""What ``cv`` or ``groups`` taught a built-in net, kept for when it is frozen and wrapped again."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from sklaplace._data.encoding import WITHOUT_COUNTS
from sklaplace._data.fit_data import FitData
from sklaplace._data.holdout import Holdout
from sklaplace._saving.tags import saved
from sklaplace._training.held_out import OutOfFold


@saved("known_splits")
@dataclass(frozen=True)
class KnownSplits:
    """The splits of the rows that a net trained on, and enough to know those rows again.

    Attributes
    ----------
    positions, checksums
        Each of those rows' place in what ``fit`` was given, and one number for its encoded cells.
    """

    holdout: Holdout
    positions: np.ndarray
    checksums: np.ndarray

    @classmethod
    def of(cls, holdout: Holdout, inputs: np.ndarray, source: np.ndarray) -> "KnownSplits":
        """Take encoded rows, of which several may be copies of one ``source``."""
        positions, first = np.unique(source, return_index=True)
        return cls(holdout.take(first), positions, _checksums(inputs)[first])

    def restored(self, data: FitData, folds: OutOfFold | None) -> tuple[FitData, OutOfFold | None]:
        """Give encoded ``data`` the splits and the net's ``folds``, if it has the same rows.

        Their order does not matter. For any other rows there are no folds.
        """
        kept = np.arange(len(data.y)) if data.kept is None else data.kept
        if isinstance(data.X, np.ndarray) and len(kept) == len(self.positions):
            checksums = _checksums(data.X)[kept]
            now, then = (np.argsort(it, kind="stable") for it in (checksums, self.checksums))
            if np.allclose(checksums[now], self.checksums[then], 1e-6, 1e-6):
                earlier, later = np.zeros(len(data.y), int), np.zeros(self.positions[-1] + 1, int)
                earlier[kept[now]], later[self.positions[then]] = then, now
                folds = folds and replace(folds, positions=later[folds.positions])
                return replace(data, holdout=self.holdout.take(earlier)), folds
        if data.X_val is None and not self.holdout.shuffled:
            warnings.warn(
                "The frozen net was fitted with cv or groups, but these are not the rows that it "
                "was fitted on, so later dates or new groups get too little uncertainty. Pass all "
                "of those rows in memory, or pass later rows or other groups as X_val and y_val.",
                stacklevel=2,
            )
        return data, None


def _checksums(inputs: np.ndarray) -> np.ndarray:
    cells = inputs[:, WITHOUT_COUNTS]
    return np.einsum("nd,d->n", cells, np.cos(1 + np.arange(cells.shape[1])))
