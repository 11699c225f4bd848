"""The steps of training: noisy minibatches, and checks on held-out rows."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sklaplace._network.adam import Adam
from sklaplace.nets._penalties import Penalty
from sklaplace.nets._sam import ascent, replayable
from sklaplace.nets._tabular.decay import WeightDecay
from sklaplace.nets._tabular.embedding import SPIKE, PiecewiseLinearEncoding
from sklaplace.nets._tabular.layers import GATE
from sklaplace.nets._tabular.losses import GaussianLoss, Loss
from sklaplace.nets._tabular.members import Members
from sklaplace.nets._tabular.recipe import Recipe
from sklaplace.nets._tabular.roles import Probe
from sklaplace.nets._terms import Outliers, Step

_GATE_RATE = 5
_NOISE_OFFSETS = 2**16
_ROWS_PER_PASS = 1024
_STEPS_PER_LOOKUP = 64


class EmbeddedTable(NamedTuple):
    """The training rows on the training device, and the kind of each of their inputs."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor
    kind: Tensor


class MemberBatch(NamedTuple):
    """Each member's rows for one step, which are looked up for many steps at once.

    ``positions`` are flat, ``weights`` are ``(members, 1, rows)``, and ``shares`` are those over
    the number of rows.
    """

    positions: Tensor
    targets: Tensor
    weights: Tensor
    shares: Tensor


class Extras(NamedTuple):
    """Penalties with their outliers, what turns those into inputs, and SAM's settings."""

    penalties: list[tuple[Penalty, Outliers | None]]
    embedding: PiecewiseLinearEncoding
    rho: float
    adaptive: bool


