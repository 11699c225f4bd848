"""Scorers of uncertainty, for ``scoring=`` in scikit-learn's searches and cross-validation.

Each is called as ``scorer(model, X, y, sample_weight=None)``, is greater for a better model,
pickles, and reaches through pipelines, ``FrozenEstimator`` and fitted searches.

neg_ece
    Minus the top-label calibration error over 15 equal-width bins. For classifiers.
neg_nll
    Minus the mean negative log-likelihood. For classifiers, and for regressors whose
    ``predict`` takes ``return_std``.
neg_brier
    Minus the Brier score. For classifiers.
neg_crps
    Minus the Gaussian continuous ranked probability score. For regressors.

A class that the model never saw has probability zero. Each of its rows costs 36.04 nats in
``neg_nll``, and counts as a wrong prediction in ``neg_ece`` and ``neg_brier``.

Examples
--------
>>> from sklearn.datasets import load_diabetes
>>> from sklearn.linear_model import BayesianRidge
>>> from sklearn.model_selection import cross_val_score
>>> X, y = load_diabetes(return_X_y=True)
>>> cross_val_score(BayesianRidge(), X, y, scoring=neg_nll, cv=3).round(1)
array([-5.4, -5.5, -5.4])
"""

from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, Self

import numpy as np
from sklearn.base import is_regressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.utils.metadata_routing import MetadataRequest

from . import metrics
from ._unwrap import unwrap
from .metrics._validation import check_labels

__all__ = ["neg_brier", "neg_crps", "neg_ece", "neg_fpr95", "neg_nll", "ood_auprc", "ood_auroc"]


