"""Values of a numeric column that act as categories, such as a code, a cap or a list price."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

MOST_SPIKES = 64
#: The χ² at which a value counts. One in 600 ordinary values reaches it, and none of fewer rows.
_SIGNIFICANT = 10.0
#: In the column's deviations. A narrower spike could be missed through rounding.
_NARROWEST = 1e-3


class Spike(NamedTuple):
    """A value, how clearly it stands out, and the distance at which its effect has faded."""

    significance: float
    value: float
    reach: float


def find_spikes(values: np.ndarray, knots: np.ndarray, targets: np.ndarray) -> list[Spike]:
    """Return the repeated values whose targets lie far from a piecewise-linear fit on ``knots``.

    ``targets`` are class indices ``(n,)`` or numbers ``(n, k)``. Far is measured against all of
    their variance, so a smooth curve has no spikes, however exact its rows are.
    """
    levels, level, counts = np.unique(values.round(6), return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts > _SIGNIFICANT)
    if len(levels) <= len(knots) or not len(repeated):
        return []
    table = _indicators(targets) if targets.ndim == 1 else sparse.csr_array(targets)
    by_level = _indicators(level).T
    sums, squares = by_level @ table, by_level @ table.power(2).sum(axis=1)
    variance = squares.sum() / len(values) - np.sum((sums.sum(axis=0) / len(values)) ** 2)

    pieces = ((levels[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
    design = np.column_stack([np.ones(len(levels)), pieces])
    gram, products = (design.T * counts) @ design, design.T @ sums
    design, own, n = design[repeated], sums[repeated].toarray(), counts[repeated]
    gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
    reach = np.minimum(gaps[:-1], gaps[1:]).clip(_NARROWEST)
    found: dict[int, Spike] = {}
    while len(found) < MOST_SPIKES:
        fitted = design @ np.linalg.lstsq(gram, products)[0]
        # A value's own scatter counts where it is the larger, so one wild target makes no spike.
        scatter = squares[repeated] - (fitted * (2 * own - n[:, None] * fitted)).sum(axis=1)
        chi2 = ((own - n[:, None] * fitted) ** 2).sum(axis=1) / scatter.clip(n * variance + 1e-12)
        chi2[list(found)] = 0
        if not chi2[i := int(chi2.argmax())] > _SIGNIFICANT:
            break
        found[i] = Spike(chi2[i], levels[repeated[i]], reach[repeated[i]])
        # It leaves the fit, which it has pulled away from its neighbours.
        gram -= n[i] * np.outer(design[i], design[i])
        products -= np.outer(design[i], own[i])
    return list(found.values())


def _indicators(codes: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
