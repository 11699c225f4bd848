"""From training rows to a ``Layout``: numbers first, then categories, then effects."""

import warnings
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from sklaplace._data.encoding import WITHOUT_COUNTS
from sklaplace._data.frames import Column, Table
from sklaplace._data.holdout import Holdout
from sklaplace._data.rows import callers_rows, name_rows
from sklaplace._data.tables import take_rows
from sklaplace.preprocessing import _categories, _row_numbers, _tails, _values
from sklaplace.preprocessing._calendar import useful_parts
from sklaplace.preprocessing._contest import Contest
from sklaplace.preprocessing._doubts import misread_thousands
from sklaplace.preprocessing._effects import Candidate, hashed, learn_effects, residuals
from sklaplace.preprocessing._folding import folded_levels, told_apart
from sklaplace.preprocessing._layout import Layout
from sklaplace.preprocessing._reading import Reading, ambiguous_columns
from sklaplace.preprocessing._scaling import center_and_scale
from sklaplace.preprocessing._spelling import Spelling
from sklaplace.preprocessing._values import (
    CATEGORY,
    DATE,
    DROPPED,
    EMPTY,
    INSTANT,
    NUMBER,
    TIMES,
    Key,
)
from sklaplace.preprocessing._zones import find_zone, local_time

#: With this many rows, a wild value is a code for "missing", and gets that column's indicator.
_CODE_ROWS = 10
#: With this many gaps in a column, held-out rows have shown what one costs.
_ENOUGH_GAPS = 30


@dataclass(frozen=True)
class EncoderOptions:
    """The encoder's parameters, checked, with ``read_as`` by position.

    A model must keep the order of the ``monotone`` columns, so nothing else is derived from them.
    """

    max_categories: int
    parse_text: bool
    calendar: bool
    robust: bool
    target_encoding: bool
    read_as: dict[int, str]
    monotone: tuple[int, ...]


