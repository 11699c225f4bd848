"""Uncertainty as rows move away from the data along straight lines."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import is_regressor

from sklaplace._checks import check_option
from sklaplace._predictions import gives_probabilities, mean_and_std, probabilities, row_scores
from sklaplace._unwrap import unwrap
from sklaplace.datasets._named import as_table
from sklaplace.metrics._validation import as_floats, vector
from sklaplace.plots._canvas import as_percent, draw_band, draw_guide, draw_line, finish, one_panel
from sklaplace.plots._inputs import name_of, one_target

_QUANTITIES = {
    "confidence": "Confidence (top probability)",
    "std": "Predictive standard deviation",
    "score": "Score (higher is more like the training data)",
}


@dataclass(kw_only=True, eq=False, repr=False)
class RayDisplay:
    """Confidence, or a regressor's deviation, as rows move away from the data.

    A row x moves to origin + scale × (x − origin). The line is the median over the rows. Ideally, a
    classifier's falls to 1 / n_classes, and a regressor's grows. Make one with
    :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    scales : ndarray of shape (n_scales,)
        The multiples of each row's distance from the origin, ascending.
    values : ndarray of shape (n_scales, n_rows)
        The quantity at each scale, for each row.
    quantity : {"confidence", "std", "score"}
        What the values are.
    n_classes : int, default=None
        If given, a line marks the confidence of uniform probabilities.
    name : str, default=None
        The model's name in the legend.

    Attributes
    ----------
    ax_, figure_, line_
        The axes, their figure, and the median's line.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> model = LogisticRegression().fit([[-1.0], [1.0]], [0, 1])
    >>> RayDisplay.from_estimator(model, [[-1.0], [1.0]], scales=[1, 100]).values.round(1)
    array([[0.7, 0.7],
           [1. , 1. ]])
    """

    scales: np.ndarray
    values: np.ndarray
    quantity: str
    n_classes: int | None = None
    name: str | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        scales: Any = None,
        origin: Any = None,
        columns: Any = None,
        quantity: str = "auto",
        target: int | None = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Move rows outwards, and draw a fitted model's uncertainty about them.

        Parameters
        ----------
        estimator : estimator, pipeline or fitted search
            Anything with ``predict_proba``, ``return_std`` or ``score_samples``.
        X : array-like, data frame or dict of inputs
            Raw rows to start from. Each is predicted at every scale, and a hundred are plenty.
        scales : array-like, default=None
            Positive multiples. By default, 25 from 1 to a million.
        origin : float or array-like, default=None
            Where the rays start: one number, or one for each column that moves, in the order of
            ``X``. By default, the mean of ``X``.
        columns : list of names or positions, default=None
            The columns that move. By default, every numeric one. Missing values stay missing.
            A dict's columns are chosen as by :func:`sklaplace.datasets.far_away`.
        quantity : {"auto", "confidence", "std", "score"}, default="auto"
            The top probability, the predictive standard deviation, or the outlier score.
            ``"auto"`` is the first for a classifier, the second for a regressor, else the third.
        target : int, default=None
            For ``"std"``, the position of the target to show, if there are several.
        name, ax, **style
            As for :meth:`from_predictions`. The name is the estimator's by default.
        """
        check_option("quantity", quantity, ("auto", *_QUANTITIES))
        scales = _check_scales(np.logspace(0, 6, 25) if scales is None else scales)
        table = as_table(X)
        positions, start = table.numbers(columns)
        origin = _check_origin(origin, start)
        values, n_classes = [], None
        for scale in scales:
            moved = origin + scale * (start - origin)
            final, rows = unwrap(estimator, table.rewrite(np.arange(len(start)), positions, moved))
            quantity = _natural_quantity(final) if quantity == "auto" else quantity
            measured, n_classes = _measure(final, rows, quantity, target)
            values.append(measured)
        name = name_of(final, name)
        return cls.from_predictions(
            scales, values, quantity=quantity, n_classes=n_classes, name=name, ax=ax, **style
        )

    @classmethod
    def from_predictions(
        cls,
        scales: Any,
        values: Any,
        *,
        quantity: str,
        n_classes: int | None = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw given values.

        Parameters
        ----------
        scales, values, quantity, n_classes, name
            As for the class. The scales may be in any order, and one row's values may be flat.
        ax, **style
            As for :meth:`plot`.
        """
        check_option("quantity", quantity, tuple(_QUANTITIES))
        scales, values = _check_scales(scales), as_floats(values, "values")
        if values.ndim > 2 or values.shape[:1] != scales.shape:
            raise ValueError(
                f"values must have shape ({len(scales)}, n_rows), a row for each scale; got "
                f"{values.shape}."
            )
        order = np.argsort(scales)
        scales, values = scales[order], values[order].reshape(len(scales), -1)
        display = cls(
            scales=scales, values=values, quantity=quantity, n_classes=n_classes, name=name
        )
        return display.plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display on ``ax``, or on a new figure. ``style`` goes to the line."""
        self.ax_ = ax = one_panel(ax)
        self.figure_ = ax.figure
        low, median, high = np.quantile(self.values, [0.1, 0.5, 0.9], axis=1)
        self.line_ = draw_line(ax, self.scales, median, self.name or "Median", style)
        if self.values.shape[1] > 1:
            draw_band(self.line_, low, high, "Middle 80% of rows")
        ax.set_xscale("log")
        if self.n_classes:
            uniform = [1 / self.n_classes] * 2
            draw_guide(ax, self.scales[[0, -1]], uniform, f"Uniform over {self.n_classes} classes")
        sizes = np.abs(median[median != 0])
        if self.quantity == "confidence":
            ax.set_ylim(0, 1.03)
            as_percent(ax.yaxis)
        elif len(sizes) and sizes.max() > 30 * sizes.min():
            if low.min() > 0:
                ax.set_yscale("log")
            else:
                ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(sizes.min())))
        ax.autoscale_view()  # The margins were those of the linear scale.
        finish(ax, "Times farther out than the original rows", _QUANTITIES[self.quantity])
        return self


