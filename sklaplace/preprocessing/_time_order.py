"""Notice splits that run forward through a table whose dates do not."""

import warnings
from typing import Any

import numpy as np

from sklaplace._data.frames import Table
from sklaplace._data.holdout import Holdout
from sklaplace.preprocessing._layout import Layout
from sklaplace.preprocessing._values import DATE, INSTANT


def warn_if_unsorted(layout: Layout, X: Any, holdout: Holdout) -> None:
    """Warn if ``X`` has dates, and in no column of them are the last test rows the latest."""
    splits = holdout.splits()
    dated = [j for j, kind in enumerate(layout.kinds) if kind in (DATE, INSTANT)]
    if not dated or len(splits) < 2 or any(train[-1] > test[0] for train, test in splits):
        return
    columns = Table(X, "sklaplace").columns()
    for j in dated:
        dates = layout.read_quantities(j, columns[j])
        before, after = (dates[rows][~np.isnan(dates[rows])] for rows in splits[-1])
        if not (len(before) and len(after)) or np.median(after) >= np.quantile(before, 0.9):
            return
    warnings.warn(
        "cv holds out the last rows as if they were the latest, but the rows are not in the order "
        f"of column {columns[dated[0]].name!r}. If that is their time, sort them by it, oldest "
        "first; otherwise the uncertainty is not that for later dates.",
        stacklevel=2,
    )
