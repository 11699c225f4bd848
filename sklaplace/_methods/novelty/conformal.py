"""Split-conformal p-values, and warnings for calibration rows that cannot guarantee the rate."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sklaplace._data.rows import Rows
from sklaplace._data.splits import hold_out
from sklaplace._data.validation_scale import warn_if_rescaled
from sklaplace._methods.novelty.features import FeatureReader
from sklaplace._methods.novelty.inputs import row_keys
from sklaplace._methods.novelty.scorer import NoveltyScorer
from sklaplace._saving.tags import saved

_MOST_ROWS = 9_999
_MOST_COMPARED = 1000
#: A common row is this share of the table, and has so many times the median row's copies.
_COMMON_SHARE, _COMMON_FACTOR = 0.05, 10


def calibration_size(n_rows: int) -> int:
    """Return how many of the rows to hold back: about a fifth.

    Where it can be, that is one short of a multiple of 20, which makes a rate of 0.05 exact. It
    does not depend on the rate, so that one training serves every rate.
    """
    size = min(max(round(n_rows / 100), 1) * 20 - 1, _MOST_ROWS)
    return max(min(size, n_rows // 3), 1)


def split(
    positions: np.ndarray, leaders: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the training and calibration positions, and how many rows rare classes took back.

    ``leaders`` has each row's first copy. That stands for them all, and if it calibrates, none of
    them trains. A row whose copies are much of the table always trains: it may truly be common.
    """
    if len(positions) < 2:
        raise ValueError(
            "X has 1 sample of positive weight, but it takes one row to learn from and another to "
            "set the threshold. Pass more rows, or X_val."
        )
    distinct, counts = np.unique(leaders[positions], return_counts=True)
    common = counts >= max(_COMMON_SHARE * len(positions), _COMMON_FACTOR * np.median(counts))
    drawn = distinct[~common]
    _, held_back, n_returned = hold_out(drawn, calibration_size(len(drawn)), labels, rng)
    return positions[~np.isin(leaders[positions], held_back)], held_back, n_returned


def at_most_enough(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return no more scores than a threshold needs, drawn at random."""
    return rng.permutation(scores)[:_MOST_ROWS]


@saved("novelty.calibration")
@dataclass(frozen=True)
class Calibration:
    """The sorted scores of rows that nothing was fitted to."""

    scores: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray) -> "Calibration":
        """Lower the scores slightly, so that rounding cannot break a tie against a new row."""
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
        remedy = f"at least {enough} distinct rows of X, or {remedy}"
    warnings.warn(
        f"false_alarm_rate={rate:g} needs {needed} calibration rows, but there are {n_rows}. "
        "Instead, a row is flagged if it scores below all of them, which makes the rate "
        f"{1 / (n_rows + 1):.3g}. Pass {remedy}.",
        stacklevel=4,
    )


def warn_if_few_groups(groups: np.ndarray, rate: float) -> None:
    """Warn if a new group is so likely to be the oddest of all that the rate may be far higher."""
    if (odds := 1 / ((count := len(np.unique(groups))) + 1)) > 2 * rate:
        warnings.warn(
            f"The threshold rests on only {count} groups. If a group's rows are much alike, the "
            f"false-alarm rate on new groups may be about {odds:.0%}, and not {rate:.3g}. Pass "
            "more groups.",
            stacklevel=5,
        )


def warn_if_constant(calibration: Calibration) -> None:
    """Warn of a model that gives every row the same score, as a plain regressor does."""
    if len(calibration.scores) > 1 and calibration.scores[0] == calibration.scores[-1]:
        warnings.warn(
            "The model's score_samples is the same for every calibration row, so method='model' "
            "may flag nothing. Use method='auto'.",
            stacklevel=4,
        )


def warn_if_returned(n_returned: int, n_rows: int, rate: float) -> None:
    """Warn if so many calibration rows went back to train rare classes that the rate may rise."""
    excess = n_returned / (n_rows + 1)
    if excess > rate / 5:
        warnings.warn(
            f"{n_returned} class(es) are so rare that all their rows were drawn to calibrate. Each "
            f"got one back to train on, which can add {excess:.2g} to the false-alarm rate. Merge "
            "or drop the rarest classes, or pass X_val.",
            stacklevel=4,
        )


def warn_if_seen(keys: np.ndarray, X_val: Any) -> None:
    """Warn if ``X_val`` repeats the training rows far more than they repeat each other."""
    own = _some_keys(X_val)
    seen = np.isin(own, keys, kind="sort").mean()  # NumPy 2.0's other kind overflows on hashes.
    usual = 1 - np.count_nonzero(np.unique(keys, return_counts=True)[1] == 1) / len(keys)
    chance = 4 * np.sqrt(usual * (1 - usual) / min(len(own), len(keys))) + 1 / len(own)
    if seen > usual + chance + 0.05:
        warnings.warn(
            f"{seen:.0%} of the rows of X_val are also in X. The false-alarm rate holds only if "
            "X_val has rows that the model never saw; with these it will be too high.",
            stacklevel=4,
        )


def warn_if_other_scale(scorer: NoveltyScorer, X_val: Any) -> None:
    """Warn if ``X_val`` seems to have missed, or had, a step of preprocessing."""
    _, features, _ = next(FeatureReader(scorer.reader.space)(X_val, "X_val"))
    both = (scorer.inputs, features.inputs)
    warn_if_rescaled(*(Rows(x.numpy(), torch.float64, x.device) for x in both))


def _some_keys(X: Any) -> np.ndarray:
    size = min(X.shape[0], _MOST_COMPARED)
    return row_keys(X, np.linspace(0, X.shape[0] - 1, size).astype(int))
