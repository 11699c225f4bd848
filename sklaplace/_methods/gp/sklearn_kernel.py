"""A scikit-learn kernel, in the form that our Gaussian processes take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sklaplace._saving.tags import saved


@saved("gp.sklearn_kernel")
@dataclass(frozen=True)
class SklearnKernel:
    """It runs in NumPy, and is differentiable in θ but not in the points."""

    kernel: Any

    def start(self, z: Tensor, variance: float) -> tuple[Tensor, Tensor, Tensor]:
        low, high = z.new_tensor(self.kernel.bounds.reshape(-1, 2)).T
        return z.new_tensor(self.kernel.theta), low, high

    def _at(self, theta: Tensor) -> Any:
        return self.kernel.clone_with_theta(_array(theta))

    def __call__(self, theta: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if _tracked(theta):  # scikit-learn differentiates square matrices only.
            return self._tracked(theta, torch.cat([a, b]))[: len(a), len(a) :]
        return a.new_tensor(self._at(theta)(_array(a), _array(b)))

    def diagonal(self, theta: Tensor, z: Tensor) -> Tensor:
        if _tracked(theta):
            return self._tracked(theta, z).diagonal()
        return z.new_tensor(self._at(theta).diag(_array(z)))

    def gram(self, z: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda theta: self._tracked(theta, z)

    def _tracked(self, theta: Tensor, z: Tensor) -> Tensor:
        """Return the square matrix, plus a zero that has its gradient."""
        matrix, gradient = map(z.new_tensor, self._at(theta)(_array(z), eval_gradient=True))
        return matrix + gradient @ (theta - theta.detach())

    def penalty(self, theta: Tensor) -> Tensor:
        return 0 * theta.sum()


def _tracked(theta: Tensor) -> bool:
    return theta.requires_grad and torch.is_grad_enabled()


def _array(values: Tensor) -> Any:
    return values.detach().cpu().numpy()
