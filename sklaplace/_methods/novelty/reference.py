"""The training rows that a detector keeps, and how they are drawn."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._data.tables import take_rows
from sklaplace._methods.novelty.features import FeatureReader, Features
from sklaplace._methods.novelty.inputs import InputSpace, row_keys
from sklaplace._methods.novelty.models import predicted_classes
from sklaplace._methods.novelty.neighbors import Neighborhood

#: The most training rows that the reference rows are drawn from.
POOL_SIZE = 100_000
#: The most numbers of the input that are held at once.
_MOST_MEMORY = 2**24
#: A row that occurs so often, and is such a share of all, counts as its own neighbours.
_COMMON_COUNT, _COMMON_SHARE = 5, 0.005


def rows_that_fit(width: int) -> int:
    """Return how many rows of this width may be held."""
    return max(_MOST_MEMORY // width, 16)


@dataclass(frozen=True)
class Pool:
    """The candidates for reference rows: those of ``X`` at ``positions``, in random order.

    ``labels`` and ``weights`` go with ``X``, and the hashes in ``keys`` with ``positions``.
    """

    X: Any
    labels: np.ndarray | None
    weights: np.ndarray
    positions: np.ndarray

    @cached_property
    def keys(self) -> np.ndarray:
        return row_keys(self.X, self.positions)

    def draw(self, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return up to ``most`` distinct rows' positions, their weights, and which are common.

        They are drawn by weight, with their hashes for random numbers, so it matters neither in
        which order the rows come, nor whether one is repeated or weighted.
        """
        distinct, first, inverse = np.unique(self.keys, return_index=True, return_inverse=True)
        weights = self.weights[self.positions]
        counts, totals = (np.bincount(inverse, w) for w in (weights, weights / weights.max()))
        common = (counts >= _COMMON_COUNT) & (totals >= _COMMON_SHARE * totals.sum())
        if len(distinct) <= most:
            return self.positions[first], totals, common
        # Priority sampling: a light row that is drawn stands in for those that were not.
        priorities = totals / ((distinct + 1.0) / 2.0**64)
        order = np.argsort(-priorities, kind="stable")
        chosen = np.sort(order[:most])
        shares = np.maximum(totals[chosen], priorities[order[most]])
        return self.positions[first[chosen]], shares, common[chosen]


@dataclass(frozen=True)
class Reference:
    """Distinct training rows, with class codes (all zero without classes) and weights.

    If the input is very wide, ``features.inputs`` has only the first of the rows.
    ``common`` marks the rows that were often repeated.
    """

    features: Features
    classes: Tensor
    weights: Tensor
    common: Tensor
    space: InputSpace

    @classmethod
    def of(cls, reader: FeatureReader, pool: Pool, most: int, model: Any) -> "Reference":
        """Draw up to ``most`` rows of the pool. Without labels, ``model`` predicts the classes."""
        positions, weights, common = pool.draw(most)
        if pool.labels is None:
            labels = predicted_classes(model, pool.X, positions)
        else:
            labels = pool.labels[positions]
        room, inputs, unknown, hidden, logits = rows_that_fit(reader.space.size), [], [], [], []
        for part in slices(len(positions), reader.space.size):
            for _, features, _ in reader(take_rows(pool.X, positions[part])):
                inputs.append(features.inputs[:room].clone())
                unknown.append(features.unknown[:room].copy())
                room -= len(inputs[-1])
                hidden += [] if features.hidden is None else [features.hidden]
                logits += [] if features.logits is None else [features.logits]
        layers = (torch.cat(parts) if parts else None for parts in (hidden, logits))
        joined = Features(torch.cat(inputs), np.concatenate(unknown), *layers)
        codes = torch.from_numpy(np.unique(labels, return_inverse=True)[1].ravel())
        return cls(joined, codes, torch.from_numpy(weights), torch.from_numpy(common), reader.space)

    def deepest(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the deepest features, with their class codes and weights."""
        rows = self.features.deepest
        classes = self.classes[: len(rows)].unique(return_inverse=True)[1]
        return rows, classes, self.weights[: len(rows)]

    def neighborhood(self, points: Tensor, *, local: bool, broad: bool = False) -> Neighborhood:
        """Index the rows by some coordinates of theirs."""
        return Neighborhood.of(points, local=local, broad=broad, common=self.common[: len(points)])
