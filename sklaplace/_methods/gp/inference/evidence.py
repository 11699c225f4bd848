"""Choose a kernel's hyperparameters and the noise by the exact marginal likelihood."""

import math

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from sklaplace._methods.gp.inference.kernels import Kernel
from sklaplace._methods.gp.inference.processes import cholesky, row_precision
from sklaplace._progress import bar

#: The range of the log noise variance, for targets of unit size.
NOISE_BOUNDS = (math.log(1e-6), math.log(10))

_MOST_STEPS = 60


@torch.enable_grad()
def maximize_marginal_likelihood(
    kernel: Kernel, z: Tensor, y: Tensor, weights: Tensor, noise: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return θ and the noise variance, which is ``noise`` if that is given.

    Only the weights' ratios count here. A row that counted twice would be two observations that
    agree perfectly, which is evidence for no noise at all.
    """
    gram, weights = kernel.gram(z), weights / weights.mean()
    theta, low, high = kernel.start(z, 0.5)
    limits = NOISE_BOUNDS if noise is None else (float(noise.log()),) * 2
    bounds = [*zip(low.tolist(), high.tolist(), strict=True), limits]

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        at = z.new_tensor(values).requires_grad_()
        matrix, diagonal = gram(at[:-1]), 1 / row_precision(at[-1].exp(), weights)
        penalty = kernel.penalty(at[:-1])
        with torch.no_grad():
            root = cholesky(matrix, diagonal)
            inverse = torch.cholesky_inverse(root)
            alpha = inverse @ y
            value = 0.5 * y @ alpha + root.diagonal().log().sum() + penalty
            slope = inverse.addr_(alpha, alpha, alpha=-1).mul_(0.5)
        surrogate = (slope * matrix).sum() + slope.diagonal() @ diagonal + penalty
        done.update()
        return float(value), torch.autograd.grad(surrogate, at)[0].cpu().numpy()

    start = np.clip([*theta.tolist(), math.log(0.5)], *np.transpose(bounds))
    options = {"maxfun": _MOST_STEPS, "ftol": 1e-5}
    with bar(None, "Tuning the kernel", "step") as done:
        best = minimize(
            objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    found = z.new_tensor(best.x)
    return found[:-1].clone(), found[-1].exp()
