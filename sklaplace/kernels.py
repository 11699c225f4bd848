"""Kernels for scikit-learn's Gaussian processes."""

from typing import Any

import numpy as np
import torch
from sklearn.gaussian_process.kernels import Hyperparameter, Kernel

from sklaplace._methods.rgpr.kernel import spline_kernel, spline_variance

__all__ = ["DoubleSidedCubicSpline"]


class DoubleSidedCubicSpline(Kernel):
    """The covariance of infinitely many ReLU features, with kinks on both sides of the origin.

    It is the mean over the columns of σ² (m³/3 − m²(|x| + |x′|)/2 + m|x||x′|), where
    m = min(|x|, |x′|), and a column in which the signs differ gives zero. Functions drawn from it
    are additive in the columns and flat zero at the origin, and their variance grows as |x|³.
    Standardise the columns, and add a ``DotProduct`` for an intercept and a slope.

    Parameters
    ----------
    variance : float, default=1.0
        σ².
    variance_bounds : pair of float or "fixed", default=(1e-5, 1e5)
        The range in which ``variance`` is tuned.

    Examples
    --------
    >>> from sklaplace.kernels import DoubleSidedCubicSpline
    >>> DoubleSidedCubicSpline(variance=3.0)([[-1.0], [1.0], [2.0]]).round(2)
    array([[1. , 0. , 0. ],
           [0. , 1. , 2.5],
           [0. , 2.5, 8. ]])
    """

    def __init__(self, variance: float = 1.0, variance_bounds: Any = (1e-5, 1e5)) -> None:
        self.variance = variance
        self.variance_bounds = variance_bounds

    @property
    def hyperparameter_variance(self) -> Hyperparameter:
        """The specification of ``variance``."""
        return Hyperparameter("variance", "numeric", self.variance_bounds)

    def __call__(self, X: Any, Y: Any = None, eval_gradient: bool = False) -> Any:
        """Return the kernel matrix and, with ``eval_gradient``, its gradient in log ``variance``.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows of the matrix.
        Y : array-like of shape (m, d), default=None
            Its columns; ``X`` by default.
        eval_gradient : bool, default=False
            Whether to return the gradient too, which needs ``Y=None``.

        Returns
        -------
        K : ndarray of shape (n, m)
            The covariances.
        gradient : ndarray of shape (n, n, 1)
            Its last axis is empty if ``variance`` is fixed.
        """
        if eval_gradient and Y is not None:
            raise ValueError("The gradient is that of the kernel among the rows of X: omit Y.")
        a = _points(X, "X")
        b = a if Y is None else _points(Y, "Y")
        if a.shape[1] != b.shape[1]:
            raise ValueError(f"X has {a.shape[1]} columns, but Y has {b.shape[1]}.")
        matrix = spline_kernel(a, b).mul_(self._variance()).numpy()
        if not eval_gradient:
            return matrix
        return matrix, matrix[:, :, None].repeat(not self.hyperparameter_variance.fixed, axis=2)

    def diag(self, X: Any) -> np.ndarray:
        """Return each row's variance, σ² mean(|x|³)/3."""
        return spline_variance(_points(X, "X")).mul_(self._variance()).numpy()

    def is_stationary(self) -> bool:
        """Return ``False``: the covariance depends on the distance from the origin."""
        return False

    def _variance(self) -> float:
        if np.ndim(self.variance) or not 0 <= self.variance < np.inf:
            raise ValueError(
                f"variance must be one finite number of at least 0; got {self.variance!r}."
            )
        return float(self.variance)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(variance={self.variance:.3g})"


def _points(X: Any, name: str) -> torch.Tensor:
    points = np.array(X, dtype=np.float64, order="C")
    if points.ndim != 2 or not points.shape[1]:
        raise ValueError(f"{name} must have shape (rows, columns); got {points.shape}.")
    return torch.from_numpy(points)
