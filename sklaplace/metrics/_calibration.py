"""Binned calibration error of class probabilities."""

from typing import Any

import numpy as np

from sklaplace._checks import check_count, check_option

from ._validation import check_classification, precision_of, relative_weights


def expected_calibration_error(
    y_true: Any,
    y_proba: Any,
    *,
    n_bins: int = 15,
    labels: Any = None,
    kind: str = "top_label",
    strategy: str = "uniform",
    sample_weight: Any = None,
) -> float:
    """Expected calibration error (ECE), as a fraction. Lower is better.

    Rows are binned by probability. The result is the gap between a bin's mean probability and
    its observed frequency, averaged over the bins by their share of the rows.

    Parameters
    ----------
    y_true, y_proba, labels, sample_weight
        As for :func:`negative_log_likelihood`.
    n_bins : int, default=15
        The number of bins, T.
    kind : {"top_label", "classwise"}, default="top_label"
        Compare the top probability with the accuracy; or compare each class's probability with
        its frequency, and average over the classes.
    strategy : {"uniform", "quantile"}, default="uniform"
        Bins of equal width, (t − 1)/T < p ≤ t/T, with 0 in the first; or bins of equal mass.
        Equal probabilities always share a bin, so the order of the rows has no effect.

    Returns
    -------
    float

    Examples
    --------
    >>> round(expected_calibration_error([0, 1], [[0.95, 0.05], [1.0, 0.0]], n_bins=10), 3)
    0.475
    """
    check_count("n_bins", n_bins)
    check_option("kind", kind, ("top_label", "classwise"))
    check_option("strategy", strategy, ("uniform", "quantile"))
    columns, proba = check_classification(y_true, y_proba, labels)
    weights = relative_weights(sample_weight, len(proba))
    precision = precision_of(y_proba)

    if kind == "top_label":
        forecasts = [(proba.max(axis=1), proba.argmax(axis=1) == columns)]
    else:
        forecasts = [(p, columns == column) for column, p in enumerate(proba.T)]
    errors = []
    for p, happened in forecasts:
        bins = assign_bins(p, weights, n_bins, strategy, precision)
        errors.append(np.abs(np.bincount(bins, weights * (p - happened))).sum() / weights.sum())
    return float(np.mean(errors))


def assign_bins(
    p: np.ndarray, weights: np.ndarray, n_bins: int, strategy: str, precision: float
) -> np.ndarray:
    """Return each probability's bin. ``precision`` is the machine epsilon of its original dtype."""
    if strategy == "uniform":  # A value within rounding of an edge, as 1 − 0.7 is of 0.3, is on it.
        return np.searchsorted(np.arange(1, n_bins) / n_bins + precision, p, side="left")
    # Equal values share the bin that holds the middle of their total weight.
    _, group = np.unique(p, return_inverse=True)
    mass = np.bincount(group, weights)
    middle = (np.cumsum(mass) - mass / 2) / mass.sum()
    # The margin keeps rounding in the sums from moving a middle that falls on an edge.
    return np.minimum((middle * n_bins + 1e-9).astype(np.intp), n_bins - 1)[group]
