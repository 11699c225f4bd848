"""Deep ensembles (Lakshminarayanan, Pritzel and Blundell, arXiv 1612.01474)."""

import math
import warnings
from collections.abc import Callable
from functools import reduce
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from scipy.special import entr
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet

from sklaplace._bridge.partitions import by_partition, computed
from sklaplace._bridge.tables import check_weights, take_rows
from sklaplace._core.mixture import lower_quantile
from sklaplace._estimators.base import GaussianEstimator, Latent, Uncertainty, thaw
from sklaplace._estimators.duq import DUQClassifier
from sklaplace._estimators.map import MAPClassifier, MAPRegressor
from sklaplace._estimators.members import fit_members, make_members
from sklaplace._estimators.parameters import (
    check_count,
    check_coverage,
    check_option,
    is_number,
    resolve_seed,
)
from sklaplace._estimators.wrapper import Wrapper

_SCORES = ("confidence", "entropy", "mutual_information", "variance", "members")
_SAMPLED_ROWS = 64


class _DeepEnsemble(Wrapper):
    n_estimators: int
    n_jobs: Any
    _plain: ClassVar[Callable[..., GaussianEstimator]]

    def _check_parameters(self) -> None:
        check_count("n_estimators", self.n_estimators)
        n_jobs = self.n_jobs
        if not (n_jobs is None or (is_number(n_jobs) and isinstance(n_jobs, Integral) and n_jobs)):
            raise ValueError(f"n_jobs must be None, or an integer other than 0; got {n_jobs!r}.")

    def _base(self) -> Any:
        """Return what the members are clones of."""
        given = thaw(self.estimator)
        if given is None or isinstance(given, NeuralNet):
            return type(self)._plain(self.estimator, memory=self.memory)
        if not isinstance(given, GaussianEstimator | DUQClassifier):
            raise ValueError(
                "estimator must be one of sklaplace's Gaussian estimators, a DUQClassifier, a "
                f"skorch net or None; got {type(given).__name__}. Put preprocessing before the "
                "ensemble in a Pipeline."
            )
        if is_classifier(given) != is_classifier(self):
            raise ValueError(
                f"estimator is a {type(given).__name__}, but {type(self).__name__} needs a "
                f"{get_tags(self).estimator_type}."
            )
        return self.estimator

    def _fit(self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any) -> None:
        self._check_parameters()
        X, y, sample_weight, X_val, y_val = map(computed, (X, y, sample_weight, X_val, y_val))
        seed, repeatable = resolve_seed(self.random_state)
        members = make_members(self._base(), int(self.n_estimators), seed, repeatable=repeatable)
        self.estimators_ = fit_members(
            members, self.n_jobs, self.verbose, X, y, sample_weight, X_val=X_val, y_val=y_val
        )
        self._inherit(self.estimators_[0], "classes_", "n_features_in_", "feature_names_in_")

        y = np.asarray(y)
        weights = check_weights(sample_weight, len(y))
        kept = np.flatnonzero(weights)
        few = kept[np.unique(np.linspace(0, len(kept) - 1, _SAMPLED_ROWS).astype(int))]
        rows = take_rows(X, few)
        for member in self.estimators_:
            if isinstance(member, MAPClassifier | MAPRegressor):
                member._expect_surprises(rows, weights[few])
        if len(self.estimators_) > 1 and (y[kept] != y[kept[0]]).any():
            self._warn_if_alike(rows)

    def _warn_if_alike(self, rows: Any) -> None:
        method = "predict_log_proba" if is_classifier(self) else "predict"
        first, second = (getattr(member, method)(rows) for member in self.estimators_[:2])
        if np.array_equal(first, second):
            warnings.warn(
                "The ensemble's members predict exactly alike, so it adds no uncertainty. Have the "
                "module draw its first weights from torch's global generator, without seeding it, "
                "or give the net iterator_train__shuffle=True.",
                stacklevel=2,
            )

    def _each(self, ask: Callable[[Any], Any]) -> np.ndarray:
        """Stack the members' answers along a new first axis."""
        check_is_fitted(self)
        with self._working():
            return np.array([ask(member) for member in self.estimators_])

    def _latents(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        both = self._each(lambda member: member.predict_latent(X))
        return both[:, 0], both[:, 1]

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = super().__sklearn_tags__()
        own = isinstance(self.estimator, GaussianEstimator | DUQClassifier)
        member = self.estimator if own else type(self)._plain(self.estimator)
        tags.input_tags = get_tags(member).input_tags
        tags.target_tags.multi_output = get_tags(member).target_tags.multi_output
        return tags


class DeepEnsembleClassifier(ClassifierMixin, _DeepEnsemble):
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

    _plain = MAPClassifier
    classes_: np.ndarray

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 5,
        ood_score: str = "confidence",
        n_jobs: int | None = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.ood_score = ood_score
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _has_latent(self) -> bool:
        return not isinstance(getattr(self, "estimators_", [self.estimator])[0], DUQClassifier)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        scores = [name for name in _SCORES if name != "variance" or self._has_latent()]
        check_option("ood_score", self.ood_score, scores)

    @by_partition
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of ``predict_proba``, which stay finite where it underflows."""
        check_is_fitted(self)
        with self._working():
            logs = reduce(
                np.logaddexp, (member.predict_log_proba(X) for member in self.estimators_)
            )
        return np.minimum(logs - math.log(len(self.estimators_)), 0)

    @by_partition
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the mean of the members' probabilities, ``(n_samples, n_classes)``."""
        return np.exp(self.predict_log_proba(X))

    @by_partition
    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable class."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    @available_if(_has_latent)
    @by_partition
    def predict_latent(self, X: Any) -> Latent:
        """Return the ``mean`` and ``variance`` of the mixture's logits: ``(n_samples, n_logits)``.

        Members whose logits differ by a shift of them all, which the softmax ignores, agree.
        """
        means, variances = self._latents(X)
        centred = means - means.mean(2, keepdims=True) if means.shape[2] > 1 else means
        return Latent(means.mean(0), variances.mean(0) + centred.var(0))

    @by_partition
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the entropy of ``predict_proba``, in nats, into its two sources.

        ``aleatoric`` is the mean of the members' own. ``epistemic`` is the rest: how far they
        disagree, plus what each is unsure of.
        """

        def own(member: Any) -> np.ndarray:
            if isinstance(member, DUQClassifier):
                return _entropy(member, X)
            return np.asarray(member.predict_uncertainty(X).aleatoric)

        total = _entropy(self, X)
        aleatoric = np.minimum(self._each(own).mean(0), total)
        return Uncertainty(total, aleatoric, total - aleatoric)

    @by_partition
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data, by ``ood_score``; higher is more."""
        self._check_parameters()
        if self.ood_score == "entropy":
            return -_entropy(self, X)
        if self.ood_score == "mutual_information":
            return -self.predict_uncertainty(X).epistemic
        if self.ood_score == "variance":
            return -self.predict_latent(X).variance.mean(1)
        if self.ood_score == "members":
            return self._each(lambda member: member.score_samples(X)).mean(0)
        return self.predict_proba(X).max(1)


def _entropy(classifier: Any, X: Any) -> np.ndarray:
    return np.asarray(entr(classifier.predict_proba(X)).sum(1))


class DeepEnsembleRegressor(RegressorMixin, _DeepEnsemble):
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
