"""A fitted Gaussian process as plain tensors, and inference for it under Gaussian noise."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._data.tensors import all_finite, identity
from sklaplace._likelihoods.gaussian import Gaussian, Normals
from sklaplace._methods.gp.inference.kernels import Kernel
from sklaplace._progress import bar
from sklaplace._saving.tags import saved

#: Added to the diagonal of a kernel matrix, for targets of about unit size.
JITTER = 1e-8

_MOST_CANDIDATES = 5000
#: The range of the log noise variance, for targets of unit size.
NOISE_BOUNDS = (math.log(1e-6), math.log(10))

_MOST_STEPS = 60


@saved("gp.prior")
@dataclass(frozen=True)
class Prior:
    """A kernel at its hyperparameters, with the points that a posterior is written on."""

    kernel: Kernel
    theta: Tensor
    points: Tensor

    def root(self, noise: Tensor | float = JITTER) -> Tensor:
        """Return the Cholesky factor of the points' covariance plus a diagonal."""
        return cholesky(self.kernel(self.theta, self.points, self.points), noise)

    def whitened(self, root: Tensor, z: Tensor) -> Tensor:
        """Return root⁻¹ K(points, z), which is ``(points, n)``."""
        cross = self.kernel(self.theta, self.points, z)
        return torch.linalg.solve_triangular(root, cross, upper=False)


