"""Settle how a column of text writes its numbers or dates, and read it so ever after."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sklaplace._data.frames import Column
from sklaplace._data.notices import warn_once
from sklaplace._data.rows import callers_rows, name_rows
from sklaplace._saving.tags import saved
from sklaplace.preprocessing._cells import Cell, Cells, side_of_limit
from sklaplace.preprocessing._date_text import unit_in_seconds
from sklaplace.preprocessing._doubts import doubt_about_times
from sklaplace.preprocessing._number_text import is_currency
from sklaplace.preprocessing._values import (
    CATEGORY,
    CLOCK,
    DATE,
    DURATION,
    INSTANT,
    NUMBER,
    Key,
    changed_kind,
    describe,
)

#: The usual convention and the other one, as ``read_as`` names them.
NUMBER_STYLES, DATE_STYLES = ("decimal point", "decimal comma"), ("month first", "day first")
#: With this share of its filled rows readable, and this many values, a column's rest are strays.
_MOSTLY, _SEVERAL = 0.9, 10
_MOST_STRAYS = 1000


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
        if self.style is None and (best := _best_way(both, cells)) is not None:
            spelling = self.with_way(best)
        elif self.style is None and (differ := _differ(both)).any():
            if self.kind != NUMBER:
                raise ValueError(_ambiguity(cells, differ, self.kind))
            gaps = abs(np.log(abs(both[:, differ]) / size)).mean(axis=1)
            spelling = self.with_way(int(gaps[1] < gaps[0]))
            _warn(_ambiguity(cells, differ, self.kind, spelling.style))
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
            return cell.usual * unit_in_seconds(cell.unit), cell.other * unit_in_seconds(cell.unit)
        return (cell.usual, cell.other) if self._takes(cell) else (np.nan, np.nan)

    def _takes(self, cell: Cell) -> bool:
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

        It is if most of its rows are unread, or the other convention reads more of them. One cell
        tells that only if it is the whole column, and is a number or a time.
        """
        first, n_unread = int(unread.argmax()), cells.rows[unread].sum()
        n_filled, whole = cells.rows[cells.filled].sum(), n_unread == len(cells.codes)
        if n_unread == 1:
            changed = whole and cells.parsed[first].kind != CATEGORY
        else:
            swapped = cells.rows[read_otherwise].sum() > n_filled - n_unread + 1
            changed = whole or swapped or (n_unread >= _SEVERAL and 2 * n_unread > n_filled)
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
        f"Column {name!r} holds {kind}, so {_some(keys)} in {name_rows(callers_rows(rows))}, "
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


class Reading:
    """A training column of text as quantities, before it is settled that it holds those.

    ``asked`` is "number", "date", a style, or ``None`` to let the values decide.

    Attributes
    ----------
    values
        Each key's quantity, or NaN.
    likely
        Whether, by the text alone, they are quantities: nearly all can be read, and are no codes.
    """

    def __init__(self, cells: Cells, asked: str | None) -> None:
        self.cells, self._asked, spelling = cells, asked, _likeliest(cells, asked)
        self._both = both = spelling.both_ways(cells)
        best = _best_way(both, cells) if spelling.style is None else None
        spelling = spelling if best is None else spelling.with_way(best)
        self._guessed = spelling.style is None and bool((differ := _differ(both)).any())
        if self._guessed:
            spelling = spelling.with_way(_guess(spelling, both, differ, cells))
        self.values = both[spelling.way]
        self._read = read = ~np.isnan(self.values)
        strays = tuple(cells.keys[i] for i in np.flatnonzero(~read & cells.filled))
        self.spelling = replace(spelling, strays=strays)
        self._share = cells.rows[read].sum() / max(cells.rows[cells.filled].sum(), 1)
        self._partly = read.sum() > _SEVERAL and self._share > 0.25
        mostly = self._partly and self._share >= _MOSTLY and len(strays) <= _MOST_STRAYS
        if asked is not None and strays and not mostly:
            raise ValueError(
                f"Column {cells.name!r} cannot be read as {asked!r}: it holds {_some(strays)}."
            )
        self._coded = asked is None and cells.seem_codes()
        self.likely = bool(read.any() and (mostly or not strays) and not self._coded)

    @classmethod
    def of(cls, column: Column, asked: str | None) -> "Reading | None":
        """Return ``None`` for words, which is quick."""
        cells = Cells(column, date_format(asked))
        return None if asked is None and cells.seem_words() else cls(cells, asked)

    @property
    def has_limits(self) -> bool:
        """Whether some of the numbers are written as limits."""
        keys = (self.cells.keys[i] for i in np.flatnonzero(self._read))
        return self.spelling.kind in (NUMBER, DURATION) and any(map(side_of_limit, keys))

    def is_ambiguous(self, *, lists: bool) -> bool:
        """Tell whether the other reading is possible too. ``lists`` allows "1,2" as a label."""
        if self._asked is not None:
            return False
        if self.likely:
            return self.cells.could_be_labels(self._read, lists=lists)
        identifiers = self._coded and self.cells.rows.max() == 1
        return bool(self._partly and len(self.spelling.strays) <= _MOST_STRAYS and not identifiers)

    def settle(self, as_quantities: bool) -> None:
        """Warn of what is lost, or was guessed, in the reading that is taken."""
        cells, kind, strays = self.cells, self.spelling.kind, self.spelling.strays
        if not as_quantities:
            if self._partly and not (self.likely or self._coded):
                _warn(
                    f"Column {cells.name!r} looks like {kind}, but has other text, units or "
                    f"spellings too, such as {_some(strays)}. It is read as categories, and the "
                    "sizes are lost. Write it in one way, or give it a categorical dtype."
                )
            return
        if strays:
            _warn(
                f"Column {cells.name!r} is read as {kind}, and so {_some(strays)} as gaps: "
                f"{1 - self._share:.1%} of its filled rows. Mend those cells, or give the column a "
                "categorical dtype."
            )
        if self._guessed:
            _warn(_ambiguity(cells, _differ(self._both), kind, self.spelling.style))
        if self._asked is None and (doubt := doubt_about_times(cells, kind, self.values)):
            _warn(f"Column {cells.name!r} is ambiguous: {doubt}")


