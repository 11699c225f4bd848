"""From what the command line names, a UCI set or a file with its flags, to a ``Dataset``."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from sklaplace._data.frames import Column
from sklaplace.datasets import UCI_NAMES
from sklaplace.experiments._dataset import Dataset, load_named, read_dataset, read_target
from sklaplace.experiments._files import find_column, read_text, split_rows, to_table
from sklaplace.preprocessing._reading import decimal_marks
from sklaplace.preprocessing._spelling import NUMBER_STYLES


def load_source(source: str, options: argparse.Namespace) -> Dataset:
    """Return a UCI set with its standard splits, or a user's file with random ones."""
    if source in (*UCI_NAMES, "housing"):
        return load_named(source, options.trials, progress=True)
    if not Path(source).is_file():
        raise ValueError(f"This is neither a file nor one of {', '.join(UCI_NAMES)}.")
    rows, separator = split_rows(read_text(Path(source), options.encoding), options.separator)
    table = to_table({n: row for n, row in rows.items() if n > options.skip_rows}, options.header)

    names = list(table)
    target = names[-1] if options.target is None else find_column(options.target, names, "--target")
    dropped = [find_column(name, names, "--drop") for name in options.drop]
    if target in dropped:
        raise ValueError(f"{target!r} is the target, and is dropped. Name another with --target.")
    if (table := table.drop(columns=dropped)).shape[1] < 2:
        raise ValueError(f"No column is left to predict {target!r} from.")
    asked = {find_column(name, list(table), "--read-as"): how for name, how in options.read_as}
    read_as = _decimal_styles(table.drop(columns=list(asked)), options.decimal, separator) | asked

    try:
        y = read_target(_column(table, target), read_as.pop(target, "number"))
    except ValueError as error:
        raise ValueError(f"{error} Mend those cells, or name another --target.") from None
    if len(known := np.flatnonzero(~np.isnan(y))) > 2 and _ends_in_total(y[known]):
        warnings.warn(f"Left out row {table.index[known[-1]]}, the others' total.", stacklevel=2)
        table, y = table.drop(table.index[known[-1]]), np.delete(y, known[-1])
    table[target] = y
    X, numbers = table.drop(columns=target), table.index.to_numpy()
    return read_dataset(X, table[target], read_as, options.trials, 0, source, numbers)


def _column(table: Any, name: str) -> Column:
    return Column(name, table[name].to_numpy(object))


def _decimal_styles(table: Any, decimal: str | None, separator: str) -> dict[str, str]:
    """Return ``read_as`` for the columns that cannot show their own decimal mark, like 1,234.

    A file has one mark, so the other columns may show it.
    """
    found = {name: decimal_marks(_column(table, name)) for name in table}
    shown = {style: name for name, styles in found.items() if len(styles) == 1 for style in styles}
    if decimal and (against := shown.keys() - {f"decimal {decimal}"}):
        name, style = shown[min(against)], min(against)
        raise ValueError(
            f"Column {name!r} has {found[name][style]!r}, with a {style}. Check --decimal, "
            "or give that column its own --read-as."
        )
    chosen, read_as = [f"decimal {decimal}"] if decimal else list(shown), {}
    for name, styles in found.items():
        if len(styles) < 2:
            continue
        example = styles[NUMBER_STYLES[0]]
        if separator == "," and "," not in example and not decimal:
            read_as[name] = NUMBER_STYLES[0]
        elif len(chosen) == 1:
            read_as[name] = style = chosen[0]
            if not decimal:
                warnings.warn(
                    f"{example!r}, in the column {name!r}, is read with a {style}, like "
                    f"{found[shown[style]][style]!r} in {shown[style]!r}. If not, pass --read-as.",
                    stacklevel=3,
                )
        else:
            raise ValueError(
                f"{example!r}, in the column {name!r}, may have a decimal point or a decimal "
                "comma, and the file does not show which. Pass --decimal point or --decimal comma."
            )
    return read_as


def _ends_in_total(y: np.ndarray) -> bool:
    """Tell whether the last value is the sum of the others, and beyond them, in any language."""
    return bool(np.isclose(y[-1], y[:-1].sum(), rtol=1e-3) and abs(y[-1]) > abs(y[:-1]).max())
