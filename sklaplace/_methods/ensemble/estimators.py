"""Equal mixtures of classifiers, and of Gaussian regressors."""

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from scipy.special import entr
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metaestimators import available_if

from sklaplace._base.class_intervals import ClassIntervalsMixin
from sklaplace._base.classifier import SCORES
from sklaplace._base.distribution_regressor import DistributionRegressor
from sklaplace._base.estimator import Latent, Uncertainty
from sklaplace._base.recalibration import RecalibratesClasses
from sklaplace._base.regression_model import EnsembleModel, RegressionModel
from sklaplace._base.wrapper import prediction
from sklaplace._checks import check_option
from sklaplace._data.fit_data import FitData
from sklaplace._methods.duq.estimator import DUQClassifier
from sklaplace._methods.ensemble.base import DeepEnsemble
from sklaplace._methods.map import MAPClassifier, MAPRegressor
from sklaplace._scoring import ClassifierMixin

_SCORES = (*SCORES, "members")


class DeepEnsembleClassifier(
    ClassifierMixin, RecalibratesClasses, ClassIntervalsMixin, DeepEnsemble
):
    """The mean prediction of several classifiers, each trained from its own random start.

    Parameters
    ----------
    estimator : Gaussian classifier, DUQClassifier, skorch net or None, default=None
        What each member is a clone of. A net, or ``None``, goes into a :class:`MAPClassifier`.
        Nothing in it may be frozen.
    n_estimators : int, default=5
        The number of members.
    ood_score : str, default="confidence"
        What ``score_samples`` is based on: the mixture's ``"confidence"``, ``"entropy"``,
        ``"mutual_information"`` or ``"variance"``, or the mean of the ``"members"``' own scores.
    n_jobs : int or None, default=None
        How many members are fitted at once, through joblib.
    class_weight, cv
        As for :class:`LaplaceClassifier`. If set, they replace the members' own.
    random_state : int, RandomState or None, default=0
        Gives each member a seed, which replaces every ``random_state`` in it.
    memory : "auto", path, joblib.Memory or None, default="auto"
        Passed to the :class:`MAPClassifier`. An estimator that is given keeps its own.
    verbose : int, default=0
        Whether long work shows progress bars.

    Attributes
    ----------
    estimators_ : list
        The fitted members.
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import DeepEnsembleClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> DeepEnsembleClassifier(n_estimators=2).fit(X, y).predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    _default_member = MAPClassifier

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 5,
        ood_score: str = "confidence",
        n_jobs: int | None = None,
        class_weight: Any = None,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.ood_score = ood_score
        self.n_jobs = n_jobs
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _base(self) -> Any:
        base = super()._base()
        if self.class_weight is None or isinstance(base, FrozenEstimator):  # That is refused later.
            return base
        return clone(base).set_params(class_weight=self.class_weight)

    def _has_latent(self) -> bool:
        return not isinstance(getattr(self, "estimators_", [self.estimator])[0], DUQClassifier)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        scores = [name for name in _SCORES if name != "variance" or self._has_latent()]
        check_option("ood_score", self.ood_score, scores)

    @prediction
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of ``predict_proba``, which stay finite where it underflows."""
        logs = reduce(np.logaddexp, (member.predict_log_proba(X) for member in self.estimators_))
        return np.minimum(logs - math.log(len(self.estimators_)), 0)

    @prediction
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the mean of the members' probabilities, ``(n_samples, n_classes)``."""
        return np.exp(self.predict_log_proba(X))

    @prediction
    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable class."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    @available_if(_has_latent)
    @prediction
    def predict_latent(self, X: Any) -> Latent:
        """Return the ``mean`` and ``variance`` of the mixture's logits: ``(n_samples, n_logits)``.

        Members whose logits differ by a shift of them all, which the softmax ignores, agree.
        """
        means, variances = self._latents(X)
        centred = means - means.mean(2, keepdims=True) if means.shape[2] > 1 else means
        return Latent(means.mean(0), variances.mean(0) + centred.var(0))

    @prediction
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the entropy of ``predict_proba``, in nats, into its two sources.

        ``aleatoric`` is the mean of the members' own. ``epistemic`` is the rest: how far they
        disagree, plus what each is unsure of.
        """
        probabilities: Any = 0.0
        own: Any = 0.0
        for member in self.estimators_:
            if isinstance(member, DUQClassifier):
                entropy = entr(np.exp(logs := member.predict_log_proba(X))).sum(1)
            else:
                logs, _, entropy, _ = member._predictor.gather(
                    X, "joint", lambda each: each.uncertainty()
                )
            probabilities, own = probabilities + np.exp(logs), own + entropy
        total = entr(np.minimum(probabilities / len(self.estimators_), 1)).sum(1)
        aleatoric = np.minimum(own / len(self.estimators_), total)
        return Uncertainty(total, aleatoric, total - aleatoric)

    @prediction
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data, by ``ood_score``; higher is more."""
        self._check_parameters()
        if self.ood_score == "entropy":
            return -entr(self.predict_proba(X)).sum(1)
        if self.ood_score == "mutual_information":
            return -self.predict_uncertainty(X).epistemic
        if self.ood_score == "variance":
            return -self.predict_latent(X).variance.mean(1)
        if self.ood_score == "members":
            return self._each(lambda member: member.score_samples(X)).mean(0)
        return self.predict_proba(X).max(1)


class DeepEnsembleRegressor(DistributionRegressor, DeepEnsemble):
    """An equal mixture of several regressors, each trained from its own random start.

    Its intervals are the mixture's, and need not be symmetric about the mean. The members' mean
    noise is aleatoric; the variance of their means, plus their own latent variance, is epistemic.

    Parameters
    ----------
    estimator : Gaussian regressor, skorch net or None, default=None
        What each member is a clone of. A net, or ``None``, goes into a :class:`MAPRegressor`.
        Nothing in it may be frozen.
    n_estimators, n_jobs, cv, random_state, memory, verbose
        As for :class:`DeepEnsembleClassifier`.
    distribution, target_bounds, drop_wild_targets
        As for :class:`LaplaceRegressor`. Any value but ``"auto"`` replaces the members'.

    Attributes
    ----------
    estimators_ : list
        The fitted members.
    distribution_, target_bounds_
        As for :class:`LaplaceRegressor`.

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

    _default_member = MAPRegressor

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 5,
        n_jobs: int | None = None,
        distribution: str = "auto",
        target_bounds: Any = "auto",
        drop_wild_targets: bool = True,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.n_jobs = n_jobs
        self.distribution = distribution
        self.target_bounds = target_bounds
        self.drop_wild_targets = drop_wild_targets
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._check_distribution()

    def _base(self) -> Any:
        base = super()._base()
        overrides = self._distribution_overrides(base)
        if not self.drop_wild_targets:
            overrides["drop_wild_targets"] = False
        return clone(base).set_params(**overrides) if overrides else base

    def _fit(self, data: FitData) -> None:
        """Fit the members. If one rounds a target, all must, or masses would mix with densities."""
        super()._fit(data)
        models = self._models()
        if (whole := np.any([model.noise.support.whole for model in models], axis=0)).any():
            support = replace(models[0].noise.support, whole=whole)
            models = [replace(it, noise=replace(it.noise, support=support)) for it in models]
        self._replace_models(models)

    def _replace_models(self, models: list[RegressionModel]) -> None:
        self.estimators_ = [member._copy() for member in self.estimators_]
        for member, model in zip(self.estimators_, models, strict=True):
            member._model = model
        self._model = EnsembleModel(tuple(models))
