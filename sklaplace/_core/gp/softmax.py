"""The variational posterior of a Gaussian process under the softmax likelihood."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sklaplace._core.gaussian import identity
from sklaplace._core.gp.posterior import Prior, Process
from sklaplace._core.links import log_softmax
from sklaplace._core.progress import bar
from sklaplace._core.rows import slices

_PASSES = 8
# Each logit's curvature is taken alone, which understates that of a difference by up to half.
_STEP = 0.5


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


def settle(
    prior: Prior,
    mean: Tensor,
    precision: Tensor,
    z: Tensor,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    draws: Tensor,
) -> Process:
    """Take natural-gradient steps on all the rows, which remove the noise that minibatches left.

    ``mean`` and ``precision`` are those of the whitened inducing values, ``(m, k)`` and
    ``(k, m, m)``. ``logits`` are the rows' prior means.
    """
    root, eye = prior.root(), identity(len(mean), mean)

    def factor(precision: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(torch.linalg.cholesky(precision), eye, upper=False)

    process = Process(prior, root, mean, factor(precision))
    with bar(_PASSES, "Settling the posterior", "pass") as done:
        for _ in range(_PASSES):
            pull, precision = -process.mean, torch.lerp(precision, eye, _STEP)
            for part in slices(len(z), process.numbers_per_row + 3 * draws.numel()):
                a, w = prior.whitened(root, z[part]), weights[part, None]
                shift, variance, _ = process.moments(z[part], a)
                slope, curvature = expected_slopes(
                    logits[part] + shift, variance, labels[part], draws[:, None]
                )
                pull += a @ (w * slope)
                precision += (a * (_STEP * w * curvature).T[:, None]) @ a.T
            factors = factor(precision)
            step = (factors.mT @ (factors @ pull.T[:, :, None]))[:, :, 0].T
            process = Process(prior, root, process.mean + _STEP * step, factors)
            done.update()
    return process
