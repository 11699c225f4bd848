"""Find how a training column of text would spell numbers or dates, and how likely it is to."""

import warnings
from dataclasses import replace

import numpy as np

from sklaplace._data.frames import Column
from sklaplace.preprocessing._cells import Cells, side_of_limit
from sklaplace.preprocessing._date_text import counts_months, unit_in_seconds
from sklaplace.preprocessing._doubts import doubt_about_times
from sklaplace.preprocessing._number_text import is_currency
from sklaplace.preprocessing._spelling import (
    NUMBER_STYLES,
    SEVERAL,
    Spelling,
    ambiguity,
    best_way,
    date_format,
    differing,
    some_keys,
)
from sklaplace.preprocessing._values import (
    CATEGORY,
    DATE,
    DURATION,
    INSTANT,
    NUMBER,
)

#: With this share of its filled rows readable, and several values, a column's rest are strays.
_MOSTLY, _MOST_STRAYS = 0.9, 1000


class Reading:
    """A training column of text as quantities, before it is settled that it holds those.

    ``asked`` is "number", "date", a style, or ``None`` to let the values decide.

    Attributes
    ----------
    values
        Each key's quantity, or NaN.
    readable, likely
        Whether nearly all can be read; and whether they are no codes either, and so quantities by
        the text alone.
    """

    def __init__(self, cells: Cells, asked: str | None) -> None:
        self.cells, self._asked, spelling = cells, asked, _likeliest(cells, asked)
        self._both = both = spelling.both_ways(cells)
        best = best_way(both, cells) if spelling.style is None else None
        spelling = spelling if best is None else spelling.with_way(best)
        self._guessed = spelling.style is None and bool((differ := differing(both)).any())
        if self._guessed:
            spelling = spelling.with_way(_guess(spelling, both, differ, cells))
        self.values = both[spelling.way]
        self._read = read = ~np.isnan(self.values)
        strays = tuple(cells.keys[i] for i in np.flatnonzero(~read & cells.filled))
        self.spelling = replace(spelling, strays=strays)
        self._share = cells.rows[read].sum() / max(cells.rows[cells.filled].sum(), 1)
        self._partly = read.sum() > SEVERAL and self._share > 0.25
        mostly = self._partly and self._share >= _MOSTLY and len(strays) <= _MOST_STRAYS
        if asked is not None and strays and not mostly:
            raise ValueError(
                f"Column {cells.name!r} cannot be read as {asked!r}: it holds {some_keys(strays)}."
            )
        self._coded = asked is None and cells.seem_codes()
        self.readable = bool(read.any() and (mostly or not strays))
        self.likely = self.readable and not self._coded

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
            mixed = self.spelling.strays and (self.spelling.kind, self.spelling.unit) == (
                NUMBER,
                "",
            )
            return bool(mixed) or self.cells.could_be_labels(self._read, lists=lists)
        identifiers = self._coded and self.cells.rows.max() == 1
        return bool(self._partly and len(self.spelling.strays) <= _MOST_STRAYS and not identifiers)

    def settle(self, as_quantities: bool) -> None:
        """Warn of what is lost, or was guessed, in the reading that is taken."""
        cells, kind, strays = self.cells, self.spelling.kind, self.spelling.strays
        if not as_quantities:
            if self._partly and not (self.likely or self._coded):
                _warn(
                    f"Column {cells.name!r} looks like {kind}, but has other text, units or "
                    f"spellings too, such as {some_keys(strays)}. It is read as categories, and "
                    "the sizes are lost. Write it in one way, or give it a categorical dtype."
                )
            return
        if strays:
            _warn(
                f"Column {cells.name!r} is read as {kind}, and so {some_keys(strays)} as gaps: "
                f"{1 - self._share:.1%} of its filled rows. Mend those cells, or give the column a "
                "categorical dtype."
            )
        if self._guessed:
            _warn(ambiguity(cells, differing(self._both), kind, self.spelling.style))
        if self._asked is None and (doubt := doubt_about_times(cells, kind, self.values)):
            _warn(f"Column {cells.name!r} is ambiguous: {doubt}")


def ambiguous_columns(readings: dict[int, Reading]) -> list[int]:
    """Return those with two readings. "1,2" is no list where other columns have decimal commas."""
    lists = not any(
        it.likely and it.spelling.style == NUMBER_STYLES[1] and not it.is_ambiguous(lists=True)
        for it in readings.values()
    )
    return [j for j, it in readings.items() if it.is_ambiguous(lists=lists)]


def decimal_marks(column: Column) -> dict[str, str]:
    """Return the conventions that read most of a column of numbers, each with a telling value.

    There are two if the column is ambiguous, and none if no value depends on the convention.
    """
    cells = Cells(column)
    if cells.seem_words() or (spelling := _likeliest(cells, None)).kind != NUMBER:
        return {}
    both = spelling.both_ways(cells)
    best = best_way(both, cells)
    if cells.rows[~np.isnan(both[best or 0])].sum() < _MOSTLY * cells.rows[cells.filled].sum():
        return {}
    if best is not None:
        telling = np.isnan(both[1 - best]) & ~np.isnan(both[best])
        return {NUMBER_STYLES[best]: str(cells.keys[telling.argmax()])}
    differ = differing(both)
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
        # Several units of time convert into one another. The unit says what "m" stands for.
        months = counts_months(" ".join(map(str, cells.keys[:1000])).lower())
        return Spelling(DURATION, None, "months" if months and "m" in timed else "")
    unit = units[0] if units and (is_currency(units[0]) or counts[units[0]] >= counts[""]) else ""
    return Spelling(kind, None if asked in ("number", "date") else asked, unit)


def _guess(spelling: Spelling, both: np.ndarray, differ: np.ndarray, cells: Cells) -> int:
    """Return the likelier convention, where both read every row."""
    example = str(cells.keys[differ.argmax()])
    if spelling.kind == NUMBER:  # "1.234" among plain whole numbers has a point for thousands.
        return int("." in example and not differ[~np.isnan(both[0])].all())
    # Monthly rows fall on one day of the month, and dates with points start with the day.
    dates = both[:, ~np.isnan(both).any(axis=0)].astype("datetime64[s]").astype("datetime64[D]")
    fixed = [len(np.unique(days)) == 1 for days in dates - dates.astype("datetime64[M]")]
    return int(fixed[1]) if fixed[0] != fixed[1] else int(example.count(".") > 1)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
