"""The steps of training: noisy minibatches, and checks on held-out rows."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from sklaplace.nets._penalties import Penalty
from sklaplace.nets._sam import ascent, replayable
from sklaplace.nets._tabular.adam import Adam
from sklaplace.nets._tabular.decay import WeightDecay
from sklaplace.nets._tabular.embedding import PiecewiseLinearEncoding
from sklaplace.nets._tabular.losses import GaussianLoss, Loss
from sklaplace.nets._tabular.members import GATE, Members, forward
from sklaplace.nets._tabular.module import Layer
from sklaplace.nets._tabular.recipe import Recipe
from sklaplace.nets._tabular.roles import Roles
from sklaplace.nets._terms import Outliers, Step

_N_CHECKS = 30
_ROWS_PER_CHECK = 1500
_GATE_RATE = 3
_NOISE_OFFSETS = 2**16


class EmbeddedTable(NamedTuple):
    """The embedded training table, on the training device."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor


class Extras(NamedTuple):
    """Penalties with their outliers, what turns those into inputs, and SAM's settings."""

    penalties: list[tuple[Penalty, Outliers | None]]
    embedding: PiecewiseLinearEncoding
    axes: Tensor
    rho: float
    adaptive: bool


class Trainer:
    """Trains members, regularising them as much as their held-out errors call for.

    Attributes
    ----------
    level : Tensor
        The latest held-out error: each target's mean squared error, or the log loss.
    """

    def __init__(
        self, members: Members, rows: EmbeddedTable, loss: Loss, recipe: Recipe, extras: Extras
    ) -> None:
        self._members, self._rows, self._loss, self._recipe = members, rows, loss, recipe
        self._extras = extras
        self._adam = Adam(
            members.parameters, torch.where(members.kind == GATE, _GATE_RATE, 1).float()
        )
        self._decay = WeightDecay(members, recipe.n_rows, recipe.decay_factor)
        self._live = rows.inputs.any(dim=0).float()
        # Fresh random numbers would cost more than the rest of a step, so steps slice a pool.
        size = len(members.parameters) * recipe.batch_size * max(recipe.width, len(self._live))
        self._noise = rows.inputs.new_empty(size + _NOISE_OFFSETS).normal_()
        self._set_level(rows.inputs.new_full((1,), loss.first_level))

    def run(self, n_steps: int, learning_rate: float, roles: Roles | None) -> Iterator[None]:
        """Train, yielding after each step. Without ``roles``, every member takes all the rows.

        The learning rate warms up, holds, and then falls linearly to zero.
        """
        shape = len(self._members.parameters), len(self._rows.inputs)
        trains = self._live.new_ones(shape, dtype=torch.bool) if roles is None else roles.trains
        kept = [own.nonzero()[:, 0] for own in trains]
        warm_up, between_checks = min(10, n_steps // 10 + 1), max(10, n_steps // _N_CHECKS)
        for step, batch in enumerate(islice(_batches(kept, self._recipe.batch_size), n_steps)):
            schedule = min((step + 1) / warm_up, 1, (1 - step / n_steps) / 0.7)
            self._step(batch, learning_rate * schedule)
            if roles is not None and (step + 1) % between_checks == 0:
                self._check(roles)
            yield

    def _step(self, batch: Tensor, learning_rate: float) -> None:
        theta = self._members.parameters.detach()
        gradient = self._sharp_gradient(batch) if self._extras.rho else self._gradient(batch)
        self._adam.step(gradient.addcmul_(theta, self._decay.strength), learning_rate)

    def _sharp_gradient(self, batch: Tensor) -> Tensor:
        """Return each member's gradient at the worst point nearby, under the same noise."""
        theta = self._members.parameters.detach()
        start = theta.clone()
        with replayable([theta]):
            gradient = self._gradient(batch)
        length, direction = ascent(start, gradient, self._extras.adaptive)
        theta += self._extras.rho * direction / length.norm(dim=1, keepdim=True).clamp_min(1e-12)
        gradient = self._gradient(batch)
        theta.copy_(start)
        return gradient

    def _gradient(self, batch: Tensor) -> Tensor:
        inputs, targets, weights = self._rows
        noisy = inputs.index_select(0, batch.flatten()).unflatten(0, batch.shape)
        noisy.addcmul_(_slice(self._noise, noisy.shape), self._input_deviation)
        hidden = (*batch.shape, self._recipe.width)
        outputs = self._members(noisy, (_slice(self._masks, hidden), _slice(self._masks, hidden)))
        losses = self._loss.training_loss(outputs, targets[batch], self.level) * weights[batch]
        total = losses.sum() / batch.shape[1]
        for penalty, pool in self._extras.penalties:
            total = total + penalty._loss(self._describe(outputs, weights[batch]), pool)
        return torch.autograd.grad(total, self._members.parameters)[0]

    def _describe(self, outputs: Tensor, weights: Tensor) -> Step:
        layers = cache(self._unrotated_layers)

        def outputs_at(rows: Tensor) -> Tensor:
            embedded = self._extras.embedding(rows.flatten(0, 1))
            return forward(layers(), embedded.unflatten(0, rows.shape[:2]))

        return Step(
            outputs=lambda: outputs[..., : self._loss.n_predictions],
            outputs_at=outputs_at,
            weights=weights,
            parameters=[self._members.parameters],
            noise=self.level.sqrt() if isinstance(self._loss, GaussianLoss) else None,
        )

    def _unrotated_layers(self) -> list[Layer]:
        """Return layers that take the embedding itself: cheaper than rotating every row."""
        (weight, bias), *rest = self._members.layers()
        axes = self._extras.axes
        plain, pieces = weight.split([weight.shape[1] - len(axes), len(axes)], dim=1)
        return [(torch.cat([plain, axes @ pieces], dim=1), bias), *rest]

    def _check(self, roles: Roles) -> None:
        """Re-estimate the error level and the weight decay on a sample of the rows.

        Every row is held out by some members and trained on by others, so a row's own
        difficulty cancels in the gap between the two.
        """
        sample = _shuffled(torch.cat(roles.tests))[:_ROWS_PER_CHECK]
        inputs, targets, weights = (part[sample] for part in self._rows)
        weights = weights / weights.sum().clamp_min(torch.finfo(weights.dtype).tiny)
        masks = roles.mask_of_tests()[:, sample], roles.trains[:, sample]
        held, trained = (mask * weights / mask.sum(0) for mask in masks)
        outputs = self._members(inputs)
        targets = targets.expand(len(held), *targets.shape)
        errors = self._loss.error(outputs.detach(), targets)
        self._set_level((errors * held[..., None]).sum(dim=(0, 1)) + 1e-7)
        gap = (self._loss.fit_loss(outputs, targets, self.level) * (held - trained)).sum()
        self._decay.update(torch.autograd.grad(gap, self._members.parameters)[0])

    def _set_level(self, level: Tensor) -> None:
        self.level = level
        # The easiest target sets the noise, which would otherwise drown it.
        deviation = level.min().sqrt()
        self._masks = 1 + self._recipe.hidden_noise * deviation * self._noise
        self._input_deviation = self._recipe.input_noise * deviation * self._live


def _batches(rows: list[Tensor], batch_size: int) -> Iterator[Tensor]:
    """Yield ``(members, batch_size)`` positions for ever, from each member's own ``rows``."""
    fewest = min(map(len, rows))
    batch_size = min(batch_size, fewest)
    while True:
        shuffled = torch.stack([_shuffled(own)[:fewest] for own in rows])
        yield from shuffled.unfold(1, batch_size, batch_size).unbind(1)


def _shuffled(values: Tensor) -> Tensor:
    return values[torch.randperm(len(values), device=values.device)]


def _slice(pool: Tensor, shape: tuple[int, ...]) -> Tensor:
    start = int(torch.randint(_NOISE_OFFSETS, (), device="cpu"))
    return pool[start : start + torch.Size(shape).numel()].view(shape)
