"""Fit a posterior to examples' points: in closed form, or by stochastic variational training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._bridge.seeding import seeded
from sklaplace._core.gaussian import Gaussian
from sklaplace._core.gp.evidence import maximize_marginal_likelihood
from sklaplace._core.gp.kernels import Kernel
from sklaplace._core.gp.posterior import (
    Posterior,
    Prior,
    Process,
    condition_exactly,
    condition_sparsely,
    row_precision,
    spread_points,
    without_own_row,
)
from sklaplace._core.gp.softmax import expected_slopes, settle
from sklaplace._core.links import normal_draws
from sklaplace._core.rows import slices
from sklaplace._estimators.gp.base import ProcessEstimator, require_points, require_room
from sklaplace._estimators.gp.sample import LeftOut, Sample, tuning_size
from sklaplace._estimators.parameters import check_count, is_number
from sklaplace._estimators.problem import Problem
from sklaplace.nets._arithmetic import steady_arithmetic

_MOST_EVIDENCE_ROWS = 800  # Each step of the search inverts a matrix of this side.
_N_DRAWS = 64


@dataclass(frozen=True)
class Observed:
    """A sample's prior ``means`` and points ``z``. The process is fitted in ``unit``s."""

    sample: Sample
    means: Tensor
    z: Tensor
    unit: Tensor
    classifier: bool

    @classmethod
    def of(cls, problem: Problem, sample: Sample, means: Tensor, z: Tensor) -> "Observed":
        """Take the residuals' root mean square as their unit. Logits have their own."""
        if problem.classifier:
            return cls(sample, means, z, z.new_ones(means.shape[1]), True)
        return cls(sample, means, z, problem.mean_square(sample.examples, means).sqrt(), False)

    @property
    def weights(self) -> Tensor:
        return self.sample.examples.weights

    @property
    def residuals(self) -> Tensor:
        return (self.sample.examples.targets - self.means) / self.unit

    def draws(self, seed: int) -> Tensor:
        return normal_draws(_N_DRAWS, len(self.unit), seed, self.z.device)

    def noises(self, noise: Tensor | None) -> list[Any]:
        """Return each target's given noise variance in its unit, or ``None`` for each."""
        return [None] * len(self.unit) if noise is None else list(noise / self.unit**2)

    def left_out(self, posterior: Posterior, noise: Tensor, seed: int) -> tuple[LeftOut, Sample]:
        """Predict some of the rows without themselves. ``noise`` is the posterior's own."""
        sample = self.sample.head(tuning_size(len(self.unit)))
        count, targets = len(sample.examples), sample.examples.targets
        mean, variance, reducible = posterior.moments(self.z[:count])
        mean, weights = mean + self.means[:count], self.weights[:count, None]
        if self.classifier:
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
        latent = without_own_row(Gaussian(mean, variance), reducible, gradient, precision)
        return LeftOut(sample.checksums, latent), sample


def fit_closed_form(
    data: Observed, kernel: Kernel, n_points: int, noise: Tensor | None, seed: int
) -> tuple[Posterior, Tensor]:
    """Return a regression posterior, exact if every row is a point, and its noise variances."""
    z, weights, few = data.z, data.weights, slice(_MOST_EVIDENCE_ROWS)
    require_points(z.device, min(n_points, len(z)), 6 + 2 * len(data.unit))
    processes: list[Process] = []
    found = []
    for y, given in zip(data.residuals.T, data.noises(noise), strict=True):
        theta, level = maximize_marginal_likelihood(kernel, z[few], y[few], weights[few], given)
        prior = Prior(kernel, theta, spread_points(kernel, theta, z, n_points, seed))
        precision = row_precision(level, weights)
        if len(z) <= n_points:
            processes.append(condition_exactly(prior, y, precision))
        else:
            processes.append(condition_sparsely(prior, z, y, precision))
        found.append(level)
    return Posterior(tuple(processes), data.unit), torch.stack(found)


