"""Proper scores of predicted quantiles, for a distribution of any shape."""

from typing import Any

import numpy as np

from sklaplace._checks import check_fraction

from ._targets import as_targets, check_same_shape, interval_ends, over_rows, over_targets
from ._validation import as_floats, vector


def interval_score(
    y_true: Any,
    y_interval: Any,
    *,
    coverage: float = 0.9,
    sample_weight: Any = None,
    multioutput: str = "uniform_average",
) -> float | np.ndarray:
    """Mean interval score of central intervals, in the target's units. Lower is better.

    It is the width, plus 2 / (1 − coverage) times the distance by which the target falls outside.
    The true quantiles have the least expected score, so narrowing or widening them cannot pay.

    Parameters
    ----------
    y_true, y_interval, sample_weight, multioutput
        As for :func:`interval_coverage`.
    coverage : float, default=0.9
        The probability that the intervals were made to hold.

    Returns
    -------
    float or ndarray of shape (k,)

    Examples
    --------
    >>> interval_score([1.0, 5.0], [[0.0, 2.0], [0.0, 2.0]], coverage=0.5)
    8.0
    """
    penalty = 2 / (1 - check_fraction("coverage", coverage))
    truth = as_targets(y_true, "y_true")
    lower, upper = interval_ends(y_interval)
    check_same_shape(lower, "y_interval", truth, "y_true")
    scores = upper - lower + penalty * np.abs(truth - np.clip(truth, lower, upper))
    return over_targets(over_rows(scores, sample_weight), multioutput)


def quantile_crps(
    y_true: Any,
    y_quantiles: Any,
    quantiles: Any,
    *,
    sample_weight: Any = None,
    multioutput: str = "uniform_average",
) -> float | np.ndarray:
    """Mean continuous ranked probability score, from quantiles. Lower is better.

    It is twice a weighted mean of the pinball losses, in the target's units. A level's weight is
    the length of the part of (0, 1) that is nearer to it than to any other level: 0.1, 0.5 and 0.9
    weigh 0.3, 0.4 and 0.3. It tends to the exact score as the levels fill (0, 1), so compare models
    at the same levels.

    Parameters
    ----------
    y_true, sample_weight, multioutput
        As for :func:`gaussian_nll`.
    y_quantiles : array-like of shape (n, q) or (n, k, q)
        Predicted quantiles, as from ``predict_quantiles``. Any that cross are scored as they are.
    quantiles : array-like of shape (q,)
        Their levels: distinct, above 0 and below 1, in any order.

    Returns
    -------
    float or ndarray of shape (k,)

    Examples
    --------
    >>> quantile_crps([1.0], [[0.0, 4.0]], [0.25, 0.75])
    1.0
    """
    levels = vector(np.atleast_1d(quantiles), "quantiles")
    weights = _level_weights(levels)
    truth, predicted = as_targets(y_true, "y_true"), as_floats(y_quantiles, "y_quantiles")
    if predicted.ndim not in (2, 3) or predicted.shape[-1] != len(levels):
        raise ValueError(
            f"y_quantiles must have shape (n, {len(levels)}) or (n, k, {len(levels)}), with one "
            f"value for each level in quantiles; got {predicted.shape}."
        )
    predicted = predicted.reshape(len(predicted), -1, len(levels))
    check_same_shape(predicted[..., 0], "y_quantiles", truth, "y_true")
    errors = truth[..., None] - predicted
    scores = 2 * (errors * (levels - (errors < 0))) @ weights
    return over_targets(over_rows(scores, sample_weight), multioutput)


def _level_weights(levels: np.ndarray) -> np.ndarray:
    """Return the length of the part of (0, 1) that is nearest to each level."""
    for level in levels.tolist():
        check_fraction("quantiles", level)
    ordered, place = np.unique(levels, return_inverse=True)
    if len(ordered) < len(levels):
        raise ValueError("quantiles names a level twice. It must name each column once.")
    return np.diff(np.r_[0, (ordered[:-1] + ordered[1:]) / 2, 1])[place]
