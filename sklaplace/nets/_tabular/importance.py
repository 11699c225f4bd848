"""How much each of a table's columns matters to a trained network."""

import numpy as np
import torch
from scipy.stats import norm
from scipy.stats import t as student

from sklaplace.nets._tabular.module import AveragedMembers

#: The rows that are passed through the network in all, and for one column at least and at most.
_ROWS_IN_ALL, _LEAST_ROWS, _MOST_ROWS = 8192, 32, 256
#: A level with so many rows shows its effect in full.
_ENOUGH_ROWS = 10
#: Fewer levels are widened as so many are. For two, Student's t would exceed any use.
_LEAST_LEVELS = 3


@torch.no_grad()
def column_shares(
    module: AveragedMembers, inputs: np.ndarray, origin: np.ndarray, n_columns: int
) -> np.ndarray:
    """Return the mean squared change from blanking each column, over the outputs' variance.

    ``origin`` has each input's column. Very many columns are taken to matter equally.
    """
    n_rows = min(_ROWS_IN_ALL // n_columns, _MOST_ROWS)
    if n_rows < _LEAST_ROWS:
        return np.full(n_columns, 1 / n_columns)
    device, shares = next(module.parameters()).device, np.zeros(n_columns)
    x = torch.tensor(_spread_out(inputs, n_rows), device=device)
    outputs = module.unlinked(x)
    variance = float(outputs.var(0, correction=0).mean()) + 1e-12
    for j in np.unique(origin[origin >= 0]):
        blanked = module.unlinked(x * x.new_tensor(origin != j))
        shares[j] = float((blanked - outputs).square().mean()) / variance
    return shares


@torch.no_grad()
def new_level_sizes(
    module: AveragedMembers, inputs: np.ndarray, indicators: dict[int, np.ndarray]
) -> dict[int, float]:
    """Return the variance of a new level's effect in some columns, over the outputs' variance.

    It is one more draw from the k levels of training, which show their mean and their spread only
    roughly. So their variance is widened to make a 90% interval that of Student's t.
    """
    n_rows = min(_ROWS_IN_ALL // sum(map(len, indicators.values())) + 1, _MOST_ROWS)
    sample, some = (_spread_out(inputs, count) for count in (_MOST_ROWS, n_rows))
    variance = float(module.unlinked_table(sample).var(0, correction=0).mean()) + 1e-12
    sizes = {}
    for j, own in indicators.items():
        weights = inputs[:, own].sum(0).clip(max=_ENOUGH_ROWS)
        weights /= weights.sum()
        rows = np.tile(some, (len(own), 1))
        rows[:, own] = np.eye(len(own)).repeat(len(some), axis=0)
        outputs = module.unlinked_table(rows).cpu().numpy().reshape(len(own), -1)
        share = min((weights @ (outputs - weights @ outputs) ** 2).mean() / variance, 1)
        k = max(1 / (weights @ weights), _LEAST_LEVELS)
        widening = (k + 1) / (k - 1) * (student.ppf(0.95, k - 1) / norm.ppf(0.95)) ** 2
        sizes[j] = float(share * widening)
    return sizes


def _spread_out(inputs: np.ndarray, most: int) -> np.ndarray:
    return inputs[:: len(inputs) // most + 1]
