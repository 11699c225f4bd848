"""What the Gaussian processes that GPyTorch trains have in common."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._checks import check_count, check_option, check_positive
from sklaplace._extras import missing_extra
from sklaplace._methods.gp.estimator import ProcessEstimator
from sklaplace._methods.gp.fitting import ProcessData, require_batches
from sklaplace._methods.gp.inference.kernels import Part, Sum
from sklaplace._methods.gp.inference.processes import (
    Prior,
    Processes,
    condition_sparsely,
    pick_points,
    row_precision,
)
from sklaplace._methods.gp.inference.stochastic import Schedule, refine_posterior
from sklaplace._training.arithmetic import steady_arithmetic
from sklaplace._training.context import FitContext
from sklaplace._training.seeding import seeded


class VariationalEstimator(ProcessEstimator):
    """A Gaussian process that GPyTorch trains."""

    def _check_parameters(self) -> None:
        super()._check_parameters()
        for name in ("n_inducing", "max_iter", "batch_size"):
            check_count(name, getattr(self, name))
        check_positive("learning_rate", self.learning_rate)
        self._trainer()
        check_option("kernel", self.kernel, ("matern", "rbf"))

    def _trainer(self) -> ModuleType:
        """Return the module that imports GPyTorch, and silences its warnings as it does so."""
        try:
            import sklaplace._methods.gp.inference.training as training
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("gpytorch", "linear_operator"):
                raise
            raise missing_extra("gpytorch", "gp", type(self).__name__) from error
        return training

    def _inspect(self, context: FitContext) -> None:
        k = context.network.n_outputs
        require_batches(context.training.weights, self.n_inducing, self.batch_size, k)

    def _train_processes(
        self,
        data: ProcessData,
        noise: Tensor | None,
        seed: int,
        locate: Callable[[np.ndarray], Tensor] | None = None,
        extra: Sequence[dict[str, Any]] = (),
    ) -> list[Any]:
        """Train GPyTorch's models. ``locate`` recomputes the points as ``extra`` weights train."""
        training, z, k = self._trainer(), data.z, len(data.unit)
        require_batches(data.weights, self.n_inducing, self.batch_size, k)
        targets = data.sample.examples.targets if data.classifier else data.residuals
        means = data.means if data.classifier else torch.zeros_like(data.means)

        def batch(positions: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
            index = torch.tensor(positions, device=z.device)
            return z[index] if locate is None else locate(positions), means[index], targets[index]

        kernel = Sum((Part(self.kernel, 0, z.shape[1]),))
        theta, low, high = kernel.start(z, 4.0 if data.classifier else 1.0)
        prior = Prior(kernel, theta, pick_points(kernel, theta, z, int(self.n_inducing), seed))
        options = {
            "n_outputs": k if data.classifier else 1,
            "move_points": len(z) > self.n_inducing or locate is not None,
            "classifier": data.classifier,
        }
        n_steps, batch_size = int(self.max_iter), int(self.batch_size)
        schedule = Schedule(n_steps, batch_size, float(self.learning_rate), seed)
        with seeded(seed, z.device), steady_arithmetic():
            models = [
                training.Variational(prior, low, high, noise=given, **options)
                for given in ([None] if data.classifier else data.noises(noise))
            ]
            training.train(models, batch, data.weights, schedule, extra)
        return models


def condition_on_all_rows(
    data: ProcessData, models: list[Any], seed: int
) -> tuple[Processes, Tensor | None]:
    """Return the posterior under the trained models' priors, and a regression's noise variances.

    It is plain tensors, so a fitted estimator holds nothing of GPyTorch's.
    """
    if data.classifier:
        mean, precision = models[0].whitened()
        process = refine_posterior(models[0].prior(), mean, precision, data.labelled(seed))
        return Processes((process,), data.unit), None
    noise = torch.stack([model.log_noise.detach().exp() for model in models])
    processes = [
        condition_sparsely(model.prior(), data.z, y, row_precision(level, data.weights))
        for model, y, level in zip(models, data.residuals.T, noise, strict=True)
    ]
    return Processes(tuple(processes), data.unit), noise
