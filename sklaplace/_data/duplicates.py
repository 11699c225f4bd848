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
#: Rows may recur this many times as often as their columns explain, and a few more, by chance.
_CHANCE_FACTOR, _CHANCE_ROWS = 1.5, 3
#: That chance is measured on at most so many rows, and blocks of columns.
_MOST_COMPARED, _MOST_CUTS = 2000, 32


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

    @classmethod
    def beyond_chance(
        cls, row_keys: np.ndarray, read: Callable[[np.ndarray], np.ndarray], most: int
    ) -> "Duplicates":
        """Group rows that have no targets to show whether they are copies.

        The table is also discrete if about as many of its rows would recur by coincidence. To
        tell, it will ``read`` some, and at ``most`` so many.
        """
        found = cls.find(row_keys, np.zeros((len(row_keys), 1), np.uint8))._judged(read)
        n_groups, counts = len(found.first), np.bincount(found.group)
        if found.discrete or np.gcd.reduce(counts) > 1:  # Chance does not repeat every row alike.
            return found
        chance = _coincidence(read(found.first[:: n_groups // min(most, _MOST_COMPARED) + 1]))
        explained = _CHANCE_FACTOR * n_groups**2 * chance + _CHANCE_ROWS
        return replace(found, discrete=bool(np.sum(counts > 1) <= explained))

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


def _coincidence(distinct: np.ndarray) -> float:
    """Estimate from ``distinct`` rows the chance that two independent ones are equal.

    They must agree on both sides of a cut through the columns. How often they agree on one side
    can be counted, whatever ties its columns together. Ties across the cut make the estimate too
    small, so the greatest counts. In a lone column, equal values are as likely as adjacent ones.
    """
    n_rows, values = len(distinct), np.nan_to_num(distinct, nan=np.pi)
    values = values[:, (values != values[0]).any(0)]
    if values.shape[1] < 2:
        steps = np.diff(np.unique(values))
        return float(np.sum(steps < 1.5 * steps.min(initial=np.inf)) / n_rows**2)
    cuts = np.array_split(values, min(values.shape[1], _MOST_CUTS), axis=1)
    parts = np.array([row_hashes(np.insert(part, 0, i, axis=1)) for i, part in enumerate(cuts)])

    def agreement(keys: np.ndarray) -> float:
        counts = np.unique(keys, return_counts=True)[1]
        return float(counts @ (counts - 1) / (n_rows * (n_rows - 1)))

    whole = parts.sum(0)
    sides = ((agreement(side), agreement(whole - side)) for side in (*parts, *parts.cumsum(0)))
    return max(a * b / max(1 - a - b, 1 / n_rows) for a, b in sides)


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
