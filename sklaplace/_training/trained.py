"""A trained network, as every method sees it. A user's net and a built-in one both give this."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from sklaplace._data.encoding import Encoding
from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._data.splits import subsample
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.link import IDENTITY, MeanLink
from sklaplace._likelihoods.regression.noise import NoiseFeatures
from sklaplace._network.network import Network
from sklaplace._saving.tags import saved
from sklaplace._training.cache import Memo
from sklaplace._training.held_out import OutOfFold, leave_one_out


@saved("trained_network")
@dataclass(frozen=True)
class TrainedNetwork:
    """A user's rows go through ``encoding`` and ``network``, to outputs that stand for ``targets``.

    Attributes
    ----------
    targets : Labels or Values
    link
        Turns a regressor's outputs into the means of its scaled targets.
    poisson
        Whether those means are rates, which Poisson's loss has trained.
    partners
        A built-in net's offset for the outputs, which no weight of ``network`` affects.
    exposure
        If the means are rates, what reads the column that they are multiplied by.
    folds, noise_features
        What training found out about the network's errors, if anything. Only ``fit`` has these.
    """

    encoding: Encoding
    network: Network
    targets: Any
    link: MeanLink = IDENTITY
    folds: OutOfFold | None = None
    noise_features: NoiseFeatures | None = None
    poisson: bool = False
    partners: Any = None
    exposure: Any = None

    def encode(self, X: Any, name: str = "X") -> Rows:
        """Check rows against those of ``fit``, and return them as the network takes them."""
        return self.network.rows(self.encoding(X, name))

    def with_partners(self, outputs: Tensor, rows: Rows, part: slice = slice(None)) -> Tensor:
        """Add any partners' offsets to the outputs for some of the rows."""
        return (
            outputs if self.partners is None else self.partners.added_to(outputs, rows.array(part))
        )

    def held_out(self, training: Examples, validation: Examples | None, memo: Memo) -> HeldOut:
        """Return outputs for validation rows, else out-of-fold ones, else leave-one-out estimates.

        They belong to the network, and depend on no parameter of a posterior.
        """
        if validation is not None:
            examples = validation.take(subsample(len(validation), self.network.n_outputs))
            outputs = self.network.outputs(examples.rows)
            if self.partners is not None:
                outputs = replace(self.partners, recall=None).added_to(
                    outputs, examples.rows.array()
                )
            latent = Gaussian.certain(outputs)
            return HeldOut(examples, latent, "validation")
        if self.folds is not None:
            return self.folds.among(training)
        return leave_one_out(self.network, self.link, training, memo)

    def with_state(self, state: Any) -> "TrainedNetwork":
        """Give the network other weights. A noise head keeps those that it was trained on."""
        noise = self.noise_features and NoiseFeatures(head=self.noise_features.head)
        return replace(self, network=self.network.with_state(state), noise_features=noise)
