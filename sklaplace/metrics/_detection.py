"""How well scores separate inliers, the positive class, from outliers."""

from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from sklaplace._checks import check_fraction

from ._validation import relative_weights, vector


def ood_auroc_score(inlier_scores: Any, outlier_scores: Any, *, inlier_weight: Any = None) -> float:
    """Chance that an inlier scores above an outlier, ties counting half. Higher is better.

    Parameters
    ----------
    inlier_scores, outlier_scores : array-like of shape (n_inliers,) and (n_outliers,)
        Scores on any scale; higher is more like the training data.
    inlier_weight : array-like of shape (n_inliers,), default=None
        Relative weights of the inliers.

    Returns
    -------
    float

    Examples
    --------
    >>> ood_auroc_score([40, 50], [20, 21])
    1.0
    """
    is_inlier, ranks, weights = pooled_ranks(inlier_scores, outlier_scores, inlier_weight)
    return float(roc_auc_score(is_inlier, ranks, sample_weight=weights))


def ood_auprc_score(inlier_scores: Any, outlier_scores: Any, *, inlier_weight: Any = None) -> float:
    """Average precision at finding the inliers. Higher is better.

    Uninformative scores get the inliers' share of all rows, so compare results only at
    one ratio of inliers to outliers.

    Parameters
    ----------
    inlier_scores, outlier_scores : array-like of shape (n_inliers,) and (n_outliers,)
        Scores on any scale; higher is more like the training data.
    inlier_weight : array-like of shape (n_inliers,), default=None
        Relative weights of the inliers. The positive ones are scaled to average 1, which is
        the weight of an outlier.

    Returns
    -------
    float

    Examples
    --------
    >>> round(ood_auprc_score([3, 1], [2]), 4)
    0.8333
    """
    is_inlier, ranks, weights = pooled_ranks(inlier_scores, outlier_scores, inlier_weight)
    return float(average_precision_score(is_inlier, ranks, sample_weight=weights))


def fpr_at_tpr(
    inlier_scores: Any, outlier_scores: Any, *, tpr: float = 0.95, inlier_weight: Any = None
) -> float:
    """Share of outliers accepted when ``tpr`` of the inliers are (FPR@95). Lower is better.

    The threshold is the highest that accepts at least ``tpr`` of the inliers. A row that
    scores exactly the threshold is accepted, and nothing is interpolated.

    Parameters
    ----------
    inlier_scores, outlier_scores, inlier_weight
        As for :func:`ood_auroc_score`.
    tpr : float, default=0.95
        The share of inliers to accept.

    Returns
    -------
    float

    Examples
    --------
    >>> fpr_at_tpr(range(1, 21), [0, 1, 2, 3])
    0.5
    """
    tpr = check_fraction("tpr", tpr, one=True)
    is_inlier, ranks, weights = pooled_ranks(inlier_scores, outlier_scores, inlier_weight)
    false, true, _ = roc_curve(is_inlier, ranks, sample_weight=weights, drop_intermediate=False)
    return float(false[np.argmax(true >= tpr * (1 - 1e-12))])  # sums of weights are rounded


def pooled_ranks(
    inliers: Any, outliers: Any, weight: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return labels, ranks and weights. scikit-learn refuses infinite scores, but not ranks."""
    inliers = vector(inliers, "inlier_scores", infinite=True)
    outliers = vector(outliers, "outlier_scores", infinite=True)
    _, ranks = np.unique(np.concatenate([inliers, outliers]), return_inverse=True)
    weights = np.ones(len(ranks))
    weights[: len(inliers)] = relative_weights(weight, len(inliers), "inlier_weight")
    return np.arange(len(ranks)) < len(inliers), ranks, weights
