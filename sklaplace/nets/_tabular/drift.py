"""How wrong a network will be at later dates, judged by how its outputs moved over earlier ones."""

from collections.abc import Callable

import numpy as np
from scipy.stats import norm
from scipy.stats import t as student

from sklaplace.preprocessing._drift import Drift
from sklaplace.preprocessing._layout import Layout
from sklaplace.preprocessing._values import DAY, YEAR

#: About so many steps cross the training dates, and so many rows are followed through them.
_N_STEPS, _N_ROWS = 48, 64


def measure_drift(
    outputs: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray, layout: Layout, j: int
) -> Drift:
    """Return the variogram of the outputs along a column of dates, about what is forecast.

    Rows are moved through the dates. Over a horizon h, their outputs f changed by f(t + h) − f(t).
    Beyond the last date T, the network forecasts f(T + h) − f(T). The mean square of the difference
    is how wrong that forecast would have been at earlier times, and is given as a share of the
    outputs' variance. Where the calendar has seasons, changes are compared within a season.
    """
    position = int(np.searchsorted(layout.quantities, j))
    (first, last), unit = _range(inputs[:, position]), layout.scale[position]
    span = (last - first) * unit
    # Whole weeks or days keep a row's place in those.
    period = next((size for size in (7 * DAY, DAY) if span >= 8 * size), span / _N_STEPS)
    step = period * max(round(span / _N_STEPS / period), 1)
    n_past = int(span / step + 1e-9) + 1
    seasonal = "season_sin" in layout.calendars.get(j, ())
    cycle = max(round(YEAR / step), 1) if seasonal else 1
    n_ahead = max(min(n_past // 2, n_past - 1 - cycle), 1)

    rows = inputs[np.random.default_rng(0).permutation(len(inputs))[: 16 * _N_ROWS]]
    variance, rows = outputs(rows).var(axis=0).mean() + 1e-12, rows[:_N_ROWS]
    ends = last - (last - rows[:, position]) % (period / unit)
    dates = ends + np.arange(1 - n_past, n_ahead + 1)[:, None] * step / unit
    paths = np.array([outputs(layout.redated(rows, j, own)) for own in dates])

    errors = []
    for h in range(1, n_ahead + 1):
        changes = (paths[h:] - paths[:-h])[:n_past]
        past, forecast = changes[: n_past - h], changes[-1]
        season = (n_past - 1 - np.arange(len(past))) % cycle
        alike = [past[season == own] for own in np.unique(season)]
        spread = sum(len(own) * own.var(axis=0).mean() for own in alike)
        error = spread / max(len(past) - len(alike), 1) + np.mean(
            (forecast - alike[0].mean(0)) ** 2
        )
        # Few stretches of that length fit in the past, so a 90% interval takes Student's t.
        errors.append(error * (student.ppf(0.95, n_past / h) / norm.ppf(0.95)) ** 2)
    counts = np.maximum.accumulate([errors[0] / 2, *errors]) / variance
    return Drift(float(first), float(last), np.arange(n_ahead + 1) * step / unit, counts)


def _range(dates: np.ndarray) -> tuple[float, float]:
    """Return the first and the last date, but for one or two rows far from the others."""
    dates = np.sort(dates)
    steps = np.diff(dates)
    wide = np.flatnonzero(steps > max(np.ptp(dates) / 20, 3 * np.median(steps[steps > 0])))
    first = dates[max((at + 1 for at in wide if at < 2), default=0)]
    last = dates[min((at for at in wide if at >= len(steps) - 2), default=-1)]
    return (first, last) if first < last else (dates[0], dates[-1])
