"""A small record of some training rows' cells, which a drift report compares a batch with."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sklaplace._data.frames import Column
from sklaplace._methods.novelty.inputs import InputSpace, flat_block
from sklaplace._saving.tags import saved
from sklaplace.preprocessing._categories import fingerprints
from sklaplace.preprocessing._cells import is_gap
from sklaplace.preprocessing._layout import Layout
from sklaplace.preprocessing._values import CATEGORY, DATE, DROPPED, EMPTY, INSTANT, Key

_LEVELS = np.linspace(0, 1, 33)
_LARGEST = float(np.finfo(np.float32).max)


@saved("novelty.tally")
@dataclass(frozen=True)
class Tally:
    """One column's cells as ``codes``, of which 0 is a gap.

    Numbers are cut at ``marks``, some of their quantiles: a value on a mark has a code of its own,
    so that a pile stays apart from its neighbours. They have their mean and deviation as
    ``moments``. For categories, the marks are the hashes of those seen. Dates have no marks,
    since new rows are expected to be later.
    """

    codes: np.ndarray
    marks: np.ndarray
    moments: tuple[float, float] | None = None

    @classmethod
    def of_numbers(cls, values: np.ndarray, marks: np.ndarray | None) -> "Tally":
        known = ~np.isnan(values)
        values = values[known].clip(-_LARGEST, _LARGEST)
        moments = (float(values.mean()), float(values.std())) if len(values) else (np.nan, np.nan)
        values = values.astype(np.float32)  # A value then has one code in either precision.
        if marks is None:
            marks = np.unique(np.quantile(values, _LEVELS, method="lower") if len(values) else [])
        codes = np.zeros(len(known), np.uint8)
        codes[known] = 1 + marks.searchsorted(values) + marks.searchsorted(values, "right")
        return cls(codes, marks, moments)

    @classmethod
    def of_categories(cls, codes: np.ndarray, keys: list[Key], marks: np.ndarray | None) -> "Tally":
        """Number the categories as ``marks`` does, and then any that it lacks."""
        found = fingerprints(keys)
        known = found[:0] if marks is None else marks
        marks = np.concatenate([known, np.setdiff1d(found, known)])
        order = np.argsort(marks)
        own = np.r_[1 + order[marks.searchsorted(found, sorter=order)], 0]
        return cls(own[codes].astype(np.min_scalar_type(len(marks))), marks)


@saved("novelty.census")
@dataclass(frozen=True)
class Census:
    """A tally of each column that is read, by its position, and any codes of the rows' groups.

    Unless the rows are ``independent``, the calibration scores come in groups or from other fits,
    and differ from a batch's by more than the chance that a test of them would allow for.
    """

    tallies: dict[int, Tally]
    groups: np.ndarray | None
    independent: bool


def tallied(
    space: InputSpace, X: Any, earlier: dict[int, Tally]
) -> Iterator[tuple[int, Tally, list[Key]]]:
    """Yield each column's position, its tally by any ``earlier`` marks, and its categories."""
    layout = space.encoder._layout
    table = space.encoder._table(flat_block(X, slice(0, X.shape[0])))
    for j, column in enumerate(table.columns()):
        marks, kind = earlier[j].marks if earlier else None, layout.kinds[j]
        if kind in (CATEGORY, EMPTY):
            codes, keys = _categories(layout, j, column)
            yield j, Tally.of_categories(codes, keys, marks), keys
        elif kind != DROPPED:
            values = layout.read_quantities(j, column)
            yield j, Tally.of_numbers(values, np.empty(0) if kind in (DATE, INSTANT) else marks), []


def _categories(layout: Layout, j: int, column: Column) -> tuple[np.ndarray, list[Key]]:
    """Read categories as the encoder does: text such as "n/a" is a gap, unless it was common."""
    codes, keys = layout.levels(j, column)
    common = layout.vocabularies[j][0] if j in layout.vocabularies else []
    gaps = [layout.parses_text and is_gap(key) and key not in common for key in keys]
    return np.where(np.array([*gaps, True])[codes], -1, codes), keys
