"""A pile of targets at the end of their range has a probability of its own, but is no wall."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from sklaplace._likelihoods.regression.distributions import NormalDistribution
from sklaplace._likelihoods.regression.support import Support
from sklaplace._saving.tags import saved


@saved("piles")
@dataclass(frozen=True)
class Piles:
    """The chance that a row's target is not held back at a pile, as in a larger hall.

    It is the posterior's chance that the mean lies further beyond the pile than the held-out means
    did, and at least ``floor``.

    Attributes
    ----------
    limits
        The bounds that hold for every row.
    low, high
        For each target, how far the held-out means reached at a pile. Infinite where there is none.
    floor
        The share of the training targets that lay beyond a pile, counting one more that did.
    """

    limits: Support
    low: np.ndarray
    high: np.ndarray
    floor: np.ndarray

    @classmethod
    def of(cls, support: Support, y: np.ndarray, held_out: NormalDistribution) -> "Piles | None":
        """Take the ends of a ``support`` that was found in ``y`` for piles, unless they are limits.

        Zero is a limit if no target passes it, and so is one for shares.
        """
        least, most = y.min(0), y.max(0)
        firm_low = (support.low == 0) & (least >= 0)
        firm_high = ((support.high == 0) | ((support.high == 1) & (least >= 0))) & (
            most <= support.high
        )
        limits = Support(
            np.where(firm_low, 0.0, -np.inf),
            np.where(firm_high, support.high, np.inf),
            support.whole,
        ).with_natural_zero(y)
        at_low, at_high = support.low > limits.low, support.high < limits.high
        if not (at_low | at_high).any():
            return None
        loc, doubt = held_out.loc, 2 * np.sqrt(held_out.latent)
        low = np.minimum(np.quantile(loc - doubt, 0.01, axis=0), support.low)
        high = np.maximum(np.quantile(loc + doubt, 0.99, axis=0), support.high)
        n_beyond = ((y < support.low) | (y > support.high)).sum(0)
        floor = (at_low | at_high) * (n_beyond + 1) / (len(y) + 2)
        return cls(limits, np.where(at_low, low, -np.inf), np.where(at_high, high, np.inf), floor)

    def chance_of_passing(self, gaussian: NormalDistribution) -> np.ndarray:
        """Return it for each row and target."""
        loc, deviation = gaussian.loc, np.sqrt(gaussian.latent).clip(1e-150)
        beyond = ndtr((self.low - loc) / deviation) + ndtr((loc - self.high) / deviation)
        return beyond.clip(self.floor, 1)

    def held_back(self, means: np.ndarray, support: Support) -> np.ndarray:
        """Keep means at the piles in ``support`` while they lie no further than held-out ones did.

        From there they catch up, and are free from twice as far on.
        """
        inside = means.clip(support.low, support.high)
        excess = np.maximum(self.low - means, means - self.high).clip(0)
        passed = np.copysign(np.minimum(abs(means - inside), 2 * excess), means - inside)
        return (inside + passed).clip(self.limits.low, self.limits.high)
