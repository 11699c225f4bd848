"""The record of held-out predictions, on which everything is tuned."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._likelihoods.gaussian import Gaussian


@dataclass(frozen=True)
class HeldOut:
    """Examples, with the Gaussian over the outputs that a model which had not seen them gives.

    The examples have the targets, the weights and the independent units. The network supplies the
    means, with no variance, and a posterior then adds the variances.

    Attributes
    ----------
    source
        Rows that the model never trained on; training rows, as predicted by members that left
        them out; or training rows with an estimate of what leaving them out would give.
    shrinkage
        For each target, the size of the finished network's errors over the size of these. A lone
        member errs more than the average of all. This is the only correction for that.
    log_variance
        Those members' estimate of the noise, if they made one.
    left_out
        The weight to take out of the curvature for each example, if that is not its own.
    """

    examples: Examples
    latent: Gaussian
    source: Literal["validation", "folds", "estimate"]
    shrinkage: np.ndarray | float = 1.0
    log_variance: Tensor | None = None
    left_out: Tensor | None = None

    @property
    def outputs(self) -> Tensor:
        """The means of ``latent``."""
        return self.latent.mean

    def finished_outputs(self) -> Tensor:
        """Return outputs whose errors have the finished network's size. There must be no link."""
        if self.examples.classifier or self.examples.exposure is not None:  # An event would show.
            return self.outputs
        errors = self.outputs - self.examples.targets
        return self.outputs + errors * (errors.new_tensor(self.shrinkage) - 1)

    def take(self, positions: np.ndarray) -> "HeldOut":
        """Return some of the examples."""
        index, latent = torch.tensor(positions, device=self.outputs.device), self.latent
        latent = Gaussian(latent.mean[index], latent.covariance[index], latent.view)
        tensors = {k: v[index] for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, examples=self.examples.take(positions), latent=latent, **tensors)  # type: ignore[arg-type]
