"""Split-conformal p-values: which rows calibrate, and what their scores imply."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from sklaplace._data.splits import hold_out
from sklaplace._saving.tags import saved

_MOST_ROWS = 9_999


def calibration_size(n_rows: int) -> int:
    """Return how many of the rows to hold back: about a fifth.

    Where it can be, that is one short of a multiple of 20, which makes a rate of 0.05 exact. It
    does not depend on the rate, so that one training serves every rate.
    """
    size = min(max(round(n_rows / 100), 1) * 20 - 1, _MOST_ROWS)
    return max(min(size, n_rows // 3), 1)


def split(
    positions: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the positions that train, those that calibrate, and how many rare classes got back."""
    if len(positions) < 2:
        raise ValueError(
            "X has 1 sample of positive weight, but it takes one row to learn from and another to "
            "set the threshold. Pass more rows, or X_val."
        )
    return hold_out(positions, calibration_size(len(positions)), labels, rng)


@saved("novelty.calibration")
@dataclass(frozen=True)
class Calibration:
    """The sorted scores of rows that nothing was fitted to."""

    scores: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray) -> "Calibration":
        """Lower the scores by a hair, so that rounding cannot break a tie against a new row."""
        low, high = np.quantile(scores, [0.25, 0.75])
        return cls(np.sort(scores - 1e-6 * np.abs(scores) - 1e-5 * (high - low)))

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """Return the share of the calibration rows, and the row itself, that score no higher."""
        return (1 + np.searchsorted(self.scores, scores, side="right")) / (len(self.scores) + 1)

    def threshold(self, rate: float) -> tuple[float, float]:
        """Return the score below which a p-value is at most ``rate``, and the largest such p-value.

        If none is so small, it is the smallest there is.
        """
        levels = np.arange(1, len(self.scores) + 1) / (len(self.scores) + 1)
        rank = max(int(np.searchsorted(levels, rate, side="right")) - 1, 0)
        return float(self.scores[rank]), float(levels[rank])


def warn_if_too_few(n_rows: int, rate: float, *, given: bool) -> None:
    """Warn if ``n_rows`` calibration rows, ``given`` as ``X_val`` or not, cannot reach ``rate``."""
    if 1 / (n_rows + 1) <= rate:
        return
    needed = math.ceil(round(1 / rate, 6)) - 1
    remedy = f"an X_val of {needed} rows"
    if not given and needed <= _MOST_ROWS:
        enough = next(n for n in range(needed, 6 * _MOST_ROWS) if calibration_size(n) >= needed)
        remedy = f"at least {enough} rows of X, or {remedy}"
    warnings.warn(
        f"false_alarm_rate={rate:g} needs {needed} calibration rows, but there are {n_rows}. "
        "Instead, a row is flagged if it scores below all of them, which makes the rate "
        f"{1 / (n_rows + 1):.3g}. Pass {remedy}.",
        stacklevel=4,
    )


def warn_if_constant(calibration: Calibration) -> None:
    """Warn of a model that gives every row the same score, as a plain regressor does."""
    if len(calibration.scores) > 1 and calibration.scores[0] == calibration.scores[-1]:
        warnings.warn(
            "The model's score_samples is the same for every calibration row, so method='model' "
            "may flag nothing. Use method='auto'.",
            stacklevel=4,
        )