@saved("gp.process")
@dataclass(frozen=True)
class Process:
    """k independent functions with one prior, each f(z) = aᵀu + the rest, a = root⁻¹ K(points, z).

    u has the ``(points, k)`` ``mean``, and for each function a covariance FᵀF, F being one of the
    ``(k, points, points)`` ``factors``. An exact posterior has none: its noise is in ``root``.
    """

    prior: Prior
    root: Tensor
    mean: Tensor
    factors: Tensor | None = None

    @property
    def memory_per_row(self) -> int:
        return len(self.mean) * (8 + self.mean.shape[1])

    def means(self, z: Tensor) -> Tensor:
        """Return the ``(n, k)`` means."""
        weights = torch.linalg.solve_triangular(self.root.T, self.mean, upper=True)
        return self.prior.kernel(self.prior.theta, z, self.prior.points) @ weights

    def moments(self, z: Tensor, a: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the means, the variances, and the part of those that more data could remove."""
        a = self.prior.whitened(self.root, z) if a is None else a
        total = self.prior.kernel.diagonal(self.prior.theta, z)
        rest = (total - a.square().sum(0)).clamp_min(0)[:, None]
        if self.factors is None:
            return a.T @ self.mean, rest, rest
        reducible = (self.factors @ a).square_().sum(1).T
        return a.T @ self.mean, rest + reducible, reducible

    def covariance(self, z: Tensor) -> Tensor:
        """Return each function's covariance between the points, ``(k, n, n)``."""
        a, rest = self._rest(z)
        if self.factors is None:
            return rest.expand(self.mean.shape[1], -1, -1)
        roots = self.factors @ a
        return rest.baddbmm(roots.mT, roots)

    def deviations(self, z: Tensor, normals: Normals) -> Tensor:
        """Draw ``(count, n, k)`` values less their means, jointly over the points."""
        (a, rest), k = self._rest(z), self.mean.shape[1]
        # Rounding errs in proportion to each point's prior variance, so the jitter must too.
        sizes = self.prior.kernel.diagonal(self.prior.theta, z).sqrt()
        safe = sizes.where(sizes > 0, 1)
        root = cholesky(rest.div_(safe).div_(safe[:, None]), 1e-12).mul_(sizes[:, None])
        draws = normals(k, len(z)) @ root.T
        if self.factors is not None:
            draws += torch.einsum("skp,kpq->skq", normals(k, len(a)), self.factors) @ a
        return draws.mT

    def _rest(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return a, and the ``(n, n)`` covariance of the rest."""
        a = self.prior.whitened(self.root, z)
        return a, self.prior.kernel(self.prior.theta, z, z).addmm_(a.T, a, alpha=-1)


@saved("gp.processes")
@dataclass(frozen=True)
class Processes:
    """Processes side by side, each output multiplied by its ``unit``."""

    processes: tuple[Process, ...]
    unit: Tensor

    @property
    def memory_per_row(self) -> int:
        return max(process.memory_per_row for process in self.processes)

    def means(self, z: Tensor) -> Tensor:
        """Return the ``(n, k)`` means of one batch."""
        return torch.cat([process.means(z) for process in self.processes], 1) * self.unit

    def moments(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``Process.moments`` for all outputs, working in batches."""
        batches = [
            torch.cat([torch.stack(process.moments(z[part])) for process in self.processes], 2)
            for part in slices(len(z), self.memory_per_row)
        ]
        mean, variance, reducible = torch.cat(batches, 1)
        return mean * self.unit, variance * self.unit**2, reducible * self.unit**2

    def covariance(self, z: Tensor) -> Tensor:
        """Return ``Process.covariance`` for all outputs."""
        parts = [process.covariance(z) for process in self.processes]
        return torch.cat(parts).mul_(self.unit.reshape(-1, 1, 1) ** 2)

    def deviations(self, z: Tensor, normals: Normals) -> Tensor:
        """Return ``Process.deviations`` for all outputs."""
        parts = [process.deviations(z, normals) for process in self.processes]
        return torch.cat(parts, 2).mul_(self.unit)


def cholesky(matrix: Tensor, noise: Tensor | float) -> Tensor:
    """Factor a covariance plus a diagonal, with more jitter if rounding requires it."""
    if not all_finite(matrix.detach()):
        raise ValueError("The kernel is not finite on the training rows. Look for extreme values.")
    matrix = matrix.clone()
    matrix.diagonal().add_(noise)
    size = float(matrix.detach().diagonal().max())
    for share in (1e-14, 1e-12, 1e-10, 1e-8, 0.0):
        root, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return root
        matrix.diagonal().add_(share * size)
    raise ValueError("The kernel is not positive definite on the training rows. Use another.")


def row_precision(noise: Tensor, weights: Tensor) -> Tensor:
    """Return the precision of rows that each count as ``weights`` observations."""
    return 1 / (noise / weights + JITTER)


def condition_exactly(prior: Prior, y: Tensor, precision: Tensor) -> Process:
    """Return the posterior given ``(n,)`` targets at the prior's own points."""
    root = prior.root(1 / precision)
    return Process(prior, root, torch.linalg.solve_triangular(root, y[:, None], upper=False))


def condition_sparsely(prior: Prior, z: Tensor, y: Tensor, precision: Tensor) -> Process:
    """Return the best variational posterior on the prior's points (Titsias), in one pass."""
    root, size = prior.root(), len(prior.points)
    inner, projected = root.new_zeros((size, size)), root.new_zeros(size)
    for part in slices(len(z), 8 * size):
        a = prior.whitened(root, z[part])
        inner += (a * precision[part]) @ a.T
        projected += a @ (precision[part] * y[part])
    factor = torch.linalg.solve_triangular(cholesky(inner, 1.0), identity(size, z), upper=False)
    return Process(prior, root, (factor.T @ (factor @ projected))[:, None], factor[None])


def pick_points(kernel: Kernel, theta: Tensor, z: Tensor, count: int, seed: int) -> Tensor:
    """Pick inducing points among the first rows of ``z``, which are in no particular order.

    Each is drawn in proportion to its squared distance, in the kernel's own metric, from the
    nearest one before it. Fewer than ``count`` are returned if the rows run out.
    """
    if len(z) <= count:
        return z.clone()
    z = z[: max(_MOST_CANDIDATES, 2 * count)]
    variance, chosen = kernel.diagonal(theta, z), [0]
    gaps = torch.full_like(variance, torch.inf)
    for draw in np.random.default_rng(seed).uniform(size=count - 1):
        last = chosen[-1]
        cross = kernel(theta, z, z[last : last + 1])[:, 0]
        gaps = gaps.minimum(variance + variance[last] - 2 * cross)
        mass = gaps.where(gaps > 1e-12 * variance, 0).cpu().cumsum(0)
        if not mass[-1] > 0:
            break
        chosen.append(int((mass <= draw * mass[-1]).sum()))
    return z[torch.tensor(chosen, device=z.device)]


def leave_one_out(
    latent: Gaussian, reducible: Tensor, gradient: Tensor, precision: Tensor
) -> Gaussian:
    """Take each row's own evidence out of its Gaussian, which is exact under Gaussian noise.

    ``gradient`` and ``precision`` are the slope and minus the curvature of its log-likelihood.
    """
    remaining = (1 - precision * reducible).clamp_min(1e-10)
    grown = reducible / remaining
    return Gaussian(latent.mean - grown * gradient, latent.variance - reducible + grown)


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
