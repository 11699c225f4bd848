"""Read one date, time or duration as people and spreadsheets write it.

General parsers swap the day and the month whenever that helps, one cell at a time. This one gives
both readings, so that the whole column can decide.
"""

import datetime as dt
import math
import re
from functools import lru_cache

import pytimeparse2

from sklaplace.preprocessing._values import CLOCK, DATE, DAY, DURATION, INSTANT, time_key

#: In English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTH_NAMES = (
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_MONTHS = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, None)
    if name[:length] != "jui"  # It starts both juin and juillet.
}
_TIME = re.compile(
    r"(?:^|t|,? (?:at )?)(?P<h>\d{1,3}):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<utc>z|utc|gmt)?(?:(?P<zh>[-+]\d\d):?(?P<zm>[0-5]\d)?)?$",
    re.ASCII,
)
_FILLER = re.compile(r"^(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|\b(of|de)\b")
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th|er)\b")
_THREE = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})\.?", re.ASCII)
_YEAR_AND_MONTH = re.compile(r"((?:19|20)\d\d)[-/](\d\d)|(\d\d?)/((?:19|20)\d\d)", re.ASCII)
_IDEOGRAPHS = re.compile(r"(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]", re.ASCII)
_DAYS = re.compile(r"(-?\d{1,6}) days?,? ?\+?(\d+):(\d\d):(\d\d(?:\.\d+)?)", re.ASCII)
_SPAN = re.compile(r"-?(\d+(\.\d+)? ?[a-z]+,? ?){2,}", re.ASCII)
_EPOCH = dt.date(1970, 1, 1)

#: A year, a month and a day, as they are written.
_Fields = tuple[str, str | int, str | int]


def parse_time(text: str) -> tuple[str, float, float] | None:
    """Return tidy lower-case text's kind, and its seconds with the month first and the day first.

    A value is NaN if the text cannot be read that way.

    >>> parse_time("13/01/1970 0:00:05")
    ('dates without a time zone', nan, 1036805.0)
    """
    if text[4:5] == text[7:8] == "-":
        try:
            kind, seconds = time_key(dt.datetime.fromisoformat(text.upper()))
            return kind, seconds, seconds
        except (ValueError, OverflowError):
            pass
    if days := _DAYS.fullmatch(text):
        seconds = DAY * int(days[1]) + 3600 * int(days[2]) + 60 * int(days[3]) + float(days[4])
        return DURATION, seconds, seconds
    if _SPAN.fullmatch(text):
        text = re.sub(r"(?<=[\d ])m\b", "mo", text) if counts_months(text) else text
        if (span := pytimeparse2.parse(text)) is not None:
            return DURATION, float(span), float(span)
    kind, seconds = DATE, 0.0
    if time := _TIME.search(text):
        text, seconds = text[: time.start()], _clock(time)
        if not text:
            return CLOCK, seconds, seconds
        if not seconds <= DAY:
            return None
        if time["utc"] or time["zh"]:
            kind, seconds = INSTANT, seconds - _offset(time)
    if (readings := _fields(text)) is None:
        return None
    return kind, _midnight(readings[0]) + seconds, _midnight(readings[-1]) + seconds


def counts_months(text: str) -> bool:
    """Tell whether ``m`` among durations means months: there are years, but no hours or seconds."""
    return bool(re.search(r"\d ?y", text)) and not re.search(r"\d ?[hs]", text)


@lru_cache
def unit_in_seconds(unit: str | None) -> float:
    """Return the length of a unit such as ``h`` or ``months``, or NaN if it is not one of time."""
    return (
        float(pytimeparse2.parse(f"1{unit}") or math.nan) if unit and unit.isalpha() else math.nan
    )


def utc_offset(text: str) -> float:
    """Return the seconds east of Greenwich that tidy lower-case text ends with, or zero."""
    return (
        _offset(time) if (time := _TIME.search(f"0:00{text}" if text[0] in "+-" else text)) else 0.0
    )


def _offset(time: re.Match[str]) -> float:
    hours = time["zh"] or "0"
    return (3600.0 * abs(int(hours)) + 60 * int(time["zm"] or 0)) * (-1 if hours[0] == "-" else 1)


def _clock(time: re.Match[str]) -> float:
    hours = int(time["h"])
    if time["half"]:
        if hours > 12:
            return math.nan
        hours = hours % 12 + 12 * (time["half"] == "p")
    return 3600 * hours + 60 * int(time["m"]) + float((time["s"] or "0").replace(",", "."))


def _fields(text: str) -> list[_Fields] | None:
    """Return a date's one reading, or that with the month first and that with the day first."""
    if not (found := _THREE.fullmatch(text)):
        text = _ORDINAL.sub("", _FILLER.sub("", text)).strip(" ,")
    if found := found or _THREE.fullmatch(text):
        a, _, b, c = found.groups()
        return [(a, b, c)] if len(a) == 4 else [(c, a, b), (c, b, a)]
    if found := _YEAR_AND_MONTH.fullmatch(text):
        return [(found[1] or found[4], found[2] or found[3], 1)]
    if found := _IDEOGRAPHS.fullmatch(text):
        return [(found[1], found[2], found[3])]
    words, numbers = re.findall(r"[^-/., 0-9]+", text), re.findall("[0-9]+", text)
    if len(words) != 1 or (month := _MONTHS.get(words[0])) is None:
        return None
    if len(numbers) == 2:
        year, day = numbers if len(numbers[0]) == 4 else numbers[::-1]
        return [(year, month, day)]
    return [(numbers[0], month, 1)] if len(numbers) == 1 and len(numbers[0]) == 4 else None


def _midnight(fields: _Fields) -> float:
    """Return the seconds since 1970, or NaN if there is no such day."""
    year, month, day = map(int, fields)
    if len(fields[0]) == 2:
        year += 2000 if year < 69 else 1900  # As POSIX has it.
    elif len(fields[0]) != 4:
        return math.nan
    try:
        return (dt.date(year, month, day) - _EPOCH).total_seconds()
    except (ValueError, OverflowError):
        return math.nan
