"""Columns whose slope beyond the training range no rows support.

The network holds them to that range, so that the mean stays. The doubt goes into the variance.
"""

import numpy as np
import torch
from scipy.stats import rankdata
from scipy.stats import t as student
from sklearn.linear_model import Ridge

from sklaplace._data.tails import LEAST_TAIL
from sklaplace.nets._tabular.module import AveragedMembers
from sklaplace.preprocessing._drift import Drift
from sklaplace.preprocessing._layout import Layout
from sklaplace.preprocessing._values import NUMBER

#: How often a slope may seem supported by chance, and the fewest rows that can be so unlikely.
_CHANCE, _LEAST_ROWS = 2e-3, 7
_SAMPLE = 2000
#: However flat it was within its range, a column counts for this much as far again beyond it.
_LEAST_COUNT = 0.01


def unsupported_slopes(inputs: np.ndarray, targets: np.ndarray, layout: Layout) -> list[int]:
    """Return the positions of the numbers that seldom leave one value, or vary as rounding does.

    Seldom is on under a tenth of the rows or, in a small table, on under half and under 15. Such a
    column is passed over if, on those rows, it predicts what the other columns leave of a target.
    A constrained column with wild values is among them too, since it reads those as they are.
    """
    numbers = np.array([layout.kinds[j] == NUMBER for j in layout.quantities], bool)
    some, away = inputs[:: len(inputs) // _SAMPLE + 1, : len(numbers)], {}
    rests = ((some == np.median(some, axis=0)) | (some == 0)).mean(axis=0) > 0.5  # Gaps are zero.
    narrow = np.ptp(some, axis=0) * layout.scale < np.maximum(1e-4 * abs(layout.center), 1e-13)
    for j in np.flatnonzero(numbers & (rests | narrow)).tolist():
        if not len(rows := np.flatnonzero(inputs[:, j])):  # Its weights are zero.
            continue
        others = rows[inputs[rows, j] != np.median(inputs[rows, j])]
        if narrow[j] or len(others) < max(len(inputs) / 10, min(LEAST_TAIL, len(inputs) / 2)):
            away[j] = others
    if any(len(rows) >= _LEAST_ROWS for rows in away.values()):
        targets = _unexplained(np.delete(inputs, list(away), axis=1), targets)
    found = {j for j, rows in away.items() if not _follow(targets[rows], inputs[rows, j])}
    return sorted(found.union(_with_wild_values(layout)))


def _with_wild_values(layout: Layout) -> list[int]:
    """Return the positions of the constrained columns that had wild values in training."""
    own = [j for j in layout.monotone if j in layout.wild]
    return [int(at) for at in np.searchsorted(layout.quantities, own)]


def _unexplained(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return what a ridge regression leaves of the targets, or of the commonest classes' marks."""
    if targets.ndim == 1:
        targets = (targets[:, None] == np.bincount(targets).argsort()[-10:]).astype(float)
    some = slice(None, None, len(inputs) // _SAMPLE + 1)
    return targets - Ridge(10).fit(inputs[some], targets[some]).predict(inputs).reshape(
        targets.shape
    )


def _follow(targets: np.ndarray, values: np.ndarray) -> bool:
    """Test the rank correlation of the values with each target."""
    if (n := len(values)) < _LEAST_ROWS:
        return False
    ranks = rankdata(np.column_stack([values, targets]), axis=0) - (n + 1) / 2
    ranks /= np.linalg.norm(ranks, axis=0).clip(1e-9)
    square = np.square(ranks[:, 0] @ ranks[:, 1:]).max()
    statistic = np.sqrt(square * (n - 2) / max(1 - square, 1e-12))
    return bool(2 * student.sf(statistic, n - 2) * targets.shape[1] < _CHANCE)


@torch.no_grad()
def measure_slopes(module: AveragedMembers, inputs: np.ndarray) -> dict[int, Drift]:
    """Return, by position, the error from holding each column, should its effect carry on."""
    held, found = module.embedding.held.tolist(), {}
    rows = module.last.bias.new_tensor(inputs[:: len(inputs) // 256 + 1])
    variance = float(module.unlinked(rows).var(0, correction=0).mean()) + 1e-12 if held else 1.0
    for j, (low, high) in zip(held, module.embedding.ends.T.tolist(), strict=True):
        ends = rows[:: len(rows) // 4 + 1].repeat_interleave(2, 0)
        ends[0::2, j], ends[1::2, j] = low, high
        outputs = module.unlinked(ends)
        count = float((outputs[0::2] - outputs[1::2]).square().mean()) / variance
        reach = np.array([0, max(high - low, 1)])  # A constant's unit is its size.
        found[j] = Drift(low, high, reach, np.array([0, max(count, _LEAST_COUNT)]))
    return found
