"""A spreadsheet's text file as a table of text. The encoder reads the numbers.

Messages name the command's flags, and count rows as a spreadsheet does, from 1.
"""

import csv
import io
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from sklaplace._extras import import_extra
from sklaplace.preprocessing._cells import parse, tidy
from sklaplace.preprocessing._values import CATEGORY, NUMBER

SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}
#: What spreadsheets write for western languages. Any other code page changes only the letters.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SAMPLE_CHARACTERS = 20_000
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum|average|mean)\W*", re.IGNORECASE)

Rows = dict[int, list[str]]


def read_rows(path: Path, encoding: str | None, separator: str | None) -> tuple[Rows, str]:
    """Return each row's cells by its number, and the character that separated them."""
    normalizer = import_extra("charset_normalizer", "experiments", "Reading a file")
    clevercsv = import_extra("clevercsv", "experiments", "Reading a file")
    encodings = [encoding] if encoding else _ENCODINGS
    decoded = normalizer.from_path(path, cp_isolation=encodings, threshold=1.0).best()
    if decoded is None:
        raise ValueError(
            f"This is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save a workbook "
            "as CSV, unpack an archive, or name the file's encoding with --encoding."
        )
    if not (text := str(decoded)).strip():
        raise ValueError("The file is empty.")
    if "\0" in text:
        raise ValueError("The text has NUL characters. Name the file's encoding with --encoding.")
    allowed = [SEPARATORS[separator]] if separator else list(SEPARATORS.values())
    dialect = clevercsv.Detector().detect(text[:_SAMPLE_CHARACTERS], allowed)
    if not (mark := allowed[0] if separator else dialect and dialect.delimiter):
        raise ValueError("No separator shows between the columns. Name it with --separator.")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=mark, skipinitialspace=True)
    try:
        return {number: list(map(tidy, cells)) for number, cells in enumerate(reader, 1)}, mark
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num}: {error}. Is a quote left open?") from None


def to_table(rows: Rows, header: bool | None) -> Any:
    """Return a frame of text, indexed by the rows' numbers, without what is no row of the table."""
    pandas = import_extra("pandas", "experiments", "Reading a file")
    # A title or a footnote fills one cell, whereas a row needs a feature and a target.
    remarks = [number for number, cells in rows.items() if sum(map(bool, cells)) == 1]
    kept = {number: cells for number, cells in rows.items() if sum(map(bool, cells)) > 1}
    if len(kept) < 2 or len(remarks) > len(kept):
        raise ValueError(
            "The file has no rows of two or more columns under its first. It takes a feature and "
            "a target; if they are there, name what separates them with --separator."
        )
    while kept and _TOTAL.fullmatch(next(filter(None, kept[last := max(kept)]))):
        remarks.append(last)
        del kept[last]
    _check_widths(kept)
    table = pandas.DataFrame.from_dict(kept, orient="index").fillna("")
    table = table.loc[:, table.ne("").any()]
    if _has_header(table) if header is None else header:
        names = table.iloc[0]
        remarks += list(table.index[table.eq(names).all(axis=1)][1:])
        table = _named(table[table.ne(names).any(axis=1)], list(names), names.name)
    else:
        warnings.warn("There is no header, so the columns are named 1, 2 and so on.", stacklevel=2)
        table.columns = [str(j + 1) for j in range(table.shape[1])]
    if remarks:
        shown = [f"{n} ({next(filter(None, rows[n]))[:40]!r})" for n in sorted(remarks)[:5]]
        warnings.warn(
            f"Left out {len(remarks)} title(s), note(s), total(s) or repeated header(s): row "
            f"{', '.join(shown)}{', ...' * (len(remarks) > 5)}.",
            stacklevel=2,
        )
    return table


def find_column(name: str, names: list[str], flag: str) -> str:
    """Return the column of this name, or else the only one that differs in case or spaces."""
    alike = [other for other in names if other.casefold() == tidy(name).casefold()]
    if name not in names and len(alike) != 1:
        raise ValueError(f"There is no column {name!r} for {flag}. The columns are {names}.")
    return name if name in names else alike[0]


def _check_widths(rows: Rows) -> None:
    """Refuse rows whose cells would land in the wrong columns. Empty ones at the end are spare."""
    usual = Counter(map(len, rows.values())).most_common(1)[0][0]
    filled = {n: max(j + 1 for j, cell in enumerate(cells) if cell) for n, cells in rows.items()}
    width = max(filled[number] for number, cells in rows.items() if len(cells) == usual)
    for number, cells in rows.items():
        if len(cells) < width or filled[number] > width:
            raise ValueError(
                f"Row {number} has {len(cells)} cells, but most rows have {width}. Look for a "
                "missing or extra separator, an open quote, or a decimal comma without quotes. "
                "Pass --skip-rows for lines above the table, or name the --separator."
            )


def _has_header(table: Any) -> bool:
    """Tell whether the first row has names: words, where the rows below have numbers or dates."""
    first, below = table.iloc[0].tolist(), table.iloc[1:21]
    kinds = [parse(cell).kind for cell in first]
    words = [j for j, kind in enumerate(kinds) if kind == CATEGORY]
    if any(parse(cell).kind == NUMBER for j in words for cell in below.iloc[:, j]):
        return True
    if words or first == [str(j) for j in range(len(first))]:
        raise ValueError(
            f"Row {table.index[0]}, {first[:6]}, could be the columns' names or a row of data. "
            "Pass --header or --no-header, or --skip-rows if it is above the table."
        )
    return False


def _named(table: Any, names: list[str], row: int) -> Any:
    if not names[0] and all(names[1:]):  # pandas and R write the rows' index so.
        warnings.warn("Left out the first column, which has no name, as an index.", stacklevel=3)
        table, names = table.iloc[:, 1:], names[1:]
    for j, name in enumerate(names):
        if not name or names.count(name) > 1:
            fault = f"the name {name!r} twice" if name else f"no name for column {j + 1}"
            raise ValueError(
                f"Row {row}, read as the header, has {fault}. Give each column a name of its own, "
                f"or pass --skip-rows {row} if the names are further down."
            )
    return table.set_axis(names, axis=1)
