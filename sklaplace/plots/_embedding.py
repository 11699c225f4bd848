"""A network's features, projected on a plane."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_regressor
from sklearn.decomposition import PCA

from sklaplace._checks import as_array, check_option
from sklaplace._data.pairing import paired
from sklaplace._predictions import row_scores
from sklaplace._unwrap import unwrap
from sklaplace.metrics._validation import as_floats, check_labels, vector
from sklaplace.plots._canvas import COLORS, MARKERS, one_panel
from sklaplace.plots._features import features
from sklaplace.plots._inputs import given_outliers, one_target

_MOST_IN_LEGEND = 20
#: Black is the outliers'. The further colours are Paul Tol's, also safe for the colour-blind.
_CLASS_COLORS = (*COLORS[:-1], "#882255", "#999933", "#332288")


@dataclass(kw_only=True, eq=False, repr=False)
class EmbeddingDisplay:
    """Rows as a network's last layer sees them, projected on a plane.

    A plane hides most directions, so outliers drawn among the inliers may still be far from them.
    Make one with :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    points : ndarray of shape (n, 2)
        The rows' coordinates.
    labels, values : array-like of shape (n,), default=None
        What colours them, if anything: classes, or numbers.
    outlier_points : ndarray of shape (n_outliers, 2), default=None
        The outliers' coordinates.
    axis_labels : pair of str, default=("Dimension 1", "Dimension 2")
        The axes' labels.
    value_label : str, default="Value"
        The colour bar's label.

    Attributes
    ----------
    ax_, figure_
        The axes and their figure.

    Examples
    --------
    >>> features = [[0, 0, 0], [3, 4, 0], [6, 8, 0]]
    >>> EmbeddingDisplay.from_predictions(features, labels=["a", "a", "b"]).points[:, 0].round()
    array([-5.,  0.,  5.])
    """

    points: np.ndarray
    labels: Any = None
    values: np.ndarray | None = None
    outlier_points: np.ndarray | None = None
    axis_labels: tuple[str, ...] = ("Dimension 1", "Dimension 2")
    value_label: str = "Value"

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        outliers: Any = None,
        color_by: str = "y",
        layer: str | None = None,
        projection: Any = None,
        target: int | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the features of a fitted network.

        Parameters
        ----------
        estimator : estimator, pipeline or fitted search
            One of sklaplace's estimators that holds a network, or a skorch net.
        X, y : array-like
            Raw rows and, optionally, their labels or targets.
        outliers : array-like, data frame or callable, default=None
            Raw rows, or a function that makes them from ``X``.
        color_by : {"y", "score"}, default="y"
            Colour by ``y``, or by the outlier score of :func:`sklaplace.scorers.ood_auroc`.
        layer : str, default=None
            A submodule whose output to use, or ``"name:input"`` for what it receives. By default,
            the last layer's input.
        target : int, default=None
            The position of the regression target to colour by, if there are several.
        projection, ax, **style
            As for :meth:`from_predictions`.
        """
        check_option("color_by", color_by, ("y", "score"))
        if outliers is not None:
            rows = given_outliers(outliers, X, cls.__name__)
            outliers = features(*unwrap(estimator, rows), layer)
        X, y = paired(X, y)
        final, X = unwrap(estimator, X)
        inliers = features(final, X, layer)
        colors: dict[str, Any] = {"labels": y}
        if color_by == "score":
            colors = {"values": row_scores(final, X, cls.__name__), "value_label": "Score"}
        elif y is not None and (is_regressor(final) or _is_continuous(y)):
            label = str(getattr(y, "name", None) or "Target")
            colors = {"values": one_target(target, y=y)[0], "value_label": label}
        return cls.from_predictions(
            inliers, outlier_features=outliers, projection=projection, ax=ax, **colors, **style
        )

    @classmethod
    def from_predictions(
        cls,
        features: Any,
        *,
        labels: Any = None,
        values: Any = None,
        value_label: str = "Value",
        outlier_features: Any = None,
        projection: Any = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw given features.

        Parameters
        ----------
        features, outlier_features : array-like of shape (n, d) and (n_outliers, d)
            The features of ordinary rows and, optionally, of outliers.
        labels, values, value_label
            As for the class.
        projection : transformer, default=None
            Gives two columns. A clone is fitted on ``features``; or on the outliers too, if like
            ``TSNE`` it has no ``transform``. By default, principal components, or the features
            themselves if there are two.
        ax, **style
            As for :meth:`plot`.
        """
        inliers = as_floats(features, "features")
        if inliers.ndim != 2 or min(inliers.shape) < 2:
            raise ValueError(
                f"A plane needs at least two rows of two features; got shape {inliers.shape}."
            )
        outliers = inliers[:0]
        if outlier_features is not None:
            outliers = as_floats(outlier_features, "outlier_features")
        if outliers.shape[1:] != inliers.shape[1:]:
            raise ValueError(
                f"outlier_features has shape {outliers.shape}, but features has {inliers.shape}."
            )
        if labels is not None and values is not None:
            raise ValueError("Colour by labels or by values, not by both.")
        if labels is not None and len(labels := check_labels(labels, "labels")) != len(inliers):
            raise ValueError(f"There are {len(labels)} labels for {len(inliers)} rows.")
        points, axis_labels = _project(inliers, outliers, projection)
        return cls(
            points=points[: len(inliers)],
            labels=labels,
            values=None if values is None else vector(values, "values", len(inliers)),
            outlier_points=points[len(inliers) :] if len(outliers) else None,
            axis_labels=axis_labels,
            value_label=value_label,
        ).plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display on ``ax``, or on a new figure. ``style`` goes to the rows' ``scatter``.

        Outliers far outside the picture are left out of it, and counted in the legend.
        """
        self.ax_ = ax = one_panel(ax, (6.2, 4.6))
        self.figure_ = ax.figure
        style = {"s": 14, "linewidths": 0, "alpha": 0.8, **style}
        if self.values is not None:
            points = ax.scatter(*self.points.T, c=self.values, **{"cmap": "viridis", **style})
            ax.figure.colorbar(points, ax=ax, label=self.value_label)
        elif self.labels is None:
            ax.scatter(*self.points.T, **{"color": COLORS[0], **style})
        else:
            self._draw_classes(ax, style)
        if self.outlier_points is not None:
            self._draw_outliers(ax, self.outlier_points)
        ax.set(xlabel=self.axis_labels[0], ylabel=self.axis_labels[1])
        if count := len(ax.get_legend_handles_labels()[1]):
            beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
            place = beside if count > 4 and self.values is None else {"loc": "best"}
            ax.legend(fontsize="small", markerscale=1.5, handletextpad=0.2, **place)
        return self

    def _draw_classes(self, ax: Any, style: dict[str, Any]) -> None:
        classes, codes = np.unique(np.asarray(self.labels, dtype=object), return_inverse=True)
        for code, name in enumerate(classes):
            color = _CLASS_COLORS[code % len(_CLASS_COLORS)]
            look = {"color": color, "marker": MARKERS[code % len(MARKERS)]}
            label = str(name) if len(classes) <= _MOST_IN_LEGEND else None
            ax.scatter(*self.points[codes == code].T, **{**look, "label": label, **style})

    def _draw_outliers(self, ax: Any, points: np.ndarray) -> None:
        low, high = self.points.min(axis=0), self.points.max(axis=0)
        reach = 2 * (high - low).max()
        near = ((low - reach <= points) & (points <= high + reach)).all(axis=1)
        label = "Outliers" if near.all() else f"Outliers\n({np.sum(~near)} beyond the frame)"
        look = {"marker": "x", "s": 26, "linewidths": 0.9, "alpha": 0.8, "color": "black"}
        ax.scatter(*points[near].T, label=label, zorder=0.9, **look)


def _is_continuous(y: Any) -> bool:
    values = as_array(y)
    return values.dtype.kind == "f" and bool((values != values.round()).any())


def _project(
    inliers: np.ndarray, outliers: np.ndarray, projection: Any
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the 2-D coordinates of the inliers and then the outliers, and the axis labels."""
    both = np.vstack([inliers, outliers])
    if projection is None and both.shape[1] == 2:
        return both, ("Feature 1", "Feature 2")
    if projection is None:
        if (inliers == inliers[0]).all():
            raise ValueError("Every row has the same features, so there is nothing to project.")
        pca = PCA(2, random_state=0).fit(inliers)
        shares = enumerate(pca.explained_variance_ratio_, 1)
        labels = tuple(f"Component {i} ({share:.0%} of the variance)" for i, share in shares)
        return np.asarray(pca.transform(both)), labels
    if not hasattr(projection, "fit_transform"):
        raise ValueError(f"projection must be a transformer, such as TSNE(); got {projection!r}.")
    fresh = clone(projection)
    separate = hasattr(fresh, "transform")
    points = np.asarray(
        fresh.fit(inliers).transform(both) if separate else fresh.fit_transform(both)
    )
    if points.shape[1] != 2:
        raise ValueError(f"projection gave {points.shape[1]} columns. Set its n_components to 2.")
    return points, tuple(f"{type(projection).__name__} {i}" for i in (1, 2))
