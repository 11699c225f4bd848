"""Predict each cell of a row from its other cells, by a sparse additive regression."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sklaplace._saving.tags import saved

#: The quantiles at which one column's effect on another may bend.
_KNOTS = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
#: These bound the work: the terms that are on offer, those that one regression takes, and the rows
#: on which it chooses them.
_MOST_OFFERED, _MOST_TAKEN, _MOST_CHOOSING = 2048, 32, 2000
_ROWS_PER_TERM = 5
_RIDGE = 1e-6


@saved("novelty.terms")
@dataclass(frozen=True)
class Terms:
    """Functions of one coordinate x each: |x − knot|, or x itself where the knot is NaN."""

    coordinates: np.ndarray
    knots: np.ndarray
    means: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, coordinates: np.ndarray) -> "Terms":
        """Take the coordinates themselves and then, while there is room, their bends."""
        values = rows[:, coordinates]
        knots = np.quantile(values, _KNOTS, axis=0, method="lower")
        distinct = np.diff(knots, axis=0, prepend=values.min(0, keepdims=True)) > 0
        level, at = np.nonzero(distinct & (knots < values.max(0)))
        knots = np.r_[np.full(len(coordinates), np.nan), knots[level, at]][:_MOST_OFFERED]
        terms = cls(np.r_[coordinates, coordinates[at]][: len(knots)], knots, np.zeros(len(knots)))
        return replace(terms, means=terms(rows, np.zeros(rows.shape, bool)).mean(0))

    def __call__(self, rows: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        """Return a column for each term: centred, and zero where its coordinate is ``unknown``."""
        values, bent = rows[:, self.coordinates], ~np.isnan(self.knots)
        values[:, bent] = np.abs(values[:, bent] - self.knots[bent])
        values -= self.means
        values[unknown[:, self.coordinates]] = 0
        return values


@saved("novelty.cells")
@dataclass(frozen=True)
class Cells:
    """Regressions of the coordinates ``targets``, each on a few terms of the other columns.

    Attributes
    ----------
    slopes, places
        The coefficients, and the positions of each one's term and target.
    variances, term_variances
        Those of the targets' errors, and of the terms.
    """

    terms: Terms
    targets: np.ndarray
    intercepts: np.ndarray
    slopes: np.ndarray
    places: np.ndarray
    variances: np.ndarray
    term_variances: np.ndarray

    @cached_property
    def _matrix(self) -> sparse.csc_array:
        shape = len(self.term_variances), len(self.targets)
        return sparse.csc_array((self.slopes, tuple(self.places)), shape)

    def __call__(self, rows: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        """Return each target's error in deviations, or zero where it is ``unknown``.

        An unknown term adds its own variance, times its squared slope, to the error's.
        """
        errors = rows[:, self.targets] - self.intercepts - self.terms(rows, unknown) @ self._matrix
        variances = self.variances
        if (lacking := unknown[:, self.terms.coordinates]).any():
            variances = variances + (lacking * self.term_variances) @ self._matrix.power(2)
        return np.where(unknown[:, self.targets], 0, errors / np.sqrt(variances))


def fit_cells(
    rows: np.ndarray,
    unknown: np.ndarray,
    common: np.ndarray,
    columns: np.ndarray,
    graded: np.ndarray,
) -> tuple[Cells, np.ndarray]:
    """Return the regressions that explain anything, and the rows' leave-one-out errors.

    The rows are in random order. A ``common`` one has copies, so it is never left out. ``columns``
    has each coordinate's original column, or −1 to pass it over. Coordinates that are not
    ``graded`` are indicators, and those of one column share a deviation.
    """
    coordinates = np.flatnonzero(columns >= 0)[:_MOST_OFFERED]
    terms = Terms.of(rows[:_MOST_CHOOSING], coordinates)
    design = np.asfortranarray(terms(rows, unknown))
    gram = design[:_MOST_CHOOSING].T @ design[:_MOST_CHOOSING]
    sources, known = columns[terms.coordinates], np.asfortranarray(~unknown[:, terms.coordinates])
    fits, variances = [], np.empty(len(coordinates))
    for i, coordinate in enumerate(coordinates):  # Term i is the coordinate itself.
        floor = _one_rows_worth(design[:, i])
        chosen = _forward_selection(gram, i, sources != sources[i], len(rows), floor)
        fits.append(_regression(design, known, chosen, rows[:, coordinate], known[:, i], common))
        variances[i] = np.mean(fits[i].errors ** 2) + floor
    indicators = ~graded[coordinates]
    owners = columns[coordinates[indicators]]
    variances[indicators] = np.bincount(owners, variances[indicators])[owners]

    kept = np.flatnonzero([len(fit.chosen) for fit in fits])
    fits = [fits[i] for i in kept]
    pairs = [(term, i) for i, fit in enumerate(fits) for term in fit.chosen]
    places = np.array(pairs, dtype=int).reshape(-1, 2).T
    used, places[0] = np.unique(places[0], return_inverse=True)
    cells = Cells(
        Terms(terms.coordinates[used], terms.knots[used], terms.means[used]),
        coordinates[kept],
        np.array([fit.coefficients[0] for fit in fits]),
        np.array([slope for fit in fits for slope in fit.coefficients[1:]]),
        places,
        variances[kept],
        design.var(0)[used],
    )
    errors = cells(rows, unknown)
    for i, fit in enumerate(fits):
        errors[fit.complete, i] = fit.errors / np.sqrt(cells.variances[i])
    return cells, errors


def _one_rows_worth(centered: np.ndarray) -> float:
    """Return what it would add to the errors' variance if one more row broke the relation.

    That row's error is as large as the values that make up the column's variance. So two rare
    flags that happen to agree on a few rows are not taken for a law.
    """
    squares = centered**2
    return float(squares @ squares / (squares.sum() * len(squares)))


def _forward_selection(
    gram: np.ndarray, target: int, allowed: np.ndarray, n_rows: int, floor: float
) -> list[int]:
    """Add the term that explains most of the target term, while the extended BIC improves.

    ``floor`` is added to the variance of the errors.
    """
    n_rows = min(n_rows, _MOST_CHOOSING)
    least_share = -np.expm1(-np.log(n_rows * len(gram) ** 2) / n_rows)
    # What the chosen terms leave of each term's sum of squares, and of its product with the target.
    squares, products = gram.diagonal().copy(), gram[target].copy()
    factors, chosen = np.zeros((_MOST_TAKEN, len(gram))), []
    for step in range(_MOST_TAKEN):
        useful = allowed & (squares > _RIDGE * gram.diagonal())
        gains = np.divide(products**2, squares, out=np.zeros(len(gram)), where=useful)
        best = int(gains.argmax())
        if gains[best] <= least_share * (squares[target] + n_rows * floor):
            break
        factors[step] = (gram[best] - factors[:step, best] @ factors[:step]) / squares[best] ** 0.5
        products -= factors[step] * factors[step, target]
        squares -= factors[step] ** 2
        chosen.append(best)
    return chosen


class _Fit(NamedTuple):
    """The terms, the intercept and slopes, a mask of the rows fitted, and their errors."""

    chosen: list[int]
    coefficients: np.ndarray
    complete: np.ndarray
    errors: np.ndarray


def _regression(
    design: np.ndarray,
    known: np.ndarray,
    chosen: list[int],
    y: np.ndarray,
    complete: np.ndarray,
    common: np.ndarray,
) -> _Fit:
    """Fit least squares to the rows without gaps, on as many chosen terms as leave enough rows."""
    taken: list[int] = []
    for term in chosen:
        if (remaining := complete & known[:, term]).sum() < _ROWS_PER_TERM * (len(taken) + 1):
            break
        taken, complete = [*taken, term], remaining
    x, y = np.c_[np.ones(len(y)), design[:, taken]][complete], y[complete]
    solver = x @ np.linalg.inv(x.T @ x + _RIDGE * np.eye(x.shape[1]))
    coefficients, leverages = y @ solver, (solver * x).sum(1) * ~common[complete]
    return _Fit(taken, coefficients, complete, (y - x @ coefficients) / (1 - leverages).clip(1e-12))
