"""What the members are trained on. Outputs are ``(members, outputs, rows)`` throughout.

``gradient`` is that of each row's loss in its outputs, and ``error`` is the loss that is reported.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from sklaplace.nets._tabular.noise import BOUND

_SHARPNESS = 0.75


class CrossEntropy:
    """The loss for class indices, ``(members, rows)``."""

    target_dtype = torch.int64
    first_level = 0.5

    def __init__(self, n_classes: int) -> None:
        self.n_predictions = self.n_outputs = n_classes

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's negative log-likelihood, of shape ``(members, 1, rows)``."""
        return F.cross_entropy(outputs, targets, reduction="none")[:, None]

    def gradient(self, outputs: Tensor, targets: Tensor, level: Tensor) -> Tensor:
        return outputs.softmax(1).scatter_(1, targets[:, None], -1.0, reduce="add")


class GaussianLoss:
    """The loss for standardised targets ``(members, rows, k)``: k means, then k noise levels.

    With v the bounded log variance, a row's loss is (error² exp(−v) / level + v) / 2, ``level``
    being each target's held-out mean squared error. It counts exp(v/4) times (β-NLL, with β = 1/4),
    so that the mean does not give up on rows that are hard at first.
    """

    target_dtype = torch.float32
    first_level = 1.0

    def __init__(self, n_targets: int) -> None:
        self.n_predictions, self.n_outputs = n_targets, 2 * n_targets

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the squared errors, of shape ``(members, targets, rows)``."""
        return (outputs[:, : self.n_predictions] - targets.mT).square()

    def gradient(self, outputs: Tensor, targets: Tensor, level: Tensor) -> Tensor:
        mean, raw = outputs.chunk(2, dim=1)
        errors, squashed = mean - targets.mT, (raw / BOUND).tanh_()
        both = torch.empty_like(outputs)
        pull, spread = both.chunk(2, dim=1)
        torch.mul(squashed, -_SHARPNESS * BOUND, out=pull)
        torch.mul(squashed, (1 - _SHARPNESS) * BOUND, out=spread)
        both.exp_()
        pull.div_(level[:, None]).mul_(errors)
        spread.addcmul_(pull, errors, value=-1).addcmul_(spread, squashed.square_(), value=-1)
        spread.div_(2)
        return both


Loss = CrossEntropy | GaussianLoss
