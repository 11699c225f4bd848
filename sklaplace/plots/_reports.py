"""Pictures of the calibration report and of the drift report."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sklaplace._reports.calibration import (
    CalibrationReport,
    calibration_report,
    shown_class,
    shown_lines,
)
from sklaplace._reports.drift import DriftReport, drift_report
from sklaplace._reports.table import most_notable, p_value
from sklaplace.plots import _canvas as canvas


@dataclass(kw_only=True, eq=False, repr=False)
class CalibrationReportDisplay:
    """For each segment, how far its total and its coverage are from what was predicted.

    The left panel has the actual total less the predicted one, in standard errors. The right one
    has the coverage, or a classifier's accuracy, with a tick at what was promised. Segments with a
    finding are coloured. Make one with :meth:`from_estimator` or :meth:`from_report`.

    Parameters
    ----------
    report : Bunch
        What :func:`~sklaplace.diagnostics.calibration_report` returned.

    Attributes
    ----------
    ax_, coverage_ax_, figure_
        The axes of the totals and of the coverage, and their figure.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import BayesianRidge
    >>> X, y = load_diabetes(return_X_y=True, scaled=False)
    >>> model = BayesianRidge().fit(X[:300], y[:300])
    >>> CalibrationReportDisplay.from_estimator(model, X[300:], y[300:], X[300:, 1]).report.rows
    array([74, 68])
    """

    report: Any

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any, by: Any = None, *, ax: Any = None, **options: Any
    ) -> Self:
        """Make the report, with the arguments of ``calibration_report``, and draw it on ``ax``."""
        return cls.from_report(calibration_report(estimator, X, y, by, **options), ax=ax)

    @classmethod
    def from_report(cls, report: Any, *, ax: Any = None) -> Self:
        """Draw a report that has been made."""
        _require(report, CalibrationReport, "calibration_report")
        return cls(report=report).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the display on one axes or two, or on a new figure."""
        self.ax_, self.coverage_ax_ = left, right = canvas.two_panels(ax, stacked=False)
        self.figure_, classes = left.figure, self.report.classes
        lines, names, gaps = shown_lines(self.report), [], []
        for line in lines:
            gap, error, name = line.actual - line.predicted, line.standard_error, str(line.group)
            if classes is not None:
                j = shown_class(line)
                gap, error, name = gap[j], error[j], f"{name}, class {classes[j]}"
            names.append(name)
            gaps.append(gap / error if error else np.nan)
        found = np.array([bool(line.finding) for line in lines])
        _draw_bars(left, names, np.array(gaps), found)
        left.axvline(0, color=canvas.INK, linewidth=1)
        canvas.finish(left, "Actual total less predicted, in standard errors", "")

        places = np.arange(len(lines))
        actual, promised = np.transpose([(line.coverage, line.expected_coverage) for line in lines])
        colors = np.where(found, canvas.COLORS[1], canvas.GREY)
        right.hlines(places, promised, actual, colors=colors)
        right.scatter(actual, places, c=colors, zorder=3)
        right.scatter(promised, places, c=canvas.INK, marker="|", s=120, label="Promised")
        right.set(yticks=places, yticklabels=[], ylim=left.get_ylim())
        canvas.as_percent(right.xaxis)
        canvas.finish(right, "Coverage" if classes is None else "Accuracy", "")
        return self


@dataclass(kw_only=True, eq=False, repr=False)
class DriftReportDisplay:
    """The columns of a batch that have shifted most, coloured where that is more than chance.

    Make one with :meth:`from_estimator` or :meth:`from_report`.

    Parameters
    ----------
    report : Bunch
        What :func:`~sklaplace.diagnostics.drift_report` returned.

    Attributes
    ----------
    ax_, figure_
        The axes and their figure.

    Examples
    --------
    >>> import numpy as np
    >>> from sklaplace import NoveltyDetector
    >>> training, batch = np.random.default_rng(0).normal(size=(2, 500, 3))
    >>> detector = NoveltyDetector().fit(training)
    >>> DriftReportDisplay.from_estimator(detector, batch * [1, 2, 1]).report.finding.tolist()
    ['wider', '', '']
    """

    report: Any

    @classmethod
    def from_estimator(cls, detector: Any, X: Any, *, ax: Any = None, **options: Any) -> Self:
        """Make the report, with the arguments of ``drift_report``, and draw it on ``ax``."""
        return cls.from_report(drift_report(detector, X, **options), ax=ax)

    @classmethod
    def from_report(cls, report: Any, *, ax: Any = None) -> Self:
        """Draw a report that has been made."""
        _require(report, DriftReport, "drift_report")
        return cls(report=report).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the display on ``ax``, or on a new figure."""
        self.ax_ = ax = canvas.one_panel(ax)
        self.figure_, report = ax.figure, self.report
        shown = most_notable(report.column_p_value)
        findings = report.finding[shown]
        names = [
            f"{column}: {finding}" if finding else str(column)
            for column, finding in zip(report.column[shown], findings, strict=True)
        ]
        _draw_bars(ax, names, report.shift[shown], findings != "")
        title = f"p-value {p_value(report.p_value)}; {report.flagged:.1%} of rows flagged"
        ax.set_title(title, size="medium")
        canvas.finish(ax, "Shift from the training rows, in deviations", "", "lower right")
        return self


def _require(report: Any, kind: type, maker: str) -> None:
    if not isinstance(report, kind):
        raise TypeError(f"report must be what {maker} returns; got {type(report).__name__}.")


def _draw_bars(ax: Any, names: list[str], lengths: np.ndarray, found: np.ndarray) -> None:
    """Draw a bar for each name, from the top down."""
    places = np.arange(len(names))
    for own, color, label in (
        (found, canvas.COLORS[1], "Has a finding"),
        (~found, canvas.GREY, "Within chance"),
    ):
        if own.any():
            ax.barh(places[own], lengths[own], color=color, label=label)
    ax.set_yticks(places, names, parse_math=False)
    ax.set_ylim(len(names) - 0.4, -0.6)
