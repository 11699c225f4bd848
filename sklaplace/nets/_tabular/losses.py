"""What the members are trained on. Outputs are ``(members, outputs, rows)`` throughout.

``gradient`` is that of each row's loss in its outputs, and ``error`` is the loss that is reported.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sklaplace._likelihoods.regression.link import IDENTITY, SoftplusLink
from sklaplace.nets._tabular.noise import BOUND

_SHARPNESS = 0.75
#: Between a count's 1 and a cost's 1.5. At 1.5 the means of rare events collapse to zero.
USUAL_POWER = 1.25
_LEAST_MEAN = 1e-12


class CrossEntropy:
    """The loss for class indices, ``(members, rows)``."""

    target_dtype = torch.int64
    first_level = 0.5
    worth = np.ones(1)
    link = IDENTITY

    def __init__(self, n_classes: int) -> None:
        self.n_predictions = self.n_outputs = n_classes

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's negative log-likelihood, of shape ``(members, 1, rows)``."""
        return F.cross_entropy(outputs, targets, reduction="none")[:, None]

    def gradient(self, outputs: Tensor, targets: Tensor, level: Tensor) -> Tensor:
        return outputs.softmax(1).scatter_(1, targets[:, None], -1.0, reduce="add")


class GaussianLoss:
    """The loss for scaled targets ``(members, rows, k)``: k outputs for means, then k for noise.

    With d a row's deviance, here its squared error, and v the bounded log dispersion, its loss is
    (d exp(−v) / level + v) / 2, ``level`` being each target's held-out mean deviance. It counts
    exp(v/4) times (β-NLL, with β = 1/4), so that the mean does not give up on rows that are hard
    at first.
    """

    target_dtype = torch.float32
    first_level = 1.0
    #: A partner must gain so many nats, since a rough mean blurs the noise's shape.
    least_gain = 2.0
    link = IDENTITY

    def __init__(self, n_targets: int) -> None:
        self.n_predictions, self.n_outputs = n_targets, 2 * n_targets
        self.power = np.zeros(n_targets)  # The variance is taken to grow as the mean to this.
        self.worth = np.ones(n_targets)  # What a row tells, beside one with Gaussian noise.

    def deviance(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the deviances, and half their derivatives. Here targets are on the last axis."""
        errors = outputs - targets
        return errors.square(), errors

    def deviance_of_means(self, means: np.ndarray, targets: np.ndarray, which: Any) -> np.ndarray:
        """Return the deviances of the means of some of the targets, each up to a factor."""
        errors, power = (means - targets[:, which]) ** 2, self.power[which]
        if not power.any():
            return errors
        parts = means.clip(_LEAST_MEAN), targets[:, which], np.where(power > 0, power, USUAL_POWER)
        return np.where(power > 0, tweedie_deviance(*map(torch.tensor, parts))[0].numpy(), errors)

    def information(self, outputs: Tensor) -> Tensor:
        """Return the expected derivative of those half derivatives: the weights of IRLS."""
        return torch.ones_like(outputs)

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the deviances, of shape ``(members, targets, rows)``."""
        return self.deviance(outputs[:, : self.n_predictions].mT, targets)[0].mT

    def gradient(self, outputs: Tensor, targets: Tensor, level: Tensor) -> Tensor:
        mean, raw = outputs.mT.chunk(2, dim=2)
        (deviance, slope), squashed = self.deviance(mean, targets), (raw / BOUND).tanh_()
        both = torch.empty_like(outputs)
        pull, spread = both.mT.chunk(2, dim=2)
        torch.mul(squashed, -_SHARPNESS * BOUND, out=pull)
        torch.mul(squashed, (1 - _SHARPNESS) * BOUND, out=spread)
        both.exp_()
        spread.addcmul_(pull.div_(level), deviance, value=-1)
        spread.addcmul_(spread, squashed.square_(), value=-1).div_(2)
        pull.mul_(slope)
        return both


class TweedieLoss(GaussianLoss):
    """The same for targets of which some are ``positive``, and so have a softplus link.

    Those get Tweedie's deviance of some ``power``, in units of that of their mean: it is least at
    the true mean, and weighs an error by the size of the item. The ``additive`` ones among them
    keep the squared error, as do all the others.
    """

    _link_of = staticmethod(SoftplusLink.of)

    def __init__(
        self,
        targets: np.ndarray,
        weights: np.ndarray,
        positive: np.ndarray,
        additive: np.ndarray,
        power: np.ndarray | float = USUAL_POWER,
    ) -> None:
        super().__init__(targets.shape[1])
        self.link = self._link_of(targets, weights, positive, additive)
        self.power = power * (positive & ~additive)
        y = torch.from_numpy(targets)
        p = y.new_tensor(np.broadcast_to(power, len(positive)).copy())
        centre = self.link(y.new_zeros(len(positive)))
        unit = np.average(tweedie_deviance(centre.abs() + _LEAST_MEAN, y, p)[0].numpy(), 0, weights)
        self._constants = {
            y.device: y.new_tensor(np.array([self.power, centre.numpy(), unit, p.numpy()])).unbind()
        }

    def deviance(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        (power, centre, unit, p), wide = self._on(outputs.device), outputs.double()
        deviance, slope = tweedie_deviance(self.link(wide).add_(_LEAST_MEAN), targets, p)
        deviance, slope = deviance.div_(unit), slope.mul_(self.link.slope(wide)).div_(unit)
        if not self.power.all():
            errors = wide + centre - targets
            deviance, slope = deviance.where(power > 0, errors**2), slope.where(power > 0, errors)
        return deviance.to(outputs.dtype), slope.to(outputs.dtype)

    def information(self, outputs: Tensor) -> Tensor:
        power, _, unit, _ = self._on(outputs.device)
        slope, means = self.link.slope(outputs) + _LEAST_MEAN, self.link(outputs) + _LEAST_MEAN
        return (slope.square() / means**power / unit).where(power > 0, 1.0)

    def _on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._constants:
            first = next(iter(self._constants.values()))
            self._constants[device] = tuple(part.to(device) for part in first)
        return self._constants[device]


def tweedie_deviance(
    means: Tensor, targets: Tensor, p: Tensor | float = USUAL_POWER
) -> tuple[Tensor, Tensor]:
    """Return the deviances, and half their derivatives in the means. Targets are clipped at 0."""
    y = targets.clamp_min(0).double()
    weight = means ** (1 - p)
    excess = torch.lerp(means, y, 2 - p).mul_(weight).sub_(y ** (2 - p))
    return excess.mul_(2 / ((p - 1) * (2 - p))), (means - y).mul_(weight).div_(means)


Loss = CrossEntropy | GaussianLoss
