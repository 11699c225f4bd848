"""Read one number as people and spreadsheets write it."""

import math
import re

_CURRENCY = (
    r"[a-z]{0,2}[$€£¥₹₩₽₺₪₫฿₴₦₱]|kr\.?|fr\.|rs\.?|zł|kč|円|元"
    r"|usd|eur|gbp|jpy|cny|chf|cad|aud|nzd|inr|brl|mxn|sek|nok|dkk|pln|czk|huf|zar|krw|hkd|sgd"
)
_NUMBER = re.compile(
    rf"(?P<before>[-+(]?) ?(?P<currency>{_CURRENCY})? ?(?P<between>[-+(]?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?)\.?(?P<exponent>e[-+]?[0-9]{1,3})?"
    rf" ?(?P<unit>{_CURRENCY}|[%‰]|°?[a-zμ]{{1,10}}[23]?(?:/[a-z]{{1,5}}[23]?)?|°)?(?P<after>[-)]?)"
)
#: Thousands come in threes; with commas, also in India's twos.
_WITH_POINT = re.compile(r"(\d*|[1-9]\d{0,2}([,' ])\d{3}(\2\d{3})*|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?")
_WITH_COMMA = re.compile(r"(\d*|[1-9]\d{0,2}([.' ])\d{3}(\2\d{3})*)(,\d+)?")
_SEPARATORS = str.maketrans("", "", ".,' ")
_SIGNS = {"": 1, "+": 1, "-": -1, "()": -1}
_BOOLEANS = {"true": 1.0, "false": 0.0}
_NO_CENTS = re.compile(r"(?<=\d)[.,]--?(?= |$)")
#: Digits that start with a zero, are too many for a float, make a phone number or an IP address,
#: or have a bare "e" among them, are more often a code than a quantity.
_CODE = re.compile(r"0\d+[a-z]*|\d{16,}|\+\d{10,}|\d+e\d+|((25[0-5]|2[0-4]\d|1?\d?\d)(\.|$)){4}")
#: Whole numbers with a letter or a sign after them, and lists of ticked boxes.
_LABEL = re.compile(r"\d+[a-z]*[-+]?")
_LIST = re.compile(r"\d\d?(,\d\d?)+")


def parse_number(text: str) -> tuple[str, float, float] | None:
    """Return tidy lower-case text's unit, and its value with a decimal point and with a comma.

    A value is NaN if the text cannot be read that way.

    >>> parse_number("($1,234)"), parse_number("1.234,5 kg")
    (('$', -1234.0, -1.234), ('kg', nan, 1234.5))
    """
    if text in _BOOLEANS:
        return "", _BOOLEANS[text], _BOOLEANS[text]
    if not (found := _NUMBER.fullmatch(_NO_CENTS.sub("", text))):
        return None
    before, currency, between, digits, exponent, unit, after = found.groups("")
    sign = _SIGNS.get(before + between + after)
    if sign is None or (currency and unit and not is_currency(unit)):
        return None

    def value(pattern: re.Pattern[str], decimal: str) -> float:
        if not pattern.fullmatch(digits):
            return math.nan
        whole, _, fraction = digits.partition(decimal)
        number = sign * float(f"{whole.translate(_SEPARATORS)}.{fraction}{exponent}")
        return number if math.isfinite(number) else math.nan

    return unit or currency, value(_WITH_POINT, "."), value(_WITH_COMMA, ",")


def is_currency(unit: str) -> bool:
    """Tell whether a unit is money, whose sign a column may have on only some of its cells."""
    return bool(re.fullmatch(_CURRENCY, unit))


def is_code(text: str) -> bool:
    """Tell whether digits are a label, such as a postal code, and no quantity."""
    return bool(_CODE.fullmatch(text))


def could_be_label(text: str, *, lists: bool) -> bool:
    """Tell whether text may be a label, as ``2-`` and ``12b`` may; with ``lists``, ``1,2`` too."""
    if lists and _LIST.fullmatch(text):
        boxes = list(map(int, text.split(",")))
        return boxes == sorted(set(boxes))
    return bool(_LABEL.fullmatch(text)) or is_code(text)
