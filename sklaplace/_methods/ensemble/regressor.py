"""An equal mixture of Gaussian regressors."""

from typing import Any

import numpy as np

from sklaplace._base.estimator import Latent
from sklaplace._base.regressor import DistributionRegressor
from sklaplace._data.targets import Values
from sklaplace._likelihoods.distributions import Mixture
from sklaplace._methods.ensemble.base import DeepEnsemble
from sklaplace._methods.map import MAPRegressor


class DeepEnsembleRegressor(DistributionRegressor, DeepEnsemble):
    """An equal mixture of several regressors, each trained from its own random start.

    Its intervals are the mixture's, and need not be symmetric about the mean. The members' mean
    noise is aleatoric; the variance of their means, plus their own latent variance, is epistemic.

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

    def _distribution(self, X: Any) -> Mixture:
        return Mixture([member._distribution(X) for member in self.estimators_])

    def _mean(self, X: Any) -> np.ndarray:
        return self._each(lambda member: member._mean(X)).mean(0)

    def _latent(self, X: Any) -> Latent:
        means, variances = self._latents(X)
        return Latent(means.mean(0), variances.mean(0) + means.var(0))

    def _targets(self) -> Values:
        return self.estimators_[0]._targets()
