"""A spreadsheet's text file as a table of text. The encoder reads the numbers.

Messages name the command's flags, and count rows as a spreadsheet does, from 1.
"""

import csv
import io
import math
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from sklaplace._extras import import_extra
from sklaplace.preprocessing._cells import parse, tidy
from sklaplace.preprocessing._values import CATEGORY, NUMBER

SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}
#: What spreadsheets write for western languages, beside UTF-16 with its byte-order mark.
_ENCODINGS = ["utf-8", "windows-1252"]
_SAMPLE_CHARACTERS = 20_000
#: The label of a row that sums up others, as in "Bonn Total".
_SUMMARY = re.compile(
    r"(\S+ ){0,3}"
    r"((sub-?)?total[es]?|totaal|sum|summe|gesamt\w*|average|mean|mittelwert|moyenne)\W*",
    re.IGNORECASE,
)
#: So many rows may follow the last total, such as a count and a maximum.
_MOST_AFTER_SUMMARY = 4

Rows = dict[int, list[str]]


def read_text(path: Path, encoding: str | None) -> str:
    """Return a file's text."""
    bs4 = import_extra("bs4", "experiments", "Reading a file")
    named = [encoding] if encoding else []
    decoded = bs4.UnicodeDammit(path.read_bytes(), named, user_encodings=_ENCODINGS)
    text, found = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if "\0" in text or (encoding and found != encoding.lower()):
        raise ValueError(
            f"This is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save a workbook "
            "as CSV, unpack an archive, or name the file's encoding with --encoding."
        )
    if not text.strip():
        raise ValueError("The file is empty.")
    if not (encoding or found.startswith("utf")):
        warnings.warn(f"Read as {found}. If letters are wrong, pass --encoding.", stacklevel=2)
    return text


def split_rows(text: str, separator: str | None) -> tuple[Rows, str]:
    """Return each row's cells by its number, and the character that separated them."""
    mark = SEPARATORS[separator] if separator else _find_separator(text)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=mark, skipinitialspace=True)
    try:
        rows = dict(enumerate(reader, 1))
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num}: {error}. Is a quote left open?") from None
    for number, cells in rows.items():
        if any("\n" in cell and cell.count(mark) >= len(cells) - 1 for cell in cells):
            warnings.warn(
                f"Row {number} has a cell that runs over several lines. If a stray quote has "
                "swallowed rows there, remove it.",
                stacklevel=2,
            )
            break
    return {n: [" ".join(cell.split()) for cell in cells] for n, cells in rows.items()}, mark


def to_table(rows: Rows, header: bool | None) -> Any:
    """Return a frame of text, indexed by the rows' numbers, without what is no row of the table."""
    pandas = import_extra("pandas", "experiments", "Reading a file")
    filled = {number: [cell for cell in cells if cell] for number, cells in rows.items()}
    remarks = [n for n, cells in filled.items() if len(cells) == 1 and not _is_number(cells[0])]
    kept = {n: rows[n] for n in sorted({n for n in rows if filled[n]} - set(remarks))}
    if 2 * sum(len(filled[number]) > 1 for number in kept) <= max(2, len(kept) + len(remarks)):
        raise ValueError(
            "Most rows have under two columns. It takes a feature and a target; if they are there, "
            "name what separates them with --separator."
        )
    remarks += (summaries := _summaries({n: filled[n][0] for n in list(kept)[1:]}))
    kept = {n: cells for n, cells in kept.items() if n not in summaries}
    width = _width(kept)
    table = pandas.DataFrame([cells[:width] for cells in kept.values()], index=list(kept))
    table = table.loc[:, table.ne("").any()]
    if _has_header(table) if header is None else header:
        names = table.iloc[0]
        remarks += list(table.index[table.eq(names).all(axis=1)][1:])
        table = _named(table[table.ne(names).any(axis=1)], list(names), names.name)
    else:
        warnings.warn("There is no header, so the columns are named 1, 2 and so on.", stacklevel=2)
        table.columns = [str(j + 1) for j in range(table.shape[1])]
    if remarks:
        shown = [f"{number} ({filled[number][0][:40]!r})" for number in sorted(remarks)[:5]]
        warnings.warn(
            f"Left out {len(remarks)} title(s), note(s), total(s) or repeated header(s): row "
            f"{', '.join(shown)}{', ...' * (len(remarks) > 5)}.",
            stacklevel=2,
        )
    return table


def find_column(name: str, names: list[str], flag: str) -> str:
    """Return the column of this name, or else the only one that differs in case or spaces."""
    alike = [other for other in names if tidy(other).casefold() == tidy(name).casefold()]
    if name not in names and len(alike) != 1:
        raise ValueError(f"There is no column {name!r} for {flag}. The columns are {names}.")
    return name if name in names else alike[0]


def _find_separator(text: str) -> str:
    clevercsv = import_extra("clevercsv", "experiments", "Reading a file")
    dialect = clevercsv.Detector().detect(text[:_SAMPLE_CHARACTERS], list(SEPARATORS.values()))
    if not (dialect and dialect.delimiter):
        raise ValueError("No separator shows between the columns. Name it with --separator.")
    return str(dialect.delimiter)


def _is_number(cell: str) -> bool:
    return parse(cell).kind == NUMBER


def _summaries(labels: dict[int, str]) -> set[int]:
    """Find the totals by the rows' first cells. A label that recurs is a category."""
    counts = Counter(labels.values())
    single = {number for number, label in labels.items() if counts[label] == 1}
    found = {number for number in single if _SUMMARY.fullmatch(labels[number])}
    last = max(found, default=math.inf)
    after = {number for number in labels if number > last}
    worded = (number in single and not _is_number(labels[number]) for number in after)
    return found | after if len(after) <= _MOST_AFTER_SUMMARY and all(worded) else found


def _width(rows: Rows) -> int:
    """Return the number of columns, and refuse a row of more or fewer, but for empty last cells."""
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
    return width


def _has_header(table: Any) -> bool:
    """Tell whether the first row has names: words, where the rows below have numbers."""
    first, below = table.iloc[0].tolist(), table.iloc[1:21]
    kinds = [parse(cell).kind for cell in first]
    words = [j for j, kind in enumerate(kinds) if kind == CATEGORY]
    if any(_is_number(cell) for j in words for cell in below.iloc[:, j]):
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
