"""The nominal coverage of a regressor's intervals, against their empirical coverage."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sklaplace import metrics
from sklaplace._checks import check_fraction
from sklaplace._predictions import forecast, labelled, mean_and_std
from sklaplace.metrics._validation import relative_weights, vector
from sklaplace.plots import _canvas as canvas
from sklaplace.plots._inputs import name_of, one_target


@dataclass(kw_only=True, eq=False, repr=False)
class CoverageDisplay:
    """The share of targets inside central intervals, against the share promised.

    A curve below the diagonal means intervals that are too narrow. Make one with
    :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    promised, observed : ndarray of shape (n_levels,)
        The intervals' nominal and empirical coverage.
    calibration_error : float
        The mean gap between them. For Gaussians, that is
        :func:`~sklaplace.metrics.regression_calibration_error`.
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

        A target on a value that holds mass, such as a bound or a count, is covered by the share
        of that mass which lies between the interval's two levels. A calibrated model then follows
        the diagonal, although its intervals, ends included, cover more than they promise.

        Parameters
        ----------
        estimator : regressor, pipeline or fitted search
            Anything with ``predict_distribution``, or whose ``predict`` takes ``return_std``.
        X, y : array-like
            Rows that it was not trained on, and their targets.
        coverage, target, sample_weight, name, ax, **style
            As for :meth:`from_predictions`. The name is the estimator's by default.
        """
        final, X, y, sample_weight = labelled(estimator, X, y, sample_weight)
        predicted = forecast(final, X, "cdf")
        if predicted and not predicted.is_gaussian:
            cdf, mass = predicted.cdf_and_mass(y)
            cdf, mass = one_target(target, cdf=cdf, pmf=mass)
            levels, weights = _levels(coverage), relative_weights(sample_weight, len(cdf))
            observed = np.array(
                [np.average(_inside(cdf, mass, c), weights=weights) for c in levels]
            )
            return cls(
                promised=levels,
                observed=observed,
                calibration_error=float(np.abs(observed - levels).mean()),
                name=name_of(final, name),
            ).plot(ax, **style)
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
        levels = _levels(coverage)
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


def _levels(coverage: Any) -> np.ndarray:
    levels = np.arange(1, 20) / 20 if coverage is None else np.ravel(coverage)
    return np.sort([check_fraction("coverage", level) for level in vector(levels, "coverage")])


def _inside(cdf: np.ndarray, mass: np.ndarray, coverage: float) -> np.ndarray:
    """Return the share of each target's levels, ``cdf - mass`` to ``cdf``, that is central."""
    low, high, below = (1 - coverage) / 2, (1 + coverage) / 2, cdf - mass
    shared = np.clip(cdf, low, high) - np.clip(below, low, high)
    without_mass = ((low <= cdf) & (cdf <= high)).astype(np.float64)
    return np.divide(shared, cdf - below, out=without_mass, where=cdf > below)
