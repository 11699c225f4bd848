"""From encoded rows to a trained module: folds first, and then all rows."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.duplicates import Duplicates
from sklaplace._data.holdout import Holdout
from sklaplace._progress import bar, showing
from sklaplace._training.arithmetic import steady_arithmetic
from sklaplace.nets._tabular.embedding import PiecewiseLinearEncoding, principal_axes
from sklaplace.nets._tabular.losses import GaussianLoss, Loss
from sklaplace.nets._tabular.members import Members
from sklaplace.nets._tabular.module import AveragedMembers, Layer
from sklaplace.nets._tabular.options import Options
from sklaplace.nets._tabular.recipe import Recipe
from sklaplace.nets._tabular.ridge import Ridge, fit_ridge
from sklaplace.nets._tabular.roles import Roles, count_members
from sklaplace.nets._tabular.trainer import EmbeddedTable, Extras, Trainer
from sklaplace.nets._terms import Outliers

_ROWS_PER_PASS = 4096


class FoldOutputs(NamedTuple):
    """Rows, with outputs from the member that held them out and from one that trained on them.

    ``final`` is the latter's once more at the end of training, and ``average`` the finished
    network's.
    """

    rows: np.ndarray
    held_out: np.ndarray
    trained_on: np.ndarray
    final: np.ndarray
    average: np.ndarray


class TrainedMembers(NamedTuple):
    """The network, the members' output units beyond its own, and what the folds showed.

    ``linear`` is a regressor's rival, on the same folds. Those are ``at_random``, or the user's.
    """

    module: AveragedMembers
    spare_head: Layer
    out_of_fold: FoldOutputs | None
    linear: Ridge | None = None
    at_random: bool = True


@steady_arithmetic()
def train(
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    *,
    holdout: Holdout | None,
    loss: Loss,
    numeric: np.ndarray,
    recipe: Recipe,
    options: Options,
    device: torch.device,
    verbose: bool,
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
    """
    n_rows, d = inputs.shape
    copies = Duplicates.in_table(inputs, targets)
    splits = [] if holdout is None else copies.kept_together(holdout).splits()
    n_folds = count_members(recipe.n_members, splits, n_rows)
    # A copy is no new evidence, so it buys neither longer training nor less weight decay.
    recipe = replace(recipe, n_rows=len(np.unique(copies.leaders(n_folds))))
    embedding = PiecewiseLinearEncoding(inputs, numeric, recipe.n_pieces).to(device)
    embedded = torch.empty(n_rows, d + len(embedding.column), dtype=torch.float32, device=device)
    for start in range(0, n_rows, _ROWS_PER_PASS):
        part = slice(start, start + _ROWS_PER_PASS)
        embedded[part] = embedding(torch.tensor(inputs[part], device=device))
    axes, is_fine = principal_axes(embedded[:, d:], embedding.column)
    embedded[:, d:] = embedded[:, d:] @ axes
    rows = EmbeddedTable(
        embedded,
        torch.tensor(targets, dtype=loss.target_dtype, device=device),
        torch.tensor(weights, dtype=torch.float32, device=device),
    )

    live = embedded[:, :d].any(dim=0)
    members = Members(n_folds, recipe.width, loss.n_outputs, live, embedding.column, is_fine)
    extras = _extras(options, inputs, numeric, embedding, axes)
    trainer = Trainer(members, rows, loss, recipe, extras)
    roles = None
    if splits and recipe.n_steps > 1:
        roles = Roles.of_splits(splits, rows.targets, n_folds)
    elif n_rows >= n_folds and recipe.n_steps > 1:
        roles = Roles.at_random(rows.targets, copies, n_folds)
    out_of_fold = _fit(trainer, members, rows, roles, recipe, verbose)
    if not members.parameters.isfinite().all():
        raise ValueError(
            "Training diverged: the weights are no longer finite. Look for extreme values in X, "
            "y or sample_weight."
        )

    (w1, b1), second, (w3, b3) = [
        (weight.detach()[: recipe.n_members].double(), bias.detach()[: recipe.n_members].double())
        for weight, bias in members.layers()
    ]
    w1[:, d:] = axes.double() @ w1[:, d:]
    k = loss.n_predictions
    module = AveragedMembers(embedding, (w1, b1), second, (w3[..., :k], b3[..., :k]))
    linear = None
    if isinstance(loss, GaussianLoss) and roles is not None and 2 * k <= recipe.width:
        folds = [(roles.trains[m].cpu().numpy(), test.cpu().numpy()) for m, test in roles.sample()]
        linear = fit_ridge(inputs, targets, weights, folds)
    spare_head = w3[..., k:].clone(), b3[..., k:].clone()
    return TrainedMembers(module.eval(), spare_head, out_of_fold, linear, not splits)


def _extras(
    options: Options,
    inputs: np.ndarray,
    numeric: np.ndarray,
    embedding: PiecewiseLinearEncoding,
    axes: Tensor,
) -> Extras:
    """Put the user's options in the members' terms."""
    penalties = [
        (penalty, None if outliers is None else Outliers.of(outliers, inputs, axes, numeric))
        for penalty, outliers in options.penalties
    ]
    return Extras(penalties, copy.deepcopy(embedding).float(), axes, options.rho, options.adaptive)


def _fit(
    trainer: Trainer,
    members: Members,
    rows: EmbeddedTable,
    roles: Roles | None,
    recipe: Recipe,
    verbose: bool,
) -> FoldOutputs | None:
    with showing(verbose), bar(recipe.n_steps, "Training", "step") as done:

        def run(n_steps: int, rate: float, roles: Roles | None) -> None:
            for _ in trainer.run(n_steps, rate * recipe.learning_rate, roles):
                done.update()

        if roles is None:
            run(recipe.n_steps, 1, None)
            return None
        n_refit = math.ceil(recipe.refit_share * recipe.n_steps)
        run(recipe.n_steps - n_refit, 1, roles)
        folds = roles.sample()
        positions = torch.cat([test for _, test in folds])
        tester = torch.cat([torch.full_like(test, member) for member, test in folds])
        other = torch.cat([roles.next_trainer(member, test) for member, test in folds])
        before = _outputs(members, rows.inputs, positions)
        run(n_refit, recipe.refit_rate, None)
    after = _outputs(members, rows.inputs, positions)
    each = torch.arange(len(positions), device=positions.device)
    outputs = before[tester, each], before[other, each], after[other, each]
    arrays = (part.double().cpu().numpy() for part in (*outputs, after[: recipe.n_members].mean(0)))
    return FoldOutputs(positions.cpu().numpy(), *arrays)


@torch.no_grad()
def _outputs(members: Members, inputs: Tensor, positions: Tensor) -> Tensor:
    """Return every member's outputs for some rows."""
    return torch.cat([members(inputs[part]) for part in positions.split(_ROWS_PER_PASS)], 1)
