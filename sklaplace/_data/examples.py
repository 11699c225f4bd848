"""Rows with their targets and weights, and with the outputs that tuning sets against those."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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

    Whatever splits them must follow their ``holdout``, if they have one.
    """

    rows: Rows
    targets: Tensor
    weights: Tensor
    holdout: Holdout | None = None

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
        return Examples(rows, self.targets[index], self.weights[index], holdout)

    def reduce(self, function: Callable[["Examples"], T], combine: Callable[[T, T], T]) -> T:
        """Return ``function(self)``, which ``combine`` could join from consecutive parts.

        Rows that are spread over a cluster are then worked on where they are.
        """
        spread_out = getattr(self.rows.data, "reduce_examples", None)
        return function(self) if spread_out is None else spread_out(self, function, combine)

    def average(self, values: Tensor) -> Tensor:
        """Return the weighted mean over the examples, which are the first axis."""
        return torch.tensordot(self.weights, values, 1) / self.weights.sum()


@dataclass(frozen=True)
class HeldOutOutputs:
    """Examples with the outputs of a network that did not train on them.

    Attributes
    ----------
    trained_on
        Whether the final network did train on them, so that they are in its curvature.
    log_variance
        The other network's estimate of the noise, if it made one.
    left_out
        The weight to take out of the curvature for each example, if that is not its own.
    """

    examples: Examples
    outputs: Tensor
    trained_on: bool
    log_variance: Tensor | None = None
    left_out: Tensor | None = None

    def take(self, positions: np.ndarray) -> "HeldOutOutputs":
        """Return some of the examples."""
        index = torch.tensor(positions, device=self.outputs.device)
        tensors = {k: v[index] for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, examples=self.examples.take(positions), **tensors)  # type: ignore[arg-type]
