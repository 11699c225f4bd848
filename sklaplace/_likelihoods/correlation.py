"""How the errors in a row's targets go together."""

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import ndtri
from scipy.stats import norm, rankdata

#: A target is tied if one value has this share of the weight.
_TIED = 0.1
#: The terms of Mehler's series, and the copulas' correlations at which it is summed.
_N_TERMS, _GRID = 100, np.linspace(-1, 1, 401)
#: How far a copula's correlation may be from Pearson's, a priori, if all the weight were tied.
_PRIOR_DEVIATION = 0.5


def pearson_correlation(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the columns' correlation about zero. A column of zeros correlates with no other."""
    return _unit_diagonal(values.T * weights @ values)


def copula_correlation(
    errors: np.ndarray, y: np.ndarray, means: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return that of the Gaussian copula which joins ``(n, k)`` targets.

    It is that of the standardised errors' normal scores. But where a target takes one value again
    and again, as rare claims take zero, the errors are ranked by the rows' means, which even
    independent targets share. Such a target is cut in two. Each of its pairs gets the copula under
    which the rows' sides correlate as they do, with a prior about the errors' own correlation.
    """
    scores = ndtri(rankdata(errors, axis=0) / (len(errors) + 1))
    shares, above = map(np.array, zip(*(_cut(own, weights) for own in y.T), strict=True))
    tied = np.flatnonzero(shares > max(_TIED, weights.max() / weights.sum() + 1e-9))
    if y.shape[1] == 1 or not len(tied):
        return pearson_correlation(scores, weights)
    chances = np.column_stack([_chances(above[j], means[:, j], weights) for j in tied])
    scores[:, tied] = above[tied].T - chances
    result, expected = (pearson_correlation(it, weights) for it in (scores, errors))
    powers = _GRID ** np.arange(_N_TERMS + 1)[:, None]
    for j, terms in zip(tied, _mehler_terms(chances, tied, scores, weights), strict=True):
        misfit = weights.sum() * (terms.T @ powers - result[j, :, None]) ** 2
        deviations = _PRIOR_DEVIATION * shares.clip(shares[j])[:, None]
        result[j] = _GRID[(misfit + ((_GRID - expected[j, :, None]) / deviations) ** 2).argmin(1)]
    result[:, tied] = result[tied].T
    np.fill_diagonal(result, 1)
    root = matrix_root(result)  # Pairs that are fitted one by one may contradict each other.
    return _unit_diagonal(root @ root)


def matrix_root(covariance: np.ndarray) -> np.ndarray:
    """Return the symmetric root, once any negative eigenvalues are raised to zero."""
    values, axes = np.linalg.eigh(covariance)
    return axes * np.sqrt(values.clip(0)) @ axes.T


def _cut(y: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the share of a target's commonest value, and mark the rows above its evenest cut."""
    codes = np.unique(y, return_inverse=True)[1]
    masses = np.bincount(codes, weights / weights.sum())
    return masses.max(), codes > abs(masses.cumsum() - 0.5).argmin()


def _chances(above: np.ndarray, means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's chance of being above the cut, which rises with its mean."""
    codes = np.unique(means, return_inverse=True)[1]
    totals = np.bincount(codes, weights).clip(1e-300)
    return isotonic_regression(np.bincount(codes, weights * above) / totals, weights=totals).x[
        codes
    ]


def _mehler_terms(
    chances: np.ndarray, tied: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the scores' correlations as power series in the copula's: ``(tied, terms, k)``.

    The term in ρᵐ is the product of two scores' m-th Hermite coefficients. A normal score has
    only the first.
    """
    cuts, shares = -ndtri(chances.clip(1e-12, 1 - 1e-12)), weights / weights.sum()
    sizes = np.sqrt(shares @ scores**2).clip(1e-6)[tied]
    before, now = np.zeros_like(cuts), norm.pdf(cuts) / sizes * (chances * (1 - chances) > 0)
    terms = np.zeros((len(tied), _N_TERMS + 1, scores.shape[1]))
    terms[:, 1] = (shares @ now)[:, None]
    for m in range(1, _N_TERMS + 1):
        terms[:, m, tied] = now.T * shares @ now / m
        before, now = now, (cuts * now - np.sqrt(m - 1) * before) / np.sqrt(m)
    return terms


def _unit_diagonal(products: np.ndarray) -> np.ndarray:
    sizes = np.sqrt(products.diagonal()).clip(1e-150)
    result = products / sizes / sizes[:, None]
    np.fill_diagonal(result, 1)
    return result
