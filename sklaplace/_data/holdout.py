"""What ``cv`` and ``groups`` come to for each row, in a form that survives taking some rows."""

import heapq
import warnings
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata
from scipy.stats import t as student

from sklaplace._saving.tags import saved

Folds = list[tuple[np.ndarray, np.ndarray]]

_MOST_BLOCKS = 10
#: The share of the rows that a model which trains only once should leave out.
_LEFT_OUT = 0.2


@saved("holdout")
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
    shuffled
        Whether the splits take single rows at random, so that a test set's have nothing in common.
    """

    trains: np.ndarray
    tester: np.ndarray
    groups: np.ndarray | None = None
    shuffled: bool = False

    @classmethod
    def of(
        cls, splits: Folds, n_rows: int, groups: np.ndarray | None = None, *, shuffled: bool = False
    ) -> "Holdout":
        """Take training and test positions. A row that several splits test goes to the last."""
        trains, tester = np.zeros((len(splits), n_rows), bool), np.full(n_rows, -1)
        for number, (train, test) in enumerate(splits):
            trains[number, train], tester[test] = True, number
            if groups is not None and np.isin(groups[test], groups[train]).any():
                groups = None
        return cls(trains, tester, groups, shuffled and groups is None)

    @classmethod
    def unsplit(cls, n_rows: int, groups: np.ndarray | None = None) -> "Holdout":
        """Describe rows that depend on each other, within ``groups`` or else within runs."""
        return cls(np.zeros((0, n_rows), bool), _runs(n_rows, _MOST_BLOCKS), groups)

    @property
    def is_guess(self) -> bool:
        """Whether neither splits nor groups say which rows belong together."""
        return not len(self.trains) and self.groups is None

    def take(self, positions: np.ndarray) -> "Holdout":
        """Return the same for some of the rows."""
        groups = None if self.groups is None else self.groups[positions]
        return Holdout(self.trains[:, positions], self.tester[positions], groups, self.shuffled)

    def splits(self) -> Folds:
        """Return the training and test positions of the splits that have rows on both sides."""
        pairs = [(own, self.tester == number) for number, own in enumerate(self.trains)]
        return [(np.flatnonzero(a), np.flatnonzero(b)) for a, b in pairs if a.any() and b.any()]

    def single_split(self, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the split for a model that trains once, and warn if it cannot learn some label.

        That is the last. But folds have no order, so those are joined until they hold about a
        fifth of the rows, and one that would take the last rows of a label is passed over.
        """
        splits, wanted = self.splits(), _LEFT_OUT * len(self.tester)
        labels = np.zeros(len(self.tester)) if labels is None else labels
        chosen = None
        for split in reversed(splits) if are_folds(splits) else ():
            train, test = split if chosen is None else merge([chosen, split])
            nearer = chosen is None or abs(len(test) - wanted) < abs(len(chosen[1]) - wanted)
            if nearer and np.isin(labels[test], labels[train]).all():
                chosen = train, np.sort(test)
        train, test = chosen or splits[-1]
        if unseen := np.setdiff1d(labels, labels[train]).tolist():
            warnings.warn(
                f"Your net trains once, on rows that cv or groups chose, and class {unseen[0]!r} "
                "is not among them, so it is not learnt. Hold out fewer rows, or use a built-in "
                "net, which trains on all of them.",
                stacklevel=2,
            )
        return train, test

    def blocks(self, most: int) -> np.ndarray:
        """Number each row's fold, for a fit within the fit, whose folds must take in every row.

        A fold is whole groups, or else whole test sets. Rows that are all in one test set are cut
        into runs, as neighbours in a table are the likeliest to depend on each other.
        """
        for labels in (self.groups, self.tester):
            if labels is not None and np.ptp(labels):
                return deal(labels, most, np.random.default_rng(0))
        return _runs(len(self.tester), most)

    def confirms(self, gains: np.ndarray) -> bool:
        """Tell whether the rows' gains are clearly positive in sum, at the 5% level."""
        units = self.units()
        error, freedom = _variance_of_sum(gains, units) ** 0.5, units.max()
        return bool(freedom and gains.sum() > student.ppf(0.95, freedom) * error)

    def effective_count(self, errors: np.ndarray) -> float:
        """Return how many independent errors would tell as much about their size as these do.

        It is the number of rows over a design effect, the larger of two: that of the sizes' ranks,
        and that which errors of one sign imply. The second is steadier where units are few. Errors
        that correlate by ρ have squares that correlate by ρ².
        """
        ranks, n_rows, units = rankdata(abs(errors)), len(errors), self.units()
        of_sizes = _variance_of_sum(ranks, units) / (n_rows * ranks.var()) if ranks.var() else 1.0
        signed, sizes = np.copysign(ranks, errors), np.bincount(units)
        products = (np.bincount(units, signed) ** 2).sum() - ranks @ ranks
        n_pairs = max(sizes @ (sizes - 1), 1)
        correlation = products / n_pairs / np.mean(ranks**2)
        of_signs = 1 + correlation**2 * n_pairs / n_rows
        return max(n_rows / max(of_sizes, of_signs), len(sizes))

    def units(self) -> np.ndarray:
        """Number, from zero, the sets of rows that are taken to be independent of each other."""
        if self.shuffled:
            return np.arange(len(self.tester))
        units = self.blocks(_MOST_BLOCKS) if self.groups is None else self.groups
        return np.unique(units, return_inverse=True)[1]


def dependence(holdout: Holdout | None) -> Holdout | None:
    """Return the holdout if it says that rows depend on each other, which shuffled folds do not."""
    return None if holdout is None or holdout.shuffled else holdout


def _runs(n_rows: int, most: int) -> np.ndarray:
    """Cut the rows into at ``most`` so many runs of neighbours, and return each row's."""
    return np.arange(n_rows) * min(most, n_rows) // n_rows


def _variance_of_sum(values: np.ndarray, units: np.ndarray) -> float:
    """Estimate it from the units' own sums."""
    sizes = np.bincount(units)
    deviations = np.bincount(units, values) - sizes * values.mean()
    return float(deviations @ deviations) * len(sizes) / max(len(sizes) - 1, 1)


def deal(labels: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's fold: each label's rows, the most first, go to the fold with the fewest."""
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    shuffled, fold = rng.permutation(len(sizes)), np.empty(len(sizes), int)
    queue = [(0, number) for number in range(most)]
    for code in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        size, fold[code] = queue[0]
        heapq.heapreplace(queue, (size + sizes[code], fold[code]))
    return fold[codes]


def are_folds(splits: Folds) -> bool:
    """Tell whether each of their rows trains in all the splits but one."""
    counts = np.bincount(np.concatenate([train for train, _ in splits]))
    rows = np.concatenate([part for split in splits for part in split])
    return rows.max() < len(counts) and bool((counts[rows] == len(splits) - 1).all())


def merge(splits: Folds) -> tuple[np.ndarray, np.ndarray]:
    """Return the split that tests what any of these tests, and trains on what all train on."""
    trains, tests = (np.concatenate(parts) for parts in zip(*splits, strict=True))
    return np.flatnonzero(np.bincount(trains) == len(splits)), tests


def complements(fold: np.ndarray) -> Folds:
    """Return the splits that each test one fold, and train on the others."""
    return [(np.flatnonzero(fold != f), np.flatnonzero(fold == f)) for f in np.unique(fold)]
