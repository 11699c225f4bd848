"""Outliers made from a table's own rows. Each function can be a scorer's generator."""

from typing import Any

import numpy as np

from sklaplace._checks import check_count_or, check_positive, make_rng

from ._named import as_table


def far_away(
    X: Any,
    *,
    scale: float = 2000.0,
    columns: Any = None,
    n_samples: int | None = None,
    random_state: Any = 0,
) -> Any:
    """Gaussian points around the mean of ``X``, ``scale`` times as spread out as it is.

    Each numeric column gets its mean plus ``scale`` × its standard deviation × N(0, 1). Missing
    values are left out of those statistics, and a constant column's deviation counts as 1. Other
    columns are copied from rows of ``X``.

    Parameters
    ----------
    X : array-like or data frame of shape (n, ...), or dict of these
        Ordinary rows. In a dict of inputs, integers and masks (inputs of only zeros and ones) do
        not count as numeric, since a module may look them up. Integers that ``columns`` names do
        change, to other integers.
    scale : float, default=2000
        The spread, in standard deviations. The default is the RGPR paper's.
    columns : list of names or positions, default=None
        The columns to change. By default, every numeric one. For a dict, names of inputs, or
        ``(name, column)`` pairs.
    n_samples : int, default=None
        How many rows to make. By default, as many as ``X`` has.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the draws.

    Returns
    -------
    outliers : ndarray, data frame or dict
        Of the same kind as ``X``, with the same columns. Changed columns are floating-point.

    Examples
    --------
    >>> bool(abs(far_away([[0.0], [1.0]], n_samples=100)).mean() > 500)
    True
    """
    check_positive("scale", scale)
    table, rng = as_table(X), make_rng(random_state)
    positions, values = table.numbers(columns)
    known = np.isfinite(values)
    low, high = _range(values)
    # The range identifies constant columns: rounding can make their deviation slightly positive.
    spread = np.where(high > low, values.std(axis=0, where=known), 1.0)
    rows = draw_rows(table.n_rows, n_samples, rng)
    noise = rng.standard_normal((len(rows), len(positions)))
    return table.rewrite(rows, positions, values.mean(axis=0, where=known) + scale * spread * noise)


def uniform_noise(
    X: Any,
    *,
    bounds: tuple[float, float] | None = None,
    columns: Any = None,
    n_samples: int | None = None,
    random_state: Any = 0,
) -> Any:
    """Points drawn uniformly from the box that holds ``X``.

    Numeric columns are drawn independently. Other columns are copied from rows of ``X``.

    Parameters
    ----------
    X, columns, n_samples, random_state
        As for :func:`far_away`.
    bounds : (low, high), default=None
        One range for all columns, such as ``(0, 255)`` for pixels. By default, each column's
        own least and greatest finite values.

    Returns
    -------
    outliers : ndarray, data frame or dict
        Of the same kind as ``X``, with the same columns. Changed columns are floating-point.

    Examples
    --------
    >>> noise = uniform_noise([[0, 10], [1, 20]], n_samples=1000)
    >>> noise.min(axis=0).round(), noise.max(axis=0).round()
    (array([ 0., 10.]), array([ 1., 20.]))
    """
    if bounds is not None and not (np.shape(bounds) == (2,) and 0 < bounds[1] - bounds[0] < np.inf):
        raise ValueError(f"bounds must be finite (low, high), with low < high; got {bounds!r}.")
    table, rng = as_table(X), make_rng(random_state)
    positions, values = table.numbers(columns)
    low, high = _range(values) if bounds is None else bounds
    if np.all(low == high):
        raise ValueError(
            "Every chosen column of X is constant, so noise in its range would equal X. "
            "Pass bounds=(low, high), or more rows."
        )
    rows = draw_rows(table.n_rows, n_samples, rng)
    return table.rewrite(rows, positions, rng.uniform(low, high, (len(rows), len(positions))))


