"""Rows with their targets and weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.holdout import Holdout
from sklaplace._data.rows import Rows

T = TypeVar("T")


@dataclass(frozen=True)
class Examples:
    """Rows with float64 weights, and targets: class codes ``(n,)``, or values ``(n, k)``.

    Whatever splits them must follow their ``holdout``, if they have one. Those with an
    ``exposure`` have rates for targets, and that exposure in their weights.
    """

    rows: Rows
    targets: Tensor
    weights: Tensor
    holdout: Holdout | None = None
    exposure: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def classifier(self) -> bool:
        """Whether the targets are class codes."""
        return self.targets.ndim == 1

    def take(self, positions: np.ndarray) -> "Examples":
        """Return some of the examples."""
        index = torch.tensor(positions, device=self.weights.device)
        rows, holdout = self.rows.take(positions), self.holdout and self.holdout.take(positions)
        exposure = None if self.exposure is None else self.exposure[index]
        return Examples(rows, self.targets[index], self.weights[index], holdout, exposure)

    def reduce(self, function: Callable[["Examples"], T], combine: Callable[[T, T], T]) -> T:
        """Return ``function(self)``, which ``combine`` could join from consecutive parts.

        Rows that are spread over a cluster are then worked on where they are.
        """
        spread_out = getattr(self.rows.data, "reduce_examples", None)
        return function(self) if spread_out is None else spread_out(self, function, combine)

    def average(self, values: Tensor) -> Tensor:
        """Return the weighted mean over the examples, which are the first axis."""
        return torch.tensordot(self.weights, values, 1) / self.weights.sum()


def as_rates(
    y: np.ndarray, weights: np.ndarray, exposure: np.ndarray, usual: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``(n, k)`` targets for a unit of exposure, and weights that count ``usual`` ones."""
    return y / np.where(exposure > 0, exposure, np.inf)[:, None], weights * exposure / usual
