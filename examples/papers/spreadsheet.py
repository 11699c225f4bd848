"""Read a table of numbers as a spreadsheet saves it, and stop where it has two readings."""

import codecs
import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}

_GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", "–", "—", "."}
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum|average|mean)\W*", re.IGNORECASE)
_CURRENCY = re.compile("[$€£¥]")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)"
        rf"([{mark}]\d*)?(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


class Table(NamedTuple):
    """The features, with NaN for gaps; the target; their names; and what was left out."""

    X: np.ndarray
    y: np.ndarray
    features: list[str]
    target: str
    notes: list[str]


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Cell(NamedTuple):
    """A cell, and its value under each decimal mark that can read it."""

    line: int
    column: str
    text: str
    readings: dict[str, float]

    def __str__(self) -> str:
        return f"{self.text!r} (line {self.line}, column {self.column!r})"


def read_table(
    path: str | Path,
    *,
    target: str | None = None,
    drop: Collection[str] = (),
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
) -> Table:
    """Read the file's numeric columns. ``ValueError`` names what prevents that, and the remedy."""
    notes: list[str] = []
    rows, separator = _split(_decode(Path(path).read_bytes()), separator)
    names, rows = _name_columns(_trim(rows, notes), header, notes)
    target = names[-1] if target is None else _find(target, names)
    dropped = {_find(name, names) for name in drop}
    if target in dropped:
        raise ValueError(f"{target!r} is the target, and is dropped. Name another with --target.")

    columns = {}
    for j, name in enumerate(names):
        if name not in dropped:
            cells = [_Cell(line, name, row[j], _readings(row[j])) for line, row in rows]
            if _is_numeric(cells):
                columns[name] = cells
            elif name == target:
                raise ValueError(
                    f"The target, {name!r}, holds no numbers: it starts with {cells[0]}. "
                    "Name another column with --target."
                )
            else:
                notes.append(f"Left out the column {name!r}, which holds no numbers.")
    if len(columns) < 2:
        raise ValueError(f"No column of numbers is left to predict {target!r} from.")

    mark = decimal or _decimal_mark([c for cells in columns.values() for c in cells], separator)
    values = {name: [_value(cell, mark) for cell in cells] for name, cells in columns.items()}
    y = np.array(values.pop(target))
    X, known = np.array(list(values.values())).T, ~np.isnan(y)
    if not known.all():
        notes.append(f"Left out {(~known).sum()} row(s) with no {target!r}.")
    return Table(X[known], y[known], list(values), target, notes)


