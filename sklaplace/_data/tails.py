"""Mistakes among a column's or a target's values: placeholders for a gap, and lone absurd values.

Far values that have company are a population, such as large claims or bulk orders, and are data.
"""

from typing import NamedTuple

import numpy as np

#: A gap in a tail is judged only if at least this many others follow it.
LEAST_TAIL = 15
#: So many rows, within a factor of ten of each other, are a population.
_COMPANY = 3

_NINES = [99, 99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99, 888, 8888, 88888]
_NINES += [10**digits - less for digits in range(3, 16) for less in (1, 2, 3)]
_LIMITS = [2**bits - less for bits in (15, 16, 31, 32, 63) for less in (0, 1)]
_FILLS = [1e20, 1e30, 9.969209968386869e36, np.finfo(np.float32).max]
#: What people and programs write where they have no number, also as single precision holds it.
PLACEHOLDERS = np.outer(
    [-1, 1], np.r_[_NINES, _LIMITS, _FILLS, np.array(_NINES + _FILLS, np.float32)].astype(float)
).ravel()


class Evidence(NamedTuple):
    """A lone value lies ``ratio`` times as far out as the rest, beyond a gap of this ``chance``.

    Under 100 rows can prove little, so there a fortyfold gap may have ``chance_if_few``.
    """

    ratio: float
    chance: float
    chance_if_few: float


def placeholders(values: np.ndarray, usual: np.ndarray = PLACEHOLDERS) -> np.ndarray:
    """Mark the ``usual`` placeholders that stand clear of the other values, however many they are.

    A large one lies five times as far from their median as they do. A negative one needs only two
    times, or to be the only one below zero.
    """
    named = np.isin(values, usual)
    rest = values[~named]
    if not named.any() or len(rest) < 2 or not np.ptp(rest):
        return np.zeros(len(values), bool)
    median = np.median(rest)
    distances, reach = abs(values - median), abs(rest - median).max()
    below = (values < 0) & ((distances >= 2 * reach) | (rest.min() >= 0))
    return named & (below | (distances >= 5 * reach))


def lone_values(values: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Mark the values with no company, beyond a gap that even a power-law tail would not leave.

    Each side is also judged by its own tail, so that a long one does not excuse the other.
    """
    signed = values / 2 - np.median(values / 2)
    distances, most = np.abs(signed), max(int(0.03 * len(values)), 1)
    if np.count_nonzero(distances) <= most + LEAST_TAIL:
        return np.zeros(len(values), bool)
    far = distances / evidence.ratio >= np.partition(distances, -most - 1)[-most - 1]
    if far.any():
        sides = distances, signed.clip(0), (-signed).clip(0)
        far &= distances > 0
        far &= np.any([side > _unlikely_gap(side, most, evidence) for side in sides], axis=0)
    for side in (signed > 0, signed < 0):
        own = np.sort(distances[far & side])
        last = own[_COMPANY - 1 :]
        if len(tops := last[last / 10 < own[: len(last)]]):  # A population has a tail of its own.
            far &= ~side | (distances / 100 > tops[-1])
    return far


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
