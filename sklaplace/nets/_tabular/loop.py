"""The course of training: epochs in which each member holds rows out, and then a refit on all."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from sklaplace._network.adam import cooling, warming
from sklaplace._progress import bar
from sklaplace.nets._tabular.roles import Probe, Roles
from sklaplace.nets._tabular.schedule import TrainingSchedule
from sklaplace.nets._tabular.supervisor import Supervisor
from sklaplace.nets._tabular.trainer import Trainer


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
        n_refit = math.ceil(recipe.refit_share * n_done)  # Fewer, if the epochs ended early.
        progress.total = n_done + n_refit
        batches = trainer.batches(torch.ones_like(roles.trains))
        rate = recipe.refit_rate * supervisor.learning_rate()
        for step in range(n_refit):
            trainer.step(next(batches), rate * warming(step, n_refit) * cooling(step, n_refit))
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
    """Train until the schedule or a callback ends it, and return how many steps that took."""
    recipe, batches = trainer.recipe, trainer.batches(roles.trains)
    probe = Probe.of(roles, float(trainer.loss.worth.min()))
    holds_out, ours = bool(probe.held_out.any()), not supervisor.sets_schedule
    elastic = holds_out and ours and not recipe.max_epochs
    schedule, step = TrainingSchedule(recipe.n_steps, recipe.steps_per_epoch, elastic=elastic), 0
    with supervisor.training(trainer, holds_out=holds_out):
        while step < schedule.n_steps:
            supervisor.begin_epoch()
            rate, ended = supervisor.learning_rate(), False
            while not ended:
                n_steps = schedule.n_steps
                share = warming(step, n_steps) * (cooling(step, n_steps) if ours else 1)
                trainer.step(next(batches), rate * share)
                step += 1
                tick()
                ended = step % recipe.steps_per_epoch == 0 or step == schedule.n_steps
                checks = holds_out and schedule.checks_after(step)
                if ended or checks or schedule.looks_after(step):
                    reading = trainer.read(probe)
                if checks:
                    trainer.adapt(reading)
                if schedule.looks_after(step):
                    schedule.note(step, reading.held_out)
            supervisor.end_epoch(reading)
    return step
