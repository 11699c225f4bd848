"""Find the columns of whole numbers that only label the rows."""

import re
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import norm
from sklearn.preprocessing import scale

_NAME = re.compile(
    r"(?i:(^|[\W_])id|^id[\W_].*|^index|^unnamed: \d.*|^(row|sl|sr|s|serial)?[\W_]*(no|nr)\.?"
    r"|^row[\W_]?(names?|num(ber)?)?|^#|^|^level_0|^__index_level_0__|^\.\.\.1)$|[a-z](Id|ID)$"
)
_LEAST_ROWS, _LEAST_TIES, _SMALL_TABLE = 30, 7, 300
#: How often a column without an effect may seem to have one.
_CHANCE = 2e-3


def is_named_as_one(name: Any) -> bool:
    """Tell whether a column's name is that of an identifier, or of a saved index.

    ``NO`` and ``NR`` in capitals are as likely to be measurements, such as of nitric oxide.
    """
    return bool(_NAME.search(str(name))) and name not in ("NO", "NR")


def could_be_one(values: np.ndarray, name: Any) -> bool:
    """Tell whether whole numbers are all different by design: measurements would have had ties."""
    n = len(values)
    if n < _LEAST_ROWS or (values[:_LEAST_ROWS] % 1).any() or (values % 1).any():
        return False
    distinct = len(np.unique(values))
    if is_named_as_one(name):
        return 2 * distinct > n
    years = values.min() > 1500 and values.max() < 2200
    return distinct == n and n**2 / 2 >= _LEAST_TIES * np.ptp(values) and not years


def has_effect(values: np.ndarray, rest: np.ndarray, others: np.ndarray) -> bool:
    """Tell whether ``rest``, what the ``others`` leave of the targets, depends on the values.

    That may be a trend in its mean, in its size or in a slope; or any pattern that makes neighbours
    alike. Ranks keep long tails from passing for one, but in a small table they would hide a jump.
    """
    order = values.argsort(kind="stable")
    ranks = scale(rest.argsort(axis=0).argsort(axis=0).astype(float))[order]
    trend, others = scale(np.arange(len(values), dtype=float)), others[order].clip(-3, 3)
    alike = (ranks[1:] * ranks[:-1]).sum(axis=0)
    slopes = (trend[:, None] * scale(others)).T @ ranks if others.size else alike
    tests = [trend @ ranks, trend @ scale(abs(ranks)), alike, slopes]
    return (len(values) <= _SMALL_TABLE and _has_jump(scale(rest)[order])) or any(
        2 * norm.sf(abs(sums).max() / len(values) ** 0.5) * sums.size * len(tests) < _CHANCE
        for sums in tests
    )


def _has_jump(rest: np.ndarray) -> bool:
    """Tell whether four neighbours stand out more than they do in any of many shuffles."""
    orders = np.tile(np.arange(len(rest)), (round(1 / _CHANCE), 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    sums = abs(sliding_window_view(rest[orders], 4, axis=1).sum(axis=-1)).max(axis=(1, 2))
    return bool(sums[0] > sums[1:].max() + 1e-9)
