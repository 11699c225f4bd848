"""A search's scores over two of its parameters."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from sklaplace._unwrap import is_search, walk
from sklaplace.plots._canvas import COLORS, one_panel

_MOST_ANNOTATED = 10
_MOST_LETTERS = 24


@dataclass(kw_only=True, eq=False, repr=False)
class SearchDisplay:
    """A heat map of a search's mean test score over two parameters, with the best cell outlined.

    Where more parameters vary, a cell holds the best score over the others. A halving search shows
    its first round, the only one that every candidate ran. Scattered numbers, as from a random
    search, are drawn as points. Make one with :meth:`from_estimator` or :meth:`from_predictions`.

    Parameters
    ----------
    scores : ndarray of shape (len(y_values), len(x_values))
        Higher is better. NaN marks a pair that failed or was not tried.
    x_values, y_values : list
        The parameters' values: numbers ascending, then any others.
    xlabel, ylabel, score_label : str
        The labels of the axes and of the colour bar.

    Attributes
    ----------
    ax_, figure_, colorbar_
        The axes, their figure, and the colour bar.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import ElasticNet
    >>> from sklearn.model_selection import GridSearchCV
    >>> search = GridSearchCV(ElasticNet(), {"alpha": [0.01, 0.1, 1], "l1_ratio": [0.5, 1]})
    >>> SearchDisplay.from_estimator(search.fit(*load_diabetes(return_X_y=True))).scores.round(1)
    array([[ 0.4,  0.1, -0. ],
           [ 0.5,  0.5,  0.3]])
    """

    scores: np.ndarray
    x_values: list[Any]
    y_values: list[Any]
    xlabel: str
    ylabel: str
    score_label: str

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        *,
        params: Any = None,
        score: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw the results of a fitted search.

        Parameters
        ----------
        estimator : fitted search
            Anything with ``cv_results_``, which may be frozen or end a pipeline.
        params, score, ax, **style
            As for :meth:`from_predictions`. The score is by default the one named by ``refit``.
        """
        inside = [part for _, part in walk(estimator)]
        estimator = next((part for part in inside if is_search(part)), inside[-1])
        if not hasattr(estimator, "cv_results_"):
            raise ValueError(
                f"{cls.__name__} needs a fitted search, such as GridSearchCV, but this "
                f"{type(estimator).__name__} has no cv_results_."
            )
        results, refit = estimator.cv_results_, getattr(estimator, "refit", None)
        if score is None and f"mean_test_{refit}" in results:
            score = refit
        return cls.from_predictions(results, params=params, score=score, ax=ax, **style)

    @classmethod
    def from_predictions(
        cls,
        cv_results: Any,
        *,
        params: Any = None,
        score: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Draw given results.

        Parameters
        ----------
        cv_results : dict or pandas data frame
            A search's ``cv_results_``: ``"params"``, and ``"mean_test_<score>"``.
        params : pair of str, default=None
            The parameters along x and y. By default, the two that vary.
        score : str, default=None
            The scorer's name, if the search had several.
        ax, **style
            As for :meth:`plot`.
        """
        score = _choose_score(cv_results, score)
        candidates = list(cv_results["params"])
        means = np.asarray(cv_results[f"mean_test_{score}"], dtype=float)
        label = f"Mean test {score}"
        if "iter" in cv_results:
            first = np.flatnonzero(np.asarray(cv_results["iter"]) == 0)
            candidates, means = [candidates[i] for i in first], means[first]
            label += ", first round"
        x, y = _choose_params(candidates, params)
        (x_values, columns), (y_values, rows) = _levels(candidates, x), _levels(candidates, y)
        scores = np.full((len(y_values), len(x_values)), np.nan)
        np.fmax.at(scores, (rows, columns), means)
        if not np.isfinite(scores).any():
            raise ValueError(f"No candidate has a finite mean_test_{score}.")
        if len(set(zip(rows, columns, strict=True))) < len(candidates):
            label += ",\nbest over the other parameters"
        short = [name.rpartition("__")[2] for name in (x, y)]
        xlabel, ylabel = (x, y) if short[0] == short[1] else short
        return cls(
            scores=scores,
            x_values=x_values,
            y_values=y_values,
            xlabel=xlabel,
            ylabel=ylabel,
            score_label=label,
        ).plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the display on ``ax``, or on a new figure. ``style``: ``cmap``, ``vmin`` and so on.

        The colours stop short of scores that are far worse than the rest, which would flatten them.
        """
        self.ax_ = ax = one_panel(ax)
        self.figure_ = ax.figure
        finite = self.scores[np.isfinite(self.scores)]
        lower, upper = np.quantile(finite, [0.25, 0.75])
        floor = finite[finite >= lower - 3 * (upper - lower)].min() if lower < upper else None
        style = {"cmap": "viridis", **({} if "norm" in style else {"vmin": floor}), **style}
        best = np.unravel_index(np.nanargmax(self.scores), self.scores.shape)
        numeric = all(map(_is_number, self.x_values + self.y_values))
        scattered = numeric and len(finite) < self.scores.size / 3
        colored = (self._draw_points if scattered else self._draw_cells)(ax, best, style)
        extend = "min" if finite.min() < colored.norm.vmin else "neither"
        self.colorbar_ = ax.figure.colorbar(colored, ax=ax, label=self.score_label, extend=extend)
        ax.set(xlabel=self.xlabel, ylabel=self.ylabel)
        ax.set_title("The best is outlined", loc="right", size="small", style="italic")
        return self

    def _draw_cells(self, ax: Any, best: Any, style: dict[str, Any]) -> Any:
        from matplotlib.patches import Rectangle

        image = ax.imshow(self.scores, origin="lower", aspect="auto", **style)
        for axis, values in ((ax.xaxis, self.x_values), (ax.yaxis, self.y_values)):
            axis.set_ticks(range(len(values)), _ticks(values))
        if max(map(len, _ticks(self.x_values))) * len(self.x_values) > 40:
            for label in ax.get_xticklabels():
                label.set(rotation=35, ha="right", rotation_mode="anchor")
        if max(self.scores.shape) <= _MOST_ANNOTATED:
            self._annotate(ax, image)
        corner = (best[1] - 0.5, best[0] - 0.5)
        ax.add_patch(
            Rectangle(corner, 1, 1, fill=False, ec=COLORS[1], lw=3, clip_on=False, zorder=3)
        )
        return image

    def _annotate(self, ax: Any, image: Any) -> None:
        """Write the scores, to as many decimals as tell the better half apart."""
        finite = self.scores[np.isfinite(self.scores)]
        spread = finite.max() - np.median(finite)
        decimals = int(np.clip(1 - np.floor(np.log10(spread)), 0, 4)) if spread > 0 else 3
        size = "small" if len(self.x_values) <= 6 else "xx-small"
        for (row, column), value in np.ndenumerate(self.scores):
            fixed = f"{value:.{decimals}f}"
            text = "none" if np.isnan(value) else fixed if len(fixed) <= 7 else f"{value:.3g}"
            dark = np.isfinite(value) and np.dot(image.to_rgba(value)[:3], [0.3, 0.6, 0.1]) < 0.5
            look = {"color": "white" if dark else "black", "size": size}
            ax.text(column, row, text.replace("-", "−"), ha="center", va="center", **look)

    def _draw_points(self, ax: Any, best: Any, style: dict[str, Any]) -> Any:
        x, y = np.array(self.x_values, dtype=float), np.array(self.y_values, dtype=float)
        rows, columns = np.nonzero(np.isfinite(self.scores))
        style = {"s": 70, "edgecolors": "0.3", "linewidths": 0.5, **style}
        points = ax.scatter(x[columns], y[rows], c=self.scores[rows, columns], **style)
        ax.scatter(x[best[1]], y[best[0]], s=220, facecolors="none", edgecolors=COLORS[1], lw=2)
        for set_scale, values in ((ax.set_xscale, x), (ax.set_yscale, y)):
            if values[0] > 0 and values[-1] > 50 * values[0] and np.median(values) < values[-1] / 5:
                set_scale("log")
        return points


def _choose_score(cv_results: Any, score: str | None) -> str:
    keys = [str(key) for key in cv_results] if hasattr(cv_results, "keys") else []
    names = [key.removeprefix("mean_test_") for key in keys if key.startswith("mean_test_")]
    if not names or "params" not in keys:
        raise ValueError("cv_results must be a search's cv_results_, or a pandas frame of it.")
    if score is None and len(names) == 1:
        return names[0]
    if score is None or score not in names:
        raise ValueError(f"score must be one of {names}; got {score!r}.")
    return score


def _choose_params(candidates: list[dict[str, Any]], params: Any) -> list[str]:
    names = list(dict.fromkeys(name for candidate in candidates for name in candidate))
    if params is None:
        varied = [name for name in names if len(_levels(candidates, name)[0]) > 1]
        if 2 not in (len(varied), len(names)):
            raise ValueError(
                f"A heat map shows two parameters, and this search varies {varied}. Name two of "
                "its parameters with params=(x, y)."
            )
        return varied if len(varied) == 2 else names
    pair = isinstance(params, list | tuple) and len(params) == 2 and params[0] != params[1]
    if not pair or any(name not in names for name in params):
        raise ValueError(f"params must be two of {names}; got {params!r}.")
    return list(params)


def _levels(candidates: list[dict[str, Any]], name: str) -> tuple[list[Any], list[int]]:
    """Return a parameter's distinct values, and each candidate's position among them."""
    values = [candidate.get(name, "(not set)") for candidate in candidates]
    keys = [float(value) if _is_number(value) else repr(value) for value in values]
    distinct = dict(zip(keys, values, strict=True))
    order = sorted(distinct, key=lambda key: (0, key) if isinstance(key, float) else (1, 0))
    place = {key: position for position, key in enumerate(order)}
    return [distinct[key] for key in order], [place[key] for key in keys]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not np.isnan(float(value))


def _ticks(values: list[Any]) -> list[str]:
    """Label the values, with as few digits as keep the numbers apart."""
    for digits in (3, 6, 17):
        labels = [_tick(value, digits) for value in values]
        numbers = [label for label, value in zip(labels, values, strict=True) if _is_number(value)]
        if len(set(numbers)) == len(numbers):
            break
    return labels


def _tick(value: Any, digits: int) -> str:
    if _is_number(value):
        whole = float(value).is_integer() and abs(value) < 1e6
        return f"{value:.0f}" if whole else f"{value:.{digits}g}"
    text = getattr(value, "__name__", str(value))
    return text if len(text) <= _MOST_LETTERS else f"{text[:11]}…{text[-12:]}"
