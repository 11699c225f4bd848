"""A mixture density network for one target's errors: several members, run as one batch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sklaplace._saving.tags import saved

N_COMPONENTS, _WIDTH = 5, 32
#: The output's biases and slopes are multiplied by these, so that the shape that all rows share is
#: learnt faster than how it varies.
_BIAS_GAIN, _SLOPE_GAIN = 4, 2
#: On the warped scale. A wider Gaussian would stand in for a one-sided tail, and lose its mean.
_WIDEST = 0.5


class Components(NamedTuple):
    """A mixture of Gaussians for each row's error. Components are on the last axis."""

    weights: np.ndarray
    loc: np.ndarray
    scale: np.ndarray


@saved("flexible.warp")
@dataclass(frozen=True)
class Warp:
    """The scale u = arcsinh((y − ``centre``) / ``unit``), on which errors are of a like size.

    The network places its components on it, so they start wider where the target is large. They
    are Gaussians in the target's own units all the same, and have an exact mean.

    Attributes
    ----------
    low, high
        The range of the held-out predictions. Others are clipped to it.
    middle, spread, error
        On this scale: the predictions' mean and deviation, and the size of a typical error.
    least, most
        On this scale, the range of the targets, which the components' centres hardly leave.
    floor
        The narrowest component, in the target's units.
    """

    centre: float
    unit: float
    low: float
    high: float
    middle: float
    spread: float
    error: float
    least: float
    most: float
    floor: float

    @classmethod
    def of(cls, y: np.ndarray, predicted: np.ndarray, bound: float) -> "Warp":
        """Measure targets, which are not all alike, and their held-out predictions."""
        unit = float(np.mean(abs(y - np.median(y))))
        centre = bound if y.min() - bound < 10 * unit else float(np.median(y))
        low, high = np.clip([predicted.min(), predicted.max()], y.min(), y.max())
        u, m = (np.arcsinh((v - centre) / unit) for v in (y, predicted.clip(low, high)))
        error = max(1.48 * np.median(abs(u - m)), 0.3 * np.sqrt(np.mean((u - m) ** 2)), 1e-9)
        floor = max(0.15 * np.diff(np.unique(y)).min(), 1e-3 * error * unit)
        sizes = m.mean(), max(m.std(), 0.3 * error), error, u.min(), u.max(), floor
        return cls(*map(float, (centre, unit, low, high, *sizes)))

    def fixed(self, errors: np.ndarray) -> "Warp":
        """Return a nearly linear scale that hides the predicted mean from the network."""
        unit = 10 * max(float(abs(errors).max()), self.floor)
        error = max(float(np.mean(abs(errors))), self.floor) / unit
        return Warp(0.0, unit, 0.0, 0.0, 0.0, 1.0, error, -0.1, 0.1, self.floor)

    def __call__(self, predicted: np.ndarray) -> np.ndarray:
        return np.arcsinh((predicted.clip(self.low, self.high) - self.centre) / self.unit)


