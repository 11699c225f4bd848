"""What a fitted encoder knows of its columns, and the way from a table to its encoding."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sklaplace._data.encoding import Surprises
from sklaplace._data.frames import Column, Table
from sklaplace._saving.tags import saved
from sklaplace.preprocessing import _values
from sklaplace.preprocessing._calendar import calendar
from sklaplace.preprocessing._categories import UNSEEN, Slots
from sklaplace.preprocessing._cells import is_gap, side_of_limit
from sklaplace.preprocessing._drift import Drift
from sklaplace.preprocessing._effects import Effects, hashed
from sklaplace.preprocessing._exposure import Exposure
from sklaplace.preprocessing._folding import folded_levels
from sklaplace.preprocessing._spelling import Spelling, percent_error, warn_of_gaps
from sklaplace.preprocessing._tails import Compression
from sklaplace.preprocessing._values import CATEGORY, DROPPED, EMPTY, NUMBER, Key
from sklaplace.preprocessing._zones import Zone, local_time

#: The share that a column keeps however little it mattered, as a part of an even one.
_LEAST_SHARE = 0.02
_GAP = UNSEEN - 1


@saved("encoder.layout")
@dataclass(frozen=True)
class Layout:
    """How each input column becomes outputs. Dicts are by input column.

    Attributes
    ----------
    kinds, had_gaps
        For each input column.
    quantities, center, scale
        The input columns that are standardised, and how.
    vocabularies
        The categories that have an output, and hashes of the rare ones.
    indicated
        The input columns whose gaps have an indicator.
    parses_text, spellings, apart
        Whether text may stand for numbers and dates, how it did in training, and the categories
        whose spellings stay apart. Only the columns in ``apart`` are folded.
    wild, compressions, calendars, effects
        The values that are read as gaps, the scales for long tails, the parts of dates, and the
        effects of many categories or of words.
    zones, limited, ranks
        The time zones of the calendars; the input columns that hold limits, such as "<0.35"; and
        the levels of ordered categories, with their standardised ranks.
    unusual
        How much a new category counts, from 0 to 1. Without an entry it is 1, and the column's
        rare values have an output even if it has no common ones.
    row_numbers
        The input columns that are dropped because they only label the rows.
    shares
        For each input column, the share of a network's variance that blanking it costs, if known.
    drifts
        What a value beyond the training range counts for, where a network has shown that.
    rare_gaps
        How much a gap still counts under a network, where training had too few to show their cost.
    monotone
        The input columns whose order a model must keep. Their wild values are gaps in training
        alone.
    exposure
        Reads the column that a network's rates are multiplied by, which has no output.
    new_levels
        What a new category counts for, where a network has shown the spread between the levels.
    """

    kinds: list[str]
    had_gaps: np.ndarray
    quantities: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    vocabularies: dict[int, tuple[list[Key], np.ndarray | None]]
    indicated: np.ndarray
    parses_text: bool = False
    spellings: dict[int, Spelling] = field(default_factory=dict)
    apart: dict[int, list[Key]] = field(default_factory=dict)
    wild: dict[int, np.ndarray] = field(default_factory=dict)
    compressions: dict[int, Compression] = field(default_factory=dict)
    calendars: dict[int, tuple[str, ...]] = field(default_factory=dict)
    effects: Effects | None = None
    unusual: dict[int, float] = field(default_factory=dict)
    row_numbers: tuple[int, ...] = ()
    shares: np.ndarray | None = None
    zones: dict[int, Zone] = field(default_factory=dict)
    limited: tuple[int, ...] = ()
    ranks: dict[int, tuple[list[Key], np.ndarray]] = field(default_factory=dict)
    drifts: dict[int, Drift] = field(default_factory=dict)
    rare_gaps: dict[int, float] = field(default_factory=dict)
    monotone: tuple[int, ...] = ()
    exposure: Exposure | None = None
    new_levels: dict[int, float] | None = None

    @cached_property
    def outputs(self) -> list[tuple[int, str]]:
        """Each output's input column, or −1, and what its name adds to that column's."""
        outputs = [(j, "") for j in self.quantities.tolist()]
        for j, (common, rare) in self.vocabularies.items():
            outputs += [(j, f"={_values.describe(key)}") for key in common]
            if (rare is None or len(rare)) and (common or j not in self.unusual):
                outputs.append((j, ":rare"))
        outputs += [(j, ":missing") for j in self.indicated.tolist()]
        outputs += [(j, f":{name}") for j, names in self.calendars.items() for name in names]
        outputs += [(j, ":limit") for j in self.limited] + [(j, ":rank") for j in self.ranks]
        for j, effect in self.effects.columns.items() if self.effects else ():
            outputs += [(j, suffix) for suffix in effect.suffixes]
        return [*outputs, (-1, "n_unseen_values"), (-1, "n_unexpected_gaps")]

    @cached_property
    def origin(self) -> np.ndarray:
        """Each output's input column, or −1 for the two counts."""
        return np.array([j for j, _ in self.outputs])

    @cached_property
    def numeric(self) -> np.ndarray:
        """Which outputs are graded, and not indicators or counts."""
        marks = ("=", ":rare", ":missing", ":limit", ":new", "n_")
        return np.array([not suffix.startswith(marks) for _, suffix in self.outputs])

    @cached_property
    def importance(self) -> np.ndarray:
        """How much a surprise in each input column counts, before any discount for being usual."""
        n_columns = len(self.kinds)
        if self.shares is None:
            return np.ones(n_columns)
        # A column that never varied could not show what its other values would do.
        untried = [kind == EMPTY for kind in self.kinds]
        for j, (common, rare) in self.vocabularies.items():
            untried[j] = len(common) == 1 and rare is not None and not len(rare)
        return np.where(untried, 1 / n_columns, self.shares.clip(_LEAST_SHARE / n_columns, 1))

    def level_indicators(self) -> dict[int, np.ndarray]:
        """Return the outputs for the levels of columns that have only those, and no new ones."""
        graded = set(self.origin[self.numeric].tolist())
        found = {
            j: first + np.arange(len(common) + bool(len(rare)))
            for j, (common, rare) in self.vocabularies.items()
            if rare is not None and j not in graded and self.unusual.get(j, 1) == 1
            if (first := self._one_hot[j][1]) is not None
        }
        return {j: own for j, own in found.items() if len(own) > 1}

    def describe(self, j: int) -> str:
        """Say in words how an input column is read."""
        if self.exposure and j == self.exposure.position:
            return "exposure"
        if j in self.row_numbers:
            return "identifiers, left out"
        said = [str(self.spellings.get(j, self.kinds[j]))]
        if j in self.vocabularies:
            effect = self.effects.columns.get(j) if self.effects else None
            if effect is not None:
                said = ["free text" if effect.words else "many categories", "by target encoding"]
            elif j in self.ranks:
                said = ["ordered categories"]
            elif not self.vocabularies[j][0] and j in self.unusual:
                said = ["identifiers, or text with no effect found", "left out"]
        said += ["with the calendar"] * (j in self.calendars)
        said += ["with limits"] * (j in self.limited)
        said += ["long tail compressed"] * (j in self.compressions)
        if j in self.wild:
            said.append("wild values read as gaps" + " in training" * (j in self.monotone))
        return ", ".join(said)

    def levels(self, j: int, column: Column) -> tuple[np.ndarray, list[Key]]:
        """Return each row's position among a column's categories (-1 in a gap), and those."""
        if j in self.apart:
            return folded_levels(column, self.apart[j])
        return _values.read_levels(column)

    def encode(self, table: Table, *, training: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the encoding, and a mask of the cells that are unseen values or unexpected gaps.

        Rows for ``training`` get held-out effects, and their wild cells are no surprise.
        """
        encoded, unseen, unexpected = self._encode(table, training=training)
        return encoded, unseen | unexpected

    def surprises(self, table: Table) -> Surprises:
        """Say what the two counts are made of."""
        encoded, unseen, unexpected = self._encode(table, training=False)
        rows, columns = np.nonzero(unseen | unexpected)
        new = unseen[rows, columns]
        values = -1 - rows  # What a gap hides is each row's own.
        for j, column in enumerate(table.columns()):
            if (own := new & (columns == j)).any():
                values[own] = self.levels(j, column)[0][rows[own]]
        sizes = np.where(new, self._unseen_sizes[columns], self.importance[columns])
        parts = [(rows, columns, values, sizes, ~new)]
        for j, counts, of_gaps in self._lesser_surprises(encoded):
            at = np.flatnonzero(counts)  # Rows beyond a column's range share one error.
            marks = np.full(len(at), of_gaps)
            parts.append((at, np.full(len(at), j), (-1 - at) * marks, counts[at], marks))
        rows, columns, values, sizes, gaps = map(np.concatenate, zip(*parts, strict=True))
        causes = np.unique([columns, values], axis=1, return_inverse=True)[1].ravel()
        return Surprises(rows, columns, causes, sizes, gaps)

    def redated(self, encoded: np.ndarray, j: int, dates: np.ndarray) -> np.ndarray:
        """Return encoded rows with other standardised dates, in their own weekday and hour."""
        moved, position = encoded.copy(), np.searchsorted(self.quantities, j)
        moved[:, position] = dates
        names = tuple(set(self.calendars.get(j, ())) - {"weekday", "time_of_day"})
        seconds = self.center[position] + self.scale[position] * dates
        places = [self.outputs.index((j, f":{name}")) for name in names]
        moved[:, places] = calendar(local_time(seconds.round(3), self.zones.get(j, 0.0)), names)
        return moved

    def _lesser_surprises(self, encoded: np.ndarray) -> Iterator[tuple[int, np.ndarray, bool]]:
        """Yield a column, what it adds to a count of each row, and whether to that of gaps."""
        for j, drift in self.drifts.items():
            yield j, drift(encoded[:, self.quantities.searchsorted(j)]), False
        for j, share in self.rare_gaps.items() if self.shares is not None else ():
            yield j, share * self.importance[j] * encoded[:, self._indicators[j]], True

    @cached_property
    def _indicators(self) -> dict[int, int]:
        return {j: at for at, (j, suffix) in enumerate(self.outputs) if suffix == ":missing"}

    @cached_property
    def _one_hot(self) -> dict[int, tuple[Slots, int | None]]:
        """For each column of categories: their slots, and any output that the first one has."""
        found = {}
        for j in (j for j, kind in enumerate(self.kinds) if kind in (CATEGORY, EMPTY)):
            common, rare = self.vocabularies.get(j, ([], np.empty(0)))
            first = int(np.argmax(self.origin == j)) if common or j not in self.unusual else None
            found[j] = Slots(common, rare), first
        return found

    @cached_property
    def _unseen_sizes(self) -> np.ndarray:
        """What a new category adds to its row's count, in each input column."""
        sizes = self.importance * [self.unusual.get(j, 1.0) for j in range(len(self.kinds))]
        for j, size in (self.new_levels or {}).items():
            sizes[j] = max(size, _LEAST_SHARE / len(self.kinds))
        return sizes

    def _encode(self, table: Table, *, training: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the encoding, and masks of the unseen values and of the unexpected gaps."""
        encoded = np.zeros((table.n_rows, len(self.origin)))
        unseen = np.zeros((table.n_rows, table.n_columns), dtype=bool)
        gaps = np.zeros(unseen.shape, dtype=bool)
        cells: dict[int, Any] = {}
        plain = self.kinds.count(NUMBER) == table.n_columns and not self.spellings
        matrix = table.matrix() if plain else None
        if matrix is None or (self.parses_text and np.isinf(matrix).any()):
            matrix = np.zeros(unseen.shape, order="F")
            for j, column in enumerate(table.columns()):
                if self.kinds[j] in (CATEGORY, EMPTY):
                    gaps[:, j] = self._mark_categories(j, column, encoded, unseen[:, j], cells)
                elif self.kinds[j] != DROPPED:
                    matrix[:, j] = self.read_quantities(j, column)
        elif self.wild or self.compressions:
            matrix = matrix.copy()

        expected = ~(gaps | np.isnan(matrix)) if training and self.wild else False
        for j, values in self.wild.items():
            if training or j not in self.monotone:
                matrix[np.isin(matrix[:, j], values), j] = np.nan
        for j, compress in self.compressions.items():
            matrix[:, j] = compress(matrix[:, j])
        gaps |= np.isnan(matrix)
        self._standardize(matrix, gaps, table, out=encoded[:, : len(self.quantities)])

        rest = np.column_stack([gaps[:, self.indicated], *self._derived(table, matrix)])
        n_effects = self.effects.held_out.shape[1] if self.effects else 0
        end = len(self.origin) - 2 - n_effects
        encoded[:, end - rest.shape[1] : end] = rest
        if self.effects:
            encoded[:, end:-2] = self.effects(encoded[:, :end], cells, training=training)

        for _, counts, of_gaps in () if training else self._lesser_surprises(encoded):
            encoded[:, of_gaps - 2] += counts
        if not (gaps.any() or unseen.any()):
            return encoded, unseen, gaps
        unexpected = gaps & ~(self.had_gaps | expected)
        encoded[:, -2] += unseen @ self._unseen_sizes
        encoded[:, -1] += unexpected @ self.importance
        return encoded, unseen, unexpected

    def _derived(self, table: Table, matrix: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the calendars, the sides of limits and the ranks, all zero in the gaps."""
        for j, names in self.calendars.items():
            yield calendar(local_time(matrix[:, j], self.zones.get(j, 0.0)), names)
        columns = table.columns() if self.limited or self.ranks else []
        for j in self.limited:
            sides = np.zeros(table.n_rows)
            if columns[j].values.dtype.kind in "OUT":
                codes, keys = _values.read_levels(columns[j])
                sides = np.array([*map(side_of_limit, keys), 0])[codes]
            yield sides * ~np.isnan(matrix[:, j])
        for j, (levels, ranks) in self.ranks.items():
            (codes, keys), known = self.levels(j, columns[j]), dict(zip(levels, ranks, strict=True))
            yield np.array([*(known.get(key, 0.0) for key in keys), 0.0])[codes]

    def _mark_categories(
        self, j: int, column: Column, encoded: np.ndarray, unseen: np.ndarray, cells: dict[int, Any]
    ) -> np.ndarray:
        """Fill in a column's one-hot outputs, ``unseen`` and ``cells``. Return its gaps."""
        codes, keys = self.levels(j, column)
        slots_of, first = self._one_hot[j]
        slots = slots_of(keys)
        if self.parses_text and UNSEEN in slots:
            pairs = zip(slots, keys, strict=True)
            slots = [_GAP if slot == UNSEEN and is_gap(key) else slot for slot, key in pairs]
        of_rows = np.array([*slots, _GAP])[codes]
        if UNSEEN in slots:
            unseen[:] = of_rows == UNSEEN
        if first is not None:
            (rows,) = (of_rows >= 0).nonzero()
            encoded[rows, first + of_rows[rows]] = 1
        if self.effects and j in self.effects.columns:
            cells[j] = hashed(codes, keys, words=self.effects.columns[j].words)
        return of_rows == _GAP

    def read_quantities(self, j: int, column: Column) -> np.ndarray:
        """Return a column's quantities, provided that they are of the kind seen in training."""
        if self.kinds[j] == NUMBER and j not in self.spellings and _are_finite(column.values):
            return column.values.astype(np.float64)
        spelling = self.spellings.get(j) or Spelling(self.kinds[j])
        floats = self.parses_text and column.values.dtype.kind == "f"
        if floats and 0 < (infinite := np.isinf(column.values)).sum() < max(len(column.values), 3):
            warn_of_gaps(column.name, spelling.kind, [np.inf], np.flatnonzero(infinite))
            column = column._replace(values=np.where(infinite, np.nan, column.values))
        found, values = _values.read_quantities(column)
        if found == EMPTY or (found == spelling.kind and spelling.unit != "%"):
            return values
        size = self._size(j)
        if found == spelling.kind:
            if 0 < np.nanmax(abs(values)) <= max(min(1, size / 10), size / 30):
                raise percent_error(column.name)
            return values
        if j in self.spellings or (self.parses_text and found == CATEGORY):
            return spelling.read(column, size)
        kind, keys = spelling.kind, _values.read_levels(column)[1]
        stranger = next(key for key in keys if _values.kind_of(key) != kind)
        raise ValueError(f"{_values.changed_kind(column.name, kind, stranger)}.")

    def _size(self, j: int) -> float:
        """Return roughly the magnitude of a column's training values."""
        if j in self.compressions:
            return abs(self.compressions[j].median) + self.compressions[j].unit
        position = np.searchsorted(self.quantities, j)
        return float(np.hypot(self.center[position], self.scale[position]))

    def _standardize(
        self, matrix: np.ndarray, gaps: np.ndarray, table: Table, out: np.ndarray
    ) -> None:
        if len(self.quantities) < matrix.shape[1]:
            matrix, gaps = matrix[:, self.quantities], gaps[:, self.quantities]
        with np.errstate(over="ignore", under="ignore"):
            np.subtract(matrix, self.center, out=out)
            out /= self.scale
        out[gaps] = 0
        if np.isfinite(out).all():
            return
        row, position = np.argwhere(~np.isfinite(out))[0]
        name = table.name(self.quantities[position])
        if np.isinf(matrix[row, position]):
            raise _values.infinity_error(name)
        raise ValueError(
            f"Column {name!r} holds {matrix[row, position]:g} in row {row}, which is too large "
            "for float64 once it is standardised."
        )


def _are_finite(values: np.ndarray) -> bool:
    """Tell whether values are plain numbers, with no gap or infinity to look into."""
    kind = values.dtype.kind
    return kind in "biu" or (kind == "f" and np.count_nonzero(np.isfinite(values)) == len(values))
