"""The error that rows share, as the held-out errors show it.

A posterior is tuned for single rows, which says little of how their errors add up. So the held-out
errors are regressed on a few features of the rows. What that regression finds, and what it cannot
rule out, is the error that similar rows share.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sklaplace._likelihoods.correlation import copula_correlation, matrix_root, pearson_correlation
from sklaplace._network.row_features import RowFeatures
from sklaplace._saving.tags import saved

#: The coefficients' prior precision. It is weak: only the rows can show that an error is small.
_PRIOR = 0.1
#: Latent variance beyond this quantile of the held-out rows' is doubt that they have not tested.
_TESTED = 0.99


class Errors(NamedTuple):
    """Held-out rows, as the regression sees them.

    Attributes
    ----------
    scores, information
        ``(n, k)``: the log-likelihood's slope and curvature in the shared error. For a regressor
        they are the standardised error and 1; for a class, y − p and p(1 − p).
    doubt
        ``(n, k)``: the latent variances.
    units
        Each row's group or test set, numbered from zero, if rows depend on each other.
    outcomes
        A regressor's ``(n, k)`` targets, and their predicted means.
    """

    scores: np.ndarray
    information: np.ndarray
    doubt: np.ndarray
    weights: np.ndarray
    units: np.ndarray | None
    outcomes: tuple[np.ndarray, np.ndarray] | None = None


@saved("shared_error.units")
@dataclass(frozen=True)
class UnitEffect:
    """The error that all the rows of one new group, or one new test set, have in common.

    Attributes
    ----------
    covariance
        ``(k, k)``: that of two such rows' standardised errors. For classes, just its diagonal.
    count
        How many units it was measured on.
    largest_group
        The most rows that a group had in training, or ``None`` if the units are not groups.
    """

    covariance: np.ndarray
    count: int
    largest_group: int | None

    @classmethod
    def of(cls, errors: Errors, largest_group: int | None, *, classes: bool) -> "UnitEffect":
        """Average the products of errors over all pairs of rows within a unit."""
        assert errors.units is not None
        adder, weights = summing_matrix(errors.units), errors.weights[:, None]
        scores, sizes = weights * errors.scores, weights * np.sqrt(errors.information)
        sums, count = adder @ scores, adder.shape[0]
        pairs = ((adder @ sizes) ** 2).sum(0) - (sizes**2).sum(0)
        pairs = np.where(pairs > 1e-9 * (sizes**2).sum(0), pairs, np.inf)
        if classes:
            products = (sums**2).sum(0) - (scores**2).sum(0)
            return cls((products / pairs).clip(0, 1), count, largest_group)
        root = matrix_root((sums.T @ sums - scores.T @ scores) / pairs)
        root /= np.linalg.norm(root, axis=1, keepdims=True).clip(1)
        return cls(root @ root.T, count, largest_group)

    def root(self, outputs: np.ndarray) -> np.ndarray:
        """Return a root of the covariance of some targets, or of one class."""
        if self.covariance.ndim == 1:
            return np.sqrt(self.covariance[outputs, None])
        return matrix_root(self.covariance[np.ix_(outputs, outputs)])

    @property
    def correlations(self) -> np.ndarray:
        """Each output's correlation between two rows of a unit."""
        return self.covariance if self.covariance.ndim == 1 else self.covariance.diagonal()


