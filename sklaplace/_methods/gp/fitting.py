"""Fit a posterior to examples' points: in closed form, or variationally for logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.holdout import Folds, complements
from sklaplace._data.memory import require_memory, total_memory
from sklaplace._data.rows import slices
from sklaplace._likelihoods.gaussian import Gaussian, concatenate
from sklaplace._likelihoods.links import normal_draws
from sklaplace._methods.gp.inference.kernels import Kernel
from sklaplace._methods.gp.inference.processes import (
    Prior,
    Process,
    Processes,
    condition_exactly,
    condition_sparsely,
    leave_one_out,
    maximize_marginal_likelihood,
    pick_points,
    row_precision,
)
from sklaplace._methods.gp.inference.stochastic import (
    Labelled,
    Schedule,
    expected_slopes,
    learn_kernel,
    refine_posterior,
)
from sklaplace._methods.gp.posterior import HeldOutLatent, Sample, tuning_size
from sklaplace._training.context import FitContext

_MOST_EVIDENCE_ROWS = 800  # Each step of the search inverts a matrix of this side.
_N_DRAWS, _N_FOLDS = 64, 5


@dataclass(frozen=True)
class ProcessData:
    """A sample with its prior ``means`` and kernel inputs ``z``. ``unit`` scales the residuals."""

    sample: Sample
    means: Tensor
    z: Tensor
    unit: Tensor
    classifier: bool

    @classmethod
    def of(cls, context: FitContext, sample: Sample, means: Tensor, z: Tensor) -> "ProcessData":
        """Take the residuals' root mean square as their unit, or 1 for logits."""
        if context.classifier:
            return cls(sample, means, z, z.new_ones(means.shape[1]), True)
        return cls(sample, means, z, context.mean_square(sample.examples, means).sqrt(), False)

    def take(self, positions: np.ndarray) -> "ProcessData":
        """Return some of the rows, in the same unit."""
        index, sample = torch.tensor(positions, device=self.z.device), self.sample.take(positions)
        return replace(self, sample=sample, means=self.means[index], z=self.z[index])

    @property
    def weights(self) -> Tensor:
        return self.sample.examples.weights

    @property
    def residuals(self) -> Tensor:
        return (self.sample.examples.targets - self.means) / self.unit

    def draws(self, seed: int) -> Tensor:
        return normal_draws(_N_DRAWS, len(self.unit), seed, self.z.device)

    def labelled(self, seed: int) -> Labelled:
        labels = self.sample.examples.targets
        return Labelled(self.z, self.means, labels, self.weights, self.draws(seed))

    def noises(self, noise: Tensor | None) -> list[Any]:
        """Return each target's given noise variance in its unit, or ``None`` for each."""
        return [None] * len(self.unit) if noise is None else list(noise / self.unit**2)

    def left_out(
        self, posterior: Processes, noise: Tensor | None, seed: int
    ) -> tuple[HeldOutLatent, Sample]:
        """Return leave-one-out predictions for some rows. ``noise`` is None for a classifier."""
        sample = self.sample.head(tuning_size(len(self.unit)))
        count, targets = len(sample.examples), sample.examples.targets
        mean, variance, reducible = posterior.moments(self.z[:count])
        mean, weights = mean + self.means[:count], self.weights[:count, None]
        if noise is None:
            draws = self.draws(seed)[:, None]
            pairs = [
                torch.stack(expected_slopes(mean[part], variance[part], targets[part], draws))
                for part in slices(count, 3 * draws.numel())
            ]
            # Labels repeat by chance, so one of the copies is left out and not all of them.
            gradient, precision = torch.cat(pairs, 1) * weights.clamp_max(1)
            precision = precision.minimum(0.9 / reducible)  # The curvature is only local.
        else:
            precision = row_precision(noise, weights) / self.unit**2
            gradient = precision * (targets - mean)
        latent = leave_one_out(Gaussian(mean, variance), reducible, gradient, precision)
        return HeldOutLatent(sample.checksums, latent), sample

    def splits(self) -> Folds:
        """Return the splits that ``cv`` and ``groups`` come to on these rows; none without them."""
        holdout = self.sample.examples.holdout
        if holdout is None or len(self.z) < 2:
            return []
        return holdout.splits() or complements(holdout.blocks(_N_FOLDS))

    def out_of_fold(
        self, fit: Callable[["ProcessData"], Processes]
    ) -> tuple[HeldOutLatent, Sample]:
        """Predict some rows by processes that were ``fit`` without their groups or their times."""
        splits, parts = self.splits(), []
        for train, test in splits:
            tested = self.take(test)
            mean, variance, _ = fit(self.take(train)).moments(tested.z)
            parts.append(Gaussian(mean + tested.means, variance))
        return gathered(self.sample, [test for _, test in splits], parts)


