"""Stochastic variational inference: the minibatches, and the posterior under a softmax."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._data.tensors import identity
from sklaplace._likelihoods.links import log_softmax
from sklaplace._methods.gp.inference.processes import Prior, Process
from sklaplace._progress import bar

#: The length of a natural-gradient step on a minibatch, before the schedule slows it.
NATURAL_RATE = 0.2
_PASSES = 8
# Each logit's curvature is taken alone, which understates that of a difference by up to half.
_STEP = 0.5


@dataclass(frozen=True)
class Schedule:
    """The settings of a minibatch training."""

    n_steps: int
    batch_size: int
    learning_rate: float
    seed: int

    def steps(self, weights: Tensor) -> Iterator[tuple[float, np.ndarray, Tensor]]:
        """Yield each step's learning-rate multiplier, its rows' positions, and their weights.

        Rows are drawn by weight, and weighted so that they stand for all the rows.
        """
        size, generator = self.batch_size, np.random.default_rng(self.seed)
        mass = weights.cpu().numpy().cumsum()
        even = weights.new_full((min(size, len(mass)),), mass[-1] / size)
        with bar(self.n_steps, "Training the GP", "step") as done:
            for step in range(self.n_steps):
                rate_factor = min(1.0, 0.1 + 2 * (1 - step / self.n_steps))
                if len(mass) <= size:
                    yield rate_factor, np.arange(len(mass)), weights
                else:  # One draw from each of `size` equal shares of the weight.
                    places = (np.arange(size) + generator.uniform(size=size)) * (mass[-1] / size)
                    yield rate_factor, mass.searchsorted(places).clip(max=len(mass) - 1), even
                done.update()


@torch.no_grad()
def expected_slopes(
    mean: Tensor, variance: Tensor, labels: Tensor, draws: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the log-likelihood's expected slope, and minus its curvature, in each logit.

    ``draws`` are standard normal: ``(samples, 1 or n, k)``. The expected log-likelihood has the
    first result as its gradient in the mean, and minus half the second in the variance.
    """
    p = log_softmax(mean + variance.sqrt() * draws).exp()
    k, average = mean.shape[1], p.mean(0)
    slope = F.one_hot(labels, p.shape[2]) - average
    return slope[:, -k:], (average - p.square_().mean(0)).clamp_min(0)[:, -k:]


@dataclass(frozen=True)
class Labelled:
    """Rows' points, prior mean logits, labels and weights, and the draws to average over."""

    z: Tensor
    logits: Tensor
    labels: Tensor
    weights: Tensor
    draws: Tensor

    def __getitem__(self, part: slice | Tensor) -> "Labelled":
        z, logits, labels, weights = self.z, self.logits, self.labels, self.weights
        return Labelled(z[part], logits[part], labels[part], weights[part], self.draws)

    def expectations(self, process: Process) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the whitened covariances, and the weighted slopes and curvatures.

        Last comes a surrogate loss, with the gradient in θ of minus the expected log-likelihood.
        """
        a, w = process.prior.whitened(process.root, self.z), self.weights[:, None]
        shift, variance, _ = process.moments(self.z, a)
        slope, curvature = expected_slopes(
            self.logits + shift, variance, self.labels, self.draws[:, None]
        )
        misfit = (w * (0.5 * curvature * variance - slope * shift)).sum()
        return a, w * slope, w * curvature, misfit


def _factors(precision: Tensor) -> Tensor:
    eye = identity(precision.shape[1], precision)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(precision), eye, upper=False)


@torch.no_grad()
def _natural_step(
    process: Process, precision: Tensor, batches: Iterable[tuple[Tensor, ...]], rate: float
) -> tuple[Process, Tensor]:
    """Return the next posterior and its precision, given batches' ``Labelled.expectations``."""
    gradient = -process.mean
    precision = torch.lerp(precision, identity(len(gradient), gradient), rate)
    for a, slope, curvature, _ in batches:
        gradient += a @ slope
        precision += (a * (rate * curvature).T[:, None]) @ a.T
    factors = _factors(precision)
    step = (factors.mT @ (factors @ gradient.T[:, :, None]))[:, :, 0].T
    return replace(process, mean=process.mean + rate * step, factors=factors), precision


@torch.enable_grad()
def learn_kernel(
    prior: Prior, low: Tensor, high: Tensor, rows: Labelled, schedule: Schedule
) -> tuple[Prior, Tensor, Tensor]:
    """Maximise the ELBO in θ, within its bounds, with the inducing points fixed.

    Returns the prior, and the mean and the precision that ``refine_posterior`` takes.
    """
    theta, size, k = prior.theta.clone().requires_grad_(), len(prior.points), rows.logits.shape[1]
    prior, precision = replace(prior, theta=theta), identity(size, theta).repeat(k, 1, 1)
    process = Process(prior, precision[0], theta.new_zeros((size, k)), precision)
    adam = torch.optim.Adam([theta], betas=(0.9, 0.99))
    for rate_factor, positions, weights in schedule.steps(rows.weights):
        batch = replace(rows[torch.tensor(positions, device=theta.device)], weights=weights)
        found = batch.expectations(replace(process, root=prior.root()))
        theta.grad = torch.autograd.grad(found[-1] + prior.kernel.penalty(theta), theta)[0]
        process, precision = _natural_step(process, precision, [found], rate_factor * NATURAL_RATE)
        adam.param_groups[0]["lr"] = rate_factor * schedule.learning_rate
        with torch.device("cpu"):  # Where Adam counts its steps.
            adam.step()
        theta.detach().clamp_(low, high)
    return replace(prior, theta=theta.detach()), process.mean, precision


@torch.no_grad()
def refine_posterior(prior: Prior, mean: Tensor, precision: Tensor, rows: Labelled) -> Process:
    """Take natural-gradient steps on all the rows, which remove the noise that minibatches left.

    ``mean`` and ``precision`` are those of the whitened inducing values, ``(m, k)`` and
    ``(k, m, m)``.
    """
    process = Process(prior, prior.root(), mean, _factors(precision))
    parts = list(slices(len(rows.z), process.memory_per_row + 3 * rows.draws.numel()))
    with bar(_PASSES, "Settling the posterior", "pass") as done:
        for _ in range(_PASSES):
            batches = (rows[part].expectations(process) for part in parts)
            process, precision = _natural_step(process, precision, batches, _STEP)
            done.update()
    return process
