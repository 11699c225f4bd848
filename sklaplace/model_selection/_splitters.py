"""Splitters whose test rows lie outside their training rows."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from scipy.stats import rankdata
from sklearn.cluster import KMeans
from sklearn.model_selection import BaseCrossValidator
from sklearn.preprocessing import scale
from sklearn.utils import check_consistent_length

from sklaplace._checks import check_count, check_fraction, check_option, resolve_seed
from sklaplace._data.containers import require_complete
from sklaplace._data.cv import check_groups, group_codes
from sklaplace._data.frames import Table
from sklaplace._data.holdout import Folds, complements
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.targets import guess_task
from sklaplace._data.time_units import in_ticks, time_unit
from sklaplace.preprocessing._encoder import encode_once

#: The most rows of one class that place the clusters' centres.
_MOST_CLUSTERED = 5000


class _Splitter(BaseCrossValidator):
    """Splits units: the rows or, given groups, each group's mean row."""

    __metadata_request__split: ClassVar = {"groups": True}

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the positions of each split's training and test rows.

        Parameters
        ----------
        X : table of shape (n, d)
            Raw rows: anything that ``TabularEncoder`` reads.
        y : array-like of shape (n,) or (n, k), default=None
            Labels or targets.
        groups : array-like of shape (n,), default=None
            With these, each group counts as its mean row, and is held out whole.
        """
        X, y, groups = map(computed, paired(X, y, groups))
        table = Table.flattened(X) if len(getattr(X, "shape", ())) > 2 else Table(X, str(self))
        check_consistent_length(range(table.n_rows), y)
        require_complete(y, "y")
        groups = check_groups(groups, table.n_rows)
        units = np.arange(table.n_rows) if groups is None else group_codes(groups)
        yield from self._splits(table, y, units)

    def _splits(self, table: Table, y: Any, units: np.ndarray) -> Folds:
        raise NotImplementedError


class TailSplit(_Splitter):
    """Hold out the rows with a column's highest values, and then those with its lowest.

    As a search's ``cv``, or an estimator's, it tunes for extrapolation along that column. Rows
    with equal values stay on one side, and those with a gap train.

    Parameters
    ----------
    columns : name, position, list of these, or None, default=None
        Columns of numbers or dates. ``None`` takes the two whose ranks go most closely with ``y``.
    side : {"both", "high", "low"}, default="both"
        Which tails of each column are held out, one in each split.
    test_size : float, default=0.15
        The share of the rows in a tail, as nearly as equal values allow.

    Examples
    --------
    >>> from sklaplace.model_selection import TailSplit
    >>> X = [[3], [1], [4], [9], [5]]
    >>> [test for _, test in TailSplit(0, test_size=0.4).split(X)]
    [array([3, 4]), array([0, 1])]
    """

    def __init__(self, columns: Any = None, *, side: str = "both", test_size: float = 0.15) -> None:
        self.columns = columns
        self.side = side
        self.test_size = test_size

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of splits. Without ``X``, a table is taken to have columns enough."""
        if X is not None:
            return len(list(self.split(X, y, groups)))
        n_columns = 2 if self.columns is None else np.size(self.columns)
        return n_columns * (2 if self.side == "both" else 1)

    def _splits(self, table: Table, y: Any, units: np.ndarray) -> Folds:
        check_option("side", self.side, ("both", "high", "low"))
        check_fraction("test_size", self.test_size)
        numbers = {j: _known_means(values, units)[units] for j, values in _numbers(table).items()}
        numbers = {j: v for j, v in numbers.items() if np.nanmax(v) - np.nanmin(v) > 1e-12}
        if self.columns is None:
            chosen = _most_telling({j: np.nan_to_num(v) for j, v in numbers.items()}, y)
        else:
            chosen = table.positions(self.columns)
        if unusable := [table.name(j) for j in chosen if j not in numbers]:
            raise ValueError(
                f"Column {unusable[0]!r} has no tails: it is not of numbers or dates, or it does "
                "not vary between the rows or groups. To hold out categories, use GroupKFold."
            )
        signs = {"both": (1, -1), "high": (1,), "low": (-1,)}[self.side]
        tails = [_top(sign * numbers[j], self.test_size) for j in chosen for sign in signs]
        return [(np.flatnonzero(~tail), np.flatnonzero(tail)) for tail in tails]


