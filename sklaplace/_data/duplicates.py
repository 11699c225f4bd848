"""Rows that are copies of each other, and so must be left out together."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sklaplace._data.rows import Examples, slices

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
    """

    first: np.ndarray
    group: np.ndarray
    alone: np.ndarray

    @classmethod
    def find(cls, row_keys: np.ndarray, targets: np.ndarray) -> "Duplicates":
        """Group examples by the ``row_hashes`` of their rows, and by their targets."""
        keys = row_keys * np.uint64(3) + row_hashes(targets)
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        order = first.argsort()
        _, row, counts = np.unique(row_keys[first[order]], return_inverse=True, return_counts=True)
        return cls(first[order], order.argsort()[group], counts[row] == 1)

    @classmethod
    def among(cls, examples: Examples) -> "Duplicates":
        """Group some examples."""
        keys = examples.reduce(_keys, np.append)
        return cls.find(keys, examples.targets.cpu().numpy())

    def leaders(self, n_folds: int) -> np.ndarray:
        """Return, for each example, the first of those that must be held out along with it.

        A few rows that each recur many times are no copies: the table is discrete, and new rows
        will be these again. Nor can fewer groups than folds be kept together.
        """
        own = np.arange(len(self.group))
        leaders = np.where(self.alone[self.group], self.first[self.group], own)
        n_groups = np.count_nonzero(leaders == own)
        discrete = n_groups <= min(_FEW_GROUPS, len(own) / _MANY_REPEATS)
        return own if discrete or n_groups < n_folds else leaders

    def weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's weight, and how much of it is left out at a time."""
        total = np.bincount(self.group, weights)
        return total, np.where(self.alone, total, np.minimum(total, 1))


def _keys(examples: Examples) -> np.ndarray:
    rows = examples.rows
    parts = slices(len(rows), int(np.prod(rows.data.shape[1:])))
    return np.concatenate([row_hashes(rows.array(part)) for part in parts])
