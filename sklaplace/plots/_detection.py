"""The scores of inliers and outliers, and the ROC curve that they make."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.metrics import roc_curve

from sklaplace import metrics
from sklaplace._predictions import row_scores
from sklaplace._unwrap import unwrap
from sklaplace.metrics._detection import pooled_ranks
from sklaplace.metrics._validation import relative_weights, vector
from sklaplace.plots import _canvas as canvas
from sklaplace.plots._inputs import given_outliers, name_of

_N_BINS = 25
_SAMPLE = "_sklaplace_sample"


@dataclass(kw_only=True, eq=False, repr=False)
class DetectionDisplay:
    """Histograms of the scores of inliers (upwards) and outliers (downwards), and the ROC curve.

    The scores' axis turns logarithmic where their sizes differ a hundredfold. Infinite scores are
    counted in the end bins, and models on the same axes share their bins. Make one with
    :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    inlier_scores, outlier_scores : ndarray of shape (n_inliers,) and (n_outliers,)
        Scores; higher is more like the training data.
    fpr, tpr : ndarray of shape (n_thresholds,)
        The shares of outliers and of inliers that each threshold accepts.
    auroc, fpr95 : float
        :func:`~sklaplace.metrics.ood_auroc_score` and :func:`~sklaplace.metrics.fpr_at_tpr`.
    inlier_weight : ndarray of shape (n_inliers,), default=None
        Relative weights of the inliers.
    name : str, default=None
        The model's name in the legend.

    Attributes
    ----------
    ax_, roc_ax_, figure_, line_
        The panels of the scores and of the curve, their figure, and the curve.

    Examples
    --------
    >>> DetectionDisplay.from_predictions([0.9, 0.8, 0.6], [0.7, 0.2, 0.1, 0.1]).fpr95
    0.25
    """

    inlier_scores: np.ndarray
    outlier_scores: np.ndarray
    fpr: np.ndarray
    tpr: np.ndarray
    auroc: float
    fpr95: float
    inlier_weight: np.ndarray | None = None
    name: str | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        outliers: Any,
        *,
        inlier_weight: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw how well a fitted model tells ``X`` from outliers.

        Parameters
        ----------
        estimator : estimator, pipeline or fitted search
            Rows are scored as by :func:`sklaplace.scorers.ood_auroc`.
        X : array-like or data frame
            Ordinary rows that it was not trained on.
        outliers : array-like, data frame or callable
            Raw rows, or a function that makes them from ``X``.
        inlier_weight, name, ax, **style
            As for :meth:`from_predictions`. The name is the estimator's by default.
        """
        outliers = given_outliers(outliers, X, cls.__name__)
        final, X = unwrap(estimator, X)
        return cls.from_predictions(
            row_scores(final, X, cls.__name__),
            row_scores(*unwrap(estimator, outliers), cls.__name__),
            inlier_weight=inlier_weight,
            name=name_of(final, name),
            ax=ax,
            **style,
        )

    @classmethod
    def from_predictions(
        cls,
        inlier_scores: Any,
        outlier_scores: Any,
        *,
        inlier_weight: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw given scores.

        Parameters
        ----------
        inlier_scores, outlier_scores, inlier_weight
            As for :func:`~sklaplace.metrics.ood_auroc_score`.
        name, ax, **style
            As for the class and :meth:`plot`.
        """
        inliers = vector(inlier_scores, "inlier_scores", infinite=True)
        outliers = vector(outlier_scores, "outlier_scores", infinite=True)
        is_inlier, ranks, weights = pooled_ranks(inliers, outliers, inlier_weight)
        fpr, tpr, _ = roc_curve(is_inlier, ranks, sample_weight=weights)
        return cls(
            inlier_scores=inliers,
            outlier_scores=outliers,
            fpr=fpr,
            tpr=tpr,
            auroc=metrics.ood_auroc_score(inliers, outliers, inlier_weight=inlier_weight),
            fpr95=metrics.fpr_at_tpr(inliers, outliers, inlier_weight=inlier_weight),
            inlier_weight=None if inlier_weight is None else weights[is_inlier],
            name=name,
        ).plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display, and return it.

        Parameters
        ----------
        ax : matplotlib Axes or a pair of them, default=None
            One is cut in two, with the ROC curve on the right. By default, a new figure. To compare
            scores of different kinds, give each model its own first axes and the same second.
        **style
            Properties of the curve, such as ``color``.
        """
        ax, roc = canvas.two_panels(ax, stacked=False)
        self.ax_, self.roc_ax_, self.figure_ = ax, roc, ax.figure
        label = canvas.captioned(self.name, f"AUROC {self.auroc:.3f}, FPR@95 {self.fpr95:.0%}")
        self.line_ = canvas.draw_line(roc, self.fpr, self.tpr, label, style)
        canvas.draw_guide(roc, [0, 1], [0, 1], "Chance")
        roc.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        canvas.finish(roc, "Outliers accepted", "Inliers accepted", "lower right")
        self._draw_histograms(ax, self.line_.get_color())
        canvas.as_percent(roc.xaxis, roc.yaxis, ax.yaxis)
        ax.set(xlabel="Score (higher is more like the training data)", ylabel="Share of the group")
        return self

    def _draw_histograms(self, ax: Any, color: Any) -> None:
        """Add two histograms, and redraw earlier ones in the same bins, so that heights compare."""
        from matplotlib.patches import StepPatch

        look = {"facecolor": (color, 0.2), "edgecolor": color, "linewidth": 1.4, "fill": True}
        groups = [(1, self.inlier_scores, self.inlier_weight), (-1, self.outlier_scores, None)]
        for sign, scores, weights in groups:
            weights = relative_weights(weights, len(scores))
            bars = ax.add_patch(StepPatch([0], [0, 0], **look))
            setattr(bars, _SAMPLE, (scores, sign * weights / weights.sum()))
        samples = {bars: getattr(bars, _SAMPLE) for bars in ax.patches if hasattr(bars, _SAMPLE)}
        edges = _bin_edges(ax, *(scores for scores, _ in samples.values()))
        for bars, (scores, shares) in samples.items():
            heights = np.histogram(scores.clip(edges[0], edges[-1]), edges, weights=shares)[0]
            bars.set_data(heights, edges)
        ax.axhline(0, color=canvas.GREY, linewidth=1)
        ax.relim()
        ax.set_ymargin(0.12)  # Room for the notes.
        ax.autoscale_view()
        canvas.draw_note(ax, "Inliers, upwards", 0.03, 0.97)
        canvas.draw_note(ax, "Outliers, downwards", 0.03, 0.03)


def _bin_edges(ax: Any, *groups: np.ndarray) -> np.ndarray:
    """Choose the axis's scale, and return edges that are evenly spaced on it."""
    groups = tuple(scores[np.isfinite(scores)] for scores in groups)
    finite = np.concatenate(groups)
    low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 0.0)
    sizes = [np.abs(scores[scores != 0]) for scores in groups if scores.any()]
    if sizes and max(-low, high) > 100 * min(map(np.median, sizes)) and ax.get_xscale() == "linear":
        small = min(np.quantile(size, 0.05) for size in sizes)
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(small)))
        ax.xaxis.get_major_locator().set_params(numticks=7)
    scale = ax.xaxis.get_transform()
    start, stop = scale.transform(np.array([low, high]))
    margin = 1e-9 * max(abs(start), abs(stop)) if start < stop else max(abs(start), 1) / 2
    return scale.inverted().transform(np.linspace(start - margin, stop + margin, _N_BINS + 1))
