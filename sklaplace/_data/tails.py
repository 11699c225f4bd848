"""Mistakes among a column's or a target's values: placeholders for a gap, and lone absurd values.

Far values that have company are a population, such as large claims or bulk orders, and are data.
"""

from typing import NamedTuple

import numpy as np

#: A gap in a tail is judged only if at least this many others follow it.
LEAST_TAIL = 15
#: Far values with this share of the rows are a population, whatever they look like.
_POPULATION = 0.01

_DECIMALS = [99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99, 1e20, 1e30, 9.969209968386869e36]
_WHOLE = [99, 888, 8888, 88888, *(10**digits - i for digits in range(3, 16) for i in (1, 2, 3))]
_SIZES = np.r_[_WHOLE, _DECIMALS, np.array(_DECIMALS, np.float32), np.finfo(np.float32).max]
_RANGES = 2.0 ** np.array([15, 16, 31, 32, 63])
#: What people and programs write where they have no number, also as single precision holds it.
PLACEHOLDERS = np.r_[_SIZES, -_SIZES, _RANGES - 1, 1 - _RANGES, -_RANGES]


class Evidence(NamedTuple):
    """A lone value lies ``ratio`` times as far out as the rest, beyond a gap of this ``chance``.

    Under 100 rows can prove little, so there a fortyfold gap may have ``chance_if_few``.
    """

    ratio: float
    chance: float
    chance_if_few: float


def placeholders(values: np.ndarray, usual: np.ndarray = PLACEHOLDERS) -> np.ndarray:
    """Mark the ``usual`` placeholders that stand clear of the other values, however many they are.

    A large one lies ten times as far from their median as they do, and a mere 99 or 999 twenty
    times. A negative one needs only two times, or to be the only one below zero.
    """
    named, found = np.isin(values, usual), np.zeros(len(values), bool)
    for value in sorted(np.unique(values[named]), key=abs):
        # Lesser ones that were no placeholders are data, such as a price of 99 beside one of 999.
        rest = values[~named | (~found & (abs(values) < 0.9 * abs(value)))]
        if len(rest) < 2 or not np.ptp(rest):
            continue
        median = np.median(rest)
        reach = np.sort(abs(rest - median))[-3 if len(np.unique(rest)) > 50 else -1]
        ratio = 2 if value < 0 else 20 if value < 1000 and usual is PLACEHOLDERS else 10
        if abs(value - median) >= ratio * reach or value < 0 <= rest.min():
            found |= values == value
    return found


def far_values(values: np.ndarray, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Judge the values beyond a gap that even a power-law tail would not leave.

    Each side is also judged by its own tail, so that a long one does not excuse the other.

    Returns
    -------
    Masks of the mistakes, and of the values that are kept although they may be mistakes.
    """
    signed = values / 2 - np.median(values / 2)
    distances, most = np.abs(signed), max(int(0.03 * len(values)), 1)
    far, doubtful = np.zeros((2, len(values)), bool)
    if np.count_nonzero(distances) > most + LEAST_TAIL:
        far = distances / evidence.ratio >= np.partition(distances, -most - 1)[-most - 1]
    if not far.any():
        return far, doubtful
    sides = distances, signed.clip(0), (-signed).clip(0)
    far &= np.any([side > _unlikely_gap(side, most, evidence) for side in sides], axis=0)
    rest, reach = values[~far], distances[~far].max()
    for side in (far & (signed > 0), far & (signed < 0)):
        own = np.sort(distances[side])
        many = len(own) >= _POPULATION * len(values)
        company = own[1 if many else 2 :]  # So many lie within a factor of ten of each other.
        if not len(tops := company[company / 10 < own[: len(company)]]):
            continue
        group = side & (distances / 100 <= tops[-1])  # A population has a tail of its own.
        suspect = own[0] / 1000 > reach or _are_slips(values[group], rest)
        if not suspect or (many and group.sum() > 2):
            far, doubtful = far & ~group, doubtful | (group & (suspect or not many))
    return far, doubtful


def _are_slips(values: np.ndarray, rest: np.ndarray) -> bool:
    """Tell whether moving their decimal points would put them all among a narrow ``rest``."""
    low, high = np.quantile(rest * np.sign(values[0]), [0.005, 0.995])
    if not 0 < high / 4 < low:
        return False
    return bool((np.log10(abs(values) / low) % 1 <= np.log10(high / low)).all())


def _unlikely_gap(distances: np.ndarray, most: int, evidence: Evidence) -> float:
    """Return the middle of the innermost such gap with at ``most`` so many distances beyond it.

    In a power-law tail, i log(dᵢ / dᵢ₊₁) are independent exponentials of one mean (Rényi). The
    ratio of one to the sum of m others passes x with chance (1 + x)⁻ᵐ.
    """
    logs, n_rows = np.log(np.sort(distances[distances > 0])[::-1]), len(distances)
    gaps, size = -np.diff(logs), min(max(n_rows // 10, LEAST_TAIL), n_rows // 2, 50)
    most = max(min(most, len(gaps) - LEAST_TAIL), 0)
    for last in np.flatnonzero(gaps[:most] >= np.log(evidence.ratio))[::-1]:
        following = gaps[last + 1 :][:size]
        spacings = following @ np.arange(1, len(following) + 1)
        rank = len(np.unique(logs[: last + 1]))  # Copies of a value are no further evidence.
        chance = (1 + rank * gaps[last] / max(spacings, 1e-9)) ** -len(following)
        eased = n_rows < 100 and gaps[last] > np.log(40)
        if chance < (evidence.chance_if_few if eased else evidence.chance):
            return float(np.exp(logs[last] - gaps[last] / 2))
    return np.inf
