"""The standardised input and hidden layers, and the variance that RGPR takes from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.moments import Extremes, Moments
from sklaplace._data.rows import Rows
from sklaplace._data.tensors import all_finite
from sklaplace._methods.rgpr.kernel import spline_variance
from sklaplace._network.network import Network
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved

#: A standard deviation is floored at a share of the median one in its layer. The higher share is
#: for inputs, and for an image's layers. Below it, slight noise on pixels that hardly varied, and
#: on the maps over them, makes an image look like an outlier.
_FLOOR, _HIGH_FLOOR = 0.1, 0.4

#: An input column is floored only if it rests at one of its extremes on this share of the rows.
_QUIET = 0.9


@saved("rgpr.summary")
@dataclass(frozen=True)
class Summary:
    """What standardising needs of some rows: each layer's moments, and the input's extremes."""

    moments: tuple[Moments, ...]
    extremes: Extremes

    def joined(self, other: "Summary") -> "Summary":
        """Return the summary of both sets of rows."""
        moments = tuple(map(Moments.joined, self.moments, other.moments))
        return Summary(moments, self.extremes.joined(other.extremes))


@saved("rgpr.features")
@dataclass(frozen=True)
class SplineFeatures:
    """The standardised input and hidden layers, on which RGPR puts its kernels.

    ``numeric`` marks the input's units that take part. ``means`` and ``scales`` have one entry
    for the input, then one for each hidden layer.
    """

    layer_names: tuple[str, ...]
    numeric: Tensor
    means: tuple[Tensor, ...]
    scales: tuple[Tensor, ...]
    summary: Summary

    def of_input(self, x: Tensor) -> Tensor:
        """Return what the input adds at unit kernel variance. Call it before the network runs."""
        return spline_variance(self._standardized_input(x))

    def of_batch(self, batch: Batch, of_input: Tensor) -> Tensor:
        """Return ``(rows, layers)``: what the input and each layer add at unit kernel variance."""
        hidden = [batch.recording.layer(name) for name in self.layer_names]
        for least in (torch.float32, torch.float64):  # Cubes overflow single precision early.
            columns = [of_input]
            for z, mean, inverse in zip(hidden, *self._standardizers, strict=True):
                dtype = torch.promote_types(z.dtype, least)
                columns.append(spline_variance((z - mean.to(dtype)).mul_(inverse.to(dtype))))
            if all_finite(result := torch.stack(columns, 1)):
                return result
        return batch.require_finite(result)

    def variances(self, network: Network, rows: Rows) -> Tensor:
        """Return ``of_batch`` for all the rows."""

        def work(batch: Batch) -> Tensor:
            return self.of_batch(batch, self.of_input(batch.x))

        return torch.cat(
            list(network.map(work, rows, self.layer_names, 2 * network.memory_per_row))
        )

    def standardized(
        self, network: Network, rows: Rows, memory_per_unit: int = 4
    ) -> Iterator[list[Tensor]]:
        """Yield the standardised input and layers of one batch after another, in float64."""

        def work(batch: Batch) -> list[Tensor]:
            found = [self._standardized_input(batch.x)]
            for name, mean, inverse in zip(self.layer_names, *self._standardizers, strict=True):
                found.append((batch.recording.layer(name).double() - mean).mul_(inverse))
            return found

        memory = network.memory_per_row + memory_per_unit * sum(map(len, self.means))
        return network.map(work, rows, self.layer_names, memory)

    def _standardized_input(self, x: Tensor) -> Tensor:
        flat = x.reshape(len(x), -1).double()
        flat = flat if len(self.means[0]) == len(self.numeric) else flat[:, self.numeric]
        return (flat - self.means[0]).div_(self.scales[0])

    @cached_property
    def _standardizers(self) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        return self.means[1:], [scale.reciprocal() for scale in self.scales[1:]]


def fit_spline_features(
    network: Network,
    examples: Examples,
    layer_names: tuple[str, ...],
    numeric: Tensor,
    earlier: SplineFeatures | None = None,
) -> SplineFeatures:
    """Measure each unit's mean and population standard deviation, ``earlier``'s rows included."""
    summary = examples.reduce(partial(_summarize, network, layer_names, numeric), Summary.joined)
    if earlier is not None:
        summary = earlier.summary.joined(summary)
    inputs, *hidden = summary.moments
    # Input columns have units of their own, so a small deviation alone says nothing about them.
    quiet = summary.extremes.weight.amax(0) >= _QUIET * inputs.count
    share = _HIGH_FLOOR if len(examples.rows.data.shape) > 2 else _FLOOR
    scales = (_scale(inputs, _HIGH_FLOOR, quiet), *(_scale(it, share) for it in hidden))
    return SplineFeatures(
        layer_names, numeric, tuple(m.mean for m in summary.moments), scales, summary
    )


def _summarize(
    network: Network, layer_names: tuple[str, ...], numeric: Tensor, examples: Examples
) -> Summary:
    everything = bool(numeric.all())

    def of_batch(part: slice, x: Tensor) -> Summary:
        flat, weights = x.reshape(len(x), -1).to(torch.float64, copy=True), examples.weights[part]
        flat = flat if everything else flat[:, numeric]
        hidden = network.activations(x, layer_names)[1] if layer_names else []
        moments = tuple(Moments.of(z, weights) for z in (flat, *hidden))
        return Summary(moments, Extremes.of(flat, weights))

    return reduce(Summary.joined, examples.rows.map(of_batch, 4 * network.memory_per_row))


def _scale(moments: Moments, share: float, floored: Tensor | None = None) -> Tensor:
    """Return the deviations, with a floor under the marked units, or under all of them."""
    deviation = moments.deviation
    alive = deviation > 1e-12 * moments.mean.abs()
    floor = share * float(deviation[alive].median()) if bool(alive.any()) else 1.0
    raised = deviation.clamp_min(floor)
    return raised if floored is None else raised.where(floored | ~alive, deviation)
