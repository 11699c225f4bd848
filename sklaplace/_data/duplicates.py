"""Rows that are copies of each other, and so must be left out together."""

from dataclasses import dataclass

import numpy as np

from sklaplace._data.rows import Examples, slices


def row_hashes(matrix: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row's values."""
    flat = matrix.reshape(len(matrix), -1)
    odd = np.random.default_rng(0).integers(2**63, size=flat.shape[1], dtype=np.uint64) * 2 + 1
    keys = np.empty(len(flat), dtype=np.uint64)
    for part in slices(len(flat), 32 * flat.shape[1]):
        bits = np.add(flat[part], 0.0, dtype=np.float64).view(np.uint64)  # −0.0 becomes 0.0.
        bits ^= bits >> np.uint64(32)
        bits *= odd
        bits ^= bits >> np.uint64(29)
        keys[part] = bits.sum(axis=1)
    return keys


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
        keys = row_keys * np.uint64(3) + row_hashes(np.ascontiguousarray(targets))
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        order = first.argsort()
        _, row, counts = np.unique(row_keys[first[order]], return_inverse=True, return_counts=True)
        return cls(first[order], order.argsort()[group], counts[row] == 1)

    @classmethod
    def among(cls, examples: Examples) -> "Duplicates":
        """Group some examples."""
        keys = examples.reduce(_keys, np.append)
        return cls.find(keys, examples.targets.cpu().numpy())

    def weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's weight, and how much of it is left out at a time."""
        total = np.bincount(self.group, weights)
        return total, np.where(self.alone, total, np.minimum(total, 1))


def _keys(examples: Examples) -> np.ndarray:
    rows = examples.rows
    parts = slices(len(rows), int(np.prod(rows.data.shape[1:])))
    return np.concatenate([row_hashes(rows.array(part)) for part in parts])
