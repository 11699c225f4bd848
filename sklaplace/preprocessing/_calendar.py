"""A date's place in the day, the week, the month and the year."""

import numpy as np

from sklaplace.preprocessing._values import DAY, YEAR

#: A pattern can be told from a trend once the training dates span this many of its periods.
_LEAST_CYCLES = 1.5
_PERIODS = {
    "time_of_day": DAY,
    "weekday": 7 * DAY,
    "day_of_month": YEAR / 12,
    "season_sin": YEAR,
    "season_cos": YEAR,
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
    days, clock = np.divmod(np.where(gaps, 0, seconds), DAY)
    dates, turn = days.astype(np.int64).astype("datetime64[D]"), 2 * np.pi * days * DAY / YEAR
    parts = {
        "time_of_day": (clock / 3600 - 12) / 7,
        "weekday": ((days + 3) % 7 - 3) / 2,
        "day_of_month": ((dates - dates.astype("datetime64[M]")).astype(float) - 15) / 9,
        "season_sin": np.sqrt(2) * np.sin(turn),
        "season_cos": np.sqrt(2) * np.cos(turn),
    }
    return np.reshape([parts[name] * ~gaps for name in names], (-1, len(seconds))).T
