"""The means and deviations by which columns are standardised, at any magnitude."""

import numpy as np
from sklearn.preprocessing import StandardScaler

#: Rounding errors take few values: one or two for each power of two in what was computed with.
_ROUNDING_LEVELS = 64


def center_and_scale(matrix: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation, ignoring NaN.

    A column that is constant up to rounding gets its absolute value as its deviation, so that its
    encoding does not depend on its unit. If that value is negligible, the deviation is 1.
    """
    if not matrix.shape[1]:
        return np.empty(0), np.empty(0)
    low, high = np.nanmin(matrix, axis=0), np.nanmax(matrix, axis=0)
    radius = high / 2 - low / 2
    middle = low + radius
    constant = radius <= 2 * np.spacing(np.abs(middle))
    for j in np.flatnonzero(~constant & (radius <= np.maximum(2**-24 * np.abs(middle), 1e-14))):
        levels = np.unique(matrix[:, j])  # Measurements that fine would be whole, or would vary.
        few = len(levels) <= min(_ROUNDING_LEVELS, len(matrix) / 2)
        constant[j] = few and (levels % 1 > 0).any() and radius[j] > 1e-20
    radius[constant] = 1
    # On [-1, 1] no square overflows, and a small spread is not taken for rounding error.
    unit = np.ascontiguousarray((matrix - middle) / radius)
    unit[:, constant] = 0
    scaler = StandardScaler().fit(unit, sample_weight=weights)
    spreads = (radius * scaler.scale_)[~constant]
    residue = 1e-10 * min(1, *spreads) if len(spreads) else 0  # Zero, up to rounding.
    magnitude = np.where(np.abs(middle) <= residue, 1, np.abs(middle))
    return middle + radius * scaler.mean_, np.where(constant, magnitude, radius * scaler.scale_)
