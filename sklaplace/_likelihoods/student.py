"""Student's t in place of a Gaussian whose variance was estimated from few errors."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import softmax
from scipy.stats import chi2

from sklaplace._data.targets import Values
from sklaplace._likelihoods.censored import CensoredMixture
from sklaplace._likelihoods.distributions import NormalDistribution
from sklaplace._likelihoods.flexible.shape import Shape
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved

#: The variance's own distribution is cut off where this share is left in a tail.
_N_SCALES, _TAIL = 32, 1e-5


@saved("student")
@dataclass(frozen=True, kw_only=True)
class Student(Shape):
    """Each Gaussian, with a variance that is itself uncertain.

    Attributes
    ----------
    freedom
        The degrees of freedom.
    plain
        Each target's variance if the columns told nothing. A row's variance that is less moves
        towards it, since a good fit to few rows may be luck.
    luck
        The share of the rows that a fit can explain by chance alone. The variance grows by that
        share, and then goes its square of the way to ``plain``, on a logarithmic scale.
    """

    freedom: float
    plain: np.ndarray
    luck: float

    def predictive(
        self, batch: Batch, normal: NormalDistribution, units: Values
    ) -> CensoredMixture:
        gaussian = super().predictive(batch, normal, units)
        room = (np.sqrt(self.plain)[:, None] / gaussian.scale).clip(1)
        growth = np.minimum(room, np.sqrt(1 + self.luck) * room ** (self.luck**2))
        weights, factors = scale_mixture(self.freedom)
        parts = np.broadcast_arrays(weights, gaussian.loc, gaussian.scale * growth * factors)
        weights, loc, scale = map(np.array, parts)
        return CensoredMixture(weights, loc, scale, gaussian.epistemic, self.support)


@cache
def scale_mixture(freedom: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and deviations of Gaussians that add up to Student's t.

    It is the trapezoid rule over the logarithm of a χ² variable. Unlike that of t with one or two
    degrees of freedom, the sum's variance is finite.
    """
    squares = np.geomspace(chi2.ppf(_TAIL, freedom), chi2.isf(_TAIL, freedom), _N_SCALES)
    return softmax((freedom * np.log(squares) - squares) / 2), np.sqrt(freedom / squares)