class ClusterSplit(_Splitter):
    """Cut the rows into k-means clusters, and hold out one cluster at a time.

    As a search's ``cv``, or an estimator's, it tunes for kinds of row that have not been met.
    With labels, each class is clustered by itself and gives one cluster to each fold, so a test
    row is a new style of a known class.

    Parameters
    ----------
    n_splits : int, default=5
        The number of folds, and of clusters in each class.
    stratify : bool or "auto", default="auto"
        Whether ``y`` has labels. ``"auto"`` takes text, booleans, categories, and whole numbers
        of at most 30 distinct values for labels. Groups of mixed labels are never stratified.
    random_state : int, RandomState or None, default=0
        Seeds k-means.

    Examples
    --------
    >>> from sklaplace.model_selection import ClusterSplit
    >>> X = [[0], [10], [1], [11], [12]]
    >>> [test for _, test in ClusterSplit(2).split(X)]
    [array([1, 3, 4]), array([0, 2])]
    """

    def __init__(
        self, n_splits: int = 5, *, stratify: bool | str = "auto", random_state: Any = 0
    ) -> None:
        self.n_splits = n_splits
        self.stratify = stratify
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return ``n_splits``."""
        return self.n_splits

    def _splits(self, table: Table, y: Any, units: np.ndarray) -> Folds:
        n_folds = check_count("n_splits", self.n_splits, least=2)
        seed = resolve_seed(self.random_state)[0]
        points, sizes = _unit_means(_points(table), units), np.bincount(units)
        classes = self._classes(y, units)
        fold, filled = np.empty(len(points), int), np.zeros(n_folds)
        for label in np.unique(classes):
            own = np.flatnonzero(classes == label)
            cluster = _clusters(points[own], n_folds, seed)
            rows = np.bincount(cluster, sizes[own], n_folds)
            # The larger a cluster, the emptier the fold that it goes to.
            fold_of = filled.argsort(kind="stable")[(-rows).argsort(kind="stable").argsort()]
            fold[own] = fold_of[cluster]
            filled[fold_of] += rows
        if not filled.all():
            raise ValueError(
                f"ClusterSplit needs {n_folds} different rows or groups, but X has "
                f"{np.count_nonzero(filled)}. Lower n_splits."
            )
        return complements(fold[units])

    def _classes(self, y: Any, units: np.ndarray) -> np.ndarray:
        """Return each unit's class as a number, all zero if there are none."""
        if not (isinstance(self.stratify, bool | np.bool_) or str(self.stratify) == "auto"):
            raise ValueError(f"stratify must be True, False or 'auto'; got {self.stratify!r}.")
        classes, flat = np.zeros(units.max() + 1, int), y is not None and np.size(y) == len(units)
        if not isinstance(self.stratify, str) and self.stratify and not flat:
            raise ValueError("stratify=True needs y, with one label for each row.")
        if not (flat and self.stratify) or (
            self.stratify == "auto" and guess_task(y) == "regression"
        ):
            return classes
        classes[units] = codes = group_codes(np.ravel(y))
        return classes if (classes[units] == codes).all() else 0 * classes


def _numbers(table: Table) -> dict[int, np.ndarray]:
    """Return the columns of numbers and dates by position, standardised, with NaN in the gaps."""
    encoded, layout = encode_once(table.data, parse_text=True)
    columns, numbers = table.columns(), zip(layout.quantities.tolist(), encoded.T, strict=False)
    return {
        j: np.where(np.isnan(layout.read_quantities(j, columns[j])), np.nan, values)
        for j, values in numbers
    }


def _known_means(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return each unit's mean without its gaps, or NaN if it has nothing else."""
    sums, counts = (np.bincount(units, v) for v in (np.nan_to_num(values), ~np.isnan(values)))
    return sums / np.where(counts, counts, np.nan)


def _points(table: Table) -> np.ndarray:
    """Encode the rows without their identifiers, and so that no wild cell outweighs a column."""
    encoded, layout = encode_once(table.data, parse_text=True, target_encoding=True)
    if (numeric := layout.numeric).any():
        ends = np.quantile(encoded[:, numeric], [0.005, 0.995], axis=0, method="nearest")
        inner = encoded[:, numeric].clip(*ends)
        inner -= inner.mean(axis=0)
        encoded[:, numeric] = inner / np.where(np.ptp(inner, axis=0), inner.std(axis=0), 1)
    return encoded


def _unit_means(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    sums = np.zeros((units.max() + 1, values.shape[1]))
    np.add.at(sums, units, values)
    return sums / np.bincount(units)[:, None]


def _most_telling(numbers: dict[int, np.ndarray], y: Any) -> list[int]:
    """Return the two columns of more than two values that explain most of a target or a class."""
    if y is None:
        raise ValueError("TailSplit chooses its columns by y. Pass y, or name the columns.")
    if not (graded := [j for j, values in numbers.items() if len(np.unique(values)) > 2]):
        raise ValueError("X has no column of numbers or dates with tails. Use ClusterSplit.")
    ranks = scale(rankdata([numbers[j] for j in graded], axis=1), axis=1)
    if guess_task(y) == "classification":  # The share of the variance that lies between classes.
        codes = group_codes(np.ravel(y))
        strength = np.bincount(codes) @ _unit_means(ranks.T, codes) ** 2
    else:
        values = np.asarray(in_ticks(y, time_unit(y), "y"), float)
        targets = scale(rankdata(values.reshape(ranks.shape[1], -1), axis=0))
        strength = abs(ranks @ targets).max(axis=1)
    return [graded[at] for at in np.argsort(-strength, kind="stable")[:2]]


def _top(values: np.ndarray, share: float) -> np.ndarray:
    """Mark the values above the cut that leaves most nearly this share, and no gap."""
    known = ~np.isnan(values)
    levels, counts = np.unique(values[known], return_counts=True)
    above = known.mean() - counts.cumsum()[:-1] / len(values)
    return values > levels[abs(above - share).argmin()]


def _clusters(points: np.ndarray, most: int, seed: int) -> np.ndarray:
    few = points[np.random.default_rng(seed).permutation(len(points))[:_MOST_CLUSTERED]]
    count = min(most, len(np.unique(few.round(6), axis=0)))
    return np.asarray(KMeans(count, n_init=3, random_state=seed).fit(few).predict(points))
