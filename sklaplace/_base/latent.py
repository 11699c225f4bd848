"""What an estimator with a latent Gaussian, or a mixture of them, offers whatever its task."""

from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from sklaplace._base.explanation import explain
from sklaplace._base.model import Model
from sklaplace._base.wrapper import prediction
from sklaplace._checks import check_count, make_rng
from sklaplace._data.containers import require_rows
from sklaplace._data.memory import require_memory, total_memory
from sklaplace._data.partitions import computed
from sklaplace._data.tables import count_rows


class LatentMixin:
    """Joint samples and explanations. An ensemble overrides the private methods."""

    _model: Model
    _predictor: Any
    _working: Any

    def _has_latent(self) -> bool:
        return True

    def _models(self) -> list[Any]:
        """Return the fitted model, or the members' models."""
        return [self._model]

    def _sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the draws of ``sample_latent``."""
        draws = self._predictor.deviations(X, count, rng)
        draws += self._predictor.means(X)
        return draws

    @available_if(lambda self: self._has_latent())
    def sample_latent(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw functions from the posterior, and return their values on the rows, without noise.

        Within one draw the rows move together as the posterior says they do, so a sum, a
        difference or a maximum over rows can be taken draw by draw. Pass all such rows in one
        call: another call draws other functions.

        Parameters
        ----------
        X : rows, as for ``predict``
        n_samples : int, default=1
            How many functions to draw.
        random_state : int, Generator, RandomState or None, default=None
            Makes the draws repeatable.

        Returns
        -------
        ndarray of shape (n_samples, n_rows, n_outputs)
            Logits, or targets in their own units. They have the variance of ``predict_latent``. A
            regressor's are centred on ``predict``, and then clipped to the target's bounds.
        """
        check_is_fitted(self)
        require_rows(X, n_features=getattr(self, "n_features_in_", None))
        count, rng, X = check_count("n_samples", n_samples), make_rng(random_state), computed(X)
        n_rows, network = count_rows(X), self._models()[0].posterior.network
        what, size = (
            f"Drawing {count:,} samples of {n_rows:,} rows",
            count * n_rows * network.n_outputs,
        )
        available = min(total_memory(), total_memory(network.device))
        require_memory(2 * 8 * size, available, what, "Ask for fewer samples at a time")
        with self._working():
            return self._sample_latent(X, count, rng)

    @available_if(lambda self: self._has_latent())
    @prediction
    def explain_uncertainty(self, X: Any) -> Any:
        """Return each original column's share in what makes a row doubtful, in the shape of ``X``.

        That is its latent variance beyond an ordinary row's. A column's share is large if the
        variance falls when its value is replaced by a typical one, or rises when a typical row
        takes its value. In a row that is otherwise ordinary, a value that is unseen, unexpectedly
        missing or out of range gets nearly all, however little it adds. Each row takes two
        predictions a column.

        A row's shares sum to one, or are all zero if it has no latent variance. They say why a row
        is doubtful, and not whether it is: ``predict_uncertainty`` does that. The result is an
        array, or a dict of arrays if ``X`` is one.
        """
        return explain(self._models(), X)