def scaled_columns(
    X: Any,
    *,
    factor: float = 100.0,
    columns: Any = None,
    n_samples: int | None = None,
    random_state: Any = 0,
) -> Any:
    """Rows of ``X`` with one numeric cell multiplied by ``factor``, as by a wrong unit.

    The cell is chosen afresh for each row, and is never zero or missing, which scaling would
    not change. Rows that have no other numeric cell are left out.

    Parameters
    ----------
    X, random_state
        As for :func:`far_away`.
    factor : float, default=100
        The multiplier: positive, and not 1.
    columns : list of names or positions, default=None
        The columns to choose among. By default, every numeric one.
    n_samples : int, default=None
        How many rows to make. By default, one from each usable row, in order.

    Returns
    -------
    outliers : ndarray, data frame or dict
        Of the same kind as ``X``, with the same columns. Chosen columns are floating-point.

    Examples
    --------
    >>> scaled_columns([[1, 2], [3, 4]], columns=[1])
    array([[  1., 200.],
           [  3., 400.]])
    """
    check_positive("factor", factor)
    if factor == 1:
        raise ValueError("factor=1 would change nothing. Try 100 or 0.01.")
    table, rng = as_table(X), make_rng(random_state)
    positions, values = table.numbers(columns)
    scalable = np.isfinite(values) & (values != 0)
    usable = np.flatnonzero(scalable.any(axis=1))
    if not usable.size:
        raise ValueError("The chosen columns of X hold only zeros and gaps: nothing to scale.")
    rows = usable[draw_rows(len(usable), n_samples, rng)]
    values = values[rows]
    chosen = np.where(scalable[rows], rng.random(values.shape), -1).argmax(axis=1)
    values[np.arange(len(rows)), chosen] *= factor
    return table.rewrite(rows, positions, values)


def permuted_columns(
    X: Any, *, columns: Any = None, n_samples: int | None = None, random_state: Any = 0
) -> Any:
    """Rows of ``X`` with each column shuffled on its own: usual values in new combinations.

    Columns of any type are shuffled, missing values included. The less the columns of ``X``
    depend on each other, the less unusual the result is.

    Parameters
    ----------
    X, n_samples, random_state
        As for :func:`far_away`. ``X`` needs at least two rows and two columns.
    columns : list of names or positions, default=None
        The columns to shuffle; the others stay together. By default, all but a dict's masks.

    Returns
    -------
    outliers : ndarray, data frame or dict
        Of the same kind as ``X``, with the same columns and dtypes.

    Examples
    --------
    >>> shuffled = permuted_columns([[1, 10], [2, 20], [3, 30]])
    >>> sorted(shuffled[:, 1].tolist())
    [10, 20, 30]
    """
    table, rng = as_table(X), make_rng(random_state)
    if min(table.n_rows, table.n_columns) < 2:
        raise ValueError(
            f"Shuffling {table.n_rows} row(s) of {table.n_columns} column(s) gives the same rows "
            "back. It takes two of each; try far_away or scaled_columns."
        )
    rows = draw_rows(table.n_rows, n_samples, rng)
    sources = np.repeat(rows[:, None], table.n_columns, axis=1)
    for j in table.positions(columns):
        sources[:, j] = draw_rows(table.n_rows, len(rows), rng)
    return table.gather(sources)


def draw_rows(n_rows: int, n_samples: Any, rng: np.random.Generator) -> np.ndarray:
    """Choose the row that each outlier starts from. By default, every row in order."""
    size = check_count_or("n_samples", n_samples, None)
    return np.arange(n_rows) if size is None else np.resize(rng.permutation(n_rows), size)


def _range(values: np.ndarray) -> tuple[Any, Any]:
    """Return each column's least and greatest finite values."""
    finite = np.where(np.isfinite(values), values, np.nan)
    return np.nanmin(finite, axis=0), np.nanmax(finite, axis=0)
