"""A table of results that prints as one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils import Bunch

_MOST_LINES = 20


class Report(Bunch):
    """A ``Bunch`` whose items are a table's columns. Facts about the whole are only attributes."""

    def __init__(self, facts: dict[str, Any] | None = None, /, **columns: Any) -> None:
        super().__init__(**columns)
        self.__dict__.update(facts or {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __dir__(self) -> Any:
        return [*self, *vars(self)]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Keep a notebook from showing it as a dict."""
        printer.text(repr(self))


def most_notable(p_values: np.ndarray, most: int = _MOST_LINES) -> np.ndarray:
    """Return the positions of the lines that there is room for, in their own order."""
    return np.sort(np.argsort(p_values, kind="stable")[:most])


def lines_of(header: Sequence[str], rows: Sequence[Sequence[str]], words: set[str]) -> list[str]:
    """Align the cells: to the left in the columns of ``words``, and to the right in the others."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    sides = ["<" if name in words else ">" for name in header]
    return [
        "  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in (header, *rows)
    ]


def number(value: float) -> str:
    """Write about four digits, without an exponent unless the number is extreme."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def p_value(value: float) -> str:
    """Write a p-value no more exactly than it is known."""
    return "<0.001" if value < 0.001 else f"{value:.3f}"
