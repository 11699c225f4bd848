"""The course of training: epochs in which each member holds rows out, and then a refit on all."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from sklaplace._progress import bar
from sklaplace.nets._tabular.probe import Probe
from sklaplace.nets._tabular.roles import Roles
from sklaplace.nets._tabular.supervisor import Supervisor
from sklaplace.nets._tabular.trainer import Trainer

_N_CHECKS, _FEWEST_STEPS_PER_CHECK = 20, 10
#: The share of the steps before the learning rate starts to fall.
_HELD = 0.3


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


def fit_members(trainer: Trainer, roles: Roles, supervisor: Supervisor) -> FoldOutputs | None:
    """Train, and return what the folds showed if any rows were held out."""
    recipe, folds = trainer.recipe, roles.sample()
    n_refit = math.ceil(recipe.refit_share * recipe.n_steps)
    with bar(recipe.n_steps + n_refit * bool(folds), "Training", "step") as progress:
        n_done = _run_epochs(trainer, roles, supervisor, progress.update)
        if not folds:
            return None
        positions = torch.cat([test for _, test in folds])
        before = trainer.outputs(positions)
        n_refit = math.ceil(recipe.refit_share * n_done)
        batches = trainer.batches(torch.ones_like(roles.trains))
        rate = recipe.refit_rate * supervisor.learning_rate()
        for step in range(n_refit):
            trainer.step(next(batches), rate * _warm_up(step, n_refit) * _cool_down(step, n_refit))
            progress.update()
    after = trainer.outputs(positions)
    tester = torch.cat([torch.full_like(test, member) for member, test in folds])
    other = torch.cat([roles.next_trainer(member, test) for member, test in folds])
    each = torch.arange(len(positions), device=positions.device)
    outputs = before[tester, each], before[other, each], after[other, each]
    arrays = (part.double().cpu().numpy() for part in (*outputs, after[: recipe.n_members].mean(0)))
    return FoldOutputs(positions.cpu().numpy(), *arrays)


def _run_epochs(
    trainer: Trainer, roles: Roles, supervisor: Supervisor, tick: Callable[[], object]
) -> int:
    """Train until the steps run out or a callback stops it, and return how many were taken."""
    n_steps, per_epoch = trainer.recipe.n_steps, trainer.recipe.steps_per_epoch
    probe, batches, step = Probe.of(roles), trainer.batches(roles.trains), 0
    per_check = max(_FEWEST_STEPS_PER_CHECK, n_steps // _N_CHECKS)
    if 2 * per_check > per_epoch:  # Then one reading serves the check and the epoch.
        per_check = per_epoch * round(per_check / per_epoch)
    adapts = bool(probe.held_out.any())
    with supervisor.training(trainer):
        while step < n_steps:
            supervisor.begin_epoch()
            rate, end = supervisor.learning_rate(), min(step + per_epoch, n_steps)
            while step < end:
                cooling = 1 if supervisor.sets_schedule else _cool_down(step, n_steps)
                trainer.step(next(batches), rate * _warm_up(step, n_steps) * cooling)
                step += 1
                tick()
                check = adapts and step % per_check == 0
                if check or step == end:
                    reading = trainer.read(probe)
                if check:
                    trainer.adapt(reading)
            supervisor.end_epoch(reading)
    return step


def _warm_up(step: int, n_steps: int) -> float:
    return min((step + 1) / min(10, n_steps // 10 + 1), 1)


def _cool_down(step: int, n_steps: int) -> float:
    return min((1 - step / n_steps) / (1 - _HELD), 1)
