"""Let held-out rows decide between two readings of a column: as quantities, or as categories."""

import numpy as np
from sklearn.linear_model import Ridge

from sklaplace._data.holdout import Holdout, complements
from sklaplace.preprocessing._effects import LEAST_EVIDENCE, copies_together, hashed, residuals
from sklaplace.preprocessing._values import Key

_LEAST_ROWS = 20
#: Quantities may bend at so few places that labels cannot pass for them.
_MOST_KNOTS = 5


class Contest:
    """Predicts what the standardised columns ``plain`` leave of the ``targets`` from one more."""

    def __init__(
        self, plain: np.ndarray, targets: np.ndarray, weights: np.ndarray, holdout: Holdout | None
    ) -> None:
        self._plain, self._targets, self._weights, self._holdout = plain, targets, weights, holdout
        self._rest = residuals(plain, targets, weights)[0]

    def favours_quantities(
        self, values: np.ndarray, codes: np.ndarray, keys: list[Key], *, default: bool
    ) -> bool:
        """Return the ``default``, unless the other reading is clearly better.

        ``values`` are the rows' quantities, and ``codes`` their positions among the ``keys``.
        """
        if len(values) < _LEAST_ROWS:
            return default
        cells = [hashed(codes, keys, words=False)]
        splits = complements(copies_together(self._plain, cells, self._targets, self._holdout))
        if len(splits) < 2:
            return default
        rest, weights, basis = self._rest, self._weights, _hats(values)
        curve, means = np.empty_like(rest), np.empty((3, *rest.shape))
        for train, test in splits:
            ridge = Ridge(0.1).fit(basis[train], rest[train], weights[train])
            curve[test] = ridge.predict(basis[test]).reshape(len(test), -1)
            sums, mass = np.zeros((len(keys) + 1, rest.shape[1])), np.zeros((len(keys) + 1, 1))
            np.add.at(sums, codes[train], weights[train, None] * rest[train])
            np.add.at(mass, codes[train], weights[train, None])
            means[:, test] = [(sums / (mass + penalty))[codes[test]] for penalty in (0.1, 1, 10)]
        of_curve, *of_means = (weights * ((rest - it) ** 2).sum(1) for it in (curve, *means))
        lead = (of_curve - min(of_means, key=np.sum)) * (1 if default else -1)
        return default != bool(lead.mean() > LEAST_EVIDENCE * lead.std() / np.sqrt(len(lead)))


def _hats(values: np.ndarray) -> np.ndarray:
    """Return a basis of piecewise-linear functions of the values, and an indicator of gaps."""
    gaps = np.isnan(values)
    levels = np.unique(values[~gaps])
    knots = np.quantile(levels, np.linspace(0, 1, np.clip(len(levels) // 2, 2, _MOST_KNOTS)))
    hats = [np.where(gaps, 0, np.interp(values, knots, peak)) for peak in np.eye(len(knots))]
    return np.column_stack([*hats, gaps])
