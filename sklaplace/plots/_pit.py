"""The histogram of a regressor's probability integral transform."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtr
from scipy.stats import binom

from sklaplace._checks import check_count, make_rng
from sklaplace._predictions import forecast, labelled, mean_and_std
from sklaplace.metrics._validation import relative_weights
from sklaplace.plots import _canvas as canvas
from sklaplace.plots._inputs import name_of, one_target

_ROUNDING = 1e-6  # what probabilities computed in float32 may be off by


@dataclass(kw_only=True, eq=False, repr=False)
class PITDisplay:
    """Where the targets fall in their predicted distributions: flat, for a calibrated model.

    A target's probability integral transform (PIT) is P(Y ≤ y). On a value that holds mass, such
    as a bound or a count, it is drawn uniformly between P(Y < y) and P(Y ≤ y). A U means
    distributions that are too narrow, a hump too wide, and a slope a bias or the wrong skew.
    Make one with :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    pit : ndarray of shape (n,)
        Each row's transform.
    edges : ndarray of shape (n_bins + 1,)
        The edges of the bins, from 0 to 1.
    density : ndarray of shape (n_bins,)
        Each bin's share of the rows, over its width.
    band : ndarray of shape (2,)
        The range that holds a bin's density 95% of the time, if the model is calibrated. Weighted
        rows count as (Σw)² / Σw² rows.
    name : str, default=None
        The model's name in the legend.

    Attributes
    ----------
    ax_, figure_, line_
        The axes, their figure, and the histogram's outline.

    Examples
    --------
    >>> PITDisplay.from_predictions([0.1, 0.2, 0.4, 0.9], n_bins=2).density
    array([1.5, 0.5])
    """

    pit: np.ndarray
    edges: np.ndarray
    density: np.ndarray
    band: np.ndarray
    name: str | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        n_bins: int = 10,
        target: int | None = None,
        sample_weight: Any = None,
        random_state: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the histogram of a fitted regressor.

        Parameters
        ----------
        estimator : regressor, pipeline or fitted search
            Anything with ``predict_distribution``, or whose ``predict`` takes ``return_std``.
        X, y : array-like
            Rows that it was not trained on, and their targets.
        n_bins, target, sample_weight, random_state, name, ax, **style
            As for :meth:`from_predictions`. The name is the estimator's by default.
        """
        final, X, y, sample_weight = labelled(estimator, X, y, sample_weight)
        if predicted := forecast(final, X, "cdf"):
            cdf, mass = predicted.cdf_and_mass(y)
            cdf, mass = one_target(target, cdf=cdf, pmf=mass)
        else:
            mean, std = mean_and_std(final, X, f"{cls.__name__} needs ")
            mean, std, truth = one_target(target, y_mean=mean, y_std=std, y_true=y)
            # With no deviation, all the mass is at the mean.
            step = np.where(truth < mean, -np.inf, np.inf)
            cdf = ndtr(np.divide(truth - mean, std, out=step, where=std > 0))
            mass = (std == 0) & (truth == mean)
        return cls.from_predictions(
            cdf,
            pmf=mass,
            n_bins=n_bins,
            sample_weight=sample_weight,
            random_state=random_state,
            name=name_of(final, name),
            ax=ax,
            **style,
        )

    @classmethod
    def from_predictions(
        cls,
        cdf: Any,
        *,
        pmf: Any = None,
        n_bins: int = 10,
        target: int | None = None,
        sample_weight: Any = None,
        random_state: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the histogram of given probabilities.

        Parameters
        ----------
        cdf : array-like of shape (n,) or (n, k)
            P(Y ≤ y) at each true target, such as ``distribution.cdf(y)``.
        pmf : array-like of the same shape, default=None
            P(Y = y), if some values hold mass.
        n_bins : int, default=10
            The number of bins, of equal width.
        target : int, default=None
            The position of the target to show, if there are several.
        sample_weight : array-like of shape (n,), default=None
            Weights of the rows.
        random_state : int, Generator or RandomState, default=None
            Seeds the draws where ``pmf`` is positive.
        name, ax, **style
            As for the class and :meth:`plot`.
        """
        n_bins, rng = check_count("n_bins", n_bins), make_rng(random_state)
        cdf, mass = one_target(target, cdf=cdf, pmf=np.zeros(np.shape(cdf)) if pmf is None else pmf)
        _check_range(cdf, 1, "cdf must lie between 0 and 1", "Pass distribution.cdf(y), not y.")
        _check_range(mass, cdf, "pmf must lie between 0 and cdf", "Pass a mass, not a density.")
        pit = np.clip(cdf - mass * rng.random(len(cdf)), 0, 1)
        weights = relative_weights(sample_weight, len(pit))
        density, edges = np.histogram(pit, n_bins, range=(0, 1), weights=weights, density=True)
        n_rows = round(weights.sum() ** 2 / (weights**2).sum())
        band = np.array(binom.interval(0.95, n_rows, 1 / n_bins)) * n_bins / n_rows
        return cls(pit=pit, edges=edges, density=density, band=band, name=name).plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display on ``ax``, or on a new figure. ``style`` goes to the outline."""
        self.ax_ = ax = canvas.one_panel(ax)
        self.figure_ = ax.figure
        x, y = np.repeat(self.edges, 2)[1:-1], np.repeat(self.density, 2)
        self.line_ = canvas.draw_line(ax, x, y, self.name or "Targets", style)
        low, high = self.band
        canvas.draw_band(self.line_, low, high, "Sampling error, 95%")
        canvas.draw_guide(ax, [0, 1], [1, 1], "Calibrated")
        canvas.draw_note(ax, "U shape: too narrow. Hump: too wide")
        ax.set(xlim=(0, 1), ylim=(0, 1.3 * ax.dataLim.ymax))
        canvas.finish(ax, "Predicted probability of a lower target (PIT)", "Density")
        return self


def _check_range(values: np.ndarray, most: Any, rule: str, advice: str) -> None:
    bad = np.flatnonzero((values < -_ROUNDING) | (values > most + _ROUNDING))
    if len(bad):
        raise ValueError(f"{rule}, but is {values[bad[0]]:g} in row {bad[0]}. {advice}")
