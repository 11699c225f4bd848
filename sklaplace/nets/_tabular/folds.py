"""Which rows each member leaves out."""

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.duplicates import Duplicates

#: Real tables have some copies, which new rows repeat too. More than this share is resampling:
#: a bootstrap has 37%.
_MOST_NATURAL_COPIES = 0.25
#: With fewer distinct rows for each fold, the table is discrete, and new rows will be these again.
_LEAST_GROUPS = 10


def deal_folds(targets: Tensor, copies: Duplicates, n_folds: int) -> Tensor:
    """Return disjoint random folds of one size, ``(n_folds, size)``, stratified by any classes."""
    n_rows, device = len(targets), targets.device
    leaders = np.where(copies.alone[copies.group], copies.first[copies.group], np.arange(n_rows))
    n_groups = len(np.unique(leaders))
    if _LEAST_GROUPS * n_folds <= n_groups < (1 - _MOST_NATURAL_COPIES) * n_rows:
        return _deal_groups(targets, torch.tensor(leaders, device=device), n_folds)
    size = n_rows // n_folds
    order = _by_class(torch.randperm(n_rows, device=device)[: size * n_folds], targets)
    return order.view(size, n_folds)[torch.randperm(size, device=device)].T.contiguous()


def _deal_groups(targets: Tensor, leaders: Tensor, n_folds: int) -> Tensor:
    """Keep each row with its leader, the first of its copies."""
    groups = leaders.unique()
    turns = torch.randperm(len(groups), device=groups.device)
    dealt = _by_class(groups[turns], targets)
    fold, rank = torch.empty_like(leaders), torch.empty_like(leaders)
    fold[dealt] = torch.arange(len(dealt), device=groups.device) % n_folds
    rank[groups[turns]] = torch.arange(len(groups), device=groups.device)
    order = rank[leaders].argsort(stable=True)
    folds = [order[fold[leaders[order]] == number] for number in range(n_folds)]
    size = min(map(len, folds))
    return torch.stack([rows[:size] for rows in folds])


def _by_class(positions: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return positions
    return positions[targets[positions].argsort(stable=True)]
