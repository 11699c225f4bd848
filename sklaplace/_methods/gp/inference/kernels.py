"""Kernels of Gaussian processes, as functions of one vector of log hyperparameters, θ."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from sklaplace._methods.rgpr.kernel import spline_kernel, spline_variance
from sklaplace._saving.tags import saved

KernelName = Literal["rbf", "matern", "dscs"]

#: The prior deviation of a log length scale around the mean of those in its part.
_LENGTH_SPREAD = 1.0


class Kernel(Protocol):
    """A family of covariance functions. Its results are differentiable in θ."""

    def start(self, z: Tensor, variance: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return a first θ for the points ``z``, and its lower and upper bounds."""

    def __call__(self, theta: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Return the ``(len(a), len(b))`` covariances."""

    def diagonal(self, theta: Tensor, z: Tensor) -> Tensor:
        """Return each point's variance."""

    def gram(self, z: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the covariances among some points, as a function of θ."""

    def penalty(self, theta: Tensor) -> Tensor:
        """Return minus the log prior density of θ, up to a constant."""


@saved("gp.part")
@dataclass(frozen=True)
class Part:
    """A kernel on the columns ``first:last``. Its θ is the variance, then any length scales."""

    shape: KernelName
    first: int
    last: int

    @property
    def size(self) -> int:
        return 1 if self.shape == "dscs" else 1 + self.last - self.first

    def columns(self, z: Tensor) -> Tensor:
        return z[:, self.first : self.last]

    def correlation(self, theta: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Return the covariances at unit kernel variance."""
        a, b = self.columns(a), self.columns(b)
        if self.shape == "dscs":
            return spline_kernel(a, b)
        inverse = (-theta[1:]).exp()
        a, b = a * inverse, b * inverse
        squares = torch.addmm(a.square().sum(1)[:, None] + b.square().sum(1), a, b.T, alpha=-2)
        # Beyond the upper limit the kernel is below 1e-17, and would turn denormal and slow.
        if self.shape == "rbf":
            return (-0.5 * squares.clamp(0, 200)).exp()
        r = (5 * squares.clamp(1e-30, 2000)).sqrt()
        return (1 + r * (1 + r / 3)) * (-r).exp()


@saved("gp.sum")
@dataclass(frozen=True)
class Sum:
    """A sum of parts: RBF or Matérn 5/2 with a length scale for each column, or the spline."""

    parts: tuple[Part, ...]

    def _split(self, theta: Tensor) -> list[tuple[Part, Tensor]]:
        return list(zip(self.parts, theta.split([part.size for part in self.parts]), strict=True))

    def start(self, z: Tensor, variance: float) -> tuple[Tensor, Tensor, Tensor]:
        rows = []
        for part in self.parts:
            spread = max(float(part.columns(z).var(0, correction=0).sum()), 0.25)
            length = 0.5 * math.log(spread)
            rows.append((math.log(variance / len(self.parts)), math.log(1e-4), math.log(1e4)))
            rows += [(length, length - 6, length + 6)] * (part.size - 1)
        theta, low, high = z.new_tensor(rows).T.contiguous()
        return theta, low, high

    def __call__(self, theta: Tensor, a: Tensor, b: Tensor) -> Tensor:
        first, *rest = (t[0].exp() * part.correlation(t, a, b) for part, t in self._split(theta))
        return sum(rest, first)

    def diagonal(self, theta: Tensor, z: Tensor) -> Tensor:
        total = z.new_zeros(len(z))
        for part, t in self._split(theta):
            unit = spline_variance(part.columns(z)) if part.shape == "dscs" else 1.0
            total = total + t[0].exp() * unit
        return total

    def gram(self, z: Tensor) -> Callable[[Tensor], Tensor]:
        if [part.shape for part in self.parts] == ["dscs"]:  # θ only scales it.
            fixed = self(z.new_zeros(1), z, z)
            return lambda theta: theta.exp() * fixed
        return lambda theta: self(theta, z, z)

    def penalty(self, theta: Tensor) -> Tensor:
        total = 0 * theta.sum()
        for part, t in self._split(theta):
            if part.size > 2:
                total = total + (t[1:] - t[1:].mean()).square().sum() / (2 * _LENGTH_SPREAD**2)
        return total


@saved("gp.sklearn_kernel")
@dataclass(frozen=True)
class SklearnKernel:
    """A scikit-learn kernel. It runs in NumPy, and is differentiable in θ but not in the points."""

    kernel: Any

    def start(self, z: Tensor, variance: float) -> tuple[Tensor, Tensor, Tensor]:
        low, high = z.new_tensor(self.kernel.bounds.reshape(-1, 2)).T
        return z.new_tensor(self.kernel.theta), low, high

    def _at(self, theta: Tensor) -> Any:
        return self.kernel.clone_with_theta(_numpy(theta))

    def __call__(self, theta: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if _needs_gradient(theta):  # scikit-learn differentiates square matrices only.
            return self._differentiable(theta, torch.cat([a, b]))[: len(a), len(a) :]
        return a.new_tensor(self._at(theta)(_numpy(a), _numpy(b)))

    def diagonal(self, theta: Tensor, z: Tensor) -> Tensor:
        if _needs_gradient(theta):
            return self._differentiable(theta, z).diagonal()
        return z.new_tensor(self._at(theta).diag(_numpy(z)))

    def gram(self, z: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda theta: self._differentiable(theta, z)

    def _differentiable(self, theta: Tensor, z: Tensor) -> Tensor:
        """Return the square matrix, plus a zero that has its gradient."""
        matrix, gradient = map(z.new_tensor, self._at(theta)(_numpy(z), eval_gradient=True))
        return matrix + gradient @ (theta - theta.detach())

    def penalty(self, theta: Tensor) -> Tensor:
        return 0 * theta.sum()


def _needs_gradient(theta: Tensor) -> bool:
    return theta.requires_grad and torch.is_grad_enabled()


def _numpy(values: Tensor) -> Any:
    return values.detach().cpu().numpy()
