"""What a predictive distribution of regression targets gives a user."""

from typing import Any, ClassVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from sklaplace._base.bounds import (
    parse_bounds,
    shown_bounds,
)
from sklaplace._base.estimator import Latent, Uncertainty
from sklaplace._base.latent import LatentMixin
from sklaplace._base.predictive import PredictiveDistribution
from sklaplace._base.wrapper import prediction
from sklaplace._checks import (
    check_fraction,
    check_option,
    on_host,
)
from sklaplace._data.memory import require_memory, total_memory
from sklaplace._data.partitions import computed
from sklaplace._data.tables import count_rows
from sklaplace._data.targets import Values
from sklaplace._likelihoods.distributions import Distribution, NormalDistribution
from sklaplace._likelihoods.student import Student
from sklaplace._scoring import RegressorMixin


class DistributionRegressor(RegressorMixin, LatentMixin):
    """The predictions of every regressor, from one model or from a mixture of several.

    With one target, flat or as a column, they are ``(n_samples,)``; with several,
    ``(n_samples, n_targets)``.
    """

    __metadata_request__predict: ClassVar = {"return_std": True, "return_cov": True}

    # Defaults for an older saved model, which lacks these attributes.
    distribution: str = "normal"
    target_bounds: Any = "auto"

    @property
    def distribution_(self) -> str:
        """``"flexible"`` if any target's noise is a mixture; else ``"student"`` or ``"normal"``."""
        check_is_fitted(self)
        noises = [noise for model in self._models() if model.shape for noise in model.shape.noises]
        student = any(isinstance(model.shape, Student) for model in self._models())
        return "flexible" if any(noises) else "student" if student else "normal"

    @property
    def target_bounds_(self) -> Any:
        """The ``(low, high)`` in force, ``None`` being an open end; a list for several targets."""
        check_is_fitted(self)
        shape = self._models()[0].shape
        return shown_bounds(shape.support if shape else None, len(self._targets().scale))

    def _check_distribution(self) -> None:
        check_option("distribution", self.distribution, ("auto", "normal", "flexible"))
        parse_bounds(self.target_bounds)

    def _distribution_overrides(self, wrapped: Any) -> dict[str, Any]:
        """Return the settings to force on a wrapped regressor. "auto" leaves it its own."""
        own = {"distribution": self.distribution, "target_bounds": self.target_bounds}
        return {
            k: v for k, v in own.items() if str(v) not in ("auto", str(getattr(wrapped, k, "")))
        }

    def _distribution(self, X: Any) -> Distribution:
        """Return the predictive distribution, in the targets' units."""
        raise NotImplementedError

    def _mean(self, X: Any) -> np.ndarray:
        """Return what ``predict`` does, at the least cost."""
        raise NotImplementedError

    def _latent(self, X: Any) -> Latent:
        """Return the noise-free target's moments."""
        raise NotImplementedError

    def _covariance(self, X: Any, distribution: Any) -> np.ndarray:
        """Return ``(k, n, n)`` covariances, with the distribution's epistemic variances."""
        raise NotImplementedError

    def _targets(self) -> Values:
        """Return what is known of the training targets."""
        return self._models()[0].trained.targets

    def _point(self, X: Any, distribution: Distribution) -> tuple[np.ndarray, np.ndarray]:
        """Return what ``predict`` does, and its bias: a user's own net keeps its output."""
        mean = distribution.mean()
        own = any(model.shape and not model.trained.encoding.raw for model in self._models())
        point = self._mean(X) if own else mean
        return point, point - mean

    def _mean_and_std(self, X: Any, distribution: Distribution) -> tuple[np.ndarray, np.ndarray]:
        point, bias = self._point(X, distribution)
        return point, np.hypot(distribution.std(), bias)

    def predict(self, X: Any, return_std: bool = False, *, return_cov: bool = False) -> Any:
        """Return the predictive mean and, if asked, its standard deviation or its covariance.

        Parameters
        ----------
        X : rows, as in ``fit``
        return_std : bool, default=False
            Also return the deviation. It includes the noise, and is in the target's units. Over a
            net of your own, the mean is that net's output, and the deviation is measured from it.
        return_cov : bool, default=False
            Also return the covariance between the rows: ``(n_samples, n_samples)``, or
            ``(n_samples, n_samples, n_targets)``. Its diagonal is the deviation's square. The rest
            is the error that rows share through the model; their noise is independent.
        """
        if return_std and return_cov:
            raise ValueError(
                "At most one of return_std or return_cov can be requested. The deviation is the "
                "root of the covariance's diagonal."
            )
        return self._predict_jointly(computed(X)) if return_cov else self._predict(X, return_std)

    @prediction
    def _predict(self, X: Any, return_std: bool) -> Any:
        if not return_std:
            return _shaped(self._mean(X))
        mean, std = self._mean_and_std(X, self._distribution(X))
        return _shaped(mean), _shaped(std)

    @prediction
    def _predict_jointly(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        n, network = count_rows(X), self._models()[0].posterior.network
        what = f"The covariance of {n:,} rows"
        remedy = "Pass fewer rows, or use sample_latent, whose memory is linear in the rows"
        available = min(total_memory(), total_memory(network.device))
        require_memory(4 * 8 * n * n * network.n_outputs, available, what, remedy)

        distribution = self._distribution(X)
        (point, bias), covariance = self._point(X, distribution), self._covariance(X, distribution)
        for own, offset, std in zip(covariance, bias.T, distribution.std().T, strict=True):
            own[:] = (own + own.T) / 2
            np.fill_diagonal(own, std**2)
            own += np.outer(offset, offset)
        return _shaped(point), covariance[0] if len(covariance) == 1 else covariance.T

    @prediction
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return the central interval that holds the target with probability ``coverage``.

        The result is ``(n_samples, 2)``, or ``(n_samples, n_targets, 2)``: lower ends, then upper.
        """
        check_fraction("coverage", coverage)
        return _shaped(np.stack(distribution_of(self, X).interval(coverage), axis=-1))

    @prediction
    def predict_quantiles(self, X: Any, quantiles: Any) -> np.ndarray:
        """Return the quantiles at these levels, such as ``[0.1, 0.5, 0.9]``. They never cross.

        The result is ``(n_samples, n_levels)``, or ``(n_samples, n_targets, n_levels)``.
        """
        levels = np.atleast_1d(on_host(quantiles))
        valid = levels.ndim == 1 and levels.size and levels.dtype.kind in "fiu"
        if not (valid and ((levels > 0) & (levels < 1)).all()):
            raise ValueError(
                "quantiles must be a list of levels strictly between 0 and 1, such as "
                f"[0.1, 0.5, 0.9]; got {quantiles!r}."
            )
        found = distribution_of(self, X).ppf(levels.astype(float)[:, None, None])
        return _shaped(np.moveaxis(found, 0, -1))

    def predict_distribution(self, X: Any) -> PredictiveDistribution:
        """Return each row's whole predictive distribution, in the target's units.

        The result has the shape of ``predict(X)``, and SciPy's methods: ``mean``, ``var``, ``std``,
        ``cdf``, ``sf``, ``ppf``, ``isf``, ``interval``, ``logpdf``, ``pmf`` and ``rvs``.
        """
        check_is_fitted(self)
        with self._working():
            found = distribution_of(self, computed(X))
        return PredictiveDistribution(found, len(self._targets().scale), self._models()[0].atoms)

    @prediction
    def predict_latent(self, X: Any) -> Latent:
        """Return the noise-free target's ``mean`` and ``variance``: ``(n_samples, n_targets)``."""
        return self._latent(X)

    @prediction
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the predictive variance into noise (``aleatoric``) and the rest (``epistemic``)."""
        distribution = self._distribution(X)
        (aleatoric, epistemic), bias = distribution.variances(), self._point(X, distribution)[1]
        aleatoric, epistemic = _shaped(aleatoric), _shaped(epistemic + bias**2)
        return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)

    @prediction
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data; higher is more alike.

        That is minus the latent standard deviation, as a share of the target's deviation in
        training, averaged over the targets.
        """
        return -(np.sqrt(self._latent(X).variance) / self._targets().deviation).mean(axis=1)


def distribution_of(regressor: Any, X: Any) -> Distribution:
    """Return the model's distribution, or a Gaussian where a subclass has changed ``predict``."""
    own = regressor._distribution(X) if isinstance(regressor, DistributionRegressor) else None
    if own is not None and type(regressor).predict is DistributionRegressor.predict:
        return own
    mean, std = (
        np.reshape(part, (len(part), -1)) for part in regressor.predict(X, return_std=True)
    )
    if own is not None and np.array_equal([mean, std], regressor._mean_and_std(X, own)):
        return own
    latent = 0 * std if own is None else np.minimum(own.variances()[1], std**2)
    return NormalDistribution(mean, std**2 - latent, latent)


def _shaped(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values