def gathered(
    sample: Sample, tests: list[np.ndarray], parts: list[Gaussian]
) -> tuple[HeldOutLatent, Sample]:
    """Join the folds' predictions in the sample's order, and keep as many as tuning takes."""
    positions, latent = np.concatenate(tests), concatenate(parts)
    order = positions.argsort()[: tuning_size(latent.mean.shape[1])]
    sample, index = sample.take(positions[order]), torch.tensor(order, device=latent.mean.device)
    return HeldOutLatent(
        sample.checksums, Gaussian(latent.mean[index], latent.variance[index])
    ), sample


def fit_closed_form(
    data: ProcessData, kernel: Kernel, n_points: int, noise: Tensor | None, seed: int
) -> tuple[Processes, Tensor]:
    """Return a regression posterior, exact if every row is a point, and its noise variances."""
    z, weights, few = data.z, data.weights, slice(_MOST_EVIDENCE_ROWS)
    _require_points(z.device, min(n_points, len(z)), 6 + 2 * len(data.unit))
    processes: list[Process] = []
    found = []
    for y, given in zip(data.residuals.T, data.noises(noise), strict=True):
        theta, level = maximize_marginal_likelihood(kernel, z[few], y[few], weights[few], given)
        prior = Prior(kernel, theta, pick_points(kernel, theta, z, n_points, seed))
        precision = row_precision(level, weights)
        if len(z) <= n_points:
            processes.append(condition_exactly(prior, y, precision))
        else:
            processes.append(condition_sparsely(prior, z, y, precision))
        found.append(level)
    return Processes(tuple(processes), data.unit), torch.stack(found)


def fit_softmax(data: ProcessData, kernel: Kernel, n_points: int, schedule: Schedule) -> Processes:
    """Return a variational posterior over the logits, on points that are some of the rows."""
    require_batches(data.weights, n_points, schedule.batch_size, len(data.unit))
    (theta, low, high), rows = kernel.start(data.z, 1.0), data.labelled(schedule.seed)
    prior = Prior(kernel, theta, pick_points(kernel, theta, data.z, n_points, schedule.seed))
    process = refine_posterior(*learn_kernel(prior, low, high, rows, schedule), rows)
    return Processes((process,), data.unit)


def require_batches(weights: Tensor, n_points: int, batch_size: int, k: int) -> None:
    """Refuse a training that does not fit, for ``k`` outputs and rows with these weights."""
    points, batch = (min(int(n), len(weights)) for n in (n_points, batch_size))
    _require_points(weights.device, points, 12 * (k + 1))
    needed = 8 * batch * (points * (12 + 4 * k) + 4 * 8 * k)
    what, remedy = f"A batch of {batch:,} rows", "Lower n_inducing or batch_size"
    require_memory(needed, total_memory(weights.device), what, remedy)


def _require_points(device: torch.device, count: int, copies: int) -> None:
    """Refuse more inducing points than fit, given how many square matrices of them are held."""
    available, what = total_memory(device), f"A Gaussian process on {count:,} points"
    most = int(math.sqrt(available / (16 * copies)))
    require_memory(8 * copies * count**2, available, what, f"Use n_inducing={most} or fewer")
