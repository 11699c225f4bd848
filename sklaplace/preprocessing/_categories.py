"""Choose the frequent categories for one-hot encoding, and keep hashes of the rare ones."""

import re
from collections.abc import Iterable
from itertools import compress

import numpy as np

from sklaplace._data.duplicates import hashes
from sklaplace.preprocessing._values import Key, kind_of

MAX_REMEMBERED = 10_000
MIN_IDENTIFIERS = 10
UNSEEN = -1
#: Words, and single ideographs, which no space separates.
TOKEN = r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+"
_ROUTINE = 0.05

_DECIMAL = re.compile(r"\s*[-+]?\d*\.\d+([eE][-+]?\d+)?\s*")
_WHOLE = re.compile(r"\s*[-+]?\d+\s*")


def learn_vocabulary(
    codes: np.ndarray,
    keys: list[Key],
    weights: np.ndarray,
    max_categories: int,
    *,
    least_share: float = 0.0,
    routine: bool = False,
) -> tuple[list[Key], np.ndarray | None]:
    """Return the categories that get a column, and hashes of the rare ones.

    The hashes are None if there are too many, or new values are ``routine``, as they are among
    identifiers. Any new value then counts as rare, and not as unseen.
    """
    present = codes >= 0
    rows = np.bincount(codes[present])
    mass = np.bincount(codes[present], weights[present])
    singles = count_singles(codes)
    routine = routine or bool(singles >= MIN_IDENTIFIERS and 2 * singles > rows.sum())
    candidates = np.flatnonzero(rows > 1) if routine else np.arange(len(keys))
    # Ties go by value, so the order of the rows does not matter.
    ranked = sorted(candidates.tolist(), key=lambda i: (-mass[i], _order(keys[i])))
    size = min(max_categories, int((mass[candidates] >= least_share * weights.sum()).sum()))
    common = sorted((keys[i] for i in ranked[:size]), key=_order)
    if routine or len(ranked) - size > MAX_REMEMBERED:
        return common, None
    return common, np.sort(fingerprints(keys[i] for i in ranked[size:]))


def learn_ranks(
    codes: np.ndarray, keys: list[Key], levels: list[Key]
) -> tuple[np.ndarray, tuple[list[Key], np.ndarray]]:
    """Return each row's rank among ordered ``levels``, and those with their ranks standardised."""
    rank = {level: i for i, level in enumerate(levels)}
    values = np.array([*(rank.get(key, np.nan) for key in keys), np.nan])[codes]
    return values, (levels, (np.arange(len(levels)) - np.nanmean(values)) / np.nanstd(values))


def count_singles(codes: np.ndarray) -> int:
    """Count the rows whose value occurs once.

    Their share estimates how often a new row's value is new (Good and Turing).
    """
    return int(np.count_nonzero(np.bincount(codes[codes >= 0]) == 1))


def how_unusual(codes: np.ndarray) -> float:
    """Return 1 if a new value would be unheard of, less if some are to be expected, and then 0.

    Where new values are routine, held-out rows have shown the model what they cost.
    """
    singles = count_singles(codes)
    if singles < MIN_IDENTIFIERS:
        return 1.0
    rate = singles / len(codes)
    return 0.0 if rate >= _ROUTINE else 1 - rate / (2 * _ROUTINE)


def least_share_among_new(codes: np.ndarray, max_categories: int) -> float:
    """Return the share that a value needs for an output of its own, where new ones are routine.

    A few categories with many typing errors keep theirs. Surnames do not: each would be noise.
    """
    shares = np.bincount(codes[codes >= 0]) / np.count_nonzero(codes >= 0)
    return 1 / max_categories if shares[shares >= 1 / max_categories].sum() > 2 / 3 else np.inf


def are_prose(codes: np.ndarray, keys: list[Key]) -> bool:
    """Tell whether values are better known by their words: they are long, or several and new."""
    words = np.mean(
        [len(re.findall(TOKEN, str(key)[:200])) for key in keys[:: len(keys) // 500 + 1]]
    )
    return bool(words >= 4 or (words >= 1.5 and len(keys) > 0.3 * np.count_nonzero(codes >= 0)))


class Slots:
    """Gives a key's position in ``common``, else ``len(common)`` if rare, else ``UNSEEN``."""

    def __init__(self, common: list[Key], rare: np.ndarray | None) -> None:
        self._position = {key: i for i, key in enumerate(common)}
        self._default = len(common) if rare is None else UNSEEN
        self._rare = None if rare is None or not len(rare) else np.sort(rare)

    def __call__(self, keys: list[Key]) -> list[int]:
        slots = [self._position.get(key, self._default) for key in keys]
        if self._rare is not None and UNSEEN in slots:
            others = [i for i, slot in enumerate(slots) if slot == UNSEEN]
            found = fingerprints(keys[i] for i in others)
            is_rare = self._rare.take(self._rare.searchsorted(found), mode="clip") == found
            for i in compress(others, is_rare.tolist()):
                slots[i] = len(self._position)
        return slots


def look_like_measurements(keys: list[Key]) -> bool:
    """Tell whether most of the values are numbers, or text that spells one, and not codes."""
    sample = keys[:1000]
    decimals, whole = (sum(bool(p.fullmatch(str(k))) for k in sample) for p in (_DECIMAL, _WHOLE))
    # Whole numbers alone may be codes, but with a stray "?" among them they seldom are.
    return 2 * decimals > len(sample) or 0 < len(sample) - decimals - whole <= min(3, whole // 10)


def _order(key: Key) -> tuple[str, Key]:
    return kind_of(key), key


def fingerprints(keys: Iterable[Key]) -> np.ndarray:
    """Return a 64-bit hash of each key, which is the same in every process."""
    return hashes(ascii(key).encode() for key in keys)
