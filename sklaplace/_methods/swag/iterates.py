"""Continue training a network by SGD at a constant rate, and collect the iterates' moments."""

import copy
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import batch_size
from sklaplace._likelihoods.base import Likelihood
from sklaplace._network.copying import copying_memo
from sklaplace._network.network import Network
from sklaplace._progress import bar

_MOMENTUM = 0.9
_N_PROBES = 16  # Batches that the curvature and the weight decay are estimated from.
_STEPS_PER_FETCH = 64
_MONITORED_ROWS = 256
_MOST_NORM_ROWS = 20_000
#: The automatic rate aims at iterates whose loss is this far above the minimum, in nats a row.
_EXCESS = 0.02
_BACK_OFF, _N_ATTEMPTS = 3, 12


@dataclass(frozen=True)
class SGDSchedule:
    """How SGD runs. With no ``learning_rate``, it finds a safe one.

    ``redraw`` is for a network that is held in place by a regulariser which SGD cannot replay, and
    would overfit without it. Each batch's targets are then drawn from the trained network's own
    predictions, which keeps the minimum where it is, and the gradient's noise as it should be.
    """

    learning_rate: float | None
    batch_size: int
    n_iterates: int
    steps_per_iterate: int
    rank: int
    redraw: bool = False


class IterateMoments:
    """The running mean and population variance of vectors, and the last ``rank`` of them."""

    def __init__(self, like: Tensor, rank: int) -> None:
        self.mean, self._squares = torch.zeros_like(like), torch.zeros_like(like)
        self._latest: deque[Tensor] = deque(maxlen=rank)
        self._count = 0

    def add(self, vector: Tensor) -> None:
        self._count += 1
        gap = vector - self.mean
        self.mean += gap / self._count
        self._squares.addcmul_(gap, vector - self.mean)
        self._latest.append(vector)

    @property
    def variance(self) -> Tensor:
        return self._squares / self._count

    def deviations(self, order: Tensor) -> Tensor:
        """Pop the last vectors, and return them centred, with their elements in ``order``."""
        result = self.mean.new_empty((len(self._latest), len(order)))
        for row in result:
            row.copy_((self._latest.popleft() - self.mean)[order])
        return result


class _Minibatch(NamedTuple):
    x: Tensor
    targets: Tensor
    likelihood: Likelihood


