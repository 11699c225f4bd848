"""Student's t, for noise whose size rests on few errors."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from scipy.stats import chi2

from sklaplace._likelihoods.regression.distributions import NormalDistribution
from sklaplace._likelihoods.regression.noise_model import (
    Components,
    Covariates,
    HeldOutTarget,
    NoiseModel,
)
from sklaplace._likelihoods.regression.support import Support
from sklaplace._saving.tags import saved


@saved("noise_model.student")
@dataclass(frozen=True)
class StudentNoise(NoiseModel):
    """The Gaussian prediction, with its variance integrated out.

    A good fit to few rows may be chance, so a variance that is below ``null_variance`` also moves
    towards that. It grows by the factor 1 + ``chance``, and then goes ``chance``² of the way, on a
    logarithmic scale.

    Attributes
    ----------
    null_variance
        That of a new target if the columns told nothing.
    chance
        The share of the rows that a fit can explain by chance alone.
    weights, scales
        The Gaussians that add up to the standard t.
    """

    null_variance: float
    chance: float
    weights: np.ndarray
    scales: np.ndarray
    name = "student"

    def fit(self, held_out: HeldOutTarget) -> "StudentNoise":
        """Do nothing: the errors' joint t likelihood peaks where their Gaussian one does."""
        return self

    def predictive(
        self, gaussian: NormalDistribution, covariates: Covariates, support: Support
    ) -> Components:
        loc, deviation = gaussian.loc[:, None], gaussian.std()[:, None]
        room = (math.sqrt(self.null_variance) / deviation).clip(1)
        growth = np.minimum(room, math.sqrt(1 + self.chance) * room ** (self.chance**2))
        return Components(*np.broadcast_arrays(self.weights, loc, deviation * growth * self.scales))


def scale_mixture(
    freedom: float, size: int = 32, tail: float = 1e-5
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and deviations of Gaussians that add up to Student's t.

    It is the trapezoid rule over the logarithm of a χ² variable, cut off where ``tail`` is left at
    each end. Unlike that of t with one or two degrees of freedom, the sum's variance is finite.
    """
    squares = np.geomspace(chi2.ppf(tail, freedom), chi2.isf(tail, freedom), size)
    return softmax((freedom * np.log(squares) - squares) / 2), np.sqrt(freedom / squares)
