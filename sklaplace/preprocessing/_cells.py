"""The distinct values of a column, each read under both conventions for numbers or dates."""

import datetime as dt
import math
import re
import unicodedata
from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sklaplace._data.frames import Column
from sklaplace.preprocessing._date_text import parse_time
from sklaplace.preprocessing._number_text import could_be_label, is_code, parse_number
from sklaplace.preprocessing._values import (
    CATEGORY,
    EMPTY,
    NUMBER,
    Key,
    kind_of,
    read_levels,
    time_key,
)

_GAPS = frozenset(
    {"", "?", "-", "--", "---", "—", ".", "..", "...", "na", "n/a", "n.a.", "nan", "nat", "<na>"}
    | {"null", "none", "nil", "missing", "unknown", "\\n", "(blank)"}
    | {"#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
#: Other dashes and apostrophes, and marks that have no width.
_PUNCTUATION = str.maketrans("\u2212\u2013\u2019", "--'", "\ufeff\u200b\u200e\u200f")
_LONGEST = 64
#: What marks a number as a limit, as in "<0.35" and "10+ years".
_LIMIT = re.compile(r"^\s*(?:([<≤])|[>≥])=? ?|(?<=\d)\+(?=\s|$)")


class Cell(NamedTuple):
    """A value with a decimal point or the month first (``usual``), and under the ``other`` way.

    ``unit`` is ``None`` unless it was text.
    """

    kind: str
    unit: str | None = None
    usual: float = math.nan
    other: float = math.nan
    code: bool = False


def tidy(text: str) -> str:
    """Return text with plain characters and single spaces, and with no space at its ends."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)
    return " ".join(text.replace("\0", " ").split())


def is_gap(key: Key) -> bool:
    """Tell whether a value is text that stands for no value."""
    return isinstance(key, str) and tidy(key).lower() in _GAPS


def side_of_limit(key: Key) -> int:
    """Return −1 for a number that is written as below a limit, 1 for one above, and else 0."""
    found = _LIMIT.search(key) if isinstance(key, str) else None
    return 0 if found is None else -1 if found[1] else 1


def parse(key: Key, date_format: str | None = None) -> Cell:
    """Read one value. Text that is no number and no time is of the kind ``CATEGORY``."""
    text = tidy(key).lower() if isinstance(key, str) else None
    if text in _GAPS:
        return Cell(EMPTY)
    if date_format is not None and not isinstance(key, tuple):
        try:
            key = time_key(dt.datetime.strptime(tidy(str(key)), date_format))
        except ValueError:
            return Cell(CATEGORY)
    if not isinstance(key, str):
        amount = float(key[1] if isinstance(key, tuple) else key)
        return Cell(kind_of(key), None, amount, amount)
    text = (text or "").lstrip("=").strip("'\"")  # Spreadsheets guard digits with these.
    if len(text) > _LONGEST:
        return Cell(CATEGORY)
    number = parse_number(text)
    if number is None and (text[:1] in "<>≤≥" or "+" in text):
        number = parse_number(_LIMIT.sub("", text, count=1))
    if number is not None and not (math.isnan(number[1]) and math.isnan(number[2])):
        return Cell(NUMBER, *number, is_code(text))
    time = parse_time(text)
    return Cell(CATEGORY) if time is None else Cell(time[0], "", *time[1:])


class Cells:
    """A column's distinct ``keys``, with the ``codes`` that index them, and their ``rows``."""

    def __init__(self, column: Column, date_format: str | None = None) -> None:
        self.name, self._format = column.name, date_format
        self.codes, self.keys = read_levels(column)
        self.rows = np.bincount(self.codes[self.codes >= 0], minlength=len(self.keys))

    @cached_property
    def parsed(self) -> list[Cell]:
        """Each key's reading."""
        return [parse(key, self._format) for key in self.keys]

    def seem_words(self) -> bool:
        """Tell from a sample whether most values are neither numbers nor times. That is quick."""
        sample = self.keys[:: len(self.keys) // 100 + 1]
        return (
            len(sample) > 20 and np.mean([parse(k).kind == CATEGORY for k in sample]).item() > 0.8
        )

    def seem_codes(self) -> bool:
        """Tell whether a twentieth of the rows are written as codes are."""
        codes = self.tally("code")
        return bool(codes[True]) and 20 * codes[True] >= codes.total()

    def could_be_labels(self, among: np.ndarray, *, lists: bool) -> bool:
        """Tell whether all the marked keys could be labels, and not all are plain whole numbers."""
        texts = (tidy(str(self.keys[i])).lower() for i in np.flatnonzero(among))
        plain = True
        for text in texts:
            if not could_be_label(text, lists=lists):
                return False
            plain &= text.isdigit() and not is_code(text)
        return not plain

    def tally(self, field: str) -> Counter[Any]:
        """Count the filled rows by one field of their reading."""
        counts: Counter[Any] = Counter()
        for cell, rows in zip(self.parsed, self.rows.tolist(), strict=True):
            if cell.kind != EMPTY:
                counts[getattr(cell, field)] += rows
        return counts

    @cached_property
    def filled(self) -> np.ndarray:
        """Which keys are no marks of a gap."""
        return np.array([cell.kind != EMPTY for cell in self.parsed], dtype=bool)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Spread the keys' values over the rows, with NaN in the gaps."""
        return np.append(values, np.nan)[self.codes]
