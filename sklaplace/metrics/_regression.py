"""Scores of Gaussian predictions and of intervals, for one target or several."""

from typing import Any

import numpy as np
from scipy.special import erf, erfinv

from sklaplace._checks import check_fraction

from ._targets import (
    as_targets,
    check_same_shape,
    check_std,
    interval_ends,
    over_rows,
    over_targets,
)
from ._validation import as_floats


def gaussian_nll(
    y_true: Any,
    y_mean: Any,
    y_std: Any,
    *,
    sample_weight: Any = None,
    multioutput: str = "uniform_average",
) -> float | np.ndarray:
    """Mean of minus the Gaussian log-density at the target, in nats. Lower is better.

    Parameters
    ----------
    y_true, y_mean : array-like of shape (n,) or (n, k)
        True targets and predictive means.
    y_std : array-like of the same shape, or float
        Predictive standard deviations, noise included. They must be positive.
    sample_weight : array-like of shape (n,), default=None
        Weights of the rows.
    multioutput : {"uniform_average", "raw_values"}, default="uniform_average"
        Average over the targets, or return one value for each.

    Returns
    -------
    float or ndarray of shape (k,)

    Examples
    --------
    >>> round(gaussian_nll([0.0, 1.0], [0.0, 0.0], [1.0, 1.0]), 4)
    1.1689
    """
    error, std = _errors(y_true, y_mean, y_std)
    if (std == 0).any():
        raise ValueError(
            f"y_std is zero in row {np.argwhere(std == 0)[0, 0]}, where a Gaussian has no density. "
            "Include the noise in y_std, or use gaussian_crps, which allows zero."
        )
    with np.errstate(over="ignore"):
        nll = 0.5 * (error / std) ** 2 + np.log(std) + 0.5 * np.log(2 * np.pi)
    return over_targets(over_rows(nll, sample_weight), multioutput)


def gaussian_crps(
    y_true: Any,
    y_mean: Any,
    y_std: Any,
    *,
    sample_weight: Any = None,
    multioutput: str = "uniform_average",
) -> float | np.ndarray:
    """Mean continuous ranked probability score, in the target's units. Lower is better.

    It is ∫ (F(t) − [t ≥ y])² dt, F the predictive distribution function. Where ``y_std`` is
    zero, that is the absolute error.

    Parameters
    ----------
    y_true, y_mean, y_std, sample_weight, multioutput
        As for :func:`gaussian_nll`, but ``y_std`` may be zero.

    Returns
    -------
    float or ndarray of shape (k,)

    Examples
    --------
    >>> round(gaussian_crps([0.0], [0.0], [1.0]), 4)
    0.2337
    """
    error, std = _errors(y_true, y_mean, y_std)
    with np.errstate(over="ignore"):
        z = np.divide(error, std, out=np.full_like(error, np.inf), where=std > 0) / np.sqrt(2)
        crps = error * erf(z) + std * (np.sqrt(2) * np.exp(-(z**2)) - 1) / np.sqrt(np.pi)
    return over_targets(over_rows(crps, sample_weight), multioutput)


def regression_calibration_error(
    y_true: Any,
    y_mean: Any,
    y_std: Any,
    *,
    coverage: Any = None,
    sample_weight: Any = None,
    multioutput: str = "uniform_average",
) -> float | np.ndarray:
    """Mean gap between Gaussian intervals' nominal and empirical coverage. Lower is better.

    The intervals are central. Each target is judged alone, so that errors cannot cancel.

    Parameters
    ----------
    y_true, y_mean, y_std, sample_weight, multioutput
        As for :func:`gaussian_nll`, but ``y_std`` may be zero.
    coverage : float or array-like, default=None
        The nominal coverages to check. By default 0.05, 0.10, ..., 0.95.

    Returns
    -------
    float or ndarray of shape (k,)

    Examples
    --------
    >>> round(regression_calibration_error([0.0, 5.0], [0.0, 0.0], 1.0, coverage=0.9), 4)
    0.4
    """
    levels = np.arange(1, 20) / 20 if coverage is None else as_floats(coverage, "coverage").ravel()
    error, std = _errors(y_true, y_mean, y_std)
    gaps = [
        np.abs(over_rows(error <= _half_width(level) * std, sample_weight) - level)
        for level in levels
    ]
    return over_targets(np.mean(gaps, axis=0), multioutput)


def gaussian_interval(y_mean: Any, y_std: Any, *, coverage: float = 0.9) -> np.ndarray:
    """Central intervals of Gaussians, for a model that has no ``predict_interval``.

    Parameters
    ----------
    y_mean : array-like of shape (n,) or (n, k)
        Predictive means.
    y_std : array-like of the same shape, or float
        Predictive standard deviations, noise included.
    coverage : float, default=0.9
        The probability inside each interval.

    Returns
    -------
    ndarray of shape (n, 2) or (n, k, 2)
        Lower and upper ends.

    Examples
    --------
    >>> gaussian_interval([10.0], [1.0], coverage=0.95).round(2)
    array([[ 8.04, 11.96]])
    """
    mean = as_targets(y_mean, "y_mean")
    half = _half_width(coverage) * check_std(y_std, mean)
    return np.stack([mean - half, mean + half], axis=-1).reshape(*np.shape(y_mean), 2)


def interval_coverage(
    y_true: Any, y_interval: Any, *, sample_weight: Any = None, multioutput: str = "uniform_average"
) -> float | np.ndarray:
    """Share of targets inside their intervals, ends included.

    Parameters
    ----------
    y_true, sample_weight, multioutput
        As for :func:`gaussian_nll`.
    y_interval : array-like of shape (n, 2) or (n, k, 2)
        Lower and upper ends, from ``predict_interval`` or :func:`gaussian_interval`.

    Returns
    -------
    float or ndarray of shape (k,)

    Examples
    --------
    >>> interval_coverage([1.0, 5.0], [[0.0, 2.0], [0.0, 2.0]])
    0.5
    """
    truth = as_targets(y_true, "y_true")
    lower, upper = interval_ends(y_interval)
    check_same_shape(lower, "y_interval", truth, "y_true")
    inside = (lower <= truth) & (truth <= upper)
    return over_targets(over_rows(inside, sample_weight), multioutput)


def interval_width(
    y_interval: Any, *, sample_weight: Any = None, multioutput: str = "uniform_average"
) -> float | np.ndarray:
    """Mean width of intervals, in the target's units. At equal coverage, lower is better.

    Parameters
    ----------
    y_interval, sample_weight, multioutput
        As for :func:`interval_coverage`.

    Returns
    -------
    float or ndarray of shape (k,)

    Examples
    --------
    >>> interval_width([[0.0, 2.0], [1.0, 5.0]])
    3.0
    """
    lower, upper = interval_ends(y_interval)
    return over_targets(over_rows(upper - lower, sample_weight), multioutput)


def _half_width(coverage: Any) -> float:
    """Return half the width of a central interval, in standard deviations."""
    return float(np.sqrt(2) * erfinv(check_fraction("coverage", coverage)))


def _errors(y_true: Any, y_mean: Any, y_std: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return absolute errors and standard deviations, both ``(n, k)``."""
    truth, mean = as_targets(y_true, "y_true"), as_targets(y_mean, "y_mean")
    check_same_shape(mean, "y_mean", truth, "y_true")
    return np.abs(truth - mean), check_std(y_std, mean)
