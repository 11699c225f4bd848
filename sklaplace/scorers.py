"""Scorers of uncertainty, for ``scoring=`` in scikit-learn's searches and cross-validation.

Each is called as ``scorer(model, X, y, sample_weight=None)``, is greater for a better model,
pickles, and reaches through whatever :func:`sklaplace.unwrap` does: pipelines, ``FrozenEstimator``,
fitted searches and decision thresholds. No threshold changes a score.

neg_ece
    Minus the top-label calibration error over 15 equal-width bins. For classifiers.
neg_nll
    Minus the mean negative log-likelihood. For classifiers and regressors.
neg_brier
    Minus the Brier score. For classifiers.
neg_crps
    Minus the continuous ranked probability score. For regressors.
neg_interval_score
    Minus the interval score of the central 90% interval. For regressors.

A regressor is scored by its ``predict_distribution``; failing that, as a Gaussian from
``predict(X, return_std=True)``. Where the training targets were whole numbers, or piled up at
their least or greatest value, ``neg_nll`` scores sklaplace's regressors by the probability of such
a value, and another library's by its density. Compare those with ``neg_crps``.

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
from copy import copy
from typing import Any, Self

import numpy as np
from sklearn.utils.metadata_routing import MetadataRequest

from . import metrics
from ._data.pairing import paired
from ._data.tables import count_rows
from ._predictions import (
    LOG_SCORES,
    aligned_probabilities,
    forecast,
    gives_probabilities,
    labelled,
    mean_and_std,
    outlier_rows,
    row_scores,
)
from ._unwrap import unwrap
from .metrics._targets import over_rows

__all__ = [
    "neg_brier",
    "neg_crps",
    "neg_ece",
    "neg_fpr95",
    "neg_interval_score",
    "neg_nll",
    "ood_auprc",
    "ood_auroc",
]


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
    """Minus a loss of class probabilities, or of a regressor's predictive distribution."""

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
        estimator, X, y, sample_weight = labelled(model, X, y, sample_weight)
        name = type(estimator).__name__
        if gives_probabilities(estimator):
            if self._classifier_loss is None:
                raise TypeError(f"{self} is for regressors, not {name}. Use neg_brier or neg_nll.")
            columns, proba = aligned_probabilities(estimator, X, y)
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
        loss = _REGRESSOR_LOSSES[self._regressor_loss]
        return -float(loss(estimator, X, y, sample_weight, f"{self} needs {needs}"))


def _nll(estimator: Any, X: Any, y: Any, weights: Any, needs: str) -> Any:
    if predicted := forecast(estimator, X, *LOG_SCORES):
        return -over_rows(predicted.log_score(y), weights).mean()
    return metrics.gaussian_nll(y, *mean_and_std(estimator, X, needs), sample_weight=weights)


def _crps(estimator: Any, X: Any, y: Any, weights: Any, needs: str) -> Any:
    if not (predicted := forecast(estimator, X, "cdf")):
        mean, std = mean_and_std(estimator, X, needs)
    elif predicted.is_gaussian:
        mean, std = predicted.distribution.mean(), predicted.distribution.std()
    else:
        return over_rows(predicted.crps(y), weights).mean()
    return metrics.gaussian_crps(y, mean, std, sample_weight=weights)


def _interval_score(estimator: Any, X: Any, y: Any, weights: Any, needs: str) -> Any:
    if predicted := forecast(estimator, X):
        interval = predicted.quantiles([0.05, 0.95])
    else:
        interval = metrics.gaussian_interval(*mean_and_std(estimator, X, needs), coverage=0.9)
    return metrics.interval_score(y, interval, coverage=0.9, sample_weight=weights)


# A pickled scorer names its loss by the public metric, so the functions above are free to change.
_REGRESSOR_LOSSES: dict[Callable, Callable] = {
    metrics.gaussian_nll: _nll,
    metrics.gaussian_crps: _crps,
    metrics.interval_score: _interval_score,
}


class _OutlierScorer(_Scorer):
    """How well a model tells the rows that it is scored on from outliers."""

    def __init__(self, name: str, metric: Callable, outliers: Any, *, sign: int = 1) -> None:
        if not callable(outliers) and not count_rows(outliers):
            raise ValueError(
                f"{name} takes outlier rows (an array, data frame or dict, not empty) or a "
                f"function that makes them from a fold's rows; got {type(outliers).__name__}. "
                f"Write scoring={name}(X_outliers)."
            )
        self._name = name
        self._metric = metric
        self._outliers = outliers
        self._sign = sign

    def __repr__(self) -> str:
        if callable(self._outliers):
            return f"{self._name}({getattr(self._outliers, '__name__', self._outliers)})"
        return f"{self._name}(<{count_rows(self._outliers)} rows>)"

    def __call__(self, model: Any, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        X, sample_weight = paired(X, sample_weight)
        outliers = outlier_rows(self._outliers, X, str(self))
        scores = [row_scores(*unwrap(model, rows), str(self)) for rows in (X, outliers)]
        return self._sign * self._metric(*scores, inlier_weight=sample_weight)


neg_ece = _LossScorer("neg_ece", classifier=metrics.expected_calibration_error)
neg_nll = _LossScorer(
    "neg_nll", classifier=metrics.negative_log_likelihood, regressor=metrics.gaussian_nll
)
neg_brier = _LossScorer("neg_brier", classifier=metrics.brier_score)
neg_crps = _LossScorer("neg_crps", regressor=metrics.gaussian_crps)
neg_interval_score = _LossScorer("neg_interval_score", regressor=metrics.interval_score)


def ood_auroc(outliers: Any) -> _OutlierScorer:
    """Make a scorer of the chance that a held-out row scores above an outlier.

    A row's score is the final estimator's ``score_samples``; failing that, its top probability;
    failing that, minus its predictive standard deviation, averaged over the targets. The scorer
    ignores ``y``, and applies sample weights to the held-out rows.

    Parameters
    ----------
    outliers : array-like, data frame, dict of inputs or callable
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
    outliers : array-like, data frame, dict of inputs or callable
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
    outliers : array-like, data frame, dict of inputs or callable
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
