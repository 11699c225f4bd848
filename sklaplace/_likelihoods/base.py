"""The contract of a likelihood: what a Gaussian over the outputs says about the targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.gaussian import Gaussian, View
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._network.network import Network
from sklaplace._network.output_curvature import CurvatureKind, OutputCurvature
from sklaplace._network.recording import Batch


class Likelihood(ABC):
    """p(target | outputs) for a fixed set of rows. Methods use nothing else of a likelihood.

    ``outputs`` are the network's, ``(n, k)``, and ``latent`` is a Gaussian over them.
    """

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Return the likelihood of some of the rows."""
        return self

    def scaled(self, factor: float) -> Self:
        """Multiply the noise variance, if there is one."""
        return self

    @abstractmethod
    def predictive(self, latent: Gaussian) -> Any:
        """Return the targets' distribution: a ``Distribution``, or a ``ClassDistribution``."""

    @abstractmethod
    def loss(self, latent: Gaussian, targets: Tensor) -> Tensor:
        """Return each row's predictive negative log-likelihood."""

    @abstractmethod
    def outlier_loss(self, latent: Gaussian, training: Examples) -> Tensor:
        """Return a loss for each row that is least where its prediction commits to nothing."""

    @abstractmethod
    def unit_variance(self, latent: Gaussian, weights: Tensor) -> float:
        """Return the added variance at which a typical prediction changes markedly."""

    @abstractmethod
    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's log-likelihood under the plain network."""

    def excess_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's negative log-likelihood, less that of a perfect fit."""
        return -self.log_likelihood(outputs, targets)

    def misfit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the squared errors over the noise variance; no columns if there is no noise."""
        return outputs[:, :0]

    @abstractmethod
    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the gradient of ``log_likelihood`` in the outputs."""

    @abstractmethod
    def curvature(
        self, outputs: Tensor, targets: Tensor, kind: CurvatureKind
    ) -> tuple[OutputCurvature, Tensor | float]:
        """Return the curvature in the outputs as a product: a matrix, and a factor for each row."""

    @abstractmethod
    def draw_targets(self, outputs: Tensor) -> Tensor:
        """Draw a target for each row, from torch's global generator."""

    @abstractmethod
    def draw_gradients(self, outputs: Tensor) -> Tensor:
        """Draw a vector for each row, whose covariance is the Fisher information there."""


class LikelihoodModel(ABC):
    """Gives the likelihood for any rows. The defaults suit a likelihood that is the same for all.

    Attributes
    ----------
    affects_curvature
        Whether its values change the curvature, and so belong in that one's cache key.
    """

    affects_curvature = True

    @property
    def view(self) -> View:
        """How much of the latent covariance it reads."""
        return "marginal"

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The activations that ``of_batch`` reads."""
        return ()

    @abstractmethod
    def at(self, network: Network, rows: Rows) -> Likelihood:
        """Return the likelihood for some rows."""

    @abstractmethod
    def of_batch(self, batch: Batch) -> Likelihood:
        """Return the likelihood for one batch, from the pass that the posterior has made."""

    def of_held_out(self, network: Network, held_out: HeldOut) -> Likelihood:
        """Return the likelihood under which to score held-out predictions."""
        return self.at(network, held_out.examples.rows)

    def scaled(self, factor: Any) -> Self:
        """Multiply the noise variance, if there is one."""
        return self

    def without_sampling(self) -> Self:
        """Return a close stand-in that does not read the joint view, where that costs too much."""
        return self

    def is_proportional(self, n_outputs: int) -> bool:
        """Tell whether the rows' Fisher matrices in the outputs differ only by a factor."""
        return False

    def measured(self, network: Network, training: Examples, earlier: Any = None) -> Self:
        """Note what ``attributes`` says of the training rows, with those that ``earlier`` saw."""
        return self

    def attributes(self, targets: Any) -> dict[str, Any]:
        """Return the fitted attributes that an estimator shows of it, in the targets' units."""
        return {}


#: Gives the held-out rows' likelihood under a noise model, from the Gaussian noise that scales it.
Scorer = Callable[[LikelihoodModel], Likelihood]


class LikelihoodEstimate(NamedTuple):
    """A likelihood as it stands before the posterior is fitted.

    Attributes
    ----------
    fit_noise
        Whether the size of its noise is still to be tuned, together with the posterior.
    cross_validated
        If it was fitted to the held-out rows, its cross-validated values there, to tune with.
    """

    model: LikelihoodModel
    fit_noise: bool = False
    cross_validated: Likelihood | None = None
