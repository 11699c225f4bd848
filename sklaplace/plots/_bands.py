"""A regressor's mean and intervals along one column."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sklaplace._checks import check_fraction, is_integer
from sklaplace._data.frames import Table
from sklaplace._predictions import Forecast, forecast, mean_and_std
from sklaplace._unwrap import unwrap
from sklaplace.metrics import gaussian_interval
from sklaplace.metrics._validation import vector
from sklaplace.plots._canvas import INK, draw_band, draw_line, finish, has_label, one_panel
from sklaplace.plots._inputs import name_of, one_target


@dataclass(kw_only=True, eq=False, repr=False)
class BandDisplay:
    """A regressor's mean along one column, inside the interval where it expects new targets.

    A darker band, for a model with ``predict_latent``, leaves out the noise. Make one with
    :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    grid, mean : ndarray of shape (n_points,)
        The column's values, ascending, and the predictions there.
    interval : ndarray of shape (n_points, 2)
        The central interval of the target.
    coverage : float
        The probability inside the intervals.
    latent_interval : ndarray of shape (n_points, 2), default=None
        The Gaussian interval of the noise-free target, cut off at the target's bounds.
    data_x, data_y : ndarray of shape (n_rows,), default=None
        Observed rows: points, or without ``data_y``, ticks along the bottom.
    xlabel, ylabel : str, default="x" and "Target"
        The axes' labels.
    name : str, default=None
        The model's name in the legend.

    Attributes
    ----------
    ax_, figure_, line_
        The axes, their figure, and the mean's line.

    Examples
    --------
    >>> BandDisplay.from_predictions([0, 1], [5, 6], [1, 2], coverage=0.95).interval.round(2)
    array([[3.04, 6.96],
           [2.08, 9.92]])
    """

    grid: np.ndarray
    mean: np.ndarray
    interval: np.ndarray
    coverage: float
    latent_interval: np.ndarray | None = None
    data_x: np.ndarray | None = None
    data_y: np.ndarray | None = None
    xlabel: str = "x"
    ylabel: str = "Target"
    name: str | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        column: Any = None,
        grid: Any = None,
        row: int | None = None,
        coverage: float = 0.9,
        target: int | None = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Vary one column, and draw what a fitted regressor predicts.

        Parameters
        ----------
        estimator : regressor, pipeline or fitted search
            Anything with ``predict_distribution``, or whose ``predict`` takes ``return_std``.
        X : array-like or data frame
            Raw rows, usually those it was trained on.
        y : array-like, default=None
            Their targets, drawn as points if ``X`` has one column. With more, the band is not about
            those rows, so ticks show only where the column has values.
        column : name or position, default=None
            The numeric column to vary, if ``X`` has several columns.
        grid : array-like, default=None
            Its values. By default, 200 over its range and a quarter more on each side.
        row : int, default=None
            The position of the row that gives the other columns their values. By default, the one
            nearest to the numeric columns' medians.
        coverage, target, name, ax, **style
            As for :meth:`from_predictions`. The name is the estimator's by default.
        """
        table = Table.flattened(X)
        position, observed = _column(table, column)
        known = np.isfinite(observed)
        grid = _around(observed[known]) if grid is None else vector(grid, "grid")
        row = _central_row(table, position) if row is None else _check_row(row, table.n_rows)
        rows = table.rewrite(np.full(len(grid), row), [position], grid[:, None])
        final, rows = unwrap(estimator, rows)
        predicted = forecast(final, rows)
        spread: Forecast | np.ndarray
        if predicted and not predicted.is_gaussian:
            mean, spread = final.predict(rows), predicted
        else:
            mean, spread = mean_and_std(final, rows, f"{cls.__name__} needs ")
        latent = final.predict_latent(rows) if hasattr(final, "predict_latent") else None
        latent_std = None if latent is None else np.sqrt(latent.variance)

        alone = table.n_columns == 1
        xlabel = str(table.name(position)) if table.labels else "x" if alone else f"x[{position}]"
        points = vector(one_target(target, y=y)[0], "y", len(known)) if y is not None else None
        return cls(
            **_bands(grid, mean, spread, latent_std, coverage, target),
            data_x=observed[known],
            data_y=points[known] if alone and points is not None else None,
            xlabel=xlabel if alone else f"{xlabel} (other columns as in row {row})",
            ylabel=str(getattr(y, "name", None) or "Target"),
            name=name_of(final, name),
        ).plot(ax, **style)

    @classmethod
    def from_predictions(
        cls,
        grid: Any,
        y_mean: Any,
        y_std: Any,
        *,
        latent_std: Any = None,
        coverage: float = 0.9,
        target: int | None = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw given means and standard deviations.

        Parameters
        ----------
        grid : array-like of shape (n,)
            Where they were predicted, in any order.
        y_mean, y_std, coverage
            As for :func:`~sklaplace.metrics.gaussian_interval`.
        latent_std : array-like of the same shape, default=None
            The standard deviations without the noise.
        target : int, default=None
            The position of the target to show, if there are several.
        name, ax, **style
            As for the class and :meth:`plot`.
        """
        bands = _bands(grid, y_mean, y_std, latent_std, coverage, target)
        return cls(**bands, name=name).plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display on ``ax``, or on a new figure. ``style`` goes to the mean's line."""
        self.ax_ = ax = one_panel(ax)
        self.figure_ = ax.figure
        self.line_ = draw_line(ax, self.grid, self.mean, self.name or "Mean", style)
        label = f"{100 * self.coverage:.4g}% interval"
        low, high = self.interval.T
        draw_band(self.line_, low, high, label)
        if self.latent_interval is not None:
            low, high = self.latent_interval.T
            draw_band(self.line_, low, high, f"{label}, without noise", layers=2)
        self._draw_data(ax)
        finish(ax, self.xlabel, self.ylabel)
        return self

    def _draw_data(self, ax: Any) -> None:
        if self.data_x is None:
            return
        look = {"color": INK, "label": None if has_label(ax, "Data") else "Data", "zorder": 1.5}
        if self.data_y is not None:
            ax.scatter(self.data_x, self.data_y, s=7, linewidths=0, **look)
        else:
            ticks, place = np.unique(self.data_x), ax.get_xaxis_transform()
            ax.plot(ticks, np.full(len(ticks), 0.02), "|", alpha=0.4, transform=place, **look)


def _bands(
    grid: Any, y_mean: Any, spread: Any, latent_std: Any, coverage: float, target: int | None
) -> dict[str, Any]:
    """Return the display's numbers, in the order of the grid.

    ``spread`` is a ``Forecast``, or the standard deviations of Gaussians.
    """
    if isinstance(spread, Forecast):
        tail = (1 - check_fraction("coverage", coverage)) / 2
        (mean,) = one_target(target, y_mean=y_mean)
        quantiles = spread.quantiles([0, tail, 1 - tail, 1])[:, target or 0]
        interval, least, most = quantiles[:, 1:3], quantiles[:, :1], quantiles[:, 3:]
    else:
        mean, std = one_target(target, y_mean=y_mean, y_std=spread)
        interval = gaussian_interval(mean, std, coverage=coverage)
        least, most = np.array(-np.inf), np.array(np.inf)
    grid = vector(grid, "grid", len(mean))
    order, inner = np.argsort(grid), None
    if latent_std is not None:
        _, latent_std = one_target(target, y_mean=y_mean, latent_std=latent_std)
        inner = np.clip(gaussian_interval(mean, latent_std, coverage=coverage), least, most)[order]
    return {
        "grid": grid[order],
        "mean": mean[order],
        "interval": interval[order],
        "latent_interval": inner,
        "coverage": coverage,
    }


def _column(table: Table, column: Any) -> tuple[int, np.ndarray]:
    if column is None and table.n_columns > 1:
        raise ValueError(f"X has {table.n_columns} columns. Name the one to vary with column=.")
    positions, values = table.numbers(None if column is None else [column])
    if len(positions) > 1:
        raise ValueError(f"X has several columns named {column!r}. Pass a position.")
    return positions[0], values[:, 0]


def _around(values: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    if low == high:
        raise ValueError("The column has one value in X, so it has no range to show. Pass grid.")
    return np.linspace(low - (high - low) / 4, high + (high - low) / 4, 200)


def _check_row(row: Any, n_rows: int) -> int:
    if not (is_integer(row) and 0 <= row < n_rows):
        raise ValueError(f"row must be a position in X, from 0 to {n_rows - 1}; got {row!r}.")
    return int(row)


def _central_row(table: Table, varied: int) -> int:
    """Return the row nearest to the other numeric columns' medians; NaN counts as far."""
    positions, values = table.numbers(None)
    values = np.where(np.isfinite(values), values, np.nan)
    gaps = np.abs(values - np.nanmedian(values, axis=0))
    spread = np.nanmean(gaps, axis=0)
    distances = np.nan_to_num(gaps / np.where(spread > 0, spread, 1), nan=10)
    return int(distances[:, np.not_equal(positions, varied)].sum(axis=1).argmin())
