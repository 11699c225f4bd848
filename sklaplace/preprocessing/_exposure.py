"""The column that says for how long, or over how much, each row's target accrued."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np

from sklaplace._data.frames import Column, Table
from sklaplace._data.rows import callers_rows, name_rows
from sklaplace._saving.tags import saved
from sklaplace.preprocessing._reading import Reading
from sklaplace.preprocessing._spelling import NUMBER_STYLES, Spelling
from sklaplace.preprocessing._values import CATEGORY, DURATION, EMPTY, NUMBER, read_quantities


@saved("encoder.exposure")
@dataclass(frozen=True)
class Exposure:
    """Reads the column at ``position``: numbers, or durations in seconds, or text for either.

    Attributes
    ----------
    spelling
        The kind of value that training had, and how any text was written.
    usual
        The mean of the training rows' positive exposures.
    """

    position: int
    spelling: Spelling
    usual: float = 1.0

    @classmethod
    def of(cls, setting: Any, table: Table, read_as: Any = None) -> Self:
        """Find the column that the parameter names, in the encoder's convention for it, if any."""
        if not isinstance(setting, str | Integral) or isinstance(setting, bool):
            raise ValueError(
                "exposure must be the name or the position of a column of X, or None; got "
                f"{type(setting).__name__}. Put the values into X as a column."
            )
        position, *others = table.positions(setting, "exposure")
        if others:
            raise ValueError(f"exposure is {setting!r}, but X has several columns of that name.")
        column, asked = table.columns()[position], None
        for key, reading in read_as.items() if isinstance(read_as, dict) else ():
            asked = reading if table.positions([key], "read_as") == [position] else asked
        if asked not in (None, "number", *NUMBER_STYLES):
            raise ValueError(
                f"Column {column.name!r} is the exposure, so read_as cannot make it {asked!r}."
            )
        spelling = Spelling(_quantities(column)[0])
        if spelling.kind == CATEGORY and (text := Reading.of(column, asked)):
            text.settle(as_quantities=not text.spelling.strays)
            spelling = text.spelling
        if spelling.kind not in (NUMBER, DURATION, EMPTY):
            raise ValueError(
                f"The exposure, column {column.name!r}, must hold numbers or durations, but it has "
                f"values such as {column.values[0]!r}."
            )
        return cls(position, spelling)

    def read(self, table: Table) -> np.ndarray:
        """Return each row's exposure, and refuse any that is missing or negative."""
        column = table.columns()[self.position]
        kind, values = _quantities(column)
        if kind == CATEGORY:
            values = self.spelling.read(column, self.usual)
        elif kind not in (self.spelling.kind, EMPTY):
            raise ValueError(
                f"The exposure, column {column.name!r}, held {self.spelling.kind} in fit, but now "
                f"holds {kind}. Write it as in fit."
            )
        for fault, rows in (
            ("missing or not a number", np.isnan(values)),
            ("negative or infinite", (values < 0) | np.isinf(values)),
        ):
            if rows.any():
                raise ValueError(
                    f"The exposure, column {column.name!r}, is {fault} in {_named(rows)}. Every "
                    "row needs an exposure of zero or more: mend those rows, or drop them."
                )
        return values

    def with_targets(
        self, table: Table, y: np.ndarray, weights: np.ndarray, name: str
    ) -> np.ndarray:
        """Do the same for rows with ``(n, k)`` targets, which need an exposure to accrue in."""
        exposure = self.read(table)
        if (rows := (exposure == 0) & y.any(axis=1) & (weights > 0)).any():
            raise ValueError(
                f"{name} is not zero in {_named(rows)}, where the exposure, column "
                f"{table.name(self.position)!r}, is zero. Nothing can happen in no exposure: mend "
                "those rows, or drop them."
            )
        return exposure

    def to_learn_from(
        self, table: Table, y: np.ndarray, weights: np.ndarray, name: str
    ) -> np.ndarray:
        """Return ``with_targets``, provided that some row has an exposure."""
        exposure = self.with_targets(table, y, weights, name)
        if not weights @ exposure:
            raise ValueError(
                f"The exposure, column {table.name(self.position)!r}, is zero for all of {name}, "
                "so there is no rate to learn."
            )
        return exposure


def _quantities(column: Column) -> tuple[str, np.ndarray]:
    """Return ``read_quantities``, leaving infinity to be refused along with its row."""
    if column.values.dtype.kind == "f":
        return NUMBER, column.values.astype(np.float64)
    return read_quantities(column)


def _named(rows: np.ndarray) -> str:
    return f"{name_rows(callers_rows(np.flatnonzero(rows)))}, counting from 0"