@saved("flexible.network")
@dataclass(frozen=True)
class MixtureNetwork:
    """Maps a row's features and its predicted mean to a mixture for the error of that mean.

    Attributes
    ----------
    centre
        The training mean of each input. The last input is the predicted mean.
    parameters
        One row for each member.
    """

    warp: Warp
    centre: np.ndarray
    parameters: np.ndarray

    @classmethod
    def initial(
        cls, warp: Warp, features: np.ndarray, predicted: np.ndarray, n_members: int, seed: int
    ) -> "MixtureNetwork":
        """Start with components of graded widths, the wider ones rarer, that ignore the inputs."""
        inputs, rng = _inputs(warp, features, predicted), np.random.default_rng(seed)
        parameters = torch.zeros(
            n_members, sum(map(math.prod, _shapes(inputs.shape[1]))), device="cpu"
        )
        w1, _, w2, _, _, b3, _, gate = (
            part.numpy() for part in _parts(parameters, inputs.shape[1])
        )
        w1[:] = rng.normal(size=w1.shape) / np.sqrt(max(inputs.var(0).sum(), 1))
        w2[:] = rng.normal(size=w2.shape) / np.sqrt(_WIDTH)
        logits, locations, log_scales = np.split(b3, 3, axis=2)
        log_scales[:] = np.linspace(-1.2, 1, N_COMPONENTS)
        logits[:] = -2 * log_scales.clip(0)
        locations[:] = 0.3 * rng.normal(size=locations.shape)
        b3 /= _BIAS_GAIN
        gate[:] = 1
        return cls(warp, inputs.mean(0), parameters.numpy())

    def decay(self) -> Tensor:
        """Return each parameter's relative weight decay.

        On the first weights and on the inputs' gates together, it switches idle inputs off.
        """
        decay, d = torch.zeros(1, self.parameters.shape[1], device="cpu"), len(self.centre)
        w1, _, w2, _, w3, _, _, gate = _parts(decay, d)
        w1[:], w2[:], w3[:], gate[:] = 1, 1, 1, 0.5 * max(1, (d / 40) ** 2)
        return decay

    def inputs(self, features: np.ndarray, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return what ``forward`` takes: the centred inputs, and the warped means as a column."""
        centred = _inputs(self.warp, features, predicted) - self.centre
        return torch.from_numpy(centred), torch.from_numpy(self.warp(predicted)[:, None])

    def forward(self, parameters: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return log-weights, locations and scales, each ``(members, components, n)``.

        Sums over so few components are several times quicker along that axis than along the last.
        """
        w1, b1, w2, b2, w3, b3, slope, gate = _parts(parameters, len(self.centre))
        hidden = F.silu(2 * torch.baddbmm(b1, x, w1 * gate))
        hidden = F.silu(torch.baddbmm(b2, hidden, w2, beta=2))
        outputs = torch.baddbmm(b3.mT, w3.mT, hidden.mT, beta=_BIAS_GAIN, alpha=0.5)
        logits, step, log_scale = outputs.chunk(3, dim=1)
        mean, warp = mean.mT, self.warp
        step = warp.error * torch.addcmul(step, slope.mT, x[..., -1:].mT, value=_SLOPE_GAIN)
        margin = 3 * warp.error
        step = step.clamp(warp.least - margin - mean, warp.most + min(margin, 0.2) - mean)
        # sinh(mean + step) − sinh(mean), in a form that keeps a small step's digits.
        loc = 2 * warp.unit * (mean + step / 2).cosh() * (step / 2).sinh()
        width = (warp.error * log_scale.clamp(-9, 5).exp()).clamp_max(_WIDEST)
        return logits.log_softmax(1), loc, warp.unit * width * (mean + step).cosh() + warp.floor

    def members(self, features: np.ndarray, predicted: np.ndarray) -> Components:
        """Return each member's mixture, ``(members, n, components)``."""
        parameters = torch.tensor(self.parameters, dtype=torch.float64, device="cpu")
        x, mean = self.inputs(features, predicted)
        logs, loc, scale = self.forward(parameters, x.expand(len(parameters), -1, -1), mean)
        return Components(*(part.mT.numpy() for part in (logs.exp(), loc, scale)))

    def __call__(self, features: np.ndarray, predicted: np.ndarray) -> Components:
        weights, loc, scale = (
            np.concatenate(part, 1) for part in self.members(features, predicted)
        )
        return Components(weights / len(self.parameters), loc, scale)


def _inputs(warp: Warp, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return np.column_stack([features, (warp(predicted) - warp.middle) / warp.spread])


def _shapes(n_inputs: int) -> list[tuple[int, int]]:
    """Three layers' weights and biases, the locations' slopes in the mean, and the gates."""
    sizes = [(n_inputs, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 3 * N_COMPONENTS)]
    layers = [shape for size in sizes for shape in (size, (1, size[1]))]
    return [*layers, (1, N_COMPONENTS), (n_inputs, 1)]


def _parts(parameters: Tensor, n_inputs: int) -> list[Tensor]:
    shapes = _shapes(n_inputs)
    parts = parameters.split([math.prod(shape) for shape in shapes], dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
