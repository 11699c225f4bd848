"""How unfamiliar a date or a number is, by how far it lies beyond the training range."""

from dataclasses import dataclass

import numpy as np

from sklaplace._saving.tags import saved


@saved("encoder.drift")
@dataclass(frozen=True)
class Drift:
    """What a standardised value adds to the count of unseen values.

    Attributes
    ----------
    first, last
        The training range, within which it adds nothing.
    horizons, counts
        Distances beyond that range, from zero up, and the count at each. Further out, the count
        grows as the square of the distance, as the error of a wrong slope does.
    """

    first: float
    last: float
    horizons: np.ndarray
    counts: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        beyond = np.maximum(values - self.last, self.first - values).clip(0, 1e30)
        further = (beyond / self.horizons[-1]).clip(1) ** 2
        return np.interp(beyond, self.horizons, self.counts) * further * (beyond > 0)
