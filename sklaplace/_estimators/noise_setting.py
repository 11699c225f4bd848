"""A regressor's ``noise`` parameter, for methods that have no evidence to maximise."""

from typing import Any

import numpy as np

from sklaplace._core.likelihoods import Normal
from sklaplace._core.noise import Noise
from sklaplace._estimators.noise_fitting import out_of_sample_noise
from sklaplace._estimators.parameters import broadcast
from sklaplace._estimators.problem import Problem


def resolve_noise(problem: Problem, setting: Any, scale: np.ndarray) -> tuple[Noise, Normal | None]:
    """Return the noise given in the target's units, or what ``out_of_sample_noise`` does."""
    if isinstance(setting, str):
        return out_of_sample_noise(problem, setting)
    deviation = broadcast("noise", setting, len(scale), "each target") / scale
    return Noise(problem.training.weights.new_tensor(deviation**2)), None
