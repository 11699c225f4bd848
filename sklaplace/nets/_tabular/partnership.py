"""Fit a network's partners on its members' splits, and give each the share that it earns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from sklearn import config_context

from sklaplace._likelihoods.regression.link import MeanLink
from sklaplace.nets._tabular.losses import GaussianLoss
from sklaplace.nets._tabular.partners import Partners, possible, to_means
from sklaplace.nets._tabular.recall import Recall, keys_of, recurring
from sklaplace.nets._tabular.shares import earned_shares
from sklaplace.nets._tabular.training import TrainedMembers
from sklaplace.nets._tabular.trees import BoostedTrees, ExtraTrees, Sample

#: Trees need so many held-out rows to earn a share, and cost too much beyond so many outputs.
_LEAST_ROWS, _MOST_OUTPUTS = 50, 50
#: They learn from at most so many rows, and cells.
_MOST_ROWS, _MOST_CELLS = 30_000, 10_000_000

#: Gives the loss, in nats, of the held-out rows' means; ``which`` says of what targets.
Loss = Callable[..., float]


class Partnership:
    """The trees of one ``fit``, with their ``held_out`` means: ``(partners, rows, k)``."""

    def __init__(self, trained: TrainedMembers, link: MeanLink | None, *, trees: bool) -> None:
        self._trained, self._link, self._growers = trained, link, []
        k, rows = trained.loss.n_predictions, np.concatenate([test for _, test in trained.folds])
        self._rows, targets = rows, trained.targets
        self._targets = targets if link is not None else (targets[:, None] == np.arange(k)) * 1.0
        # A recalled row stands out from its neighbours, which no constraint could allow.
        self._recalls = trees and trained.at_random and not trained.signs.any()
        # Tested forward, flat trees would hide a drift of the network's that the forecast keeps.
        if trees and not trained.tested_forward and len(rows) >= _LEAST_ROWS and k <= _MOST_OUTPUTS:
            rng = np.random.RandomState(int(torch.randint(2**31, (), device="cpu")))
            sample, folds = self._sample(rng)
            with config_context(skip_parameter_validation=True):
                self._growers = [
                    kind(sample, folds, rng, trained.signs) for kind in (ExtraTrees, BoostedTrees)
                ]
        found = np.reshape([it.held_out for it in self._growers], (-1, len(rows), k))
        self.held_out = possible(found, link)

    def _sample(self, rng: np.random.RandomState) -> tuple[Sample, list[Any]]:
        """Return the held-out rows and as many others as trees can use, with their splits."""
        inputs, folds = self._trained.inputs, self._trained.folds
        kept = np.zeros(len(inputs), bool)
        kept[rng.permutation(len(inputs))[: min(_MOST_ROWS, _MOST_CELLS // inputs.shape[1])]] = True
        kept[self._rows], position = True, np.empty(len(inputs), int)
        position[kept] = np.arange(kept.sum())
        weights = self._trained.weights[kept]
        rounded = np.ascontiguousarray(inputs[kept], np.float32)
        sample = Sample(rounded, self._targets[kept], weights / weights.mean(), self._link is None)
        return sample, [(position[trains & kept], position[test]) for trains, test in folds]

    def shares(self, others: list[np.ndarray], loss: Loss) -> np.ndarray:
        """Return ``(models, k)`` shares: for ``others``, the network first, then for the trees."""
        means = np.concatenate([possible(np.array(others), self._link), self.held_out])
        k = means.shape[2]
        if self._link is None:
            shares = earned_shares(partial(loss, which=slice(None)), means)
            return np.tile(shares[:, None], k)
        losses = [partial(loss, which=[j]) for j in range(k)]
        least_gain = cast(GaussianLoss, self._trained.loss).least_gain
        each = [earned_shares(it, means[..., [j]], least_gain) for j, it in enumerate(losses)]
        return np.column_stack(each)

    def partners(self, shares: np.ndarray) -> Partners:
        """Given the network's share and the trees', grow those that have one on all the rows."""
        used, inputs = np.asarray(shares[1:].any(axis=1)), self._trained.inputs
        with config_context(skip_parameter_validation=True):
            trees = tuple(
                it.on_all_rows() for it, own in zip(self._growers, used, strict=True) if own
            )
        self.held_out, ends = self.held_out[used], np.array([inputs.min(0), inputs.max(0)])
        module, reach = self._trained.module, None
        if trees and self._trained.signs.any():
            own = module.unlinked_table(inputs).cpu().numpy()
            reach = np.array([own.min(0), own.max(0)])
        return Partners(module, self._link, ends, trees, shares[np.r_[True, used]], reach=reach)

    def with_recall(self, partners: Partners, outputs: np.ndarray, loss: Loss) -> Partners | None:
        """Add recall if it helps the held-out ``outputs``. Return ``None`` for no partners."""
        trained = self._trained
        if self._recalls and recurring(keys_of(trained.inputs)):
            recall = Recall.of(
                keys_of(trained.as_new()),
                self._targets,
                trained.weights,
                self._rows,
                to_means(outputs, self._link),
                lambda means: loss(possible(means, self._link), slice(None)),
            )
            partners = replace(partners, recall=recall)
        return partners if partners.trees or partners.recall else None
