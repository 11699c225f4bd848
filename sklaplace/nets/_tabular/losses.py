"""What the members are trained on. Outputs are ``(members, rows, outputs)`` throughout."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sklaplace.nets._tabular.noise import bounded

_SHARPNESS = 0.75


class CrossEntropy:
    """The loss for class indices."""

    target_dtype = torch.int64
    first_level = 0.5

    def __init__(self, n_classes: int) -> None:
        self.n_predictions = self.n_outputs = n_classes

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's negative log-likelihood, of shape ``(members, rows, 1)``."""
        return F.cross_entropy(outputs.mT, targets, reduction="none")[..., None]

    def fit_loss(self, outputs: Tensor, targets: Tensor, level: Tensor) -> Tensor:
        """Return each row's loss in nats, of shape ``(members, rows)``."""
        return F.cross_entropy(outputs.mT, targets, reduction="none")

    training_loss = fit_loss


class GaussianLoss:
    """The loss for standardised targets, each with a mean and a log noise variance.

    Squared errors are measured in units of ``level``, each target's held-out mean squared
    error. Rows count by a power of their noise's precision a little below one (β-NLL, with
    β = 1/4), so that the mean does not give up on rows that are hard at first.
    """

    target_dtype = torch.float32
    first_level = 1.0

    def __init__(self, n_targets: int) -> None:
        self.n_predictions, self.n_outputs = n_targets, 2 * n_targets

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the squared errors, of shape ``(members, rows, targets)``."""
        return (outputs[..., : self.n_predictions] - targets).square()

    def fit_loss(self, outputs: Tensor, targets: Tensor, level: Tensor) -> Tensor:
        """Return the part of each row's loss that trains the mean, with the noise held fixed."""
        log_variance = bounded(outputs[..., self.n_predictions :].detach())
        return (self.error(outputs, targets) * (-_SHARPNESS * log_variance).exp() / level).sum(
            dim=2
        ) / 2

    def training_loss(self, outputs: Tensor, targets: Tensor, level: Tensor) -> Tensor:
        """Return each row's loss, of shape ``(members, rows)``."""
        mean, raw = outputs.chunk(2, dim=2)
        log_variance = bounded(raw)
        nll = (mean - targets).square() / level * (-log_variance).exp() + log_variance
        return (nll * (log_variance.detach() * (1 - _SHARPNESS)).exp()).sum(dim=2) / 2


Loss = CrossEntropy | GaussianLoss
