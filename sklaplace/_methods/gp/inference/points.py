"""Map each row to a Gaussian process's prior mean, and to its point: the kernel's input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.moments import Moments
from sklaplace._data.rows import Rows
from sklaplace._network.network import Network
from sklaplace._saving.tags import saved

_N_COMPONENTS = 16


@saved("gp.scaling")
@dataclass(frozen=True)
class Scaling:
    """(values − centre) / scale."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor) -> "Scaling":
        """Standardise each column, and only centre a constant one."""
        moments = Moments.of(values, weights)
        centre, deviation = moments.mean, moments.deviation
        return cls(centre, deviation.where(deviation > 1e-12 * centre.abs(), 1.0))

    def __call__(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale


@saved("gp.input_points")
@dataclass(frozen=True)
class InputPoints:
    """The prior mean is the network's output. The point is the ``numeric`` columns of the row,
    followed by the outputs if they have a scaling.
    """

    numeric: Tensor
    inputs: Scaling | None = None
    outputs: Scaling | None = None

    def __call__(
        self, network: Network, x: Tensor, outputs: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return a batch's prior means and points, with ``outputs`` in place of the network's."""
        z = x.reshape(len(x), -1)[:, self.numeric].double()
        z = z if self.inputs is None else self.inputs(z)
        outputs = network(x).double() if outputs is None else outputs
        return outputs, z if self.outputs is None else torch.cat([z, self.outputs(outputs)], 1)


@saved("gp.feature_points")
@dataclass(frozen=True)
class FeaturePoints:
    """The prior mean is a constant. The point is a linear map of what the last ``layers`` take:
    the network's outputs, and the leading principal components.
    """

    layers: tuple[str, ...]
    centre: Tensor
    projection: Tensor
    outputs: Scaling
    constant: Tensor

    @classmethod
    @torch.no_grad()
    def of(
        cls, network: Network, layers: list[str], examples: Examples, constant: Tensor
    ) -> "FeaturePoints":
        """Find the components on some examples. Together they vary as much as the outputs do."""
        pairs = examples.rows.map(
            lambda _, x: _last_features(network, tuple(layers), x), network.memory_per_row
        )
        outputs, features = (torch.cat(parts) for parts in zip(*pairs, strict=True))
        examples.rows.require_finite(outputs, slice(None))
        centre, shares = examples.average(features), examples.weights / examples.weights.sum()
        _, sizes, axes = torch.linalg.svd(
            (features - centre) * shares.sqrt()[:, None], full_matrices=False
        )
        axes, size = axes[:_N_COMPONENTS], float(sizes[:_N_COMPONENTS].norm())
        gain = outputs.shape[1] ** 0.5 / size if size > 1e-12 * float(centre.norm()) else 1.0
        scaling = Scaling.of(outputs, examples.weights)
        return cls(tuple(layers), centre, gain * axes.T, scaling, constant)

    def __call__(
        self, network: Network, x: Tensor, weights: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return a batch's prior means and points, with ``weights`` in place of the network's."""
        outputs, features = _last_features(network, self.layers, x, weights)
        z = torch.cat([(features - self.centre) @ self.projection, self.outputs(outputs)], 1)
        return self.constant.expand(len(x), -1), z


Points = InputPoints | FeaturePoints


def _last_features(
    network: Network,
    layers: tuple[str, ...],
    x: Tensor,
    weights: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and what the layers receive. Gradients pass through both."""
    seen = [torch.zeros((len(x), 0), dtype=torch.float64, device=x.device)]

    def keep(name: str, received: Tensor, returned: Any) -> None:
        if received.shape[:1] == x.shape[:1]:
            seen.append(received.to(torch.float64, copy=True).reshape(len(x), -1))

    with network.watching(layers, keep):
        outputs = network(x, weights).double()
    return outputs, torch.cat(seen, 1)


@torch.no_grad()
def locate(
    points: Points, network: Network, rows: Rows, outputs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the prior means and the points of all the rows, given their ``outputs`` or not."""

    def work(part: slice, x: Tensor) -> tuple[Tensor, Tensor]:
        if outputs is not None and isinstance(points, InputPoints):
            mean, z = points(network, x, outputs[part])
        else:
            mean, z = points(network, x)
        rows.require_finite(torch.cat([mean, z.square()], 1), part)
        return mean, z

    means, found = zip(*rows.map(work, 2 * network.memory_per_row), strict=True)
    return torch.cat(means), torch.cat(found)
