"""What the experiments share: their common options, and tables of means over trials."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def positive(text: str) -> int:
    """Read a count from the command line."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


def make_parser(description: str | None, trials: int | None = None) -> argparse.ArgumentParser:
    """Return a parser with ``--quick``, and given trials, ``--trials`` and ``--cache``."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="a few seconds, and rough figures")
    if trials:
        parser.add_argument("--trials", type=positive, help=f"default: {trials}; 1 with --quick")
        parser.add_argument(
            "--cache", default="auto", metavar="FOLDER", help="keep trained networks between runs"
        )
    return parser


class Results:
    """Figures by row and column, with one value for each trial."""

    def __init__(self) -> None:
        self._values: dict[str, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))

    @property
    def rows(self) -> list[str]:
        return list(self._values)

    def add(self, row: str, figures: dict[Any, float]) -> None:
        for column, value in figures.items():
            self._values[row][column].append(value)

    def values(self, row: str, column: Any) -> list[float]:
        return self._values.get(row, {}).get(column, [])

    def mean(self, row: str, column: Any) -> float:
        return float(np.mean(self.values(row, column)))

    def cell(self, row: str, column: Any, form: str = ".1f", *, error: bool = False) -> str:
        """Return the mean, with its standard error if asked; or nothing, for a missing figure."""
        if not (values := self.values(row, column)):
            return ""
        text = format(np.mean(values), form)
        if error and len(values) > 1:
            text += " ± " + format(np.std(values, ddof=1) / np.sqrt(len(values)), form)
        return text


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, without the rows that have a name and nothing else."""
    lines = [header, *(row for row in rows if any(row[1:]))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for name, *cells in lines:
        print("|", " | ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]), "|")
