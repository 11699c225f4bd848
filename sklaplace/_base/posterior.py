"""The contract of a method's result: a Gaussian over the network's outputs, for any rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian, Normals, View, concatenate
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._network.network import Network
from sklaplace._network.recording import Batch
from sklaplace._training.context import FitContext


@dataclass(frozen=True, eq=False)
class Posterior(ABC):
    """It never changes, and works in the units of the network's outputs.

    ``marginals`` and ``held_out`` are all that a new method must write, and all that RGPR needs.
    ``covariance`` and ``deviations`` give it results that are joint over rows.
    """

    network: Network

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The activations that ``marginals`` reads from a batch's recording."""
        return ()

    @property
    def n_kernel_parameters(self) -> int:
        """How many settings for each output were fitted to the rows that ``held_out`` returns."""
        return 0

    @property
    def surprise_variance(self) -> float:
        """What ``marginals`` adds for a surprise. The joint results leave that to ``Model``."""
        return 0.0

    def memory_per_row(self, view: View) -> int:
        """Return how many numbers ``marginals`` holds for each row, which sizes the batches."""
        return self.network.memory_per_row + (view == "joint") * self.network.n_outputs**2

    @abstractmethod
    def marginals(self, batch: Batch, view: View) -> Gaussian:
        """Return each row's own Gaussian, from one pass through the network.

        The first pass that it makes must be over ``batch.x``: that is the one which is recorded.
        """

    @abstractmethod
    def held_out(self, context: FitContext, likelihood: LikelihoodModel) -> HeldOut:
        """Return the held-out rows with their variances, for the noise and RGPR to tune on."""

    def covariance(self, rows: Rows) -> Tensor:
        """Return each output's covariance between the rows, ``(k, n, n)``."""
        raise NotImplementedError(f"{type(self).__name__} has no covariance between rows.")

    def deviations(self, rows: Rows, normals: Normals) -> Tensor:
        """Draw ``(normals.count, n, k)`` outputs less their means, jointly over both last axes."""
        raise NotImplementedError(f"{type(self).__name__} cannot draw jointly over rows.")

    def update(self, context: FitContext) -> "Posterior":
        """Return the posterior with a context's training rows added, where that can be done."""
        raise NotImplementedError(f"{type(self).__name__} cannot take in more rows.")

    def means(self, rows: Rows) -> Tensor:
        """Return the means of ``marginals``, without the cost of their variances."""
        return self.network.outputs(rows)

    def batches(self, rows: Rows, view: View) -> Iterator[Gaussian]:
        """Yield ``marginals`` for one batch of the rows after another."""
        names, memory = self.layer_names, self.memory_per_row(view)
        return self.network.map(lambda batch: self.marginals(batch, view), rows, names, memory)

    def latent(self, rows: Rows, view: View = "marginal") -> Gaussian:
        """Return ``marginals`` for all the rows at once."""
        return concatenate(self.batches(rows, view))