class _Scorer:
    """What scikit-learn asks of a scorer in order to send it sample weights."""

    _weight_request: bool | str | None = True

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Return a copy that asks for other weights under metadata routing.

        The scorer itself is unchanged, because every user of the module shares it.

        Parameters
        ----------
        sample_weight : bool, str or None
            True, as scorers start out, takes ``sample_weight``; False ignores it; a string
            takes the metadata of that name; None makes passing weights an error.
        """
        scorer = copy(self)
        scorer._weight_request = sample_weight
        scorer.get_metadata_routing()  # refuses a bad value now, rather than in a search
        return scorer

    def get_metadata_routing(self) -> MetadataRequest:
        """Tell scikit-learn which weights to pass when metadata routing is on."""
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        # With routing off, a search given weights calls this on each scorer in a dict.
        return True


class _LossScorer(_Scorer):
    """Minus a loss of class probabilities, or of a predictive mean and deviation."""

    def __init__(
        self, name: str, *, classifier: Callable | None = None, regressor: Callable | None = None
    ) -> None:
        self._name = name
        self._classifier_loss = classifier
        self._regressor_loss = regressor

    def __repr__(self) -> str:
        return self._name

    def __call__(self, model: Any, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        if y is None:
            raise ValueError(f"{self} needs the true targets, but y is None.")
        estimator, X = unwrap(model, X)
        name = type(estimator).__name__
        if _gives_probabilities(estimator):
            if self._classifier_loss is None:
                raise TypeError(f"{self} is for regressors, not {name}. Use neg_brier or neg_nll.")
            columns, proba = _aligned_probabilities(estimator, X, y)
            labels = np.arange(proba.shape[1])
            return -self._classifier_loss(
                columns, proba, labels=labels, sample_weight=sample_weight
            )
        if self._regressor_loss is None:
            raise TypeError(
                f"{self} needs a classifier with predict_proba, which {name} is not. Wrap a "
                "classifier in CalibratedClassifierCV; score a regressor with neg_nll or neg_crps."
            )
        needs = "predict_proba or " if self._classifier_loss else ""
        mean, std = _mean_and_std(estimator, X, f"{self} needs {needs}")
        return -self._regressor_loss(y, mean, std, sample_weight=sample_weight)


class _OutlierScorer(_Scorer):
    """How well a model tells the rows that it is scored on from outliers."""

    def __init__(self, name: str, metric: Callable, outliers: Any, *, sign: int = 1) -> None:
        if not callable(outliers) and not _count_rows(outliers):
            raise ValueError(
                f"{name} takes outlier rows (an array or data frame, not empty) or a function "
                f"that makes them from a fold's rows; got {type(outliers).__name__}. "
                f"Write scoring={name}(X_outliers)."
            )
        self._name = name
        self._metric = metric
        self._outliers = outliers
        self._sign = sign

    def __repr__(self) -> str:
        if callable(self._outliers):
            return f"{self._name}({getattr(self._outliers, '__name__', self._outliers)})"
        return f"{self._name}(<{_count_rows(self._outliers)} rows>)"

    def __call__(self, model: Any, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        # Copies, because a generator or a step with copy=False may write to the rows it is given.
        if callable(self._outliers):
            outliers = self._outliers(deepcopy(X))
            if not _count_rows(outliers):
                raise ValueError(f"The generator of {self} returned no rows.")
        else:
            outliers = deepcopy(self._outliers)
        scores = [self._score_rows(*unwrap(model, rows)) for rows in (X, outliers)]
        return self._sign * self._metric(*scores, inlier_weight=sample_weight)

    def _score_rows(self, estimator: Any, X: Any) -> np.ndarray:
        if hasattr(estimator, "score_samples"):
            return estimator.score_samples(X)
        if _gives_probabilities(estimator):
            return _probabilities(estimator, X).max(axis=1)
        _, std = _mean_and_std(estimator, X, f"{self} needs score_samples, predict_proba or ")
        return -np.reshape(std, (len(std), -1)).mean(axis=1)


neg_ece = _LossScorer("neg_ece", classifier=metrics.expected_calibration_error)
neg_nll = _LossScorer(
    "neg_nll", classifier=metrics.negative_log_likelihood, regressor=metrics.gaussian_nll
)
neg_brier = _LossScorer("neg_brier", classifier=metrics.brier_score)
neg_crps = _LossScorer("neg_crps", regressor=metrics.gaussian_crps)


def ood_auroc(outliers: Any) -> _OutlierScorer:
    """Make a scorer of the chance that a held-out row scores above an outlier.

    A row's score is the final estimator's ``score_samples``; failing that, its top probability;
    failing that, minus its predictive standard deviation, averaged over the targets. The scorer
    ignores ``y``, and applies sample weights to the held-out rows.

    Parameters
    ----------
    outliers : array-like, data frame or callable
        Raw rows, as the whole pipeline takes them; every fold is compared with all of them.
        Or a function from a fold's held-out rows to outlier rows, such as
        :func:`sklaplace.datasets.uniform_noise`.

    Returns
    -------
    scorer : callable

    Examples
    --------
    >>> from sklearn.neighbors import KernelDensity
    >>> model = KernelDensity().fit([[0.0], [1.0]])
    >>> ood_auroc([[50.0], [-40.0]])(model, [[0.2], [0.7]])
    1.0
    """
    return _OutlierScorer("ood_auroc", metrics.ood_auroc_score, outliers)


def ood_auprc(outliers: Any) -> _OutlierScorer:
    """Make a scorer of the average precision at finding held-out rows among outliers.

    Parameters
    ----------
    outliers : array-like, data frame or callable
        As for :func:`ood_auroc`, which also says how rows are scored.

    Returns
    -------
    scorer : callable

    Examples
    --------
    >>> from sklaplace.datasets import far_away
    >>> ood_auprc(far_away)
    ood_auprc(far_away)
    """
    return _OutlierScorer("ood_auprc", metrics.ood_auprc_score, outliers)


def neg_fpr95(outliers: Any) -> _OutlierScorer:
    """Make a scorer of minus the share of outliers accepted when 95% of held-out rows are.

    Parameters
    ----------
    outliers : array-like, data frame or callable
        As for :func:`ood_auroc`, which also says how rows are scored.

    Returns
    -------
    scorer : callable

    Examples
    --------
    >>> from sklearn.neighbors import KernelDensity
    >>> model = KernelDensity().fit([[0.0], [1.0]])
    >>> neg_fpr95([[50.0], [0.5]])(model, [[0.2], [0.7]])
    -0.5
    """
    return _OutlierScorer("neg_fpr95", metrics.fpr_at_tpr, outliers, sign=-1)


def _count_rows(rows: Any) -> int:
    """Count the rows of any input that an estimator may take; anything else has none."""
    if isinstance(rows, dict):  # skorch's named inputs
        return _count_rows(next(iter(rows.values()), None))
    if hasattr(rows, "shape"):
        return rows.shape[0] if len(rows.shape) else 0
    return len(rows) if hasattr(rows, "__len__") and not isinstance(rows, str | bytes) else 0


def _gives_probabilities(estimator: Any) -> bool:
    # skorch's regressors have a predict_proba too, which returns their predictions.
    regressor = hasattr(estimator, "__sklearn_tags__") and is_regressor(estimator)
    return hasattr(estimator, "predict_proba") and not regressor


def _probabilities(estimator: Any, X: Any) -> np.ndarray:
    """Return ``predict_proba``, having checked that it gives one distribution a row."""
    proba = estimator.predict_proba(X)
    if isinstance(proba, list) or np.ndim(proba) != 2:
        raise ValueError(
            f"{type(estimator).__name__}.predict_proba must return shape (n, n_classes). "
            "Classifiers with several targets cannot be scored; score one target at a time."
        )
    metrics.mean_confidence(proba)  # refuses logits, which skorch can pass off as probabilities
    return np.asarray(proba)


def _aligned_probabilities(estimator: Any, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's true column, and probabilities with zeros for classes never seen."""
    proba = _probabilities(estimator, X)
    name = type(estimator).__name__
    if not hasattr(estimator, "classes_"):
        raise TypeError(f"{name} has no classes_, so its probabilities cannot be matched to y.")
    classes, truth = check_labels(estimator.classes_, "classes_"), check_labels(y, "y")
    if len(classes) != proba.shape[1]:
        raise ValueError(
            f"{name} has {len(classes)} classes_, but its predict_proba has {proba.shape[1]} "
            "columns, so they cannot be matched."
        )
    unseen = sorted(set(truth) - set(classes))
    for label in unseen:
        fractional = isinstance(label, float) and not label.is_integer()
        if fractional or isinstance(label, str) != isinstance(classes[0], str):
            raise ValueError(
                f"y holds {label!r}, but the classes_ of {name} are like {classes[0]!r}. "
                "Pass labels of the type that it was trained on."
            )
    column = {label: index for index, label in enumerate(classes + unseen)}
    # At least two columns: the metrics would read a lone one as the second of two classes.
    padding = max(len(column), 2) - len(classes)
    return np.array([column[label] for label in truth]), np.pad(proba, [(0, 0), (0, padding)])


def _mean_and_std(estimator: Any, X: Any, needs: str) -> tuple[np.ndarray, np.ndarray]:
    """Call ``predict(X, return_std=True)``. ``needs`` begins the error if that cannot be done."""
    needs += "predict(X, return_std=True)"
    if isinstance(estimator, TransformedTargetRegressor):
        raise TypeError(
            f"{needs}, which TransformedTargetRegressor cannot carry. Remove it: sklaplace's "
            "built-in networks scale the target themselves, and any other transform can be "
            "applied to y before fit and scoring."
        )
    lacking = TypeError(f"{needs}, which {type(estimator).__name__} does not offer.")
    if not hasattr(estimator, "predict"):
        raise lacking
    try:
        result = estimator.predict(X, return_std=True)
    except TypeError as error:
        if "return_std" in str(error):
            raise lacking from error
        raise
    if not isinstance(result, tuple) or len(result) != 2:  # it swallowed the keyword
        raise lacking
    return result
