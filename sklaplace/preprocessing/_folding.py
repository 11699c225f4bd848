"""Take the spellings of a category for one, unless the training rows tell them apart."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np
from scipy.stats import f_oneway

from sklaplace._data.frames import Column
from sklaplace.preprocessing._cells import tidy
from sklaplace.preprocessing._values import Key, read_levels

_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0+)?")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]{0,9})\.[0-9]{0,9}[1-9]")
_PADDED = re.compile(r"0[0-9]{1,17}")
_BOOLEANS = {"true": 1, "false": 0}
#: A spelling can stand apart with this many rows; without targets, it needs this share too.
_LEAST_ROWS, _LEAST_SHARE = 5, 0.25
#: How often stray spellings may be taken for meaningful ones, in a column.
_CHANCE = 1e-5


def folded_levels(column: Column, apart: Collection[Key]) -> tuple[np.ndarray, list[Key]]:
    """Return what ``read_levels`` does, with one key for all the spellings of a category.

    Those that fold to one of ``apart`` keep their case and leading zeros. Blank text is a gap.
    """
    codes, keys = read_levels(column)
    apart = set(apart)
    return _merged(codes, [k if (f := _folded(k)) in apart else f for k in map(_exact, keys)])


def told_apart(column: Column, find_residuals: Callable[[], np.ndarray | None]) -> list[Key]:
    """Return the folded keys whose spellings are different categories, as in genotypes or codes.

    The evidence is that their residuals, ``(n, k)``, differ; with none, that each is common. They
    are asked for only if some category has several spellings.
    """
    codes, keys = read_levels(column)
    codes, keys = _merged(codes, list(map(_exact, keys)))
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[_folded(key)].append(position)
    if not (shared := {key: group for key, group in groups.items() if len(group) > 1}):
        return []
    residuals, order = find_residuals(), codes.argsort(kind="stable")
    starts = np.searchsorted(codes[order], np.arange(len(keys) + 1))

    def differ(group: list[int]) -> bool:
        if any(_PADDED.fullmatch(str(keys[i])) for i in group):
            return True
        rows = [order[starts[i] : starts[i + 1]] for i in group]
        least = max(_LEAST_ROWS, _LEAST_SHARE * sum(map(len, rows)) * (residuals is None))
        if len(rows := [own for own in rows if len(own) >= least]) < 2 or residuals is None:
            return len(rows) > 1
        # The jitter keeps the test defined where a spelling's targets are all alike.
        chance = f_oneway(*(residuals[own] + 1e-6 * np.cos(own)[:, None] for own in rows)).pvalue
        return bool(chance.min() * chance.size * len(shared) < _CHANCE)

    return [key for key, group in shared.items() if differ(group)]


def _exact(key: Key) -> Key:
    """Drop what never matters: spaces at the ends, and whether a number was held as text."""
    if not isinstance(key, str):
        return key
    if whole := _WHOLE.fullmatch(text := tidy(key)):
        return int(whole[1])
    return float(text) if _FRACTION.fullmatch(text) else _BOOLEANS.get(text.lower(), text)


def _folded(key: Key) -> Key:
    if not isinstance(key, str):
        return key
    return int(key) if _PADDED.fullmatch(key) else key.casefold()


def _merged(codes: np.ndarray, keys: list[Key]) -> tuple[np.ndarray, list[Key]]:
    positions: dict[Key, int] = {}
    new = [-1 if key == "" else positions.setdefault(key, len(positions)) for key in keys]
    return np.array([*new, -1])[codes], list(positions)
