"""The nominal coverage of a regressor's intervals, against their empirical coverage."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sklaplace import metrics
from sklaplace._predictions import mean_and_std
from sklaplace._unwrap import unwrap
from sklaplace.metrics._validation import vector
from sklaplace.plots import _canvas as canvas
from sklaplace.plots._inputs import name_of, one_target


@dataclass(kw_only=True, eq=False, repr=False)
class CoverageDisplay:
    """The share of targets inside central Gaussian intervals, against the share promised.

    A curve below the diagonal means intervals that are too narrow. Make one with
    :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    promised, observed : ndarray of shape (n_levels,)
        The intervals' nominal and empirical coverage.
    calibration_error : float
        The mean gap between them, :func:`~sklaplace.metrics.regression_calibration_error`.
    name : str, default=None
        The model's name in the legend.

    Attributes
    ----------
    ax_, figure_, line_
        The axes, their figure, and the curve.

    Examples
    --------
    >>> CoverageDisplay.from_predictions([0.5, 1.5], [0, 0], 1.0, coverage=[0.5, 0.9]).observed
    array([0.5, 1. ])
    """

    promised: np.ndarray
    observed: np.ndarray
    calibration_error: float
    name: str | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        coverage: Any = None,
        target: int | None = None,
        sample_weight: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the coverage of a fitted regressor.

        Parameters
        ----------
        estimator : regressor, pipeline or fitted search
            Anything whose ``predict`` takes ``return_std``.
        X, y : array-like
            Rows that it was not trained on, and their targets.
        coverage, target, sample_weight, name, ax, **style
            As for :meth:`from_predictions`. The name is the estimator's by default.
        """
        final, X = unwrap(estimator, X)
        return cls.from_predictions(
            y,
            *mean_and_std(final, X, f"{cls.__name__} needs "),
            coverage=coverage,
            target=target,
            sample_weight=sample_weight,
            name=name_of(final, name),
            ax=ax,
            **style,
        )

    @classmethod
    def from_predictions(
        cls,
        y_true: Any,
        y_mean: Any,
        y_std: Any,
        *,
        coverage: Any = None,
        target: int | None = None,
        sample_weight: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the coverage of given means and standard deviations.

        Parameters
        ----------
        y_true, y_mean, y_std, coverage, sample_weight
            As for :func:`~sklaplace.metrics.regression_calibration_error`.
        target : int, default=None
            The position of the target to show, if there are several.
        name, ax, **style
            As for the class and :meth:`plot`.
        """
        mean, std, truth = one_target(target, y_mean=y_mean, y_std=y_std, y_true=y_true)
        levels = np.arange(1, 20) / 20 if coverage is None else np.ravel(coverage)
        levels = np.sort(vector(levels, "coverage"))
        intervals = (metrics.gaussian_interval(mean, std, coverage=level) for level in levels)
        observed = np.array(
            [metrics.interval_coverage(truth, i, sample_weight=sample_weight) for i in intervals]
        )
        error = metrics.regression_calibration_error(
            truth, mean, std, coverage=levels, sample_weight=sample_weight
        )
        display = cls(promised=levels, observed=observed, calibration_error=float(error), name=name)
        return display.plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display on ``ax``, or on a new figure. ``style`` goes to the curve."""
        self.ax_ = ax = canvas.one_panel(ax, (5.2, 4.8))
        self.figure_ = ax.figure
        label = canvas.captioned(self.name, f"mean gap {self.calibration_error:.1%}")
        self.line_ = canvas.draw_line(ax, self.promised, self.observed, label, style, marked=True)
        canvas.draw_note(ax, "Below the diagonal: too narrow")
        canvas.draw_guide(ax, [0, 1], [0, 1], "Calibrated")
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        canvas.as_percent(ax.xaxis, ax.yaxis)
        canvas.finish(ax, "Coverage promised", "Targets inside their intervals", "upper left")
        return self
