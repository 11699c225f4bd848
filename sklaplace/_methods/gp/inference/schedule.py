"""The minibatches and the pace of a stochastic training."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sklaplace._progress import bar

#: The length of a natural-gradient step on a minibatch, before the schedule slows it.
NATURAL_RATE = 0.2


@dataclass(frozen=True)
class Schedule:
    """How long a training is, and how fast."""

    n_steps: int
    batch_size: int
    learning_rate: float
    seed: int

    def steps(self, weights: Tensor) -> Iterator[tuple[float, np.ndarray, Tensor]]:
        """Yield each step's share of the full rates, its rows' positions, and their weights.

        Rows are drawn by weight, and weighted so that they stand for all the rows.
        """
        size, generator = self.batch_size, np.random.default_rng(self.seed)
        mass = weights.cumsum(0).cpu().numpy()
        even = weights.new_full((min(size, len(mass)),), mass[-1] / size)
        with bar(self.n_steps, "Training the GP", "step") as done:
            for step in range(self.n_steps):
                pace = min(1.0, 0.1 + 2 * (1 - step / self.n_steps))
                if len(mass) <= size:
                    yield pace, np.arange(len(mass)), weights
                else:  # One draw from each of `size` equal shares of the weight.
                    places = (np.arange(size) + generator.uniform(size=size)) * (mass[-1] / size)
                    yield pace, mass.searchsorted(places).clip(max=len(mass) - 1), even
                done.update()