def _decode(content: bytes) -> str:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("This is a workbook or an archive, not text. Save it as CSV.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if b"\0" in content:
        raise ValueError(
            "This is not text in a known encoding: it has NUL bytes. Save it as CSV in UTF-8."
        )
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:  # What Excel writes on Windows; digits are the same in all such.
        return content.decode("cp1252", errors="replace")


def _split(text: str, separator: str | None) -> tuple[list[_Row], str]:
    """Return the rows that are not empty, and the name of the separator."""
    text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a")
    if declared := re.match(r'"?sep=(.)"?(?=\n)', text):
        text = text[declared.end() :]
        separator = separator or {v: k for k, v in SEPARATORS.items()}.get(declared[1])
    if not text.strip():
        raise ValueError("The file is empty.")
    if separator:
        return _rows(text, separator), separator

    splits = {name: _rows(text, name) for name in SEPARATORS}
    fitting = [name for name, rows in splits.items() if _width(rows) > 1]
    if not fitting:
        raise ValueError(
            f"Most lines have one column, under each of the separators {', '.join(SEPARATORS)}. "
            "It takes a feature and a target."
        )
    # Commas and spaces also occur within numbers and names, so the others come first. But a
    # separator that leaves no column of numbers is only a character of some text.
    separator = next((name for name in fitting if _has_numbers(splits[name])), fitting[0])
    if separator == "comma" and _is_grid(splits["space"]):
        if _is_grid(splits["comma"]):
            raise ValueError(
                f"Line {splits['comma'][-1].line} holds numbers whether commas or spaces separate "
                "them. Pass --separator comma or --separator space."
            )
        separator = "space"
    return splits[separator], separator


def _rows(text: str, separator: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=SEPARATORS[separator], skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            cells = [" ".join(cell.split()) for cell in cells]
            if any(cells):
                rows.append(_Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {line} cannot be read: {error}. Is a quote left open?") from None
    return rows


def _width(rows: list[_Row]) -> int:
    """Return the commonest number of cells, and the greatest of those that tie."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _has_numbers(rows: list[_Row]) -> bool:
    return 2 * sum(any(map(_readings, row.cells)) for row in rows) > len(rows)


def _is_grid(rows: list[_Row]) -> bool:
    """Return whether the rows are equally long, and all numbers below the first."""
    cells = (cell for row in rows[1:] for cell in row.cells)
    even = len({len(row.cells) for row in rows}) == 1 and _width(rows) > 1
    return even and all(_readings(cell) and not cell.endswith(",") for cell in cells)


def _trim(rows: list[_Row], notes: list[str]) -> list[_Row]:
    """Return the table alone: without titles, footnotes, totals and empty columns."""

    def is_remark(row: _Row) -> bool:
        filled = [cell for cell in row.cells if cell]
        return filled[0].startswith("# ") or (len(filled) == 1 and not _readings(filled[0]))

    def is_total(row: _Row) -> bool:
        return bool(_TOTAL.fullmatch(next(filter(None, row.cells))))

    start, end = 0, len(rows)
    while start < end and is_remark(rows[start]):
        start += 1
    while start < end and (is_remark(rows[end - 1]) or is_total(rows[end - 1])):
        end -= 1
    for line, cells in rows[:start] + rows[end:]:
        notes.append(f"Left out line {line}, which starts with {next(filter(None, cells))!r}.")
    if len(rows := rows[start:end]) < 2:
        raise ValueError("The file has no rows of two or more columns under its first.")

    # Empty cells at the end of a line may be there or not, but no value may lack its column.
    usual = _width(rows)
    width = max(j for row in rows if len(row.cells) == usual for j in _filled(row)) + 1
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"Line {line} has {len(cells)} cells, but most lines have {width}. Look for a "
                "missing or extra separator, an open quote, or a decimal comma without quotes; "
                "or pass --separator."
            )
    used = sorted({j for row in rows for j in _filled(row)})
    return [_Row(line, [cells[j] for j in used]) for line, cells in rows]


def _filled(row: _Row) -> list[int]:
    return [j for j, cell in enumerate(row.cells) if cell]


def _name_columns(
    rows: list[_Row], header: bool | None, notes: list[str]
) -> tuple[list[str], list[_Row]]:
    """Return the columns' names, which are 1, 2 and so on without a header, and the data."""
    (line, first), rest = rows[0], rows[1:]
    if header is None:
        words = [j for j, text in enumerate(first) if not _readings(text) and not _is_gap(text)]
        header = any(_readings(row.cells[j]) for j in words for row in rest)
        if not header and (words or first == [str(j) for j in range(len(first))]):
            raise ValueError(
                f"Line {line}, {first[:6]}, could be the columns' names or a row of data. "
                "Pass --header or --no-header."
            )
    if not header:
        notes.append("There is no header, so the columns are named 1, 2 and so on.")
        return [str(j + 1) for j in range(len(first))], rows

    if repeats := [row.line for row in rest if row.cells == first]:
        notes.append(f"Left out the header's {len(repeats)} repeat(s), from line {repeats[0]}.")
        rest = [row for row in rest if row.cells != first]
    if not rest:
        raise ValueError("The file has a header, and no rows.")
    if not first[0]:  # pandas and R write the row's number so.
        notes.append("Left out the first column, which has no name, as the rows' index.")
        first, rest = first[1:], [_Row(line, cells[1:]) for line, cells in rest]
    for j, name in enumerate(first):
        if not name or first.count(name) > 1:
            fault = f"the name {name!r} twice" if name else f"no name after {first[j - 1]!r}"
            raise ValueError(
                f"The header, on line {line}, has {fault}. It must be one line, with a name of "
                "its own for each column."
            )
    return first, rest


def _find(name: str, names: list[str]) -> str:
    alike = [other for other in names if other.casefold() == name.strip().casefold()]
    if name not in names and len(alike) != 1:
        raise ValueError(f"There is no column {name!r}. The columns are {names}.")
    return name if name in names else alike[0]


def _is_gap(text: str) -> bool:
    return text.casefold() in _GAPS


def _readings(text: str) -> dict[str, float]:
    """Return the text's value under each decimal mark that makes it a finite number."""
    text = _CURRENCY.sub("", text).replace("−", "-").strip()
    if text.startswith("(") and text.endswith(")"):  # An accountant's minus.
        text = "-" + text[1:-1].strip()
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").strip()
    values = {
        mark: float(re.sub(rf"[^\deE+{mark}-]", "", text).replace(",", ".")) / scale
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def _is_numeric(cells: list[_Cell]) -> bool:
    """Return whether the column has numbers; it may not have both them and text."""
    numbers = [cell for cell in cells if cell.readings]
    words = [cell for cell in cells if not cell.readings and not _is_gap(cell.text)]
    if numbers and words:
        raise ValueError(
            f"{words[0]} is not a number, though {len(numbers)} cell(s) of its column are, such as "
            f"{numbers[0].text!r}. Mend or empty it, or pass --drop {words[0].column!r}."
        )
    currencies = {sign: cell for cell in numbers for sign in _CURRENCY.findall(cell.text)}
    if len(currencies) > 1:
        one, other, *_ = currencies.values()
        raise ValueError(f"{one} and {other} are in different currencies. Convert one.")
    return bool(numbers)


def _decimal_mark(cells: list[_Cell], separator: str) -> str:
    """Return the decimal mark, which cells like 0,5 or 1,234.5 give away, but not 1,234."""
    witnesses = {next(iter(c.readings)): c for c in reversed(cells) if len(c.readings) == 1}
    if len(witnesses) > 1:
        raise ValueError(
            f"{witnesses['.']} has a decimal point, but {witnesses[',']} has a decimal comma. "
            "Use one of them throughout."
        )
    if witnesses:
        return next(iter(witnesses))
    for cell in cells:
        # Where commas separate the cells, a point is a decimal point.
        if len(set(cell.readings.values())) > 1 and (separator != "comma" or "," in cell.text):
            low, high = sorted(cell.readings.values(), key=abs)
            raise ValueError(
                f"{cell} could be {low:g} or {high:g}, and no other cell tells which. "
                "Pass --decimal point or --decimal comma."
            )
    return "."


def _value(cell: _Cell, mark: str) -> float:
    if cell.readings and mark not in cell.readings:
        raise ValueError(
            f"{cell} is not a number if {mark!r} is the decimal mark. Check --decimal."
        )
    return cell.readings.get(mark, math.nan)
