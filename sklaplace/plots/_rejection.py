"""The error that is left when the least certain rows are rejected."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sklaplace._checks import check_option
from sklaplace._data.pairing import paired
from sklaplace._predictions import (
    aligned_probabilities,
    gives_probabilities,
    labelled,
    mean_and_std,
    row_scores,
)
from sklaplace._unwrap import final_step
from sklaplace.metrics._validation import check_labels, relative_weights, vector
from sklaplace.plots._canvas import as_percent, draw_guide, draw_line, finish, one_panel
from sklaplace.plots._inputs import name_of, one_target

_METRICS = {"error_rate": "Error rate", "rmse": "RMSE", "mae": "Mean absolute error"}
#: Beyond this share, so few rows are left that their error is noise.
_MOST_REJECTED = 0.95


@dataclass(kw_only=True, eq=False, repr=False)
class RejectionDisplay:
    """The error on the rows kept, against the share of rows rejected, least certain first.

    Useful uncertainty makes the curve fall; rejecting at random would keep it level. Rows of equal
    score share their errors evenly. Make one with :meth:`from_estimator` or
    :meth:`from_predictions`.

    Parameters
    ----------
    rejected : ndarray of shape (n_points,)
        The share of the rows rejected, from 0 to at most 0.95.
    error, best_error : ndarray of shape (n_points,)
        The error on the rest; and what it would be if the worst rows were rejected first.
    metric : {"error_rate", "rmse", "mae"}
        What the error is.
    name : str, default=None
        The model's name in the legend.

    Attributes
    ----------
    ax_, figure_, line_
        The axes, their figure, and the curve.

    Examples
    --------
    >>> display = RejectionDisplay.from_predictions(
    ...     ["a", "a", "b", "b"], ["a", "b", "b", "b"], [0.9, 0.5, 0.8, 0.7], metric="error_rate"
    ... )
    >>> display.rejected, display.error
    (array([0.  , 0.25, 0.5 , 0.75]), array([0.25, 0.  , 0.  , 0.  ]))
    """

    rejected: np.ndarray
    error: np.ndarray
    best_error: np.ndarray
    metric: str
    name: str | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        reject_by: str = "uncertainty",
        metric: str = "auto",
        target: int | None = None,
        sample_weight: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the curve of a fitted classifier or regressor.

        Parameters
        ----------
        estimator : estimator, pipeline or fitted search
            Anything with ``predict_proba``, or whose ``predict`` takes ``return_std``.
        X, y : array-like
            Rows that it was not trained on, and their labels or targets.
        reject_by : {"uncertainty", "score"}, default="uncertainty"
            Reject first the least probable predicted label, or the largest predictive deviation;
            or the lowest outlier score, as :func:`sklaplace.scorers.ood_auroc` takes it.
        metric : {"auto", "error_rate", "rmse", "mae"}, default="auto"
            ``"auto"`` is the error rate of a classifier, and the RMSE of a regressor.
        target, sample_weight, name, ax, **style
            As for :meth:`from_predictions`. The name is the estimator's by default.
        """
        check_option("reject_by", reject_by, ("uncertainty", "score"))
        classifier = gives_probabilities(final_step(estimator))
        X, y, sample_weight = paired(X, y, sample_weight)
        raw = deepcopy(X) if classifier else None  # A step with copy=False writes to its rows.
        final, X, y, sample_weight = labelled(estimator, X, y, sample_weight)
        fitting = ("error_rate",) if classifier else ("rmse", "mae")
        check_option(f"For {type(final).__name__}, metric", metric, ("auto", *fitting))
        if classifier:
            truth, proba = aligned_probabilities(final, X, y)
            # The whole model's labels: a threshold may decide against the most probable class.
            labels = check_labels(estimator.predict(raw), "predict(X)")
            column = {label: j for j, label in enumerate(check_labels(final.classes_, "classes_"))}
            predicted = np.array([column[c] for c in labels])
            scores = proba[np.arange(len(proba)), predicted]
        else:
            mean, std = mean_and_std(final, X, f"{cls.__name__} needs predict_proba or ")
            predicted, std, truth = one_target(target, y_mean=mean, y_std=std, y=y)
            scores = -std
        return cls.from_predictions(
            truth,
            predicted,
            row_scores(final, X, cls.__name__) if reject_by == "score" else scores,
            metric=fitting[0] if metric == "auto" else metric,
            sample_weight=sample_weight,
            name=name_of(final, name),
            ax=ax,
            **style,
        )

    @classmethod
    def from_predictions(
        cls,
        y_true: Any,
        y_pred: Any,
        scores: Any,
        *,
        metric: str,
        target: int | None = None,
        sample_weight: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the curve of given predictions.

        Parameters
        ----------
        y_true, y_pred : array-like of shape (n,) or (n, k)
            True and predicted labels or targets.
        scores : array-like of shape (n,)
            Higher is more certain, so pass a standard deviation with a minus sign.
        metric : {"error_rate", "rmse", "mae"}
            The error to show: the first for labels, the others for targets.
        target : int, default=None
            The position of the regression target to show, if there are several.
        sample_weight : array-like of shape (n,), default=None
            Weights of the rows, in the share rejected and in the error.
        name, ax, **style
            As for the class and :meth:`plot`.
        """
        check_option("metric", metric, tuple(_METRICS))
        power = 2 if metric == "rmse" else 1
        if metric == "error_rate":
            losses = _mistakes(y_true, y_pred)
        else:
            losses = np.abs(np.subtract(*one_target(target, y_true=y_true, y_pred=y_pred))) ** power
        scores = vector(scores, "scores", len(losses), infinite=True)
        weights = relative_weights(sample_weight, len(losses))
        losses, scores, weights = (values[weights > 0] for values in (losses, scores, weights))
        kept = np.cumsum(weights[np.argsort(-scores, kind="stable")])[::-1]
        rejected = 1 - kept / kept[0]
        shown = rejected <= _MOST_REJECTED + 1e-12
        error, best = (
            _mean_loss(losses, ranking, weights, kept[shown]) ** (1 / power)
            for ranking in (scores, -losses)
        )
        display = cls(
            rejected=rejected[shown], error=error, best_error=best, metric=metric, name=name
        )
        return display.plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display on ``ax``, or on a new figure. ``style`` goes to the curve."""
        self.ax_ = ax = one_panel(ax)
        self.figure_ = ax.figure
        label = self.name or "Least certain first"
        self.line_ = draw_line(ax, self.rejected, self.error, label, style)
        thin = {"color": self.line_.get_color(), "linewidth": 1}
        ax.plot(self.rejected[[0, -1]], self.error[[0, 0]], linestyle="--", alpha=0.6, **thin)
        ax.plot(self.rejected, self.best_error, linestyle=":", **thin)
        draw_guide(ax, [], [], "Rejecting at random")
        draw_guide(ax, [], [], "Best possible", ":")
        ax.update_datalim([(0, 0), (1, 0)])
        ax.autoscale_view()
        as_percent(ax.xaxis, *([ax.yaxis] if self.metric == "error_rate" else []))
        finish(ax, "Rows rejected", f"{_METRICS[self.metric]} on the rows kept")
        return self


def _mistakes(y_true: Any, y_pred: Any) -> np.ndarray:
    truth, predicted = check_labels(y_true, "y_true"), check_labels(y_pred, "y_pred")
    if len(truth) != len(predicted) or not truth:
        raise ValueError(f"y_true has {len(truth)} rows, and y_pred has {len(predicted)}.")
    fractional = any(isinstance(c, float) and not c.is_integer() for c in {*truth, *predicted})
    if fractional or isinstance(truth[0], str) != isinstance(predicted[0], str):
        raise ValueError(
            "metric='error_rate' needs y_true and y_pred to be labels of one type. For real "
            "values, use 'rmse' or 'mae'."
        )
    return np.array([a != b for a, b in zip(truth, predicted, strict=True)], dtype=float)


def _mean_loss(
    losses: np.ndarray, scores: np.ndarray, weights: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """Return the mean loss of the best-scored rows, for each total weight in ``kept``."""
    _, group = np.unique(-scores, return_inverse=True)
    mass, total = (np.r_[0, np.bincount(group, w).cumsum()] for w in (weights, weights * losses))
    return np.interp(kept, mass, total) / kept
