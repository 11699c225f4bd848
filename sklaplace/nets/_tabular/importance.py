"""How much each of a table's columns matters to a trained network."""

import numpy as np
import torch

from sklaplace.nets._tabular.module import AveragedMembers

#: The rows that are passed through the network in all, and for one column at least and at most.
_ROWS_IN_ALL, _LEAST_ROWS, _MOST_ROWS = 8192, 32, 256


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
    x = torch.tensor(inputs[:: len(inputs) // n_rows + 1], device=device)
    outputs = module.unlinked(x)
    variance = float(outputs.var(0, correction=0).mean()) + 1e-12
    for j in np.unique(origin[origin >= 0]):
        blanked = module.unlinked(x * x.new_tensor(origin != j))
        shares[j] = float((blanked - outputs).square().mean()) / variance
    return shares
