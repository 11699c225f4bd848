"""The fitted model: a trained network, a posterior and a likelihood, and the way through them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from sklaplace._base.posterior import Posterior
from sklaplace._base.reference_row import ReferenceRow
from sklaplace._likelihoods.base import Likelihood, LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian, Normals, View
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.shared_error import SharedError
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved
from sklaplace._training.trained import TrainedNetwork


@saved("model")
@dataclass(frozen=True, eq=False)
class Model:
    """All that a Gaussian estimator predicts with. It never changes, so copies may share it.

    Attributes
    ----------
    settings, n_tuned
        For ``partial_fit``: the parameters under which rows were added, and how many training
        rows the first call tuned on, if it had no validation rows.
    typical
        What explanations compare a row with.
    shared_error
        How the errors of rows, and of a row's targets, go together.
    dissent
        For ``partial_fit``: the nats by which the latest labels speak against a classifier.
    """

    trained: TrainedNetwork
    posterior: Posterior
    likelihood: LikelihoodModel
    settings: dict[str, str] = field(default_factory=dict)
    n_tuned: int | None = None
    typical: ReferenceRow | None = None
    shared_error: SharedError | None = None
    dissent: float = 0.0

    def attributes(self) -> dict[str, Any]:
        """Return the fitted attributes that an estimator shows of it."""
        return self.trained.encoding.columns() | self.likelihood.attributes(self.trained.targets)

    def held_out_likelihood(self, held_out: HeldOut) -> Likelihood:
        """Return the likelihood of held-out rows under the distribution that it predicts."""
        return self.likelihood.of_held_out(self.posterior.network, held_out)

    def marginals(self, batch: Batch, view: View) -> Gaussian:
        """Return the posterior's Gaussian for each row, moved by any partners."""
        latent = self.posterior.marginals(batch, view)
        return replace(latent, mean=self.trained.with_partners(latent.mean, batch.rows, batch.part))

    def outputs(self, X: Any) -> Tensor:
        """Return the means of those, which costs less."""
        rows = self.trained.encode(X)
        return self.trained.with_partners(self.posterior.means(rows), rows)

    def gather(self, X: Any, view: View, read: Callable[[Any], Sequence[Tensor]]) -> list[Any]:
        """Reduce each batch's distribution on the device, and return arrays for all the rows."""
        posterior, likelihood, rows = self.posterior, self.likelihood, self.trained.encode(X)

        def work(batch: Batch) -> Sequence[Tensor]:
            latent = self.marginals(batch, view)
            return read(likelihood.of_batch(batch).predictive(latent))

        names, memory = (
            posterior.layer_names + likelihood.layer_names,
            posterior.memory_per_row(view),
        )
        return _joined(posterior.network.map(work, rows, names, memory), len(rows))

    def latent(self, X: Any) -> list[np.ndarray]:
        """Return the mean and the variance of the network's outputs."""
        posterior, rows = self.posterior, self.trained.encode(X)
        names, memory = posterior.layer_names, posterior.memory_per_row("marginal")
        latents = posterior.network.map(
            partial(self.marginals, view="marginal"), rows, names, memory
        )
        return _joined(((latent.mean, latent.variance) for latent in latents), len(rows))

    def covariance(self, X: Any) -> np.ndarray:
        """Return each of those outputs' covariance between the rows, ``(k, n, n)``."""
        rows = self.trained.encode(X)
        result = self.posterior.covariance(rows).cpu().numpy()
        if (root := self.surprise_root(X, len(rows))).nnz:
            result += (root @ root.T).toarray()
        return result

    def means(self, X: Any) -> np.ndarray:
        """Return those outputs' means alone."""
        return self.outputs(X).cpu().numpy()

    def deviations(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw those outputs less their means, jointly over the rows: ``(count, n, k)``."""
        rows = self.trained.encode(X)
        draws = self.posterior.deviations(rows, Normals(rng, count, rows.device))
        rows.require_finite(draws[0].square(), slice(None))
        result = draws.cpu().numpy()
        if (root := self.surprise_root(X, len(rows))).nnz:
            for draw in result:
                draw += root @ rng.standard_normal((root.shape[1], draw.shape[1]))
        return result

    def surprise_root(self, X: Any, n_rows: int) -> Any:
        """Return a sparse R, where RRᵀ is the covariance that unseen values and gaps add.

        Rows with the same unseen value, such as a new region's, share one error.
        """
        rows, _, causes, sizes, _ = self.trained.encoding.surprises(X)
        roots = np.sqrt(self.posterior.surprise_variance * sizes)
        return sparse.csr_array((roots, (rows, causes)), (n_rows, causes.max(initial=0) + 1))


def _joined(batches: Iterable[Sequence[Tensor]], n_rows: int) -> list[np.ndarray]:
    """Write batches into arrays as they come, so that no result is held twice."""
    results: list[np.ndarray] = []
    start = 0
    for parts in batches:
        results = results or [np.empty((n_rows, *part.shape[1:])) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[start : start + len(part)] = part.cpu().numpy()
        start += len(parts[0])
    return results
