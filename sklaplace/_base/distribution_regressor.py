"""What a predictive distribution of regression targets gives a user."""

from typing import Any, ClassVar

import numpy as np
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from sklaplace._base.bounds import (
    parse_bounds,
    shown_bounds,
)
from sklaplace._base.durable import RequestsWhenFrozen
from sklaplace._base.estimator import Latent, Uncertainty
from sklaplace._base.latent import LatentMixin
from sklaplace._base.predictive import PredictiveDistribution
from sklaplace._base.recalibration import RecalibratesTargets
from sklaplace._base.segments import Segments
from sklaplace._base.totals import target_totals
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
from sklaplace._data.time_units import fitted_unit
from sklaplace._scoring import RegressorMixin

#: The first of these that any model has is the one reported.
_DISTRIBUTIONS = (
    "compound poisson",
    "negative binomial",
    "poisson",
    "flexible",
    "student",
    "normal",
)


class DistributionRegressor(RegressorMixin, RecalibratesTargets, LatentMixin):
    """The predictions of every regressor, from one model or from a mixture of several.

    With one target, flat or as a column, they are ``(n_samples,)``; with several,
    ``(n_samples, n_targets)``.
    """

    __metadata_request__predict: ClassVar = {"return_std": True, "return_cov": True}
    _metadata_request = RequestsWhenFrozen()

    _model: Any  # A ``Regression``.
    distribution: str
    target_bounds: Any

    @property
    def distribution_(self) -> str:
        """``"flexible"`` if any target's noise is a mixture; else ``"student"`` or ``"normal"``.

        Under a Poisson likelihood it is ``"poisson"``, or ``"negative binomial"`` if overdispersed.
        Amounts under an exposure are ``"compound poisson"``.
        """
        check_is_fitted(self)
        names = {getattr(model.likelihood, "name", model.noise.name) for model in self._models()}
        return min(names, key=_DISTRIBUTIONS.index)

    @property
    def target_bounds_(self) -> Any:
        """The ``(low, high)`` in force, ``None`` being an open end; a list for several targets."""
        check_is_fitted(self)
        return shown_bounds(self._models()[0].noise.limits)

    def _check_distribution(self) -> None:
        check_option("distribution", self.distribution, ("auto", "normal", "flexible"))
        parse_bounds(self.target_bounds)

    def _distribution_overrides(self, wrapped: Any) -> dict[str, Any]:
        """Return the settings to force on a wrapped regressor. "auto" leaves it its own."""
        own = {"distribution": self.distribution, "target_bounds": self.target_bounds}
        return {
            k: v for k, v in own.items() if str(v) not in ("auto", str(getattr(wrapped, k, "")))
        }

    def _targets(self) -> Values:
        """Return what is known of the training targets."""
        return self._models()[0].trained.targets

    def _sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._predictor.sample_latent(X, count, rng)

    def predict(self, X: Any, return_std: bool = False, *, return_cov: bool = False) -> Any:
        """Return the mean and, if asked, the target's standard deviation or its covariance.

        The mean is the network's, so doubt about a row does not move it.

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
            return _shaped(self._predictor.predict(X))
        mean, aleatoric, epistemic = self._predictor.predict_variances(X)
        return _shaped(mean), _shaped(np.sqrt(aleatoric + epistemic))

    @prediction
    def _predict_jointly(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        n, network = count_rows(X), self._models()[0].posterior.network
        what = f"The covariance of {n:,} rows"
        remedy = "Pass fewer rows, or use sample_latent, whose memory is linear in the rows"
        available = min(total_memory(), total_memory(network.device))
        require_memory(4 * 8 * n * n * network.n_outputs, available, what, remedy)

        (point, aleatoric, epistemic), covariance = (
            self._predictor.predict_variances(X),
            self._predictor.latent_covariance(X),
        )
        for own, variance in zip(covariance, (aleatoric + epistemic).T, strict=True):
            own[:] = (own + own.T) / 2
            np.fill_diagonal(own, variance)
        return _shaped(point), covariance[0] if len(covariance) == 1 else covariance.T

    @prediction
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return the central interval that holds the target with probability ``coverage``.

        The result is ``(n_samples, 2)``, or ``(n_samples, n_targets, 2)``: lower ends, then upper.
        """
        check_fraction("coverage", coverage)
        return _shaped(
            np.stack(self._predictor.predict_distribution(X).interval(coverage), axis=-1)
        )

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
        found = self._predictor.predict_distribution(X).ppf(levels.astype(float)[:, None, None])
        return _shaped(np.moveaxis(found, 0, -1))

    def predict_distribution(self, X: Any) -> PredictiveDistribution:
        """Return each row's whole predictive distribution, in the target's units.

        The result has the shape of ``predict(X)``, and SciPy's methods: ``mean``, ``var``, ``std``,
        ``cdf``, ``sf``, ``ppf``, ``isf``, ``interval``, ``logpdf``, ``pmf`` and ``rvs``.
        """
        check_is_fitted(self)
        with self._working():
            found = self._predictor.predict_distribution(computed(X))
        k, first = len(self._targets().scale), self._models()[0]
        correlation = first.shared_error.rank_correlation if first.shared_error else None
        return PredictiveDistribution(found, k, first.atoms, fitted_unit(self), correlation)

    def predict_total(
        self,
        X: Any,
        by: Any = None,
        coverage: float = 0.9,
        *,
        groups: Any = None,
        target_weights: Any = None,
    ) -> Bunch:
        """Return the sum of the rows' targets, overall or by segment, with an interval for it.

        The interval holds the actual sum with probability ``coverage``. It allows for each row's
        noise, skewed or not, and for the error that similar rows share, which does not average
        out. Time and memory are linear in the rows, and nothing is drawn at random.

        Parameters
        ----------
        X : rows, as for ``predict``
        by : column name or position, array-like of shape (n_samples,), or None, default=None
            Each row's segment. With ``None``, all the rows make one, called ``"all"``.
        coverage : float, default=0.9
        groups : as for ``by``, default=None
            For a model that was fitted with ``groups``: each row's new group, whose rows share an
            effect. With ``None``, each segment is taken to be one group.
        target_weights : array-like of shape (n_targets,), default=None
            Add the targets up too, each times its weight: ``[1, 1]`` for a sum, ``[1, -1]`` for a
            difference. The interval allows for the correlation of their errors.

        Returns
        -------
        Bunch
            ``group`` has the segments' labels, sorted. ``total``, which is the sum of ``predict``,
            ``low`` and ``high`` are ``(n_segments,)``, or ``(n_segments, n_targets)`` for several
            targets without ``target_weights``.
        """
        check_fraction("coverage", coverage)
        segments, members = Segments.checked(self, X, by, groups), self._models()
        with self._working():
            found = target_totals(self._predictor, members, segments, coverage, target_weights)
        return segments.table(found)

    @prediction
    def predict_latent(self, X: Any) -> Latent:
        """Return the noise-free target's ``mean`` and ``variance``: ``(n_samples, n_targets)``.

        They are ``predict``, and the epistemic part of ``predict_uncertainty``.
        """
        return Latent(*self._predictor.predict_latent(X))

    @prediction
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the predictive variance into noise (``aleatoric``) and the rest (``epistemic``)."""
        _, aleatoric, epistemic = map(_shaped, self._predictor.predict_variances(X))
        return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)

    @prediction
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data; higher is more alike.

        That is minus the latent standard deviation, as a share of the target's deviation in
        training, averaged over the targets. Under the built-in network's log link it is measured
        on that scale, or any row with a small enough mean would look typical.
        """
        return -np.sqrt(self._predictor.standardized_latent(X)[1]).mean(axis=1)


def _shaped(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values
