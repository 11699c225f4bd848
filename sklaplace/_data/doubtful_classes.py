"""Warn of classes that are not what they seem: one label spelt twice, or rows that were made up."""

from collections import defaultdict
from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors

from sklaplace._data.frames import Table, column_labels
from sklaplace._data.notices import warn_once
from sklaplace._data.tables import take_rows

#: The classes, the rows of each, and the columns that are searched.
_MOST_CLASSES, _MOST_ROWS, _MOST_COLUMNS = 20, 4000, 20
#: The rows of a class that are tried, and the neighbours that each is tried with.
_N_TRIED, _N_NEIGHBOURS = 100, 20


def warn_of_doubtful_classes(X: Any, y: np.ndarray) -> None:
    """Look at the labels and, if they are a table in memory, at the rows."""
    classes, codes = np.unique(y, return_inverse=True)
    spellings: dict[Any, list[Any]] = defaultdict(list)
    for label in classes.tolist():
        spellings[" ".join(label.casefold().split()) if isinstance(label, str) else label] += [
            label
        ]
    for alike in spellings.values():
        # A letter or two may differ in case by design, as in alphabets and genotypes.
        if len(alike) > len(set(map(str.strip, map(str, alike)))) or (
            len(alike) > 1 and (len(alike[0]) > 2 or len(spellings) == 2)
        ):
            warn_once(
                f"The labels {' and '.join(map(repr, alike))} differ only in spaces or case, but "
                "are separate classes. If they are one, write them alike."
            )
    is_table = column_labels(X) is not None or (isinstance(X, np.ndarray) and X.ndim == 2)
    if not (is_table and 1 < len(classes) <= _MOST_CLASSES and len(X) == len(y) and X.shape[1]):
        return
    shares = [_share_between_others(X, np.flatnonzero(codes == c)) for c in range(len(classes))]
    # Rows on a grid or along a curve lie between others too, but then so do a large class's.
    sizes = np.bincount(codes)
    usual = np.nanmin([1, *np.compress(sizes >= 0.8 * sizes.max(), shares)])
    if np.nanmax([0, *shares]) > 0.15 + 5 * usual:
        warn_once(
            f"Many rows of class {classes.tolist()[np.nanargmax(shares)]!r} lie exactly between "
            "two others, as those that SMOTE makes do. Held-out rows then leak, and real rows of "
            "that class get probabilities that are far too low. Fit on the real rows, with "
            "class_weight='balanced' or a tuned threshold."
        )


def _share_between_others(X: Any, rows: np.ndarray) -> float:
    """Return the share of the rows that lie on the line between two neighbours; NaN if unknown."""
    if len(rows) <= _N_NEIGHBOURS:
        return np.nan
    rows = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]
    head = Table(take_rows(X, rows[:_N_TRIED]), "fit").columns()
    # Whole numbers are left out, since interpolated ones are rounded.
    with np.errstate(invalid="ignore"):
        graded = [
            j for j, c in enumerate(head) if c.values.dtype.kind == "f" and (c.values % 1 > 0).any()
        ]
    if len(graded) < 2:
        return 0.0
    columns = Table(take_rows(X, rows), "fit").columns()
    points = np.column_stack([columns[j].values for j in graded[:_MOST_COLUMNS]]).astype(float)
    points = points[(abs(points) < 1e100).all(axis=1)]
    as_bytes = np.ascontiguousarray(points).view(f"V{points.itemsize * points.shape[1]}")
    points = points[np.sort(np.unique(as_bytes, return_index=True)[1])]
    if len(points) <= _N_NEIGHBOURS:
        return np.nan
    points -= np.median(points[:_N_TRIED], axis=0)
    tried = points[:: len(points) // _N_TRIED + 1]
    search = NearestNeighbors(n_neighbors=_N_NEIGHBOURS + 1, algorithm="brute").fit(points)
    steps = points[search.kneighbors(tried, return_distance=False)[:, 1:]] - tried[:, None]
    steps /= np.quantile(abs(tried), 0.9, axis=0).clip(1e-100)  # A wild cell sets no scale.
    lengths = np.linalg.norm(steps, axis=2, keepdims=True).clip(1e-100)
    directions = steps / lengths * (np.count_nonzero(steps, axis=2) > 1)[..., None]
    opposite = directions @ directions.mT < 1e-9 - 1
    return float(opposite.any(axis=(1, 2)).mean())
