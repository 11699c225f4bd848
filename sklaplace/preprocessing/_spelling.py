"""Settle how a column of text writes its numbers or dates, and read it so ever after."""

import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sklaplace._data.frames import Column
from sklaplace._saving.tags import saved
from sklaplace.preprocessing._cells import Cell, Cells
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
        values = both[spelling.way]
        for i in np.flatnonzero(np.isnan(values) & cells.filled):
            if cells.keys[i] not in self.strays:
                raise ValueError(self._refusal(column.name, cells.keys[i]))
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
        values = [(c.usual, c.other) if self._takes(c) else (np.nan, np.nan) for c in cells.parsed]
        return np.reshape(values, (-1, 2)).T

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

    def _refusal(self, name: Any, key: Key) -> str:
        held = self.kind if self.unit is None else str(self)
        return (
            f"{changed_kind(name, held, key)}, that cannot be read so. Write it as in fit, or "
            "leave the cell empty."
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


def learn_spelling(column: Column, asked: str | None) -> tuple[Spelling, np.ndarray] | None:
    """Return a column's spelling and its values, or ``None`` if it holds categories.

    ``asked`` is "number", "date", a style, or ``None`` to let the values decide.
    """
    cells = Cells(column, date_format(asked))
    if asked is None and (cells.seem_words() or cells.seem_codes()):
        return None
    spelling = _likeliest(cells, asked)
    both = spelling.both_ways(cells)
    best = _best_way(both, cells) if spelling.style is None else None
    spelling = spelling if best is None else spelling.with_way(best)
    read = ~np.isnan(both[spelling.way])
    strays = [cells.keys[i] for i in np.flatnonzero(~read & cells.filled)]
    share = cells.rows[read].sum() / max(cells.rows[cells.filled].sum(), 1)

    mostly = share >= _MOSTLY and read.sum() > _SEVERAL and len(strays) <= _MOST_STRAYS
    if asked is not None and strays and not mostly:
        raise ValueError(
            f"Column {column.name!r} cannot be read as {asked!r}: it holds {_some(strays)}."
        )
    if not read.any() or (strays and not mostly):
        if read.sum() > _SEVERAL and share > 0.25:
            _warn(
                f"Column {column.name!r} looks like {spelling.kind}, but has other text, units or "
                f"spellings too, such as {_some(strays)}. It is read as categories, and the sizes "
                "are lost. Write it in one way, or give it a categorical dtype if it is one."
            )
        return None
    if asked is None and read.sum() <= _SEVERAL and re.fullmatch("[a-z]", spelling.unit or ""):
        return None  # Such as the classes 1a, 2a and 3a.
    if strays:
        _warn(
            f"Column {column.name!r} is read as {spelling.kind}, and so {_some(strays)} as gaps: "
            f"{1 - share:.1%} of its filled rows. Mend those cells, or give the column a "
            "categorical dtype."
        )
    if spelling.style is None and (differ := _differ(both)).any():
        spelling = spelling.with_way(_guess(spelling, both, differ, cells))
        _warn(_ambiguity(cells, differ, spelling.kind, spelling.style))
    if asked is None and (doubt := doubt_about_times(cells, spelling.kind, both[spelling.way])):
        _warn(f"Column {column.name!r} is ambiguous: {doubt}")
    return replace(spelling, strays=tuple(strays)), cells.by_row(both[spelling.way])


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


def _some(keys: list[Key]) -> str:
    return ", ".join(repr(describe(key)[:40]) for key in keys[:3]) + ", ..." * (len(keys) > 3)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
