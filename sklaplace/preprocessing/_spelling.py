"""How a column of text writes its numbers or dates, by which new rows are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sklaplace._data.frames import Column
from sklaplace._data.notices import warn_once
from sklaplace._data.rows import callers_rows, name_rows
from sklaplace._saving.tags import saved
from sklaplace.preprocessing._cells import Cell, Cells
from sklaplace.preprocessing._date_text import unit_in_seconds
from sklaplace.preprocessing._number_text import is_currency
from sklaplace.preprocessing._values import (
    CATEGORY,
    CLOCK,
    DURATION,
    NUMBER,
    Key,
    changed_kind,
    describe,
)

#: The usual convention and the other one, as ``read_as`` names them.
NUMBER_STYLES, DATE_STYLES = ("decimal point", "decimal comma"), ("month first", "day first")
#: So many cells, or different values, speak for a column.
SEVERAL = 10


@saved("encoder.spelling")
@dataclass(frozen=True)
class Spelling:
    """How a column's text stands for values of one ``kind``.

    Attributes
    ----------
    style
        A convention, or a format for ``strptime``. ``None`` if no training value depended on it.
    unit
        What stood beside the numbers. ``None`` if training had true numbers.
    strays
        The training values that could not be read, and are taken for gaps.
    """

    kind: str
    style: str | None = None
    unit: str | None = None
    strays: tuple[Key, ...] = ()

    def __str__(self) -> str:
        details = [self.style, self.unit and f"in {self.unit}"]
        return ", ".join([f"{self.kind} from text", *filter(None, details)])

    def read(self, column: Column, size: float) -> np.ndarray:
        """Return new rows' values, with NaN in the gaps. ``size`` is that of a training value."""
        cells = Cells(column, date_format(self.style))
        both, spelling = self.both_ways(cells), self
        if self.style is None and (best := best_way(both, cells)) is not None:
            spelling = self.with_way(best)
        elif self.style is None and (differ := differing(both)).any():
            if self.kind == NUMBER:
                gaps = abs(np.log(abs(both[:, differ]) / size)).mean(axis=1)
                spelling = self.with_way(int(gaps[1] < gaps[0]))
                warn_once(ambiguity(cells, differ, self.kind, spelling.style))
            elif 2 * cells.rows[differ].sum() > cells.rows[cells.filled].sum():
                raise ValueError(ambiguity(cells, differ, self.kind))
            else:
                both[:, differ] = np.nan
        known = set(self.strays)
        strays = np.array([key in known for key in cells.keys], bool)
        values = np.where(strays, np.nan, both[spelling.way])
        if (unread := np.isnan(values) & cells.filled & ~strays).any():
            self._report(cells, unread, ~np.isnan(both[1 - spelling.way]))
        percent = self.unit is None and "%" in cells.tally("unit")
        if percent and (size < 1 or np.nanmedian(abs(values)) > 10 * size):
            raise percent_error(column.name)
        return cells.by_row(values)

    @property
    def way(self) -> int:
        """0 for the usual convention, and 1 for the other."""
        return int(self.style in (NUMBER_STYLES[1], DATE_STYLES[1]))

    def with_way(self, way: int) -> "Spelling":
        """Settle on a convention."""
        return replace(self, style=_styles(self.kind)[way])

    def both_ways(self, cells: Cells) -> np.ndarray:
        """Return the keys' values under each convention, ``(2, keys)``, or else NaN."""
        return np.reshape(list(map(self._values, cells.parsed)), (-1, 2)).T

    def _values(self, cell: Cell) -> tuple[float, float]:
        if self.kind == DURATION and cell.kind == NUMBER:  # Such as "45m" among "2h 50m".
            unit = unit_in_seconds(self.unit if cell.unit == "m" and self.unit else cell.unit)
            return cell.usual * unit, cell.other * unit
        return (cell.usual, cell.other) if self._takes(cell) else (np.nan, np.nan)

    def _takes(self, cell: Cell) -> bool:
        if cell.kind == self.kind == DURATION:
            return True
        if {cell.kind, self.kind} == {CLOCK, DURATION}:  # As text, they are written alike.
            return cell.unit is not None or self.unit is not None
        if cell.kind != self.kind or cell.unit is None or cell.unit == self.unit:
            return cell.kind == self.kind
        if self.unit is None:
            return cell.unit in ("", "%") or is_currency(cell.unit)
        # Money is often typed without its sign, and zero without its unit.
        if not cell.unit:
            return is_currency(self.unit) or cell.usual == 0
        return not self.unit and is_currency(cell.unit)

    def _report(self, cells: Cells, unread: np.ndarray, read_otherwise: np.ndarray) -> None:
        """Warn that some keys are gaps. But refuse a column that is written in another way.

        It is if the other convention reads more of it, or many of its cells cannot be read. A few
        tell that only if they are all that it has, and are in another unit or of another type.
        """
        first, n_unread = int(unread.argmax()), cells.rows[unread].sum()
        n_filled, cell = cells.rows[cells.filled].sum(), cells.parsed[first]
        foreign = cell.unit is None and cell.kind != CATEGORY
        foreign |= cell.kind == self.kind == NUMBER or bool(read_otherwise[first])
        changed = (
            (foreign and n_unread == n_filled and n_unread >= min(2, len(cells.codes)))
            or (n_unread == len(cells.codes) > 2)
            or (n_unread >= SEVERAL and 2 * n_unread > n_filled)
            or cells.rows[read_otherwise].sum() > n_filled - n_unread + 1
        )
        if changed:
            held = self.kind if self.unit is None else str(self)
            raise ValueError(
                f"{changed_kind(cells.name, held, cells.keys[first])}, that cannot be read so. "
                "Write the column as in fit."
            )
        rows = np.flatnonzero(np.append(unread, False)[cells.codes])
        warn_of_gaps(cells.name, self.kind, [cells.keys[i] for i in np.flatnonzero(unread)], rows)


