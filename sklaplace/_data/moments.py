"""Weighted statistics of columns, which can be joined from parts of the rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sklaplace._saving.tags import saved


@saved("moments")
@dataclass(frozen=True)
class Moments:
    """The total weight, each column's mean, and its sum of squares around that."""

    count: Tensor
    mean: Tensor
    squares: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor) -> "Moments":
        """Measure ``(n, k)`` values."""
        count = weights.sum()
        mean = values[0] + weights @ (values - values[0]) / count  # Exact for a constant column.
        return cls(count, mean, weights @ (values - mean).square())

    @classmethod
    def of_arrays(cls, values: np.ndarray, weights: np.ndarray | None) -> "Moments":
        """Measure ``(n, k)`` values on the CPU; without ``weights``, each row counts once."""
        weights = np.ones(len(values)) if weights is None else weights
        return cls.of(*(torch.from_numpy(np.array(a, np.float64)) for a in (values, weights)))

    @property
    def deviation(self) -> Tensor:
        """The population standard deviations."""
        return (self.squares / self.count).sqrt()

    def joined(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows."""
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / count
        squares = self.squares + other.squares + gap.square() * self.count * share
        return Moments(count, self.mean + gap * share, squares)


@saved("extremes")
@dataclass(frozen=True)
class Extremes:
    """Each column's minimum and minus its maximum, ``(2, k)``, and the weight that lies at them."""

    value: Tensor
    weight: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor) -> "Extremes":
        """Measure ``(n, k)`` values."""
        both = torch.stack([values, -values])
        least = both.amin(1)
        return cls(least, weights @ (both == least[:, None]).double())

    def joined(self, other: "Extremes") -> "Extremes":
        """Return the extremes of both sets of rows."""
        least = self.value.minimum(other.value)
        weight = self.weight * (self.value == least) + other.weight * (other.value == least)
        return Extremes(least, weight)
