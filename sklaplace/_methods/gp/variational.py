"""What the Gaussian processes that GPyTorch trains have in common."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._checks import (
    check_count,
    check_positive,
)
from sklaplace._methods.gp.estimator import ProcessEstimator
from sklaplace._methods.gp.fitting import Observed, require_batches
from sklaplace._methods.gp.inference.kernels import Kernel
from sklaplace._methods.gp.inference.processes import (
    Prior,
    Processes,
    condition_sparsely,
    row_precision,
    spread_points,
)
from sklaplace._methods.gp.inference.schedule import Schedule
from sklaplace._methods.gp.inference.softmax import settle
from sklaplace._training.arithmetic import steady_arithmetic
from sklaplace._training.problem import Problem
from sklaplace._training.seeding import seeded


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
        check_positive("learning_rate", self.learning_rate)
        self._trainer()

    def _trainer(self) -> ModuleType:
        try:
            import sklaplace._methods.gp.inference.training as training
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("gpytorch", "linear_operator"):
                raise
            raise ModuleNotFoundError(
                f"{type(self).__name__} is trained with GPyTorch. Install the extra "
                "sklaplace[gp], or run: pip install gpytorch",
                name="gpytorch",
            ) from error
        return training

    def _inspect(self, problem: Problem) -> None:
        k = problem.network.n_outputs
        require_batches(problem.training.weights, self.n_inducing, self.batch_size, k)

    def _train_processes(
        self,
        data: Observed,
        kernel: Kernel,
        noise: Tensor | None,
        seed: int,
        *,
        variance: float,
        locate: Callable[[np.ndarray], Tensor] | None = None,
        extra: Sequence[dict[str, Any]] = (),
    ) -> list[Any]:
        """Return the trained models. ``locate`` gives rows' points, if ``extra`` moves them."""
        training, z, k = self._trainer(), data.z, len(data.unit)
        require_batches(data.weights, self.n_inducing, self.batch_size, k)
        targets = data.sample.examples.targets if data.classifier else data.residuals
        means = data.means if data.classifier else torch.zeros_like(data.means)

        def batch(positions: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
            index = torch.tensor(positions, device=z.device)
            return z[index] if locate is None else locate(positions), means[index], targets[index]

        theta, low, high = kernel.start(z, variance)
        prior = Prior(kernel, theta, spread_points(kernel, theta, z, int(self.n_inducing), seed))
        options = {
            "n_outputs": k if data.classifier else 1,
            "move_points": len(z) > self.n_inducing or locate is not None,
            "classifier": data.classifier,
        }
        schedule = Schedule(
            int(self.max_iter), int(self.batch_size), float(self.learning_rate), seed
        )
        with seeded(seed, z.device), steady_arithmetic():
            models = [
                training.Variational(prior, low, high, noise=given, **options)
                for given in ([None] if data.classifier else data.noises(noise))
            ]
            training.train(models, batch, data.weights, schedule, extra)
        return models


def finish(data: Observed, models: list[Any], seed: int) -> tuple[Processes, Tensor | None]:
    """Return the posterior, on all the rows, under trained models' priors; and any noise.

    It is plain tensors, so a fitted estimator holds nothing of GPyTorch's.
    """
    if data.classifier:
        mean, precision = models[0].whitened()
        process = settle(models[0].prior(), mean, precision, data.labelled(seed))
        return Processes((process,), data.unit), None
    noise = torch.stack([model.log_noise.detach().exp() for model in models])
    processes = [
        condition_sparsely(model.prior(), data.z, y, row_precision(level, data.weights))
        for model, y, level in zip(models, data.residuals.T, noise, strict=True)
    ]
    return Processes(tuple(processes), data.unit), noise