class Descent:
    """SGD with momentum on the mean negative log-likelihood, on a copy in training mode.

    Rows are drawn in proportion to their weights, so a whole weight is the same as repeating a
    row. Dropout and new targets draw from torch's global generator. Only the weights in ``names``
    move, and ``likelihood`` covers all the examples.
    """

    def __init__(
        self,
        network: Network,
        names: list[str],
        examples: Examples,
        likelihood: Likelihood,
        schedule: SGDSchedule,
        seed: int,
    ) -> None:
        self._trained = network
        self._network = copy.deepcopy(network, copying_memo(network.module))
        module = self._network.module.train()
        self._widened = any(p.is_floating_point() and p.itemsize < 4 for p in module.parameters())
        if self._widened:  # Half precision would round most steps away.
            module.float()
        self._weights = [module.get_parameter(name).requires_grad_() for name in names]
        self._likelihood, self._schedule = likelihood, schedule
        self._size = schedule.batch_size
        self._batches = _fetch(examples, self._size, np.random.default_rng(seed))
        self._start = torch.cat([weight.detach().flatten().double() for weight in self._weights])

    @property
    def norms(self) -> list[str]:
        """The submodules that update running statistics in training."""
        return [
            name
            for name, part in self._network.module.named_modules()
            if part.training and getattr(part, "track_running_stats", False)
        ]

    @torch.enable_grad()
    def run(self) -> tuple[IterateMoments, float]:
        """Return the iterates' moments, and the learning rate."""
        given = self._schedule.learning_rate
        safe, decay = self._calibrate()
        monitored = [self._draw() for _ in range(math.ceil(_MONITORED_ROWS / self._size))]
        first = self._mean_loss(monitored)
        if not math.isfinite(first + safe + decay):
            raise ValueError(
                "The network's loss or its gradient overflows, or is NaN, on the training rows. "
                "Check them for extreme values, and scale the inputs and the targets."
            )
        limit = first + max(first, 1) * (0.25 if given is None else 100)
        rates = [safe / _BACK_OFF**n for n in range(_N_ATTEMPTS)] if given is None else [given]
        for rate in rates:
            moments = IterateMoments(self._start, self._schedule.rank)
            for iterate in self._iterates(rate, decay):
                if not self._mean_loss(monitored) <= limit:
                    break
                moments.add(iterate)
            else:
                return moments, rate
        remedy = "Scale the inputs and the targets, or raise batch_size."
        if given is not None:
            remedy = f"Lower it, or leave it as 'auto', which starts from {safe:.2g} here."
        raise ValueError(f"SWAG's iterates diverged at learning_rate={rates[-1]:.2g}. {remedy}")

    def _calibrate(self) -> tuple[float, float]:
        """Return a safe learning rate, and the weight decay that best explains the weights.

        For a quadratic loss whose Hessian is the Fisher F, SGD's stationary loss exceeds the
        minimum by rate · tr F / (4 · batch · (1 − momentum)). A rate of at most 1 / tr F is stable.
        The decay is the one that cancels the gradient along the weights, as training's did.
        """
        trace, slope = 0.0, 0.0
        for _ in range(_N_PROBES):
            outputs, targets, likelihood = self._forward(self._draw())
            probe = likelihood.draw_gradients(outputs.detach())
            trace += float(self._gradient(outputs, probe, retain=True).square().sum())
            ascent = likelihood.gradient(outputs.detach(), targets)
            slope += float(self._gradient(outputs, ascent) @ self._start)
        count, norm = _N_PROBES * self._size, float(self._start.square().sum())
        reach = min(4 * self._size * (1 - _MOMENTUM) * _EXCESS, 1)
        decay = 0.0 if self._schedule.redraw else max(slope, 0) / count / (norm or 1)
        return (reach * count / trace if trace else 0.0), decay

    def _iterates(self, rate: float, decay: float) -> Iterator[Tensor]:
        position, velocity = self._start.clone(), torch.zeros_like(self._start)
        set_weights(self._weights, position)
        with bar(self._schedule.n_iterates, "Collecting iterates", "iterate") as done:
            for _ in range(self._schedule.n_iterates):
                for _ in range(self._schedule.steps_per_iterate):
                    outputs, targets, likelihood = self._forward(self._draw())
                    ascent = likelihood.gradient(outputs.detach(), targets) / self._size
                    velocity.mul_(_MOMENTUM).add_(self._gradient(outputs, ascent))
                    position.add_(velocity.sub_(position, alpha=decay), alpha=rate)
                    set_weights(self._weights, position)
                yield position.clone()
                done.update()

    def _draw(self) -> _Minibatch:
        x, targets, positions = next(self._batches)
        likelihood = self._likelihood[positions]
        if self._schedule.redraw:
            targets = likelihood.draw_targets(self._trained(x.clone()).double())
        x = x.float() if self._widened and x.is_floating_point() else x
        return _Minibatch(x, targets, likelihood)

    def _forward(self, batch: _Minibatch) -> tuple[Tensor, Tensor, Likelihood]:
        return self._network(batch.x.clone()).double(), batch.targets, batch.likelihood

    def _gradient(self, outputs: Tensor, vectors: Tensor, *, retain: bool = False) -> Tensor:
        parts = torch.autograd.grad(
            outputs, self._weights, vectors, retain_graph=retain, materialize_grads=True
        )
        return torch.cat([part.detach().to_dense().flatten() for part in parts]).double()

    @torch.no_grad()
    def _mean_loss(self, batches: list[_Minibatch]) -> float:
        """Return the negative log-likelihood a row, less that of a perfect fit."""
        total = 0.0
        for batch in batches:
            outputs, targets, likelihood = self._forward(batch)
            total += float(likelihood.excess_loss(outputs, targets).mean())
        return total / len(batches)


def _fetch(examples: Examples, size: int, rng: np.random.Generator) -> Iterator[tuple[Tensor, ...]]:
    """Yield batches' rows, targets and positions for ever. Many go to the device at once."""
    cumulative, width = examples.weights.cpu().numpy().cumsum(), examples.rows.data.shape[1:]
    n_rows = size * min(_STEPS_PER_FETCH, batch_size(size * math.prod(width)))
    while True:
        positions = _rows_at(cumulative, rng.random(n_rows))
        some = examples.take(positions)
        x = some.rows.tensor()
        parts = x, some.targets, torch.tensor(positions, device=x.device)
        yield from zip(*(part.split(size) for part in parts), strict=True)


def _rows_at(cumulative: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the rows that lie at some shares of the total weight, given its running sum."""
    return np.searchsorted(cumulative[:-1], shares * cumulative[-1], side="right")


def _weighted_batches(network: Network, cumulative: np.ndarray) -> list[np.ndarray]:
    """Return shuffled batches that hold each row as often as its weight says, up to a bound."""
    count = min(max(round(cumulative[-1]), len(cumulative), 2), _MOST_NORM_ROWS)
    positions = _rows_at(cumulative, (np.random.default_rng(0).permutation(count) + 0.5) / count)
    size = max(batch_size(network.memory_per_row), 32)
    return np.array_split(positions, math.ceil(count / size))


@torch.no_grad()
def set_weights(weights: Sequence[Tensor], vector: Tensor) -> None:
    """Copy a flat vector into the weights."""
    for weight, part in zip(weights, vector.split([w.numel() for w in weights]), strict=True):
        weight.copy_(part.view(weight.shape))


@torch.no_grad()
def refresh_norms(network: Network, names: list[str], examples: Examples) -> None:
    """Measure the running statistics of the named submodules anew, with dropout off."""
    if not names:
        return
    norms = [network.module.get_submodule(name).train() for name in names]
    momenta = [norm.momentum for norm in norms]
    for index, batch in enumerate(
        _weighted_batches(network, examples.weights.cpu().numpy().cumsum())
    ):
        for norm in norms:
            vars(norm)["momentum"] = 1 / (index + 1)
        network(examples.rows.take(batch).tensor())
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
