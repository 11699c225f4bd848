"""Choose the frequent categories for one-hot encoding, and keep hashes of the rare ones."""

import hashlib
import re
from collections.abc import Iterable

import numpy as np

from sklaplace.preprocessing._values import Key, kind_of

MAX_REMEMBERED = 10_000
MIN_IDENTIFIERS = 10
UNSEEN = -1

_DECIMAL = re.compile(r"\s*[-+]?\d*\.\d+([eE][-+]?\d+)?\s*")
_WHOLE = re.compile(r"\s*[-+]?\d+\s*")


def learn_vocabulary(
    codes: np.ndarray, keys: list[Key], weights: np.ndarray, max_categories: int
) -> tuple[list[Key], np.ndarray | None]:
    """Return the categories that get a column, and hashes of the rare ones.

    The hashes are None if there are too many, or the column holds identifiers. Any new value
    then counts as rare, and not as unseen.
    """
    present = codes >= 0
    rows = np.bincount(codes[present])
    mass = np.bincount(codes[present], weights[present])
    # The share of values seen once estimates how often an ordinary new row brings a new one.
    singles = np.count_nonzero(rows == 1)
    identifiers = singles >= MIN_IDENTIFIERS and 2 * singles > rows.sum()
    candidates = np.flatnonzero(rows > 1) if identifiers else np.arange(len(keys))
    # Ties go by value, so the order of the rows does not matter.
    ranked = sorted(candidates.tolist(), key=lambda i: (-mass[i], _order(keys[i])))
    common = sorted((keys[i] for i in ranked[:max_categories]), key=_order)
    if identifiers or len(ranked) - max_categories > MAX_REMEMBERED:
        return common, None
    return common, np.sort(_fingerprints(keys[i] for i in ranked[max_categories:]))


def look_up(keys: list[Key], common: list[Key], rare: np.ndarray | None) -> np.ndarray:
    """Return each key's position in ``common``, else ``len(common)`` if rare, else ``UNSEEN``."""
    position = {key: i for i, key in enumerate(common)}
    default = len(common) if rare is None else UNSEEN
    slots = np.array([position.get(key, default) for key in keys], dtype=np.intp)
    if rare is not None and len(rare):
        others = np.flatnonzero(slots == UNSEEN)
        hashes = _fingerprints(keys[i] for i in others)
        slots[others[np.isin(hashes, rare, kind="sort")]] = len(common)
    return slots


def look_like_measurements(keys: list[Key]) -> bool:
    """Tell whether most of the values are numbers, or text that spells one, and not codes."""
    sample = keys[:1000]
    decimals, whole = (sum(bool(p.fullmatch(str(k))) for k in sample) for p in (_DECIMAL, _WHOLE))
    # Whole numbers alone may be codes, but with a stray "?" among them they seldom are.
    return 2 * decimals > len(sample) or 0 < len(sample) - decimals - whole <= min(3, whole // 10)


def _order(key: Key) -> tuple[str, Key]:
    return kind_of(key), key


def _fingerprints(keys: Iterable[Key]) -> np.ndarray:
    """Return a 64-bit hash of each key, which is the same in every process."""
    digests = (hashlib.blake2b(ascii(key).encode(), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(digests), dtype="<u8")
