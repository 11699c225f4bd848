"""From a user's ``cv`` and ``groups`` to a ``Holdout``."""

import warnings
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
from sklearn.model_selection import (
    KFold,
    LeaveOneOut,
    RepeatedKFold,
    RepeatedStratifiedKFold,
    ShuffleSplit,
    StratifiedKFold,
    StratifiedShuffleSplit,
    check_cv,
)

from sklaplace._checks import is_integer
from sklaplace._data.containers import require_complete
from sklaplace._data.holdout import Folds, Holdout, are_folds, complements, deal, merge
from sklaplace._data.partitions import computed
from sklaplace._data.tables import is_named

#: The folds that ``groups`` alone get, and the most splits that are trained on.
N_FOLDS, MOST_SPLITS = 8, 10
#: The most positions, over all of a splitter's splits, that are read.
_MOST_POSITIONS = 10**8
#: Splitters whose test sets, once merged, take rows from anywhere in the table.
_SCATTERING = (
    LeaveOneOut,
    RepeatedKFold,
    RepeatedStratifiedKFold,
    ShuffleSplit,
    StratifiedShuffleSplit,
)


def check_splitter(cv: Any) -> None:
    """Refuse a ``cv`` of the wrong type."""
    splits = hasattr(cv, "split") or isinstance(cv, Iterable)
    if not (
        cv is None or (is_integer(cv) and cv > 1) or (splits and not isinstance(cv, str | type))
    ):
        raise ValueError(
            "cv must be an integer of at least 2, a splitter such as TimeSeriesSplit(), a list of "
            f"splits or None; got {cv!r}."
        )


def shuffles_rows(cv: Any) -> bool:
    """Tell whether ``cv`` is known to draw rows at random, where it has no groups to keep whole.

    The splits themselves cannot show it, as clusters or shops may be as scattered over the table.
    For the same reason a subclass does not count.
    """
    if type(cv) in (KFold, StratifiedKFold):
        return bool(cv.shuffle)
    return is_integer(cv) or type(cv) in _SCATTERING


def check_groups(groups: Any, n_rows: int, name: str = "groups") -> np.ndarray | None:
    """Return one label a row."""
    if groups is None:
        return None
    labels = np.asarray(groups := computed(groups))
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        got = f"shape {labels.shape}" if labels.ndim else repr(groups)
        raise ValueError(
            f"{name} must have one label for each of the {n_rows} rows; got {got}. Pass a column "
            "itself, as in groups=table['patient'], and join several columns into one."
        )
    # NumPy would turn a NaN in a list of text into text.
    require_complete(np.array(groups, object) if isinstance(groups, list) else groups, name)
    return labels.ravel()


def group_codes(groups: np.ndarray) -> np.ndarray:
    """Number the groups as they first appear, so that their names and types do not matter."""
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in groups.tolist()])


def find_holdout(
    cv: Any, X: Any, y: Any, groups: np.ndarray | None, weights: np.ndarray, seed: int
) -> Holdout | None:
    """Split all the rows, of which those of weight zero take no part. ``None`` means at random."""
    check_splitter(cv)
    if cv is None and groups is None:
        return None
    n_rows, kept = len(weights), np.flatnonzero(weights)
    codes = None if groups is None else group_codes(groups)
    if not (cv is None or is_integer(cv)):
        splits = [(a[weights[a] > 0], b[weights[b] > 0]) for a, b in _ask(cv, X, y, groups, n_rows)]
        if not (splits := [split for split in splits if all(map(len, split))]):
            raise ValueError("cv gives no split with rows of positive weight on both sides.")
        return Holdout.of(_chosen(splits), n_rows, codes, shuffled=shuffles_rows(cv))
    labels = kept if codes is None else codes[kept]
    if not np.ptp(labels):
        if codes is not None:
            warnings.warn(
                "groups has only one group, so none can be held out, and the uncertainty is that "
                "for more rows of this group. For new groups, pass rows from several.",
                stacklevel=2,
            )
        return None
    fold = deal(labels, min(cv or N_FOLDS, MOST_SPLITS), np.random.default_rng(seed))
    splits = [(kept[a], kept[b]) for a, b in complements(fold)]
    return Holdout.of(splits, n_rows, codes, shuffled=shuffles_rows(cv))


def _ask(cv: Any, X: Any, y: Any, groups: np.ndarray | None, n_rows: int) -> Folds:
    """Return a splitter's splits, as checked positions."""
    X, every = np.empty((n_rows, 0)) if is_named(X) else X, np.arange(n_rows)
    y = y[:, 0] if isinstance(y, np.ndarray) and y.shape[1:] == (1,) else y
    most = max(_MOST_POSITIONS // n_rows, 100)
    try:
        found = islice(check_cv(cv).split(X, y, groups), most + 1)
        splits = [(every[_index(train)], every[_index(test)]) for train, test in found]
    except IndexError as error:
        raise ValueError(
            f"cv's splits do not fit these {n_rows} rows: {error}. A list of splits suits one "
            "table only, so inside a search or a cross-validation, pass a splitter."
        ) from error
    except (TypeError, ValueError) as error:
        remedy = (
            " Pass fit(X, y, groups=...); through a search or a pipeline, turn on metadata routing "
            "or pass step__groups."
        ) * (groups is None and "groups" in str(error))
        raise ValueError(f"cv cannot split the rows: {error}{remedy}") from error
    if len(splits) > most:
        raise ValueError(f"cv gives over {most:,} splits. Use a few folds, as in GroupKFold().")
    if any(np.isin(test, train).any() for train, test in splits):
        raise ValueError("cv tests on rows that it trains on. Its two parts must be disjoint.")
    return splits


def _index(part: Any) -> np.ndarray:
    return np.asarray(computed(part)) if len(part) else np.empty(0, int)


def _chosen(splits: Folds) -> Folds:
    """Keep the splits that say most about a model of all the rows, and at most ``MOST_SPLITS``.

    One that trains on half as many rows as another, like the first ones in time, says little.
    Too many are merged or, if their test rows overlap, thinned. Folds merge with distant ones, so
    that a row keeps its neighbours in training; splits in time can merge only with the next.
    """
    longest = max(len(train) for train, _ in splits)
    splits = [split for split in splits if 2 * len(split[0]) > longest]
    if len(splits) <= MOST_SPLITS:
        return splits
    runs = [[splits[i] for i in run] for run in np.array_split(range(len(splits)), MOST_SPLITS)]
    if np.bincount(np.concatenate([test for _, test in splits])).max() > 1:
        return [run[-1] for run in runs]
    if are_folds(splits):
        runs = [splits[first::MOST_SPLITS] for first in range(MOST_SPLITS)]
    return [merged if len((merged := merge(run))[0]) else run[-1] for run in runs]
