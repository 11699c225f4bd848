"""From encoded rows to a trained module: folds first, and then all rows."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.duplicates import Duplicates
from sklaplace._data.holdout import Folds, Holdout
from sklaplace.nets._tabular.embedding import Embedded, embed
from sklaplace.nets._tabular.loop import FoldOutputs, fit_members
from sklaplace.nets._tabular.losses import GaussianLoss, Loss
from sklaplace.nets._tabular.members import Members
from sklaplace.nets._tabular.module import AveragedMembers
from sklaplace.nets._tabular.monotone import Monotone
from sklaplace.nets._tabular.options import TrainingOptions
from sklaplace.nets._tabular.recipe import Recipe
from sklaplace.nets._tabular.ridge import RidgeFit, fit_linear
from sklaplace.nets._tabular.roles import Roles, are_full_folds, count_members
from sklaplace.nets._tabular.supervisor import Supervisor
from sklaplace.nets._tabular.trainer import EmbeddedTable, Extras, Trainer
from sklaplace.nets._terms import Outliers


class TrainedMembers(NamedTuple):
    """The network, the members' output units beyond its own, and what the folds showed.

    ``inputs``, ``targets`` and ``weights`` are the rows that trained. Each has a ``source`` among
    the rows given to ``fit``, and one of the ``shares`` of its weight. ``linear`` is a regressor's
    linear model, on the same folds. Those are ``at_random``, or the user's, which may have
    ``tested_forward``: each on rows that come after its training rows. Each of the ``folds`` is a
    mask of the rows that train, and the positions of those that are tested. ``as_new`` encodes the
    rows as it would new ones. ``signs`` are the inputs' monotonic constraints.
    """

    module: AveragedMembers
    spare_head: tuple[Tensor, Tensor]
    out_of_fold: FoldOutputs | None
    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    loss: Loss
    linear: RidgeFit | None
    at_random: bool
    tested_forward: bool
    folds: Folds
    signs: np.ndarray
    source: np.ndarray = np.empty(0, int)
    shares: np.ndarray = np.empty(0)
    as_new: Callable[[], np.ndarray] = lambda: np.empty(0)


@torch.no_grad()
def train(
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    *,
    holdout: Holdout | None,
    loss: Loss,
    numeric: np.ndarray,
    held: list[int],
    signs: np.ndarray,
    recipe: Recipe,
    options: TrainingOptions,
    device: torch.device,
    supervisor: Supervisor,
) -> TrainedMembers:
    """Train each member without one fold of the rows, and then carry on with all of them.

    Parameters
    ----------
    inputs : ndarray of shape (n, d)
        Encoded rows.
    targets : ndarray of shape (n,) or (n, k)
        Class indices, or standardised targets.
    weights : ndarray of shape (n,)
        Positive, with mean one.
    holdout : Holdout or None
        The folds, unless they are to be drawn at random.
    numeric : ndarray of shape (d,)
        Which columns are numbers.
    held : list of int
        The columns that the network stops at the ends of their training range.
    signs : ndarray of shape (d,)
        1 or −1 where the targets, or the second of two classes, must rise or fall with a column.
    """
    n_rows = len(inputs)
    copies = Duplicates.in_table(inputs, targets)
    splits = [] if holdout is None else copies.kept_together(holdout).splits()
    n_folds = count_members(recipe.n_members, splits, n_rows)
    # A copy is no new evidence, so it buys neither longer training nor less weight decay.
    recipe = replace(recipe, n_rows=len(np.unique(copies.leaders(n_folds))))
    if splits and not are_full_folds(splits, n_rows):
        # Part of the gap to later rows is change, which is no overfitting, and must be learnt.
        recipe = replace(recipe, decay_factor=recipe.decay_factor / 2)
    constrained = np.flatnonzero(signs).tolist()
    embedded = embed(inputs, targets, numeric, recipe.n_pieces, device, held, constrained)
    rows = EmbeddedTable(
        embedded.inputs,
        torch.tensor(targets, dtype=loss.target_dtype, device=device),
        torch.tensor(weights, dtype=torch.float32, device=device),
        embedded.kind,
    )
    outputs = np.ones(loss.n_predictions) if isinstance(loss, GaussianLoss) else np.array([-1, 1])
    monotone = Monotone(signs, outputs) if constrained else None
    members = Members(embedded, n_folds, recipe.width, loss.n_outputs, loss.n_predictions, monotone)
    trainer = Trainer(members, rows, loss, recipe, _extras(options, inputs, numeric, embedded))
    if splits:
        roles = Roles.of_splits(splits, rows.targets, n_folds)
    elif n_rows >= n_folds:
        roles = Roles.at_random(rows.targets, copies, n_folds)
    else:
        roles = Roles.without_tests(rows.targets, n_folds)
    linear = None
    folds = [(roles.trains[m].cpu().numpy(), test.cpu().numpy()) for m, test in roles.sample()]
    if isinstance(loss, GaussianLoss):
        trainer.loss, linear = fit_linear(inputs, targets, weights, folds, loss, signs)
    out_of_fold = fit_members(trainer, roles, supervisor)
    if not members.parameters.isfinite().all():
        raise ValueError(
            "Training diverged: the weights are no longer finite. Look for extreme values in X, "
            "y or sample_weight, and for too large an lr."
        )

    forward = len(splits) > 0 and all(train[-1] < test[0] for train, test in splits)
    module, spare_head = members.merged(recipe.n_members), members.last.spare(recipe.n_members)
    return TrainedMembers(
        module,
        spare_head,
        out_of_fold,
        inputs,
        targets,
        weights,
        trainer.loss,
        linear,
        not splits,
        forward,
        folds,
        signs,
    )


def _extras(
    options: TrainingOptions, inputs: np.ndarray, numeric: np.ndarray, embedded: Embedded
) -> Extras:
    """Put the user's options in the members' terms."""
    penalties = [
        (penalty, None if rows is None else Outliers.of(rows, inputs, embedded.inputs, numeric))
        for penalty, rows in options.penalties
    ]
    return Extras(penalties, copy.deepcopy(embedded.module).float(), options.rho, options.adaptive)
