"""A raw table, read once by the encoder, so that every trial starts from the same values."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import ShuffleSplit

from sklaplace._checks import on_host
from sklaplace._data.frames import Column, Table
from sklaplace._data.holdout import Folds
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.rows import working_on
from sklaplace._data.tables import take_rows
from sklaplace._data.wild_targets import tame_weights
from sklaplace._extras import import_extra
from sklaplace.datasets import load_uci
from sklaplace.preprocessing import _values
from sklaplace.preprocessing._encoder import TabularEncoder, fit_for_model
from sklaplace.preprocessing._layout import Layout
from sklaplace.preprocessing._reading import Reading

FEWEST_ROWS = 20
#: What ``read_as`` may say that still matters once numbers and dates are no longer text.
_LASTING = ("number", "category", "text", "drop")


@dataclass(frozen=True)
class Dataset:
    """The rows that have a target.

    Attributes
    ----------
    X
        A pandas frame, whose numbers and dates are no longer text.
    rows
        What messages call each row: its place in the user's table or file.
    graded
        The positions of the columns of numbers that have more than two values.
    published
        Whether it is one of the UCI sets.
    """

    name: str
    target: str
    X: Any
    y: np.ndarray
    rows: np.ndarray
    splits: Folds
    graded: list[int]
    read_as: dict[int, str]
    readings: dict[Any, str]
    published: bool = False


def load_named(name: str, n_trials: int, *, progress: bool) -> Dataset:
    """Return a UCI set as it is published, with its standard splits."""
    pandas = import_extra("pandas", "experiments", "The experiments")
    name = {"housing": "boston"}.get(name, name)
    uci = load_uci(name, progress=progress)
    X = pandas.DataFrame(uci.data).add_prefix("x")
    return Dataset(
        *(name, "y", X, uci.target, np.arange(len(X))),
        splits=uci.splits[:n_trials],
        graded=_graded(X),
        read_as={},
        readings=dict.fromkeys(X, _values.NUMBER),
        published=True,
    )


def read_dataset(
    X: Any,
    y: Any,
    read_as: Mapping[Any, str] | None,
    n_trials: int,
    seed: int,
    name: str = "X",
    numbers: np.ndarray | None = None,
) -> Dataset:
    """Read a user's table, and split it at random, with a tenth of the rows to test.

    ``numbers`` are what messages call the rows; by default, their positions.
    """
    pandas = import_extra("pandas", "experiments", "The experiments")
    X, y = paired(X, y)
    table, target = Table(computed(X), "regression_outliers"), target_column(y)
    if len(target.values) != table.n_rows:
        raise ValueError(f"X has {table.n_rows} rows, but y has {len(target.values)}.")
    read_as = dict(read_as or {})
    is_own = target.name not in (table.labels or ())
    y = read_target(target, read_as.pop(target.name, "number") if is_own else "number")
    numbers = np.arange(len(y)) if numbers is None else numbers
    with working_on(numbers):
        kept = _usable_rows(table, y, target.name)
    if len(kept) < len(y):
        table, y = Table(take_rows(table.data, kept), "regression_outliers"), y[kept]

    rows = numbers[kept]
    with working_on(rows):
        encoder = fit_for_model(TabularEncoder(read_as=read_as), table.data, y, None)
    columns = table.columns()
    frame = pandas.DataFrame({j: _parsed(encoder._layout, j, c) for j, c in enumerate(columns)})
    frame = frame.astype({j: "category" for j, c in enumerate(columns) if c.categorical})
    frame.columns = [str(column.name) for column in columns]

    splits = list(ShuffleSplit(n_trials, test_size=0.1, random_state=seed).split(y))
    if any(np.ptp(y[train]) == 0 for train, _ in splits):
        raise ValueError(f"The target, {target.name!r}, hardly ever varies. Choose another.")
    if copies := [label for label, c in frame.items() if np.array_equal(c.to_numpy(), y)]:
        raise ValueError(f"The column {copies[0]!r} is the target itself. Drop it from the inputs.")
    encoded = encoder._encode(table.data, training=True)[0]
    if not all(np.ptp(encoded[train], axis=0).any() for train, _ in splits):
        raise ValueError(
            f"The columns {list(frame)} hardly ever vary, or only label the rows, so they predict "
            "nothing."
        )
    asked = {j: how for key, how in read_as.items() for j in table.positions([key])}
    return Dataset(
        *(name, str(target.name), frame, y, rows, splits),
        graded=[j for j in _graded(frame) if encoder._layout.kinds[j] == _values.NUMBER],
        read_as={j: how for j, how in asked.items() if how in _LASTING},
        readings=encoder.readings_,
    )


def _usable_rows(table: Table, y: np.ndarray, name: Any) -> np.ndarray:
    """Return the rows whose target is neither missing nor wild. One such would set the unit."""
    known = ~np.isnan(y)
    if known.sum() < FEWEST_ROWS:
        raise ValueError(
            f"It takes at least {FEWEST_ROWS} rows with a target to train and test; {name!r} has "
            f"{known.sum()}."
        )
    if not known.all():
        warnings.warn(f"Left out {(~known).sum()} row(s) with no {name!r}.", stacklevel=4)
    return np.flatnonzero(tame_weights(table.data, y[:, None], known.astype(float)))


def target_column(y: Any) -> Column:
    """Return the one target, under its name if it has one."""
    y = on_host(computed(y))
    if hasattr(y, "to_frame"):
        named, y = y.name, y.to_frame()
    else:
        named = hasattr(y, "columns")
        y = y if named else np.ma.asarray(y).reshape(len(y), -1)
    column, *others = Table(y, "regression_outliers").columns()
    if others:
        raise ValueError(f"The experiment takes one target, but y has {len(others) + 1}.")
    return column if named else column._replace(name="y")


def read_target(column: Column, style: str = "number") -> np.ndarray:
    """Return a target's numbers, with NaN in the gaps, whether or not they are written as text."""
    kind, values = _values.read_quantities(column)
    if kind in (_values.NUMBER, _values.EMPTY):
        return values
    if (reading := Reading.of(column, style)) and reading.likely:
        reading.settle(as_quantities=True)
        return reading.cells.by_row(reading.values)
    return np.full(len(values), np.nan)


def _parsed(layout: Layout, j: int, column: Column) -> np.ndarray:
    """Return numbers and times as the encoder reads them, and other columns as they are."""
    kind = layout.kinds[j]
    if kind not in (_values.NUMBER, *_values.TIMES):
        return column.values
    values = layout.read_quantities(j, column)
    values = np.where(np.isin(values, layout.wild.get(j, [])), np.nan, values)
    if kind == _values.NUMBER:
        return values
    dated = kind in (_values.DATE, _values.INSTANT)
    return (1e6 * values).round().astype("datetime64[us]" if dated else "timedelta64[us]")


def _graded(frame: Any) -> list[int]:
    columns = (column for _, column in frame.items())
    return [j for j, c in enumerate(columns) if c.dtype.kind == "f" and c.nunique() > 2]
