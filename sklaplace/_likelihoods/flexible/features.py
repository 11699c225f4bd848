"""The columns of a table, as the mixture network reads them."""

from dataclasses import dataclass

import numpy as np

from sklaplace._saving.tags import saved

_MOST_PIECES, _PIECES_IN_ALL = 6, 128


@saved("flexible.columns")
@dataclass(frozen=True)
class Columns:
    """Each encoded column's arcsinh, and piecewise-linear pieces between its quantiles.

    Values are clipped to their training range, so far from the data the noise stays as it is at
    the edge, and only the posterior's variance grows.

    Attributes
    ----------
    column, start, width, gain
        For each piece: it is ``gain * clip((x[column] - start) / width, 0, 1)``.
    """

    low: np.ndarray
    high: np.ndarray
    column: np.ndarray
    start: np.ndarray
    width: np.ndarray
    gain: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "Columns":
        """Measure the training rows."""
        graded = [j for j in range(x.shape[1]) if len(np.unique(x[:, j])) > 2]
        levels = np.linspace(0, 1, min(_MOST_PIECES, _PIECES_IN_ALL // max(len(graded), 1)) + 1)
        pieces = []
        for j in graded:
            knots = np.unique(np.quantile(x[:, j], levels))
            if len(knots) > 2:
                gain = 2 / np.sqrt(len(knots) - 1)
                pieces += [(j, *piece, gain) for piece in zip(knots, np.diff(knots), strict=False)]
        column, start, width, gains = np.reshape(pieces, (-1, 4)).T
        return cls(x.min(0), x.max(0), column.astype(int), start, width, gains)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = x.clip(self.low, self.high)
        pieces = ((x[:, self.column] - self.start) / self.width).clip(0, 1) * self.gain
        return np.hstack([np.arcsinh(x), pieces])
