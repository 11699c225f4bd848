"""The rows that ``predict_total`` adds up, and which of them make each total."""

import warnings
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from sklaplace._data.containers import require_rows
from sklaplace._data.cv import check_groups, group_codes
from sklaplace._data.frames import Table
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.records import Records
from sklaplace._data.tables import count_rows, is_named


@dataclass(frozen=True)
class Segments:
    """Rows ``X``, in segments with sorted ``labels``.

    Attributes
    ----------
    codes
        Each row's segment, as a position in ``labels``.
    groups
        Numbers, from zero, the sets of rows that are in one segment and in one group.
    """

    X: Any
    labels: np.ndarray
    codes: np.ndarray
    groups: np.ndarray

    @classmethod
    def checked(cls, estimator: Any, X: Any, by: Any, groups: Any) -> "Segments":
        """Check what a fitted estimator's ``predict_total`` was given."""
        check_is_fitted(estimator)
        require_rows(X, n_features=getattr(estimator, "n_features_in_", None))
        X, by, groups = map(computed, paired(X, by, groups))
        if not count_rows(X):
            raise ValueError("Found X with 0 sample(s); at least one row is required.")
        labels, codes = segments_by(X, by)
        shared = estimator._models()[0].shared_error
        largest = shared and shared.effect and shared.effect.largest_group
        if groups is None:
            if largest and (size := np.bincount(codes).max()) > 2 * largest:
                warnings.warn(
                    f"The model was fitted with groups of at most {largest:,} rows, and a total of "
                    f"{size:,} rows is taken to be that of one new group. If they are several, its "
                    "interval is too wide: pass each row's group as groups.",
                    stacklevel=3,
                )
            return cls(X, labels, codes, codes)
        if shared and not largest:
            raise ValueError(
                "groups says which rows share a group's effect, but the model has measured none. "
                "Pass groups to fit as well, with no cv that parts them. For a total of each "
                "segment, use by."
            )
        pairs = group_codes(_labels(X, groups, "groups")) * len(labels) + codes
        return cls(X, labels, codes, np.unique(pairs, return_inverse=True)[1])

    def table(self, columns: list[np.ndarray]) -> Bunch:
        """Return the result, from each output's totals, lower ends and upper ends."""
        total, low, high = columns[0] if len(columns) == 1 else np.stack(columns, axis=-1)
        return Bunch(group=self.labels, total=total, low=low, high=high)


def segments_by(X: Any, by: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted labels of the segments, and each row's place among them.

    ``by`` is a column's name or position, one label a row, or ``None`` for one segment of "all".
    """
    if by is None:
        return np.array(["all"]), np.zeros(count_rows(X), int)
    return _sorted(_labels(X, by, "by"))


def _labels(X: Any, given: Any, name: str) -> np.ndarray:
    """Return one label a row: those that are given, or the column of ``X`` that is named."""
    if isinstance(given, str | Integral):
        if is_named(X):
            if given not in X:
                raise ValueError(f"{name} holds {given!r}, but X has {list(X)}.")
            given = X[given]
        elif hasattr(X, "tocsr"):
            raise ValueError(f"X is sparse, so pass {name} as an array with one label a row.")
        elif isinstance(X, Records) and given not in X.columns:  # Keys have no positions.
            raise ValueError(f"{name} holds {given!r}, but X has {X.columns}.")
        else:
            table = Table(X, "predict_total")
            given = table.columns()[table.positions(given, name)[0]].values
    labels = check_groups(given, count_rows(X), name)
    assert labels is not None
    return labels


def _sorted(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels in order, and each row's place among them."""
    codes = group_codes(labels)  # Sorting only the distinct ones is far quicker for text.
    try:
        distinct, places = np.unique(
            labels[np.unique(codes, return_index=True)[1]], return_inverse=True
        )
    except TypeError as error:
        raise ValueError(
            f"by has labels of types that cannot be sorted together ({error}). Make them all text."
        ) from error
    return distinct, places[codes]
