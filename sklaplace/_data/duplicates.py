"""Rows that are copies of each other, and so must be left out together."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sklaplace._data.examples import Examples
from sklaplace._data.holdout import Holdout
from sklaplace._data.rows import slices

_BLAKE2B = partial(hashlib.blake2b, digest_size=8)
_FEW_GROUPS, _MANY_REPEATS = 50, 10


def hashes(contents: Iterable[bytes], algorithm: Callable[[bytes], Any] = _BLAKE2B) -> np.ndarray:
    """Return a 64-bit hash of each byte string, the same in every process and release."""
    return np.frombuffer(b"".join(algorithm(item).digest()[:8] for item in contents), "<u8")


def row_hashes(matrix: np.ndarray, algorithm: Callable[[bytes], Any] = _BLAKE2B) -> np.ndarray:
    """Return a hash of each row's values, whatever their dtype. −0.0 counts as 0.0."""
    flat = matrix.reshape(len(matrix), -1)
    blocks = (np.add(flat[part], 0.0, dtype=np.float64) for part in slices(*flat.shape))
    return hashes((row.tobytes() for block in blocks for row in block), algorithm)


@dataclass(frozen=True)
class Duplicates:
    """The groups of examples that have both their row and their target in common.

    Where a row always comes with the same target, its copies may be one observation, repeated by
    resampling or by a weight. A copy that stayed in would give the answer away, so they are left
    out as one. Where the targets differ, the repeats are separate observations.

    Attributes
    ----------
    first
        The position of each group's first example, in ascending order.
    group
        Each example's group.
    alone
        For each group, whether no other has the same row.
    discrete
        Whether the table has only a few possible rows, which new rows will be again.
    unit
        If the rows are measurements, the first example with each group's row. Equal measurements
        are then one thing observed again, whatever their targets.
    """

    first: np.ndarray
    group: np.ndarray
    alone: np.ndarray
    discrete: bool = False
    unit: np.ndarray | None = None

    @classmethod
    def find(cls, row_keys: np.ndarray, targets: np.ndarray) -> "Duplicates":
        """Group examples by the ``row_hashes`` of their rows, and by their targets."""
        keys = row_keys * np.uint64(3) + row_hashes(targets)
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        order = first.argsort()
        first = first[order]
        _, at, row, counts = np.unique(
            row_keys[first], return_index=True, return_inverse=True, return_counts=True
        )
        return cls(first, order.argsort()[group], counts[row] == 1, unit=first[at][row])

    @classmethod
    def among(cls, examples: Examples) -> "Duplicates":
        """Group some examples."""
        keys = examples.reduce(_keys, np.append)
        found = cls.find(keys, examples.targets.cpu().numpy())
        return found._judged(lambda positions: examples.take(positions).rows.array())

    @classmethod
    def in_table(cls, table: np.ndarray, targets: np.ndarray) -> "Duplicates":
        """Group the rows of an encoded table."""
        return cls.find(row_hashes(table), targets)._judged(table.__getitem__)

    def _judged(self, read: Callable[[np.ndarray], np.ndarray]) -> "Duplicates":
        """Take a few rows that each recur many times for a discrete table.

        But where several columns each tell all of them apart, they are measurements, and copied.
        """
        n_groups = len(self.first)
        if self.unit is not None and (
            self.alone.all() or not _measured(np.unique(self.unit), read)
        ):
            return replace(self, unit=None)._judged(read)
        if n_groups > min(_FEW_GROUPS, len(self.group) / _MANY_REPEATS):
            return self
        ordered = np.sort(read(self.first).reshape(n_groups, -1), axis=0)
        n_measured = int((ordered[1:] != ordered[:-1]).all(axis=0).sum())
        return replace(self, discrete=n_measured < 2 or n_groups < 3)

    def leaders(self, n_folds: int) -> np.ndarray:
        """Return, for each example, the first of those that must be held out along with it.

        A discrete table has no copies. Nor can fewer groups than folds be kept together.
        """
        own = np.arange(len(self.group))
        leaders = np.where(self.alone[self.group], self.first[self.group], own)
        leaders = leaders if self.unit is None else self.unit[self.group]
        return own if self.discrete or np.count_nonzero(leaders == own) < n_folds else leaders

    def kept_together(self, holdout: Holdout) -> Holdout:
        """Put each row's copies on its side of every split, unless those go by groups."""
        moved = holdout.take(self.leaders(len(holdout.trains)))
        return moved if holdout.groups is None and moved.splits() else holdout

    def weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's weight, and how much of it is left out at a time."""
        total = np.bincount(self.group, weights)
        return total, np.where(self.alone, total, np.minimum(total, 1))


def _measured(distinct: np.ndarray, read: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Tell whether two columns each tell most of many distinct rows apart."""
    some = distinct[:: len(distinct) // 500 + 1]
    if len(some) <= _FEW_GROUPS:
        return False
    ordered = np.sort(read(some).reshape(len(some), -1), axis=0)
    return bool(np.sum((ordered[1:] != ordered[:-1]).mean(axis=0) > 0.5) >= 2)


def count_independent(examples: Examples, enough: int) -> float:
    """Count the observations, copies as one. Beyond ``enough``, the count may be too low."""
    if len(examples) > 10 * enough:  # A spread of the rows mostly settles it, and costs less.
        some = examples.take(np.linspace(0, len(examples) - 1, 10 * enough).astype(int))
        if (count := count_independent(some, enough)) >= enough:
            return count
    copies = Duplicates.among(examples)
    total, left_out = copies.weights(examples.weights.cpu().numpy())
    return float((total.clip(1) if copies.discrete else total / left_out).sum())


def _keys(examples: Examples) -> np.ndarray:
    rows = examples.rows
    parts = slices(len(rows), int(np.prod(rows.data.shape[1:])))
    return np.concatenate([row_hashes(rows.array(part)) for part in parts])
