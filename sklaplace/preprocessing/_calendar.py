"""A date's place in the day, the week, the month and the year."""

import numpy as np

_DAY = 86_400
_YEAR = 365.2425 * _DAY
#: A pattern can be told from a trend once the training dates span this many of its periods.
_LEAST_CYCLES = 1.5
_PERIODS = {
    "time_of_day": _DAY,
    "weekday": 7 * _DAY,
    "day_of_month": _YEAR / 12,
    "season_sin": _YEAR,
    "season_cos": _YEAR,
}


def useful_parts(seconds: np.ndarray) -> tuple[str, ...]:
    """Return the parts of the calendar that vary and recur in the training dates."""
    seconds = seconds[~np.isnan(seconds)]
    names = [name for name, period in _PERIODS.items() if np.ptp(seconds) >= _LEAST_CYCLES * period]
    # The threshold leaves out a time of day that only summer time moves, and the like.
    spans = np.ptp(calendar(seconds, tuple(names)), axis=0)
    return tuple(name for name, span in zip(names, spans, strict=True) if span > 0.2)


def calendar(seconds: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """Return the named parts, each of about unit deviation, and zero in the gaps."""
    gaps = np.isnan(seconds)
    days, clock = np.divmod(np.where(gaps, 0, seconds), _DAY)
    dates, turn = days.astype(np.int64).astype("datetime64[D]"), 2 * np.pi * days * _DAY / _YEAR
    parts = {
        "time_of_day": (clock / 3600 - 12) / 7,
        "weekday": ((days + 3) % 7 - 3) / 2,
        "day_of_month": ((dates - dates.astype("datetime64[M]")).astype(float) - 15) / 9,
        "season_sin": np.sqrt(2) * np.sin(turn),
        "season_cos": np.sqrt(2) * np.cos(turn),
    }
    return np.reshape([parts[name] * ~gaps for name in names], (-1, len(seconds))).T