def decimal_marks(column: Column) -> dict[str, str]:
    """Return the conventions that read most of a column of numbers, each with a telling value.

    There are two if the column is ambiguous, and none if no value depends on the convention.
    """
    cells = Cells(column)
    if cells.seem_words() or (spelling := _likeliest(cells, None)).kind != NUMBER:
        return {}
    both = spelling.both_ways(cells)
    best = _best_way(both, cells)
    if cells.rows[~np.isnan(both[best or 0])].sum() < _MOSTLY * cells.rows[cells.filled].sum():
        return {}
    if best is not None:
        telling = np.isnan(both[1 - best]) & ~np.isnan(both[best])
        return {NUMBER_STYLES[best]: str(cells.keys[telling.argmax()])}
    differ = _differ(both)
    return dict.fromkeys(NUMBER_STYLES, str(cells.keys[differ.argmax()])) if differ.any() else {}


def _likeliest(cells: Cells, asked: str | None) -> Spelling:
    """Return the kind and the unit that most rows have."""
    kinds = [kind for kind, _ in cells.tally("kind").most_common() if kind != CATEGORY]
    if asked in ("number", *NUMBER_STYLES):
        kinds = [NUMBER]
    elif asked is not None:
        kinds = [kind for kind in kinds if kind in (DATE, INSTANT)]
    kind, counts = (*kinds, DATE)[0], cells.tally("unit")
    units = [unit for unit, _ in counts.most_common() if unit] if kind == NUMBER else []
    timed = [unit for unit in units if unit_in_seconds(unit) > 0]
    if asked is None and timed and timed[0] == units[0] and len(timed) + (DURATION in kinds) > 1:
        return Spelling(DURATION, None, "")  # Several units of time convert into one another.
    unit = units[0] if units and (is_currency(units[0]) or counts[units[0]] >= counts[""]) else ""
    return Spelling(kind, None if asked in ("number", "date") else asked, unit)


def _best_way(both: np.ndarray, cells: Cells) -> int | None:
    """Return the convention that reads more rows, if either does."""
    usual, other = ~np.isnan(both) @ cells.rows
    return None if usual == other else int(other > usual)


def _differ(both: np.ndarray) -> np.ndarray:
    return abs(both[0] - both[1]) > 0


def _guess(spelling: Spelling, both: np.ndarray, differ: np.ndarray, cells: Cells) -> int:
    """Return the likelier convention, where both read every row."""
    example = str(cells.keys[differ.argmax()])
    if spelling.kind == NUMBER:  # "1.234" among plain whole numbers has a point for thousands.
        return int("." in example and not differ[~np.isnan(both[0])].all())
    # Monthly rows fall on one day of the month, and dates with points start with the day.
    dates = both[:, ~np.isnan(both).any(axis=0)].astype("datetime64[s]").astype("datetime64[D]")
    fixed = [len(np.unique(days)) == 1 for days in dates - dates.astype("datetime64[M]")]
    return int(fixed[1]) if fixed[0] != fixed[1] else int(example.count(".") > 1)


def _ambiguity(cells: Cells, differ: np.ndarray, kind: str, choice: str | None = None) -> str:
    (usual, other), name = _styles(kind), cells.name
    taken = f" It is read with the {choice}." if choice else ""
    return (
        f"Column {name!r} is ambiguous: {cells.keys[differ.argmax()]!r} may have the {usual} or "
        f"the {other}, and no other value tells.{taken} Convert the column, or say which it is, as "
        f"in TabularEncoder(read_as={{{name!r}: {other if choice == usual else usual!r}}})."
    ).replace("the decimal", "a decimal")


def _styles(kind: str) -> tuple[str, str]:
    return NUMBER_STYLES if kind == NUMBER else DATE_STYLES


def _some(keys: Sequence[Key]) -> str:
    return ", ".join(repr(describe(key)[:40]) for key in keys[:3]) + ", ..." * (len(keys) > 3)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
