"""Decision trees as plain arrays, which no version of scikit-learn is needed to read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sklaplace._saving.tags import saved

#: So many pairs of a row and a tree descend together, which keeps them in a processor's cache.
_BLOCK = 2**16
#: How many levels they descend before those that have reached a leaf are set aside.
_LEVELS = 4


@saved("tabular.forest")
@dataclass(frozen=True)
class Forest:
    """Trees whose leaves' values add up. The nodes of all of them share one numbering.

    Attributes
    ----------
    roots
        Each tree's first node.
    column, threshold, children
        A row goes to a node's second child if its value is above the threshold, and else to the
        first. A negative number −1 − i stands for leaf i.
    values
        ``(leaves, k)``.
    """

    roots: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    children: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, trees: Sequence[Any], values: Sequence[np.ndarray]) -> "Forest":
        """Take scikit-learn's ``tree_`` objects, and for each the values of all its nodes."""
        starts = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
        left, right, column, threshold = (
            np.concatenate([getattr(tree, name) for tree in trees])
            for name in ("children_left", "children_right", "feature", "threshold")
        )
        inner = left >= 0
        number = np.where(inner, inner.cumsum() - 1, -(~inner).cumsum()).astype(np.int32)
        first = starts.repeat([tree.node_count for tree in trees])
        return cls(
            number[starts],
            column[inner].astype(np.int32),
            threshold[inner].astype(np.float32),
            number[(np.column_stack([left, right]) + first[:, None])[inner]],
            np.concatenate(values)[~inner].astype(np.float32),
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the sums, ``(n, k)``, for float32 rows."""
        size = max(_BLOCK // len(self.roots), 1)
        return np.concatenate(
            [self._sums(inputs[i : i + size]) for i in range(0, len(inputs), size)]
        )

    @cached_property
    def _nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns and the children, followed by the leaves, each of which is its own child."""
        leaves = np.arange(-len(self.values), 0, dtype=self.children.dtype)
        return np.r_[self.column, 0 * leaves], np.r_[self.children.ravel(), leaves.repeat(2)]

    def _sums(self, inputs: np.ndarray) -> np.ndarray:
        cells, (column, children) = inputs.ravel(), self._nodes
        reached = self.roots[None].repeat(len(inputs), 0).ravel().astype(np.intp)
        (active,) = (reached >= 0).nonzero()
        nodes, starts = reached[active], active // len(self.roots) * inputs.shape[1]
        while len(active):
            for _ in range(_LEVELS):
                values = cells.take(starts + column.take(nodes))
                above = values > self.threshold.take(nodes, mode="clip")
                nodes = children.take(nodes + nodes + above).astype(np.intp)
            reached[active], (going,) = nodes, (nodes >= 0).nonzero()
            active, nodes, starts = active.take(going), nodes.take(going), starts.take(going)
        leaves = self.values.take(-1 - reached, axis=0).reshape(len(inputs), len(self.roots), -1)
        return np.asarray(leaves.sum(axis=1, dtype=np.float64))
