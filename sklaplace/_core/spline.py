"""The double-sided cubic spline kernel, and the variance that RGPR takes from it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sklaplace._core.network import Network
from sklaplace._core.rows import Examples, Rows, all_finite

#: A standard deviation is floored at this share of the median one in its layer.
_FLOOR = 0.1

#: An input column is floored only if it rests at one of its extremes on this share of the rows.
_QUIET = 0.9


def spline_kernel(a: Tensor, b: Tensor) -> Tensor:
    """Return the ``(len(a), len(b))`` kernel matrix, at unit kernel variance.

    It is the mean over dimensions of ∫ relu(|x| − c) relu(|x′| − c) dc where the signs agree.
    """
    x, y = a[:, None].abs(), b[None].abs()
    m = torch.minimum(x, y)
    values = m**3 / 3 - m**2 * (x + y) / 2 + m * x * y
    return (values * (a[:, None].sign() == b[None].sign())).mean(2)


def spline_variance(z: Tensor) -> Tensor:
    """Return the diagonal of ``spline_kernel(z, z)``: the mean of |z|³/3, or 0 with no units."""
    return z.abs().pow_(3).sum(1) / (3 * max(z.shape[1], 1))


@dataclass(frozen=True)
class SplineFeatures:
    """The standardised input and hidden layers, on which RGPR puts its kernels.

    ``numeric`` marks the input's units that take part. ``means`` and ``scales`` have one entry
    for the input, then one for each tap.
    """

    taps: tuple[str, ...]
    numeric: Tensor
    means: tuple[Tensor, ...]
    scales: tuple[Tensor, ...]

    def variances(self, network: Network, rows: Rows) -> Tensor:
        """Return ``(rows, layers)``: what each layer adds at unit kernel variance."""
        results = []
        for part, x in rows.batches(2 * network.numbers_per_row):
            result = self._of_batch(network, x, torch.promote_types(x.dtype, torch.float32))
            if not all_finite(result):  # Cubes overflow single precision early.
                result = self._of_batch(network, rows.tensor(part), torch.float64)
                rows.require_finite(result, part)
            results.append(result)
        return torch.cat(results)

    @torch.no_grad()
    def _of_batch(self, network: Network, x: Tensor, least: torch.dtype) -> Tensor:
        flat = x.reshape(len(x), -1).double()[:, self._columns]
        columns = [spline_variance((flat - self.means[0]).div_(self.scales[0]))]
        if self.taps:
            hidden = network.activations(x, self.taps, least)[1]
            for z, mean, scale in zip(hidden, self.means[1:], self.scales[1:], strict=True):
                z.sub_(mean.to(z.dtype)).mul_(scale.reciprocal().to(z.dtype))
                columns.append(spline_variance(z).double())
        return torch.stack(columns, 1)

    @property
    def _columns(self) -> Tensor | slice:
        return slice(None) if len(self.means[0]) == len(self.numeric) else self.numeric


def _layers(
    network: Network, rows: Rows, taps: tuple[str, ...], numeric: Tensor
) -> Iterator[tuple[slice, list[Tensor]]]:
    everything = bool(numeric.all())
    for part, x in rows.batches(4 * network.numbers_per_row):
        flat = x.reshape(len(x), -1).to(torch.float64, copy=True)
        hidden = network.activations(x, taps)[1] if taps else []
        yield part, [flat if everything else flat[:, numeric], *hidden]


def fit_spline_features(
    network: Network, examples: Examples, taps: tuple[str, ...], numeric: Tensor
) -> SplineFeatures:
    """Measure each unit's mean and population standard deviation on the training rows."""
    moments, extremes = [_Moments() for _ in range(1 + len(taps))], [_Minimum(), _Minimum()]
    for part, layers in _layers(network, examples.rows, taps, numeric):
        weights = examples.weights[part]
        for moment, z in zip(moments, layers, strict=True):
            moment.add(z, weights)
        extremes[0].add(layers[0], weights)
        extremes[1].add(-layers[0], weights)
    # Input columns have units of their own, so a small deviation alone says nothing about them.
    resting = torch.maximum(extremes[0].weight, extremes[1].weight)
    quiet = resting >= _QUIET * examples.weights.sum()
    scales = [moments[0].scale(quiet), *(moment.scale(None) for moment in moments[1:])]
    return SplineFeatures(taps, numeric, tuple(m.mean for m in moments), tuple(scales))


class _Moments:
    """A running weighted mean and variance of each unit."""

    def __init__(self) -> None:
        self.count = 0.0

    def add(self, z: Tensor, weights: Tensor) -> None:
        count = float(weights.sum())
        mean = z[0] + weights @ (z - z[0]) / count  # Exact for a constant unit.
        squares = weights @ (z - mean).square()
        if self.count:
            gap, share = mean - self.mean, count / (self.count + count)
            squares += self.squares + gap.square() * self.count * share
            mean = self.mean + gap * share
        self.mean: Tensor = mean
        self.squares: Tensor = squares
        self.count += count

    def scale(self, floored: Tensor | None) -> Tensor:
        """Return the deviations, with a floor under the marked units, or under all of them."""
        deviation = (self.squares / self.count).sqrt()
        alive = deviation > 1e-12 * self.mean.abs()
        floor = _FLOOR * float(deviation[alive].median()) if bool(alive.any()) else 1.0
        raised = deviation.clamp_min(floor)
        return raised if floored is None else raised.where(floored | ~alive, deviation)


class _Minimum:
    """Each unit's running minimum, and the weight of the rows that are at it."""

    def add(self, z: Tensor, weights: Tensor) -> None:
        value = z.amin(0)
        earlier: Tensor | float = 0.0
        if hasattr(self, "value"):
            value = value.minimum(self.value)
            earlier = self.weight * (value == self.value)
        self.value: Tensor = value
        self.weight: Tensor = weights @ (z == value).double() + earlier