class VariationalEstimator(ProcessEstimator):
    """A Gaussian process that GPyTorch trains."""

    n_inducing: Any
    max_iter: int
    batch_size: int
    learning_rate: float

    def _check_parameters(self) -> None:
        super()._check_parameters()
        for name in ("n_inducing", "max_iter", "batch_size"):
            check_count(name, getattr(self, name))
        if not (is_number(self.learning_rate) and self.learning_rate > 0):
            raise ValueError(
                f"learning_rate must be a positive, finite number; got {self.learning_rate!r}."
            )
        self._trainer()

    def _trainer(self) -> ModuleType:
        try:
            import sklaplace._core.gp.training as training
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("gpytorch", "linear_operator"):
                raise
            raise ModuleNotFoundError(
                f'{type(self).__name__} is trained with GPyTorch. Run pip install ".[gp]" in '
                "sklaplace's folder, or pip install gpytorch.",
                name="gpytorch",
            ) from error
        return training

    def _inspect(self, problem: Problem) -> None:
        self._require_room(problem.training.weights, problem.network.n_outputs)

    def _require_room(self, weights: Tensor, k: int) -> None:
        """Refuse settings that do not fit, for ``k`` outputs and rows with these weights."""
        points, batch = (min(int(n), len(weights)) for n in (self.n_inducing, self.batch_size))
        require_points(weights.device, points, 12 * (k + 1))
        numbers = batch * (points * (12 + 4 * k) + 4 * 8 * k)
        require_room(weights.device, numbers, f"A batch of {batch:,} rows", "Lower batch_size")

    def _infer(self, problem: Problem) -> None:
        super()._infer(problem)
        self.n_iter_ = int(self.max_iter)

    def _train(
        self,
        data: Observed,
        kernel: Kernel,
        noise: Tensor | None,
        seed: int,
        *,
        variance: float,
        move_points: bool,
        locate: Callable[[np.ndarray], Tensor] | None = None,
        extra: Sequence[dict[str, Any]] = (),
    ) -> list[Any]:
        """Return the trained models. ``locate`` gives rows' points, if ``extra`` moves them."""
        training, z, k = self._trainer(), data.z, len(data.unit)
        self._require_room(data.weights, k)
        targets = data.sample.examples.targets if data.classifier else data.residuals
        means = data.means if data.classifier else torch.zeros_like(data.means)

        def batch(positions: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
            index = torch.tensor(positions, device=z.device)
            return z[index] if locate is None else locate(positions), means[index], targets[index]

        theta, low, high = kernel.start(z, variance)
        prior = Prior(kernel, theta, spread_points(kernel, theta, z, int(self.n_inducing), seed))
        options = {
            "n_outputs": k if data.classifier else 1,
            "move_points": move_points and (len(z) > self.n_inducing or locate is not None),
            "classifier": data.classifier,
        }
        schedule = training.Schedule(
            int(self.max_iter), int(self.batch_size), float(self.learning_rate), seed
        )
        with seeded(seed, z.device), steady_arithmetic():
            models = [
                training.Variational(prior, low, high, noise=given, **options)
                for given in ([None] if data.classifier else data.noises(noise))
            ]
            training.train(models, batch, data.weights, schedule, extra)
        return models


def finish(data: Observed, models: list[Any], seed: int) -> tuple[Posterior, Tensor]:
    """Return the posterior, on all the rows, under trained models' priors; and their noise."""
    noise = torch.stack([model.log_noise.detach().exp() for model in models])
    if data.classifier:
        labels, (mean, precision) = data.sample.examples.targets, models[0].whitened()
        evidence = data.z, data.means, labels, data.weights, data.draws(seed)
        return Posterior((settle(models[0].prior(), mean, precision, *evidence),), data.unit), noise
    processes = [
        condition_sparsely(model.prior(), data.z, y, row_precision(level, data.weights))
        for model, y, level in zip(models, data.residuals.T, noise, strict=True)
    ]
    return Posterior(tuple(processes), data.unit), noise
