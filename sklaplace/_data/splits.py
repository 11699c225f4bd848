"""Every way in which ``fit`` holds rows out. ``FitData.split`` adds scikit-learn's splitters."""

import zlib

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.duplicates import Duplicates
from sklaplace._data.rows import Rows

Folds = list[tuple[np.ndarray, np.ndarray]]

#: Real tables have some copies, which new rows repeat too. More than this share is resampling:
#: a bootstrap has 37%.
_MOST_NATURAL_COPIES = 0.25
#: With fewer distinct rows for each fold, the table is discrete, and new rows will be these again.
_LEAST_GROUPS = 10


def subsample(size: int, memory_per_row: int, most: int = 5000) -> np.ndarray:
    """Pick as many rows as tuning can afford, at random but the same each time."""
    count = int(np.clip(400_000 // memory_per_row, 100, most))
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


def hold_out(
    positions: np.ndarray, size: int, labels: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the positions that train, ``size`` that are held out, and how many were given back.

    The draw is not stratified, which would make the held-out rows differ in kind from new ones.
    It heeds ``labels`` only to give one row back to a class that it would leave with none.
    """
    shuffled, n_returned = rng.permutation(positions), 0
    if labels is not None:
        last = len(shuffled) - 1 - np.unique(labels[shuffled[::-1]], return_index=True)[1]
        n_returned = int(np.count_nonzero(last < size))
        shuffled = np.concatenate([np.delete(shuffled, last), shuffled[last]])
    return np.sort(shuffled[size:]), np.sort(shuffled[:size]), n_returned


def group_folds(groups: np.ndarray, n_folds: int, seed: int) -> Folds:
    """Return shuffled folds that keep each group together. Groups are numbered from zero."""
    fold = np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % n_folds
    return [(np.flatnonzero(fold != f), np.flatnonzero(fold == f)) for f in np.unique(fold)]


def folds_by_content(rows: Rows, n_folds: int) -> Tensor:
    """Return each row's fold, which follows from its values alone, so duplicates share one."""
    batches = rows.batches(int(np.prod(rows.data.shape[1:])))
    codes = [zlib.crc32(row.tobytes()) for _, x in batches for row in x.float().cpu().numpy()]
    return torch.tensor(codes, device=rows.device) % n_folds


def equal_folds(targets: Tensor, copies: Duplicates, n_folds: int) -> Tensor:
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
