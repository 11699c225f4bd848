"""Stochastic variational training. The only module that imports GPyTorch: import it late."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sklaplace._methods.gp.inference.kernels import Kernel
from sklaplace._methods.gp.inference.processes import JITTER, NOISE_BOUNDS, Prior
from sklaplace._methods.gp.inference.stochastic import NATURAL_RATE, Schedule, expected_slopes

with warnings.catch_warnings():
    # Its linear algebra is compiled with TorchScript, which torch has deprecated.
    warnings.filterwarnings("ignore", ".*torch.jit.script")
    import gpytorch
    from linear_operator.utils.errors import NanError, NotPSDError
    from linear_operator.utils.warnings import NumericalWarning

_N_DRAWS = 8
_POINT_RATE = 0.4  # Inducing points move at this share of the learning rate.


class _Covariance(gpytorch.kernels.Kernel):
    """One of our kernels, so that training and prediction share one formula."""

    def __init__(self, kernel: Kernel, theta: Tensor) -> None:
        super().__init__()
        self.kernel, self.theta = kernel, nn.Parameter(theta.clone())

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        # Any leading axis repeats the same points for each output.
        a, b = (x[(0,) * (x.ndim - 2)] for x in (x1, x2))
        values = self.kernel.diagonal(self.theta, a) if diag else self.kernel(self.theta, a, b)
        return values.expand(*x1.shape[:-2], *values.shape)


class Variational(gpytorch.models.ApproximateGP):
    """``n_outputs`` functions with one prior, whose θ stays between ``low`` and ``high``.

    With ``classifier`` they are logits. Otherwise there is one, observed with noise of variance
    ``noise``, which is fitted if that is ``None``.
    """

    def __init__(
        self,
        prior: Prior,
        low: Tensor,
        high: Tensor,
        *,
        n_outputs: int,
        move_points: bool,
        classifier: bool,
        noise: Tensor | None,
    ) -> None:
        with torch.device(low.device):
            inducing = gpytorch.variational.NaturalVariationalDistribution(
                len(prior.points), batch_shape=torch.Size([n_outputs]), mean_init_std=0.0
            )
            strategy = gpytorch.variational.VariationalStrategy(
                self, prior.points, inducing, move_points, jitter_val=JITTER
            )
            covariance = _Covariance(prior.kernel, prior.theta)
        super().__init__(strategy)
        self.inducing, self.covariance = inducing, covariance
        self.low, self.high, self.classifier = low, high, classifier
        start = low.new_tensor(0.1) if noise is None else noise
        self.log_noise = nn.Parameter(start.log(), requires_grad=noise is None and not classifier)
        self.double()

    def forward(self, z: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(z.new_zeros(len(z)), self.covariance(z))

    def loss(self, z: Tensor, means: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return a surrogate loss with the gradient of minus the ELBO, given the prior means."""
        latent = self(z)
        mean, variance = means + latent.mean.T, latent.variance.T
        if self.classifier:
            draws = torch.randn((_N_DRAWS // 2, *mean.shape), dtype=z.dtype, device=z.device)
            slope, curvature = expected_slopes(mean, variance, targets, torch.cat([draws, -draws]))
            # Unlike a sampled gradient, this one cannot make the precision indefinite.
            misfit = 0.5 * curvature * variance - slope * mean
        else:
            errors = (targets - mean).square() + variance
            misfit = 0.5 * (errors / self.log_noise.exp() + self.log_noise)
        penalty = self.covariance.kernel.penalty(self.covariance.theta)
        return weights @ misfit.sum(1) + self.variational_strategy.kl_divergence().sum() + penalty

    @torch.no_grad()
    def clamp(self) -> None:
        """Bring the hyperparameters back within their bounds."""
        self.covariance.theta.clamp_(self.low, self.high)
        if self.log_noise.requires_grad:
            self.log_noise.clamp_(*NOISE_BOUNDS)

    def prior(self) -> Prior:
        """Return the kernel and the inducing points, as they are now."""
        theta, points = self.covariance.theta, self.variational_strategy.inducing_points
        return Prior(self.covariance.kernel, theta.detach().clone(), points.detach().clone())

    def whitened(self) -> tuple[Tensor, Tensor]:
        """Return the mean ``(m, k)`` and the precision of the whitened inducing values."""
        precision = -2 * self.inducing.natural_mat.detach()
        return torch.linalg.solve(precision, self.inducing.natural_vec.detach()).T, precision


@torch.enable_grad()
def train(
    models: Sequence[Variational],
    batch: Callable[[np.ndarray], tuple[Tensor, Tensor, Tensor]],
    weights: Tensor,
    schedule: Schedule,
    extra: Sequence[dict[str, Any]] = (),
) -> None:
    """Maximise the ELBO: by natural gradients in the inducing values, and by Adam in the rest.

    There is one model for all the logits, or one for each target. ``batch`` returns the points,
    prior means and targets of the rows at some positions. ``extra`` has more groups of parameters.
    """
    rate, total = schedule.learning_rate, float(weights.sum())
    hyperparameters = [p for model in models for p in (model.covariance.theta, model.log_noise)]
    points = [model.variational_strategy.inducing_points for model in models]
    groups = [{"params": hyperparameters, "lr": rate}, {"params": points, "lr": _POINT_RATE * rate}]
    natural = [p for model in models for p in model.inducing.parameters()]
    optimizers = [
        gpytorch.optim.NGD(natural, num_data=1, lr=NATURAL_RATE),
        torch.optim.Adam([*groups, *extra], betas=(0.9, 0.99), eps=1e-8 * total),
    ]
    rates = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
    # GPyTorch makes a few tensors on the default device, which need not be a real one.
    place = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with place, warnings.catch_warnings():
        warnings.simplefilter("ignore", NumericalWarning)
        for rate_factor, positions, shares in schedule.steps(weights):
            for group, full in rates:
                group["lr"] = full * rate_factor
            _backward(models, *batch(positions), shares)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            for model in models:
                model.clamp()


def _backward(
    models: Sequence[Variational], z: Tensor, means: Tensor, targets: Tensor, weights: Tensor
) -> None:
    """Compute the gradients of the models' losses on one batch."""
    columns = [(means, targets)]
    if len(models) > 1:
        columns = list(zip(means.split(1, 1), targets.split(1, 1), strict=True))
    try:
        losses = [m.loss(z, *own, weights) for m, own in zip(models, columns, strict=True)]
        loss = torch.stack(losses).sum()
        if not math.isfinite(loss.detach()):
            raise NanError
        loss.backward()
    except (NanError, NotPSDError) as error:
        raise ValueError(
            "Training the Gaussian process diverged. Lower the learning rate, or look for extreme "
            "values in X, y or sample_weight."
        ) from error
