"""What ``cv`` and ``groups`` come to for each row, in a form that survives taking some rows."""

import heapq
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata
from scipy.stats import t as student

Folds = list[tuple[np.ndarray, np.ndarray]]

_MOST_BLOCKS = 10


@dataclass(frozen=True)
class Holdout:
    """The splits that govern everything that one ``fit`` holds out.

    Attributes
    ----------
    trains
        ``(n_splits, n)``: whether each split trains on each row.
    tester
        The one split that tests each row, or −1.
    groups
        Each row's group as a number, if there are groups and no split parts one.
    """

    trains: np.ndarray
    tester: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, splits: Folds, n_rows: int, groups: np.ndarray | None = None) -> "Holdout":
        """Take training and test positions. A row that several splits test goes to the last."""
        trains, tester = np.zeros((len(splits), n_rows), bool), np.full(n_rows, -1)
        for number, (train, test) in enumerate(splits):
            trains[number, train], tester[test] = True, number
            if groups is not None and np.isin(groups[test], groups[train]).any():
                groups = None
        return cls(trains, tester, groups)

    def take(self, positions: np.ndarray) -> "Holdout":
        """Return the same for some of the rows."""
        groups = None if self.groups is None else self.groups[positions]
        return Holdout(self.trains[:, positions], self.tester[positions], groups)

    def splits(self) -> Folds:
        """Return the training and test positions of the splits that have rows on both sides."""
        pairs = [(own, self.tester == number) for number, own in enumerate(self.trains)]
        return [(np.flatnonzero(a), np.flatnonzero(b)) for a, b in pairs if a.any() and b.any()]

    def blocks(self, most: int) -> np.ndarray:
        """Number each row's fold, for a fit within the fit, whose folds must take in every row.

        A fold is whole groups, or else whole test sets. Rows that are all in one test set are cut
        into runs, as neighbours in a table are the likeliest to depend on each other.
        """
        for labels in (self.groups, self.tester):
            if labels is not None and np.ptp(labels):
                return deal(labels, most, np.random.default_rng(0))
        n_rows = len(self.tester)
        return np.arange(n_rows) * min(most, n_rows) // n_rows

    def confirms(self, gains: np.ndarray) -> bool:
        """Tell whether the rows' gains are clearly positive in sum, at the 5% level."""
        variance, n_units = self._variance_of_sum(gains)
        return n_units > 1 and bool(gains.sum() > student.ppf(0.95, n_units - 1) * variance**0.5)

    def effective_count(self, errors: np.ndarray) -> float:
        """Return how many independent errors would tell as much about their size as these do.

        It is the number of rows over the design effect of the sizes' ranks.
        """
        ranks, n_rows = rankdata(abs(errors)), len(errors)
        variance, n_units = self._variance_of_sum(ranks)
        design_effect = variance / (n_rows * ranks.var()) if ranks.var() else 1.0
        return max(n_rows / max(design_effect, 1), n_units)

    def _variance_of_sum(self, values: np.ndarray) -> tuple[float, int]:
        """Estimate it from the groups' own sums, or the blocks', and say how many those are."""
        units = self.blocks(_MOST_BLOCKS) if self.groups is None else self.groups
        _, codes, sizes = np.unique(units, return_inverse=True, return_counts=True)
        deviations, count = np.bincount(codes, values) - sizes * values.mean(), len(sizes)
        return float(deviations @ deviations) * count / max(count - 1, 1), count


def deal(labels: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's fold: each label's rows, the most first, go to the fold with the fewest."""
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    shuffled, fold = rng.permutation(len(sizes)), np.empty(len(sizes), int)
    queue = [(0, number) for number in range(most)]
    for code in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        size, fold[code] = queue[0]
        heapq.heapreplace(queue, (size + sizes[code], fold[code]))
    return fold[codes]


def complements(fold: np.ndarray) -> Folds:
    """Return the splits that each test one fold, and train on the others."""
    return [(np.flatnonzero(fold != f), np.flatnonzero(fold == f)) for f in np.unique(fold)]