def _check_scales(scales: Any) -> np.ndarray:
    scales = vector(scales, "scales")
    if scales.min() <= 0:
        raise ValueError("scales must be positive, as their axis is logarithmic.")
    return scales


def _check_origin(origin: Any, start: np.ndarray) -> np.ndarray:
    known = np.isfinite(start)
    if origin is None:
        origin = start.mean(axis=0, where=known)
        # Rounding can shift a constant column's mean, and the scales would magnify the error.
        lowest = start.min(axis=0, where=known, initial=np.inf)
        origin = np.where(((start == lowest) | ~known).all(axis=0), lowest, origin)
    origin = as_floats(origin, "origin").ravel()
    if len(origin) not in (1, start.shape[1]):
        raise ValueError(f"origin has {len(origin)} values, but {start.shape[1]} columns move.")
    if ((start == origin) | ~known).all():
        raise ValueError(
            "The rows of X lie on the origin, so they have no direction. Pass several different "
            "rows, or an origin such as the mean of the training rows."
        )
    return origin


def _natural_quantity(estimator: Any) -> str:
    if gives_probabilities(estimator):
        return "confidence"
    regressor = hasattr(estimator, "__sklearn_tags__") and is_regressor(estimator)
    return "score" if hasattr(estimator, "score_samples") and not regressor else "std"


def _measure(estimator: Any, X: Any, quantity: str, target: Any) -> tuple[np.ndarray, int | None]:
    """Return the quantity for each row and, for confidence, the number of classes."""
    if quantity == "score":
        return row_scores(estimator, X, "RayDisplay"), None
    if quantity == "std":
        _, std = mean_and_std(estimator, X, "RayDisplay with quantity='std' needs ")
        return one_target(target, std=std)[0], None
    if not gives_probabilities(estimator):
        name = type(estimator).__name__
        raise TypeError(f"quantity='confidence' needs a classifier's predict_proba; got {name}.")
    proba = probabilities(estimator, X)
    return proba.max(axis=1), proba.shape[1]
