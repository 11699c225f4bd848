"""Signs that the calibration rows differ in kind from new ones, so that the rate may not hold."""

import warnings
from typing import Any

import numpy as np
import torch

from sklaplace._data.encoding import warn_if_rescaled
from sklaplace._data.rows import Rows
from sklaplace._methods.novelty.features import Reader
from sklaplace._methods.novelty.inputs import row_keys
from sklaplace._methods.novelty.scorer import Scorer

_MOST_COMPARED = 1000


def warn_if_returned(n_returned: int, n_rows: int, rate: float) -> None:
    """Warn if the rows that rare classes got back could matter to the rate."""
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


def warn_if_copied(keys: np.ndarray, held_back: Any, distinct: np.ndarray) -> None:
    """Warn if many rows that were held back have twins that trained, and not by coincidence.

    Twins are natural where the columns, as the ``distinct`` training rows show them, have few
    values. So is one row that is very common.
    """
    seen = np.isin(np.unique(_some_keys(held_back)), keys, kind="sort")
    if seen.sum() < 10 or seen.mean() < 0.25:
        return
    shares = (np.unique(column, return_counts=True)[1] / len(column) for column in distinct.T)
    if np.log(len(keys)) + sum(np.log(share @ share) for share in shares) < np.log(0.01):
        warnings.warn(
            f"X repeats its rows: {seen.mean():.0%} of those that set the threshold have a copy "
            "among those that trained. Unless new rows repeat them as often, the false-alarm rate "
            "will be too high. Drop the copies and count them in sample_weight, or pass X_val.",
            stacklevel=4,
        )


def warn_if_other_scale(scorer: Scorer, X_val: Any) -> None:
    """Warn if ``X_val`` seems to have missed, or had, a step of preprocessing."""
    _, features, _ = next(Reader(scorer.reader.space)(X_val, "X_val"))
    both = (scorer.inputs, features.inputs)
    warn_if_rescaled(*(Rows(x.numpy(), torch.float64, x.device) for x in both))


def _some_keys(X: Any) -> np.ndarray:
    size = min(X.shape[0], _MOST_COMPARED)
    return row_keys(X, np.linspace(0, X.shape[0] - 1, size).astype(int))