class Learner:
    """Reads one training table. ``targets``, if any, are those of the rows of positive weight."""

    def __init__(
        self,
        table: Table,
        targets: np.ndarray | None,
        weights: np.ndarray,
        options: EncoderOptions,
        holdout: Holdout | None,
    ) -> None:
        self._table, self._options = table, options
        self._rows = slice(None) if weights.all() else weights > 0
        # A power of two keeps sums in range without breaking ties between categories.
        self._weights = np.ldexp(weights, -np.frexp(weights.max())[1])[self._rows]
        self._relative = self._weights / self._weights.mean()
        self._targets, self._holdout = targets, holdout and holdout.take(np.flatnonzero(weights))

    def layout(self) -> Layout:
        """Decide how each column is read."""
        layout, numbers = self._learn_quantities()
        layout, candidates = self._learn_categories(layout, numbers)
        return self._learn_effects(layout, candidates)

    def _learn_quantities(self) -> tuple[Layout, np.ndarray]:
        """Return a layout without categories, and the values that it standardises."""
        options = self._options
        kinds, readings, matrix = self._read()
        spellings = self._settle_text(kinds, readings, matrix)
        row_numbers = self._row_numbers(kinds, matrix) if options.target_encoding else ()
        kinds = [DROPPED if j in row_numbers else kind for j, kind in enumerate(kinds)]
        quantities = np.flatnonzero([kind not in (CATEGORY, EMPTY, DROPPED) for kind in kinds])
        had_gaps, numbers = np.isnan(matrix).any(axis=0), matrix.take(quantities, axis=1)
        for j, (whole, split) in misread_thousands(matrix).items() if options.parse_text else ():
            if j not in spellings and j not in options.read_as:
                self._warn_of_thousands(j, whole, split)
        wild, compressions = self._tame_tails(kinds, quantities, numbers, had_gaps)
        center, scale = center_and_scale(numbers, self._weights)
        zones, calendars = {}, {}
        for j, seconds in zip(quantities.tolist(), numbers.T, strict=True):
            if j in options.monotone:
                continue
            if options.calendar and kinds[j] == INSTANT:
                zones[j] = find_zone(self._columns[j], seconds)
            if options.calendar and kinds[j] in (DATE, INSTANT):
                calendars[j] = useful_parts(local_time(seconds, zones.get(j, 0.0)))
        limited = [j for j in spellings if j in quantities and readings[j].has_limits]
        layout = Layout(
            *(kinds, had_gaps, quantities, center, scale),
            vocabularies={},
            indicated=np.empty(0, dtype=int),
            parses_text=options.parse_text,
            spellings=spellings,
            row_numbers=row_numbers,
            wild=wild,
            compressions=compressions,
            calendars={j: parts for j, parts in calendars.items() if parts},
            zones=zones,
            limited=tuple(j for j in limited if j not in options.monotone),
            monotone=options.monotone,
        )
        return layout, numbers

    def _tame_tails(
        self, kinds: list[str], quantities: np.ndarray, numbers: np.ndarray, had_gaps: np.ndarray
    ) -> tuple[dict[int, np.ndarray], dict[int, _tails.Compression]]:
        """Return the wild values and the compressions, and apply them to the last two arguments."""
        wild, compressions = {}, {}
        dates = np.isin(kinds, (DATE, INSTANT))[quantities]
        for at in (
            np.flatnonzero(dates | _tails.far_reaching(numbers)) if self._options.robust else ()
        ):
            j, values = int(quantities[at]), numbers[:, at]
            found = _tails.wild_values(values, self._targets, dates=dates[at])
            if len(found) and self._options.read_as.get(j) != "number":
                wild[j], cells = found, np.isin(values, found)
                self._warn_of_wild(j, kinds[j], values, cells)
                values[cells] = np.nan
                had_gaps[j] |= cells.sum() >= _CODE_ROWS
            if kinds[j] == NUMBER and (compress := _tails.compression_for(values, self._targets)):
                compressions[j], values[:] = compress, compress(values)
        return wild, compressions

    @cached_property
    def _columns(self) -> list[Column]:
        if isinstance(self._rows, slice):
            return self._table.columns()
        return [
            c._replace(values=c.values[self._rows], factors=None) for c in self._table.columns()
        ]

    def _read(self) -> tuple[list[str], dict[int, Reading], np.ndarray]:
        """Return each column's kind, the text that may be quantities, and the other quantities."""
        matrix = None if self._options.read_as else self._table.matrix()
        if matrix is not None and np.isfinite(matrix := matrix[self._rows]).all():
            return [NUMBER] * matrix.shape[1], {}, matrix
        kinds, readings = [], {}
        matrix = np.zeros((len(self._weights), len(self._columns)), order="F")
        for j, column in enumerate(self._columns):
            if (asked := self._options.read_as.get(j)) == "drop":
                kinds.append(DROPPED)
                continue
            kind, matrix[:, j] = _values.read_quantities(column)
            declared = asked in ("category", "text") or (column.categorical and asked is None)
            wanted = asked is not None or (kind == CATEGORY and self._options.parse_text)
            wanted &= (asked, kind) != ("number", NUMBER)
            if declared and kind != EMPTY:
                kind = CATEGORY
            elif wanted and kind != EMPTY and (reading := Reading.of(column, asked)):
                readings[j] = reading
            kinds.append(kind)
        return kinds, readings, matrix

    def _settle_text(
        self, kinds: list[str], readings: dict[int, Reading], matrix: np.ndarray
    ) -> dict[int, Spelling]:
        """Decide which text is quantities, and enter those among the kinds and in the matrix.

        Where it may be labels as well, the held-out rows decide.
        """
        spellings, open_ = {}, [] if self._targets is None else ambiguous_columns(readings)
        contest = cache(lambda: self._contest(matrix[:, np.isin(kinds, (NUMBER, *TIMES))]))
        for j, reading in sorted(readings.items(), key=lambda item: item[0] in open_):
            cells, as_quantities = reading.cells, reading.likely
            values = cells.by_row(reading.values)
            if j in self._options.monotone:
                as_quantities = reading.readable
            elif j in open_ and (judge := contest()):
                as_quantities = judge.favours_quantities(
                    values, cells.codes, cells.keys, default=as_quantities
                )
            reading.settle(as_quantities)
            if as_quantities:
                spellings[j], kinds[j], matrix[:, j] = (
                    reading.spelling,
                    reading.spelling.kind,
                    values,
                )
        return dict(sorted(spellings.items()))

    def _contest(self, numbers: np.ndarray) -> Contest | None:
        if self._targets is None:
            return None
        return Contest(self._standardised(numbers), self._targets, self._relative, self._holdout)

    def _standardised(self, numbers: np.ndarray) -> np.ndarray:
        center, scale = center_and_scale(numbers, self._weights)
        return np.nan_to_num((numbers - center) / scale)

    def _row_numbers(self, kinds: list[str], matrix: np.ndarray) -> tuple[int, ...]:
        """Return the whole numbers that label the rows: by name, or else by having no effect."""
        names = {j: self._table.name(j) for j, kind in enumerate(kinds) if kind == NUMBER}
        found = [
            j
            for j, name in names.items()
            if j not in self._options.read_as and j not in self._options.monotone
            if _row_numbers.could_be_one(matrix[:, j], name)
        ]
        if not found or len(found) == len(kinds):
            return ()
        if self._targets is None:
            return tuple(found)
        others = self._standardised(matrix[:, [j for j in names if j not in found]])
        rest = residuals(others, self._targets, self._relative)[0]
        useful = [j for j in found if _row_numbers.has_effect(matrix[:, j], rest, others)]
        named = [j for j in useful if _row_numbers.is_named_as_one(names[j])]
        for name in (names[j] for j in named):
            warnings.warn(
                f"Column {name!r} is named as an identifier, and is left out. Yet it predicts the "
                "target, as it does in a sorted table. If it is meant as an input, pass "
                f"TabularEncoder(read_as={{{name!r}: 'number'}}).",
                stacklevel=5,
            )
        return tuple(j for j in found if j in named or j not in useful)

    def _learn_categories(
        self, layout: Layout, numbers: np.ndarray
    ) -> tuple[Layout, dict[int, Candidate]]:
        """Add the vocabularies and the indicators of gaps. Also return what may have an effect."""
        options, had_gaps = self._options, layout.had_gaps.copy()
        vocabularies, apart, unusual, candidates, ranks = {}, {}, {}, {}, {}
        n_gaps = dict(zip(layout.quantities.tolist(), np.isnan(numbers).sum(axis=0), strict=True))
        contest = cache(lambda: self._contest(numbers))

        @cache
        def unexplained() -> np.ndarray | None:
            if self._targets is None:
                return None
            plain = self._standardised(numbers)
            return np.asarray(residuals(plain, self._targets, self._relative)[0])

        for j in (j for j, kind in enumerate(layout.kinds) if kind == CATEGORY):
            column, asked = self._columns[j], options.read_as.get(j)
            if options.parse_text and j not in options.monotone:
                apart[j] = told_apart(column, unexplained)
                codes, keys = folded_levels(column, apart[j])
            else:
                codes, keys = _values.read_levels(column)
                if not (column.categorical or asked or j in options.monotone):
                    self._warn_if_measurements(column, keys)
            n_gaps[j], limit, least = np.count_nonzero(codes < 0), options.max_categories, 0.0
            had_gaps[j] = n_gaps[j] > 0
            if j in options.monotone:
                unusual[j], least = 1.0, np.inf
                levels = self._ordered_levels(column, asked)
                if len(keys) > 1:
                    ranks[j] = _categories.learn_ranks(codes, keys, levels)[1]
            elif options.target_encoding or asked == "text":
                unusual[j], by_order = _categories.how_unusual(codes), False
                if column.order is not None and asked is None and len(keys) > 2:
                    order = Column(column.name, column.order)
                    levels = replace(layout, apart=apart).levels(j, order)[1]
                    values, ranks[j] = _categories.learn_ranks(codes, keys, levels)
                    judge = contest()
                    by_order = bool(
                        judge and judge.favours_quantities(values, codes, keys, default=True)
                    )
                if by_order:
                    least = np.inf
                elif candidate := self._candidate(codes, keys, asked, routine=not unusual[j]):
                    candidates[j] = candidate
                    if not (unusual[j] or asked == "category"):
                        least = _categories.least_share_among_new(codes, limit)
            vocabularies[j] = _categories.learn_vocabulary(
                codes, keys, self._weights, limit, least_share=least, routine=unusual.get(j) == 0
            )

        layout = replace(
            layout,
            had_gaps=had_gaps,
            indicated=np.flatnonzero(had_gaps & [kind != EMPTY for kind in layout.kinds]),
            vocabularies=vocabularies,
            apart=apart,
            unusual=unusual,
            ranks=ranks,
            rare_gaps={
                j: float(1 - n / _ENOUGH_GAPS)
                for j, n in n_gaps.items()
                if had_gaps[j] and n < _ENOUGH_GAPS
            },
        )
        return layout, candidates

    def _ordered_levels(self, column: Column, asked: str | None) -> list[Key]:
        if column.order is None or asked == "text":
            raise ValueError(
                f"monotonic_cst constrains column {column.name!r}, which is read as categories "
                "with no order. Give it an ordered dtype, such as pandas.CategoricalDtype(levels, "
                "ordered=True) or polars.Enum(levels), write it as numbers, or leave it free."
            )
        return _values.read_levels(Column(column.name, column.order))[1]

    def _candidate(
        self, codes: np.ndarray, keys: list[Key], asked: str | None, *, routine: bool
    ) -> Candidate | None:
        """Prepare a column for target encoding if it is text, has many values, or new ones often.

        ``routine`` says that new values are to be expected.
        """
        many = len(keys) > self._options.max_categories or routine or asked == "text"
        if not (many and keys) or self._targets is None:
            return None
        words = asked == "text" or (not asked and _categories.are_prose(codes, keys))
        return Candidate(hashed(codes, keys, words=words), words, marks_new=routine and not words)

    def _learn_effects(self, layout: Layout, candidates: dict[int, Candidate]) -> Layout:
        """Add the effects of the candidates that tell something beyond the other columns."""
        if not candidates or self._targets is None:
            return layout
        table = self._table
        if not isinstance(self._rows, slice):
            table = Table(take_rows(table.data, np.flatnonzero(self._rows)), "TabularEncoder")
        plain = layout.encode(table, training=True)[0][:, WITHOUT_COUNTS]
        origin = layout.origin[WITHOUT_COUNTS]
        effects = learn_effects(
            plain, origin, candidates, self._targets, self._relative, self._holdout
        )
        return replace(layout, effects=effects)

    def _warn_if_measurements(self, column: Column, keys: list[Key]) -> None:
        if len(keys) > self._options.max_categories and _categories.look_like_measurements(keys):
            warnings.warn(
                f"Column {column.name!r} looks like numbers, but holds text, so it is "
                "encoded as categories and the numbers' sizes are lost. Pass parse_text=True, "
                "or give it a categorical dtype if that is what it is.",
                stacklevel=5,
            )

    def _warn_of_thousands(self, j: int, whole: float, split: float) -> None:
        name = self._table.name(j)
        warnings.warn(
            f"Column {name!r} mixes whole numbers such as {whole:g} with smaller ones such as "
            f"{split:g}, as if points for thousands had been read as decimal points. Read the file "
            f"with read_csv(thousands='.', decimal=',') or, if the values are right, pass "
            f"TabularEncoder(read_as={{{name!r}: 'number'}}).",
            stacklevel=5,
        )

    def _warn_of_wild(self, j: int, kind: str, values: np.ndarray, cells: np.ndarray) -> None:
        rows = callers_rows(np.arange(self._table.n_rows)[self._rows][cells])
        rows, first = np.sort(rows), float(values[cells][rows.argmin()])
        shown: Any = f"{first:.12g}" if kind == NUMBER else _values.describe((kind, first))
        name = self._table.name(j)
        remedy = f"read_as={{{name!r}: 'number'}}" if kind == NUMBER else "robust=False"
        reading = f"It is read as a gap in {name_rows(rows)}."
        if j in self._options.monotone:
            reading = (
                f"Training reads it as a gap in {name_rows(rows)}, but predictions must keep to "
                "monotonic_cst, and take it for a value beyond the column's range."
            )
        warnings.warn(
            f"Column {name!r} has {shown} in row {rows[0]}, counting from 0, which "
            f"is far beyond its other values. {reading} Mend such "
            f"cells or, if they are right, pass TabularEncoder({remedy}).",
            stacklevel=6,
        )
