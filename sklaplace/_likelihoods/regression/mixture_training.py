"""Train a mixture network on held-out errors, each member stopping early on a fold of them."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.holdout import complements
from sklaplace._likelihoods.regression.mixture_network import MixtureNetwork, Warp
from sklaplace._likelihoods.regression.noise_model import HeldOutTarget
from sklaplace._network.adam import Adam, cooling, warming

_BATCH_SIZE, _LEARNING_RATE, _DECAY = 128, 0.02, 3.0
_STEPS_PER_CHECK, _AVERAGING, _LONGEST_GRADIENT = 15, 0.15, 30.0


def train(
    features: np.ndarray, held_out: HeldOutTarget, seed: int, *, varying: bool
) -> MixtureNetwork:
    """Maximise the likelihood of the cells, on the CPU: a step is too small for a GPU.

    There is a member for each fold, which it does not train on. Unless the noise is ``varying``,
    the mixture is the same for every row.
    """
    y, predicted, rng = held_out.y, held_out.gaussian.loc, np.random.default_rng(seed)
    n, folds = len(y), [test for _, test in complements(held_out.fold)]
    warp = Warp.of(y, predicted, float(held_out.support.low))
    if not varying:
        warp = warp.fixed(y - predicted)
    network = MixtureNetwork.initial(warp, features, predicted, len(folds), seed)
    loss = _Loss(network, features, held_out)
    theta = torch.tensor(network.parameters, device="cpu", requires_grad=True)
    decay = network.decay() * _DECAY / n
    adam = Adam(theta, theta.new_ones(()))
    average, best = theta.detach().clone(), theta.detach().clone()
    least, longest = theta.new_full((len(folds),), math.inf), max(map(len, folds))
    tests = torch.from_numpy(np.stack([np.resize(fold, longest) for fold in folds]))

    n_steps = int(90 + 8 * math.sqrt(n))
    own = [np.setdiff1d(np.arange(n), fold) for fold in folds]
    size = min(_BATCH_SIZE, *map(len, own))
    batches = np.stack([_shuffled(rows, n_steps, size, rng) for rows in own], axis=1)
    for step, batch in enumerate(torch.from_numpy(batches)):
        share = warming(step, n_steps) * cooling(step, n_steps)
        with torch.enable_grad():
            gradient = torch.autograd.grad(loss(theta, batch).sum(), theta)[0].nan_to_num_(0, 0, 0)
        gradient /= (gradient.norm(dim=1, keepdim=True) / _LONGEST_GRADIENT).clamp_min(1)
        adam.step(gradient.addcmul_(theta.detach(), decay), _LEARNING_RATE * share)
        average.lerp_(theta.detach(), _AVERAGING)
        if (n_steps - 1 - step) % _STEPS_PER_CHECK == 0:
            now = loss(average, tests)
            best[now < least] = average[now < least]
            least = least.fmin(now)
    return replace(network, parameters=best.numpy())


def _shuffled(rows: np.ndarray, n_steps: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return ``(n_steps, size)`` positions, from one shuffled pass after another."""
    passes = np.tile(rows, (n_steps * size // len(rows) + 1, 1))
    return rng.permuted(passes, axis=1).ravel()[: n_steps * size].reshape(n_steps, size)


class _Loss:
    """Each member's mean negative log-likelihood on its own rows, in float32."""

    def __init__(
        self, network: MixtureNetwork, features: np.ndarray, held_out: HeldOutTarget
    ) -> None:
        # In units of the warp's, so that no target is too large or too small for float32.
        warp, (below, above) = network.warp, held_out.cells
        self._network = replace(network, warp=replace(warp, unit=1, floor=warp.floor / warp.unit))
        x, mean = network.inputs(features, held_out.gaussian.loc)
        ends = (np.array([below, above]) - held_out.gaussian.loc) / warp.unit
        others = [*ends.clip(-1e9, 1e9), held_out.weights]
        self._x = x.float()
        self._others = torch.cat([mean.T, torch.from_numpy(np.array(others))]).float()
        self._any_cell, self._any_point = (below < above).any(), (below == above).any()

    def __call__(self, parameters: Tensor, rows: Tensor) -> Tensor:
        mean, below, above, weights = self._others[:, rows, None].mT.unbind()
        x = self._x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        log_weights, loc, scale = self._network.forward(parameters, x, mean.mT)
        b = (above - loc) / scale
        logs = -0.5 * b.clamp(-1e4, 1e4).square() - scale.log() if self._any_point else b
        if self._any_cell:
            mass = _log_difference((below - loc) / scale, b)
            logs = torch.where(below == above, logs, mass) if self._any_point else mass
        return -((log_weights + logs).logsumexp(1, keepdim=True) * weights).mean((1, 2))


def _log_difference(a: Tensor, b: Tensor) -> Tensor:
    """Return log(Φ(b) − Φ(a)), with a finite gradient."""
    mirror = a + b > 0
    a, b = torch.where(mirror, -b, a).clamp(-30, 30), torch.where(mirror, -a, b).clamp(-29, 30)
    lower, upper = torch.special.log_ndtr(torch.stack([a, b]))
    return upper + (-torch.expm1(lower - upper)).clamp_min(1e-9).log()
