"""An equal mixture of Gaussian regressors."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin

from sklaplace._base.estimator import Latent, Uncertainty
from sklaplace._checks import (
    check_coverage,
)
from sklaplace._data.partitions import by_partition
from sklaplace._likelihoods.distributions import lower_quantile
from sklaplace._methods.ensemble.base import DeepEnsemble
from sklaplace._methods.map import MAPRegressor


class DeepEnsembleRegressor(RegressorMixin, DeepEnsemble):
    """An equal mixture of several regressors, each trained from its own random start.

    Parameters
    ----------
    estimator : Gaussian regressor, skorch net or None, default=None
        What each member is a clone of. A net, or ``None``, goes into a :class:`MAPRegressor`.
        Nothing in it may be frozen.
    n_estimators, n_jobs, random_state, memory, verbose
        As for :class:`DeepEnsembleClassifier`.

    Attributes
    ----------
    estimators_ : list
        The fitted members.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklaplace import DeepEnsembleRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = DeepEnsembleRegressor(n_estimators=2).fit(X[:300], y[:300])
    >>> low, high = model.predict_interval(X[300:], coverage=0.9).T
    >>> bool(((low <= y[300:]) & (y[300:] <= high)).mean() > 0.85)
    True
    """

    _plain = MAPRegressor

    __metadata_request__predict: ClassVar = {"return_std": True}

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 5,
        n_jobs: int | None = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _means(self, X: Any) -> np.ndarray:
        return self._each(lambda member: member.predict(X))

    def _gaussians(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        both = self._each(lambda member: member.predict(X, return_std=True))
        return both[:, 0], both[:, 1]

    @by_partition
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mixture's mean and, with ``return_std``, its standard deviation.

        The deviation includes the noise, and is in the target's units.
        """
        if not return_std:
            return self._means(X).mean(0)
        means, deviations = self._gaussians(X)
        return means.mean(0), np.sqrt(np.square(deviations).mean(0) + means.var(0))

    @by_partition
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return the mixture's central interval, which need not be symmetric about its mean.

        The result is ``(n_samples, 2)``, or ``(n_samples, n_targets, 2)``: lower ends, then upper.
        """
        check_coverage(coverage)
        (means, deviations), tail = self._gaussians(X), (1 - coverage) / 2
        ends = [sign * lower_quantile(sign * means, deviations, tail) for sign in (1, -1)]
        return np.stack(ends, axis=-1)

    @by_partition
    def predict_latent(self, X: Any) -> Latent:
        """Return the noise-free target's ``mean`` and ``variance``: ``(n_samples, n_targets)``."""
        means, variances = self._latents(X)
        return Latent(means.mean(0), variances.mean(0) + means.var(0))

    @by_partition
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the predictive variance into the members' mean noise, and the rest.

        The ``epistemic`` rest is the variance of their means, plus their own latent variance.
        """
        _, aleatoric, own = self._each(lambda member: member.predict_uncertainty(X)).mean(0)
        epistemic = own + self._means(X).var(0)
        return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)

    @by_partition
    def score_samples(self, X: Any) -> np.ndarray:
        """Return minus the latent deviation over the target's own, averaged over the targets."""
        deviation = np.sqrt(self.predict_latent(X).variance)
        return -(deviation / self.estimators_[0]._targets.deviation).mean(axis=1)
