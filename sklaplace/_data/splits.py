"""The ways in which ``fit`` holds rows out at random, where there is no ``Holdout``."""

import heapq
import zlib

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.duplicates import Duplicates
from sklaplace._data.holdout import Folds, complements
from sklaplace._data.rows import Rows, slices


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
    return complements(fold)


def folds_by_content(rows: Rows, n_folds: int) -> Tensor:
    """Return each row's fold, which follows from its values alone, so duplicates share one."""
    batches = map(rows.tensor, slices(len(rows), int(np.prod(rows.data.shape[1:]))))
    codes = [zlib.crc32(row.tobytes()) for x in batches for row in x.float().cpu().numpy()]
    return torch.tensor(codes, device=rows.device) % n_folds


def equal_folds(targets: Tensor, copies: Duplicates, n_folds: int) -> Tensor:
    """Return disjoint random folds of one size, ``(n_folds, size)``, stratified by any classes.

    A row's copies are in its fold.
    """
    n_rows, device, leaders = len(targets), targets.device, copies.leaders(n_folds)
    if (leaders != np.arange(n_rows)).any():
        return _deal_groups(targets, leaders, n_folds)
    size = n_rows // n_folds
    order = _by_class(torch.randperm(n_rows, device=device)[: size * n_folds], targets)
    return order.view(size, n_folds)[torch.randperm(size, device=device)].T.contiguous()


def _deal_groups(targets: Tensor, leaders: np.ndarray, n_folds: int) -> Tensor:
    """Give each group of copies, the largest first, to the fold that has the fewest rows.

    The folds end with the smallest groups, so cutting them to one size seldom parts a group.
    """
    device, sizes = targets.device, np.bincount(leaders)
    groups = torch.tensor(np.flatnonzero(sizes), device=device)
    dealt = _by_class(groups[torch.randperm(len(groups), device=device)], targets).cpu().numpy()
    members, ends = leaders.argsort(kind="stable").tolist(), sizes.cumsum()
    folds: list[list[int]] = [[] for _ in range(n_folds)]
    queue = [(0, number) for number in range(n_folds)]
    for group in dealt[np.argsort(-sizes[dealt], kind="stable")]:
        fold = folds[number := queue[0][1]]
        fold += members[ends[group] - sizes[group] : ends[group]]
        heapq.heapreplace(queue, (len(fold), number))
    size = queue[0][0]
    cut = torch.tensor([fold[:size] for fold in folds], device=device)
    return cut[:, torch.randperm(size, device=device)]


def _by_class(positions: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return positions
    return positions[targets[positions].argsort(stable=True)]
