"""What the regressor does differently under an ``exposure``: it learns rates, which are noisy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._likelihoods.regression.link import SoftplusLink
from sklaplace.nets._tabular.losses import TweedieLoss, tweedie_deviance


class RateLoss(TweedieLoss):
    """The deviance alone, as in a GLM, over Pearson's dispersion.

    No row has a dispersion of its own: a row's exposure is hidden from the network, and a rare
    event would be put down to noise. Where events are rare, the mean deviance is far below the
    dispersion, so ``worth`` scales it to count each row for what it tells.
    """

    least_gain = 0.0  # No shape is learnt, and few events could not prove a partner that helps.
    _link_of = staticmethod(SoftplusLink.of_rates)

    def __init__(self, targets: np.ndarray, weights: np.ndarray, *settings: Any) -> None:
        super().__init__(targets, weights, *settings)
        y, power = torch.from_numpy(targets), np.where(self.power > 0, self.power, 1.5)
        mean = np.average(targets.clip(0), 0, weights).clip(1e-12)
        deviance = tweedie_deviance(y.new_tensor(mean), y, y.new_tensor(power))[0].numpy()
        # One event in a short exposure would swamp Pearson's sum, so short ones count for less.
        own = (weights / weights.mean()).clip(max=1)
        pearson = (weights * own) @ (targets - mean) ** 2 / (own.mean() * mean**power)
        self.worth = np.where(self.power > 0, weights @ deviance / pearson.clip(1e-300), 1).clip(
            1e-3, 1
        )

    def gradient(self, outputs: Tensor, targets: Tensor, level: Tensor) -> Tensor:
        both, k = torch.zeros_like(outputs), self.n_predictions
        slope = self.deviance(outputs.mT[..., :k], targets)[1]
        both.mT[..., :k] = slope * (level.new_tensor(self.worth) / level)
        return both