class Reading(NamedTuple):
    """The members' outputs for a probe's rows, and their mean errors: one for each target."""

    probe: Probe
    outputs: Tensor
    held_out: Tensor
    trained_on: Tensor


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
        self.members, self._rows, self.loss, self.recipe = members, rows, loss, recipe
        self._extras = extras
        self._adam = Adam(members.parameters, torch.where(members.kind == GATE, _GATE_RATE, 1.0))
        self._decay = WeightDecay(members, recipe.n_rows, recipe.decay_factor)
        # Noise smooths, and a spike is there because its column is not smooth.
        self._noisy = (rows.inputs.any(dim=0) & (rows.kind != SPIKE)).float()
        # Fresh random numbers would cost more than the rest of a step, so steps slice a pool.
        size = members.n_members * recipe.batch_size * max(recipe.width, len(self._noisy))
        self._noise = rows.inputs.new_empty(size + _NOISE_OFFSETS).normal_()
        self._masks = torch.empty_like(self._noise)
        self._set_level(rows.inputs.new_full((1,), loss.first_level))

    def batches(self, trains: Tensor) -> Iterator[MemberBatch]:
        """Yield batches for ever, from each member's row of a mask."""
        rows = [own.nonzero()[:, 0] for own in trains]
        fewest, size = min(map(len, rows)), self.recipe.batch_size
        size, n_passes = min(size, fewest), math.ceil(16 * size / fewest)
        while True:  # A few rows are shuffled for several passes at once.
            passes = [_shuffled(own, n_passes)[:, :fewest] for own in rows]
            steps = torch.stack(passes).flatten(1).unfold(1, size, size).transpose(0, 1)
            for part in steps.contiguous().split(_STEPS_PER_LOOKUP):
                targets, weights = self._rows.targets[part], self._rows.weights[part][:, :, None]
                yield from map(MemberBatch, part.flatten(1), targets, weights, weights / size)

    def step(self, batch: MemberBatch, learning_rate: float) -> None:
        """Move the members' parameters once."""
        gradient = self._sharp_gradient(batch) if self._extras.rho else self._gradient(batch)
        gradient.addcmul_(self.members.parameters, self._decay.strength)
        self._adam.step(gradient, learning_rate)
        self.members.keep_monotone()

    def read(self, probe: Probe) -> Reading:
        """Run the members on a probe's rows, without noise."""
        outputs = self.members(self._inputs(probe.rows))
        errors = self.loss.error(outputs, self._rows.targets[probe.rows])
        means = ((errors * share).sum(dim=(0, 2)) for share in self._shares(probe))
        return Reading(probe, outputs, *means)

    def adapt(self, reading: Reading) -> None:
        """Re-estimate the noise and the weight decay from what ``read`` has just returned."""
        self._set_level(reading.held_out + 1e-7)
        targets = self._rows.targets[reading.probe.rows]
        gradient = self.loss.gradient(reading.outputs, targets, self.level)
        gradient[:, self.loss.n_predictions :] = 0  # The gap is the mean's, under fixed noise.
        held_out, trained_on = self._shares(reading.probe)
        self._decay.update(self.members.backward(gradient.mul_(held_out - trained_on)))

    def outputs(self, positions: Tensor) -> Tensor:
        """Return every member's outputs for some rows, ``(members, rows, outputs)``."""
        parts = (
            part.expand(self.members.n_members, -1) for part in positions.split(_ROWS_PER_PASS)
        )
        return torch.cat([self.members(self._inputs(part)).mT for part in parts], dim=1)

    def _inputs(self, positions: Tensor) -> Tensor:
        rows = self._rows.inputs.index_select(0, positions.flatten())
        return rows.view(self.members.n_members, -1, rows.shape[1])

    def _shares(self, probe: Probe) -> list[Tensor]:
        """Return the rows' weights in the mean held-out error, and in the mean training error."""
        both = (self._rows.weights[probe.rows] * mask for mask in probe[1:])
        return [(weights / weights.sum().clamp_min(1e-30))[:, None] for weights in both]

    def _sharp_gradient(self, batch: MemberBatch) -> Tensor:
        """Return each member's gradient at the worst point nearby, under the same noise."""
        theta, member = self.members.parameters, self.members.member_index
        start = theta.clone()
        with replayable([theta]):
            gradient = self._gradient(batch)
        length, direction = ascent(start, gradient, self._extras.adaptive)
        parts = length.split([tensor.numel() for tensor in self.members.tensors])
        lengths = torch.cat([part.view(len(batch.weights), -1) for part in parts], 1).norm(dim=1)
        theta += self._extras.rho * direction / lengths.clamp_min(1e-12)[member]
        gradient = self._gradient(batch)
        theta.copy_(start)
        return gradient

    def _gradient(self, batch: MemberBatch) -> Tensor:
        noisy = self._inputs(batch.positions)
        noisy.addcmul_(_slice(self._noise, noisy.shape), self._input_deviation)
        hidden = len(noisy), self.recipe.width, noisy.shape[1]
        masks = partial(_slice, self._masks, hidden) if self.recipe.hidden_noise else None
        with torch.set_grad_enabled(bool(self._extras.penalties)):
            outputs = self.members(noisy, masks)
        gradient = self.loss.gradient(outputs.detach(), batch.targets, self.level)
        self.members.backward(gradient.mul_(batch.shares))
        if self._extras.penalties:
            self._add_penalties(outputs, batch.weights[:, 0])
        return self.members.gradient

    @torch.enable_grad()
    def _add_penalties(self, outputs: Tensor, weights: Tensor) -> None:
        def outputs_at(rows: Tensor) -> Tensor:
            embedded = self._extras.embedding(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])
            return self.members(embedded, on_axes=False).mT

        step = Step(
            outputs=lambda: outputs[:, : self.loss.n_predictions].mT,
            outputs_at=outputs_at,
            weights=weights,
            parameters=self.members.tensors,
            noise=self.level.sqrt() if isinstance(self.loss, GaussianLoss) else None,
        )
        terms = [penalty._loss(step, pool) for penalty, pool in self._extras.penalties]
        torch.stack(terms).sum().backward(inputs=self.members.tensors)

    def _set_level(self, level: Tensor) -> None:
        self.level = level
        # The easiest target sets the noise, which would otherwise drown it.
        deviation = level.min().sqrt()
        torch.mul(self._noise, self.recipe.hidden_noise * deviation, out=self._masks).add_(1)
        self._input_deviation = self.recipe.input_noise * deviation * self._noisy


def _shuffled(values: Tensor, n_times: int) -> Tensor:
    draws = torch.rand(n_times, len(values), dtype=torch.float64, device=values.device)
    return values[draws.argsort(dim=1)]


def _slice(pool: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a random run of the pool, with three axes."""
    start = int(torch.randint(_NOISE_OFFSETS, (), device="cpu"))
    return pool.as_strided(shape, (shape[1] * shape[2], shape[2], 1), start)
