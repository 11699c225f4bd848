"""A mixture density network for one target's errors: several members, run as one batch."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sklaplace._likelihoods.regression.noise_model import Components
from sklaplace._saving.tags import saved

_MOST_PIECES, _PIECES_IN_ALL = 6, 128


@saved("flexible.columns")
@dataclass(frozen=True)
class Columns:
    """Each encoded column's arcsinh, and piecewise-linear pieces between its quantiles.

    Values are clipped to their training range, so far from the data the noise stays as it is at
    the edge, and only the posterior's variance grows.

    Attributes
    ----------
    column, start, width, gain
        For each piece: it is ``gain * clip((x[column] - start) / width, 0, 1)``.
    """

    low: np.ndarray
    high: np.ndarray
    column: np.ndarray
    start: np.ndarray
    width: np.ndarray
    gain: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "Columns":
        """Measure the training rows."""
        graded = [j for j in range(x.shape[1]) if len(np.unique(x[:, j])) > 2]
        levels = np.linspace(0, 1, min(_MOST_PIECES, _PIECES_IN_ALL // max(len(graded), 1)) + 1)
        pieces = []
        for j in graded:
            knots = np.unique(np.quantile(x[:, j], levels))
            if len(knots) > 2:
                gain = 2 / np.sqrt(len(knots) - 1)
                pieces += [(j, *piece, gain) for piece in zip(knots, np.diff(knots), strict=False)]
        column, start, width, gains = np.reshape(pieces, (-1, 4)).T
        return cls(x.min(0), x.max(0), column.astype(int), start, width, gains)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = x.clip(self.low, self.high)
        pieces = ((x[:, self.column] - self.start) / self.width).clip(0, 1) * self.gain
        return np.hstack([np.arcsinh(x), pieces])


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
        # With no pile on the bound, cheap items err in proportion too.
        if centre == bound < y.min():
            unit = min(unit, float(np.quantile(y, 0.05)) - bound)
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
    bias_gain, slope_gain
        The outputs' biases and slopes are multiplied by these, so that the shape that all rows
        share is learnt faster than how it varies.
    widest
        On the warped scale. A wider Gaussian would stand in for a one-sided tail.
    """

    warp: Warp
    centre: np.ndarray
    parameters: np.ndarray
    n_components: int = 5
    width: int = 32
    bias_gain: float = 4
    slope_gain: float = 2
    widest: float = 0.5

    @classmethod
    def initial(
        cls, warp: Warp, features: np.ndarray, predicted: np.ndarray, n_members: int, seed: int
    ) -> "MixtureNetwork":
        """Start with components of graded widths, the wider ones rarer, that ignore the inputs."""
        inputs, rng = _inputs(warp, features, predicted), np.random.default_rng(seed)
        network = cls(warp, inputs.mean(0), np.empty(0))
        parameters = torch.zeros(n_members, sum(map(math.prod, network._shapes)), device="cpu")
        w1, _, w2, _, _, b3, _, gate = (part.numpy() for part in network._parts(parameters))
        w1[:] = rng.normal(size=w1.shape) / np.sqrt(max(inputs.var(0).sum(), 1))
        w2[:] = rng.normal(size=w2.shape) / np.sqrt(network.width)
        logits, locations, log_scales = np.split(b3, 3, axis=2)
        log_scales[:] = np.linspace(-1.2, 1, network.n_components)
        logits[:] = -2 * log_scales.clip(0)
        locations[:] = 0.3 * rng.normal(size=locations.shape)
        b3 /= network.bias_gain
        gate[:] = 1
        return replace(network, parameters=parameters.numpy())

    @property
    def varies(self) -> bool:
        """Whether the mixture depends on the row."""
        return self.warp.low < self.warp.high or len(self.centre) > 1

    def decay(self) -> Tensor:
        """Return each parameter's relative weight decay.

        On the first weights and on the inputs' gates together, it switches idle inputs off.
        """
        decay, d = torch.zeros(1, self.parameters.shape[1], device="cpu"), len(self.centre)
        w1, _, w2, _, w3, _, _, gate = self._parts(decay)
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
        w1, b1, w2, b2, w3, b3, slope, gate = self._parts(parameters)
        hidden = F.silu(2 * torch.baddbmm(b1, x, w1 * gate))
        hidden = F.silu(torch.baddbmm(b2, hidden, w2, beta=2))
        outputs = torch.baddbmm(b3.mT, w3.mT, hidden.mT, beta=self.bias_gain, alpha=0.5)
        logits, step, log_scale = outputs.chunk(3, dim=1)
        mean, warp = mean.mT, self.warp
        step = warp.error * torch.addcmul(step, slope.mT, x[..., -1:].mT, value=self.slope_gain)
        margin = 3 * warp.error
        step = step.clamp(warp.least - margin - mean, warp.most + min(margin, 0.2) - mean)
        # sinh(mean + step) − sinh(mean), in a form that keeps a small step's digits.
        loc = 2 * warp.unit * (mean + step / 2).cosh() * (step / 2).sinh()
        width = (warp.error * log_scale.clamp(-9, 5).exp()).clamp_max(self.widest)
        return logits.log_softmax(1), loc, warp.unit * width * (mean + step).cosh() + warp.floor

    def __call__(
        self, features: np.ndarray, predicted: np.ndarray, member: np.ndarray | None = None
    ) -> Components:
        """Return the equal mixture of all the members, or the mixture of each row's ``member``."""
        parameters = torch.tensor(self.parameters, dtype=torch.float64, device="cpu")
        x, mean = self.inputs(features, predicted)
        logs, loc, scale = self.forward(parameters, x.expand(len(parameters), -1, -1), mean)
        each = [part.mT.numpy() for part in (logs.exp(), loc, scale)]
        if member is not None:
            return Components(*(part[member % len(part), np.arange(len(x))] for part in each))
        weights, locations, scales = (np.concatenate(part, 1) for part in each)
        return Components(weights / len(parameters), locations, scales)

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        """Three layers' weights and biases, the locations' slopes in the mean, and the gates."""
        n_inputs, width, k = len(self.centre), self.width, self.n_components
        sizes = [(n_inputs, width), (width, width), (width, 3 * k)]
        return [*(shape for size in sizes for shape in (size, (1, size[1]))), (1, k), (n_inputs, 1)]

    def _parts(self, parameters: Tensor) -> list[Tensor]:
        shapes = self._shapes
        parts = parameters.split([math.prod(shape) for shape in shapes], dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _inputs(warp: Warp, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return np.column_stack([features, (warp(predicted) - warp.middle) / warp.spread])
