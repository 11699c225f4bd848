"""Variance for values that a table's encoder has never seen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sklaplace._data.encoding import COUNTS
from sklaplace._data.moments import Moments
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved


@saved("surprise")
@dataclass(frozen=True)
class UnseenValueVariance:
    """Each unseen category, or gap in a column that had none, adds ``variance`` to every output.

    The encoder can only blank such a cell, which makes the row look more ordinary, not less. It
    counts them in its last two columns, each by how unusual it is and, under a built-in network,
    by its column's share in the outputs.
    """

    variance: float = 0.0

    @classmethod
    def of(
        cls, latent: Gaussian, weights: Tensor, most: int, outputs: Moments | None = None
    ) -> "UnseenValueVariance":
        """Take the training rows' mean latent variance, plus their outputs' variance / ``most``.

        ``most`` is what the counts come to for a row of which nothing is known.
        ``outputs`` describes them, if there are more training rows than these.
        """
        of_outputs = (outputs or Moments.of(latent.mean, weights)).deviation.square() / most
        variance = float((weights @ latent.variance / weights.sum() + of_outputs).mean())
        return cls(variance / (1 - 1 / len(of_outputs)) if latent.view == "centered" else variance)

    def widen(self, latent: Gaussian, batch: Batch) -> Gaussian:
        """Add the variance to a batch's Gaussian."""
        if not self.variance:
            return latent
        rows, part = batch.rows, batch.part
        counts = rows.data[part if rows.index is None else rows.index[part], COUNTS].sum(axis=1)
        if not counts.any():
            return latent
        return latent.widened(self.variance * torch.from_numpy(counts).to(latent.mean.device))
