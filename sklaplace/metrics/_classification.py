"""Scores of class probabilities that are means over rows."""

from typing import Any

import numpy as np
from sklearn.metrics import brier_score_loss, log_loss

from ._validation import check_classification, check_probabilities, relative_weights


def negative_log_likelihood(
    y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None
) -> float:
    """Mean of minus the log-probability of the true class, in nats. Lower is better.

    This is scikit-learn's ``log_loss`` in float64, so a probability counts as at least 2⁻⁵²
    and one row costs at most 36.04. Unlike there, ``labels`` need not be sorted.

    Parameters
    ----------
    y_true : array-like of shape (n,)
        True labels.
    y_proba : array-like of shape (n, n_classes) or (n,)
        Probabilities of every class, or of the second of two.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default, the sorted values of ``y_true``.
    sample_weight : array-like of shape (n,), default=None
        Weights of the rows.

    Returns
    -------
    float

    Examples
    --------
    >>> round(negative_log_likelihood(["a", "b"], [[0.5, 0.5], [0.5, 0.5]]), 4)
    0.6931
    """
    return _call(log_loss, y_true, y_proba, labels, sample_weight)


def brier_score(
    y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None
) -> float:
    """Mean squared distance from the probabilities to the true class. Lower is better.

    This is scikit-learn's ``brier_score_loss``: summed over the classes (0 to 2), and halved
    for two classes (0 to 1). Unlike there, ``labels`` need not be sorted.

    Parameters
    ----------
    y_true, y_proba, labels, sample_weight
        As for :func:`negative_log_likelihood`.

    Returns
    -------
    float

    Examples
    --------
    >>> round(brier_score([0, 1], [[0.9, 0.1], [0.3, 0.7]]), 4)
    0.05
    """
    return _call(brier_score_loss, y_true, y_proba, labels, sample_weight)


def mean_confidence(y_proba: Any, *, sample_weight: Any = None) -> float:
    """Mean of each row's top probability (MMC). On outliers, 1 / n_classes is ideal.

    Parameters
    ----------
    y_proba, sample_weight
        As for :func:`negative_log_likelihood`.

    Returns
    -------
    float

    Examples
    --------
    >>> mean_confidence([[1.0, 0.0], [0.5, 0.5]])
    0.75
    """
    confidence = check_probabilities(y_proba).max(axis=1)
    return float(np.average(confidence, weights=relative_weights(sample_weight, len(confidence))))


def _call(loss: Any, y_true: Any, y_proba: Any, labels: Any, sample_weight: Any) -> float:
    """Call one of scikit-learn's losses on column numbers, which are sorted as it expects."""
    columns, proba = check_classification(y_true, y_proba, labels)
    return float(
        loss(
            columns,
            proba / proba.sum(axis=1, keepdims=True),  # float32 rows miss 1 in float64
            labels=np.arange(proba.shape[1]),
            sample_weight=relative_weights(sample_weight, len(proba)),
        )
    )
