"""The training rows that a detector keeps, and how they are drawn."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._bridge.tables import take_rows
from sklaplace._core.rows import slices
from sklaplace._estimators.novelty.features import Features, Reader
from sklaplace._estimators.novelty.inputs import row_keys

#: The most training rows that are looked at, apart from training the model.
POOL = 100_000
#: The most numbers of the input that are held at once.
_MOST_NUMBERS = 2**24


def rows_that_fit(width: int) -> int:
    """Return how many rows of this width may be held."""
    return max(_MOST_NUMBERS // width, 16)


@dataclass(frozen=True)
class Reference:
    """Distinct training rows, with class codes (all zero without classes) and weights.

    If the input is very wide, ``features.inputs`` has only the first of the rows.
    """

    features: Features
    classes: Tensor
    weights: Tensor
    pixels: Tensor

    @classmethod
    def of(
        cls, reader: Reader, X: Any, positions: np.ndarray, labels: Any, weights: np.ndarray
    ) -> "Reference":
        """Read the rows of ``X`` at ``positions``, to which the labels and weights belong."""
        room, inputs, hidden, logits = rows_that_fit(reader.space.size), [], [], []
        for part in slices(len(positions), reader.space.size):
            for _, features, _ in reader(take_rows(X, positions[part])):
                inputs.append(features.inputs[:room].clone())
                room -= len(inputs[-1])
                hidden += [] if features.hidden is None else [features.hidden]
                logits += [] if features.logits is None else [features.logits]
        joined = Features(
            torch.cat(inputs), *(torch.cat(t) if t else None for t in (hidden, logits))
        )
        codes = torch.from_numpy(np.unique(labels, return_inverse=True)[1].ravel())
        return cls(joined, codes, torch.from_numpy(weights), torch.from_numpy(reader.space.pixels))

    def deepest(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the deepest features, with their class codes and weights."""
        rows = self.features.deepest
        classes = self.classes[: len(rows)].unique(return_inverse=True)[1]
        return rows, classes, self.weights[: len(rows)]


def draw(keys: np.ndarray, weights: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of up to ``most`` distinct rows, and the weight that each stands for.

    They are drawn by weight, with their hashes for random numbers, so it matters neither in which
    order the rows come, nor whether one is repeated or weighted.
    """
    distinct, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    totals = np.bincount(inverse, weights / weights.max())
    if len(distinct) <= most:
        return first, totals
    # Priority sampling: a light row that is drawn stands in for those that were not.
    priorities = totals / ((distinct + 1.0) / 2.0**64)
    order = np.argsort(-priorities, kind="stable")
    chosen = np.sort(order[:most])
    return first[chosen], np.maximum(totals[chosen], priorities[order[most]])


def warn_if_seen(keys: np.ndarray, X_val: Any) -> None:
    """Warn if ``X_val`` repeats the training rows far more than they repeat each other."""
    size = min(X_val.shape[0], 1000)
    positions = np.linspace(0, X_val.shape[0] - 1, size).astype(int)
    seen = np.isin(row_keys(X_val, positions), keys).mean()
    usual = 1 - np.count_nonzero(np.unique(keys, return_counts=True)[1] == 1) / len(keys)
    chance = 4 * np.sqrt(usual * (1 - usual) / min(size, len(keys))) + 1 / size
    if seen > usual + chance + 0.05:
        warnings.warn(
            f"{seen:.0%} of the rows of X_val are also in X. The false-alarm rate holds only if "
            "X_val has rows that the model never saw; with these it will be too high.",
            stacklevel=5,
        )