@saved("shared_error")
@dataclass(frozen=True)
class SharedError:
    """A Bayesian linear regression of each output's held-out errors on the rows' ``features``.

    The error is measured in a regressor's predictive deviations, or in a class's log-odds.

    Attributes
    ----------
    slopes, roots
        The coefficients' ``(k, d)`` means, and ``(k, d, d)`` roots of their covariances. A
        regressor's targets have one root between them.
    misfit
        The coefficients' mean square, over what noise alone would give them.
    tested
        For each output, the latent variance up to which the held-out rows speak for a row.
    n_held_out, n_trained
        The weight of the held-out rows and of the training rows, or the numbers of their units.
    apart
        Whether the held-out rows are others than the training rows, and not a sample of those.
    correlation, rank_correlation
        Those of a row's errors in a regressor's targets: Pearson's, and a Gaussian copula's.
    """

    features: RowFeatures
    slopes: np.ndarray
    roots: np.ndarray
    misfit: float
    tested: np.ndarray
    n_held_out: float
    n_trained: float
    apart: bool
    effect: UnitEffect | None
    correlation: np.ndarray | None
    rank_correlation: np.ndarray | None

    @classmethod
    def of(
        cls,
        features: RowFeatures,
        design: np.ndarray,
        errors: Errors,
        effect: UnitEffect | None,
        n_trained: float,
        *,
        apart: bool,
        classes: bool,
    ) -> "SharedError":
        """Fit the regression to the ``errors`` of rows whose features are ``design``."""
        scores, weights, k = errors.scores, errors.weights, errors.scores.shape[1]
        within = np.zeros(k) if effect is None else effect.correlations
        outputs = np.arange(k)[:, None] if classes else [np.arange(k)]
        fits = [_regress(design, errors, own, float(within[own].mean())) for own in outputs]
        slopes, roots, misfits = zip(*fits, strict=True)
        correlations: list = [None, None]
        if errors.outcomes:
            correlations[0] = pearson_correlation(scores, weights)
            correlations[1] = copula_correlation(scores, *errors.outcomes, weights)
        return cls(
            features,
            np.vstack(slopes),
            np.array(roots),
            float(np.mean(misfits)),
            np.quantile(errors.doubt, _TESTED, axis=0, weights=weights, method="inverted_cdf"),
            float(weights.sum()) if effect is None else effect.count,
            n_trained,
            apart,
            effect,
            *correlations,
        )

    def root(self, output: int) -> np.ndarray:
        """Return the root of one output's coefficients' covariance."""
        return self.roots[output if len(self.roots) > 1 else 0]

    def mean_square(self, found: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Return that of an error which the regression has ``found``, with this ``variance``.

        If every training row was held out in turn, it is ``found² + variance``. Otherwise part of
        both is only the ``chance`` of which rows were held out. That part counts only as far as the
        errors show more than chance, over all the features or in ``found`` itself.
        """
        seen = self.n_held_out / self.n_trained
        chance = 1.0 if self.apart else max(1 - seen, 0)
        level = max(seen, chance * (self.misfit - chance))
        return level * variance + (found**2 - 2 * chance * max(seen, 1) * variance).clip(0)

    def of_rows(self, features: np.ndarray) -> np.ndarray:
        """Return ``mean_square`` for each row and output, ``(n, k)``."""
        variances = np.column_stack([((features @ root) ** 2).sum(1) for root in self.roots])
        return self.mean_square(features @ self.slopes.T, variances)


def _regress(
    design: np.ndarray, errors: Errors, outputs: np.ndarray, within: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the slopes, the root and the misfit, for outputs with the same information.

    The rows of a unit correlate by ``within``. Generalised least squares allows for that by taking
    a part of the unit's mean from each row.
    """
    root_weights = np.sqrt(errors.weights)[:, None]
    size = np.sqrt(errors.information[:, outputs[:1]]).clip(1e-6)
    table = root_weights * np.hstack([size * design, errors.scores[:, outputs] / size])
    if errors.units is not None and (within := min(within, 0.99)):
        totals = np.bincount(errors.units, errors.weights)[:, None]
        part = 1 - np.sqrt((1 - within) / (1 - within + within * totals))
        means = summing_matrix(errors.units) @ (root_weights * table) / totals
        table = (table - root_weights * (part * means)[errors.units]) / np.sqrt(1 - within)
    inputs, targets = np.split(table, [design.shape[1]], axis=1)
    values, axes = np.linalg.eigh(inputs.T @ inputs)
    precisions = values.clip(0) + _PRIOR
    root = axes / np.sqrt(precisions)
    whitened = root.T @ (inputs.T @ targets)
    by_chance = max((1 - _PRIOR / precisions).sum(), 1)
    return (root @ whitened).T, root, float((whitened**2).sum(0).mean() / by_chance)


def summing_matrix(codes: np.ndarray) -> sparse.csr_array:
    """Return the matrix that adds up the rows of each code, which are numbered from zero."""
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
