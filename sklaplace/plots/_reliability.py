"""The reliability diagram."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sklaplace._predictions import aligned_probabilities, gives_probabilities, labelled
from sklaplace.metrics import expected_calibration_error
from sklaplace.metrics._calibration import assign_bins
from sklaplace.metrics._validation import check_classification, precision_of, relative_weights
from sklaplace.plots import _canvas as canvas
from sklaplace.plots._inputs import name_of

_Z95 = 1.959963984540054


@dataclass(kw_only=True, eq=False, repr=False)
class ReliabilityDisplay:
    """Accuracy against confidence, in the bins of the calibration error, over the bins' counts.

    Points below the diagonal are overconfident. A point whose bar crosses the diagonal has too few
    rows to tell. Make one with :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    confidence, accuracy, counts : ndarray of shape (n_points,)
        The mean top probability, the share of right predictions, and the rows, of each bin that
        has any. Weighted counts are scaled so that the average row counts 1.
    accuracy_interval : ndarray of shape (n_points, 2)
        The 95% Wilson interval of each accuracy.
    ece : float
        :func:`~sklaplace.metrics.expected_calibration_error`, over the same bins.
    name : str, default=None
        The model's name in the legend.

    Attributes
    ----------
    ax_, counts_ax_, figure_, line_
        The two panels, their figure, and the curve.

    Examples
    --------
    >>> display = ReliabilityDisplay.from_predictions([0, 1, 1, 1], [0.1, 0.9, 0.4, 0.6])
    >>> display.confidence, display.accuracy, display.counts
    (array([0.6, 0.9]), array([0.5, 1. ]), array([2., 2.]))
    """

    confidence: np.ndarray
    accuracy: np.ndarray
    counts: np.ndarray
    accuracy_interval: np.ndarray
    ece: float
    name: str | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        n_bins: int = 15,
        strategy: str = "uniform",
        sample_weight: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the diagram of a fitted classifier.

        Parameters
        ----------
        estimator : classifier, pipeline or fitted search
            Anything with ``predict_proba`` and ``classes_``.
        X, y : array-like
            Rows that it was not trained on, and their labels. A class that it never saw counts
            as a wrong prediction.
        n_bins, strategy, sample_weight, name, ax, **style
            As for :meth:`from_predictions`. The name is the estimator's by default.
        """
        final, X, y, sample_weight = labelled(estimator, X, y, sample_weight)
        if not gives_probabilities(final):
            raise TypeError(
                f"{cls.__name__} needs a classifier with predict_proba, which "
                f"{type(final).__name__} is not. For a regressor, use CoverageDisplay."
            )
        columns, proba = aligned_probabilities(final, X, y)
        return cls.from_predictions(
            columns,
            proba,
            labels=np.arange(proba.shape[1]),
            n_bins=n_bins,
            strategy=strategy,
            sample_weight=sample_weight,
            name=name_of(final, name),
            ax=ax,
            **style,
        )

    @classmethod
    def from_predictions(
        cls,
        y_true: Any,
        y_proba: Any,
        *,
        labels: Any = None,
        n_bins: int = 15,
        strategy: str = "uniform",
        sample_weight: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the diagram of given probabilities.

        Parameters
        ----------
        y_true, y_proba, labels, n_bins, strategy, sample_weight
            As for :func:`~sklaplace.metrics.expected_calibration_error`.
        name, ax, **style
            As for the class and :meth:`plot`.
        """
        ece = expected_calibration_error(
            y_true,
            y_proba,
            labels=labels,
            n_bins=n_bins,
            strategy=strategy,
            sample_weight=sample_weight,
        )
        columns, proba = check_classification(y_true, y_proba, labels)
        weights, top = relative_weights(sample_weight, len(proba)), proba.max(axis=1)
        bins = assign_bins(top, weights, n_bins, strategy, precision_of(y_proba))
        terms = (1, top, proba.argmax(axis=1) == columns, weights)
        sums = np.array([np.bincount(bins, weights * term) for term in terms])
        counts, confident, right, squares = sums[:, sums[0] > 0]
        return cls(
            confidence=confident / counts,
            accuracy=right / counts,
            counts=counts,
            accuracy_interval=_wilson(right / counts, counts**2 / squares),
            ece=ece,
            name=name,
        ).plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display, and return it.

        Parameters
        ----------
        ax : matplotlib Axes or a pair of them, default=None
            One is cut in two, with the counts below. By default, a new figure.
        **style
            Properties of the curve, such as ``color``.
        """
        ax, below = canvas.two_panels(ax, stacked=True)
        self.ax_, self.counts_ax_, self.figure_ = ax, below, ax.figure
        label = canvas.captioned(self.name, f"ECE {self.ece:.3f}")
        self.line_ = canvas.draw_line(ax, self.confidence, self.accuracy, label, style, marked=True)
        color = self.line_.get_color()
        ax.vlines(self.confidence, *self.accuracy_interval.T, color=color, alpha=0.4, linewidth=1)
        canvas.draw_guide(ax, [0, 1], [0, 1], "Calibrated")
        canvas.draw_note(ax, "Below the diagonal:\noverconfident")
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        canvas.finish(ax, "", "Accuracy, with 95% interval", "upper left")

        below.vlines(self.confidence, 0.5, self.counts, color=color, alpha=0.6)
        below.plot(self.confidence, self.counts, color=color, linestyle="none", markersize=3.5)
        below.lines[-1].set_marker(self.line_.get_marker())
        most = max(np.max(line.get_ydata()) for line in below.lines)
        below.set(yscale="log", xlim=ax.get_xlim(), ylim=(0.5, max(3 * most, 12)))
        below.set(xlabel="Confidence (top probability)", ylabel="Rows")
        below.set_yticks(10.0 ** np.arange(0, np.log10(below.get_ylim()[1]), 1 + (most > 3e3)))
        below.yaxis.set_major_formatter("{x:,.0f}")
        below.tick_params(axis="y", which="minor", left=False, labelleft=False)
        canvas.as_percent(ax.xaxis, ax.yaxis, below.xaxis)
        return self


def _wilson(share: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Return the 95% score intervals of proportions, each from ``count`` trials."""
    pull = _Z95**2 / count
    half = np.sqrt(pull * (share * (1 - share) + pull / 4))
    return (share + pull / 2 + np.outer([-1, 1], half)).T / (1 + pull)[:, None]