def warn_of_gaps(name: Any, kind: str, keys: list[Key], rows: np.ndarray) -> None:
    """Warn that some cells of new rows cannot be read."""
    warn_once(
        f"Column {name!r} holds {kind}, so {some_keys(keys)} in {name_rows(callers_rows(rows))}, "
        "counting from 0, cannot be read. Such a cell is taken for a gap."
    )


def date_format(style: str | None) -> str | None:
    """Return the style if it is a format for ``strptime``."""
    return style if style and "%" in style else None


def percent_error(name: Any) -> ValueError:
    """Return the error for percentages on one side of ``fit``, and fractions on the other."""
    return ValueError(
        f"Column {name!r} is written with '%' in only one of fit and this call, and the plain "
        "numbers seem to be fractions, whereas '12%' is read as 12. Write both in the same way."
    )


def best_way(both: np.ndarray, cells: Cells) -> int | None:
    """Return the convention that reads more rows, if either does."""
    usual, other = ~np.isnan(both) @ cells.rows
    return None if usual == other else int(other > usual)


def differing(both: np.ndarray) -> np.ndarray:
    return abs(both[0] - both[1]) > 0


def ambiguity(cells: Cells, differ: np.ndarray, kind: str, choice: str | None = None) -> str:
    (usual, other), name = _styles(kind), cells.name
    taken = f" It is read with the {choice}." if choice else ""
    return (
        f"Column {name!r} is ambiguous: {cells.keys[differ.argmax()]!r} may have the {usual} or "
        f"the {other}, and no other value tells.{taken} Convert the column, or say which it is, as "
        f"in TabularEncoder(read_as={{{name!r}: {other if choice == usual else usual!r}}})."
    ).replace("the decimal", "a decimal")


def _styles(kind: str) -> tuple[str, str]:
    return NUMBER_STYLES if kind == NUMBER else DATE_STYLES


def some_keys(keys: Sequence[Key]) -> str:
    return ", ".join(repr(describe(key)[:40]) for key in keys[:3]) + ", ..." * (len(keys) > 3)
