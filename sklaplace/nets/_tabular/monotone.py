"""Layers that make the members monotone in some inputs, by the signs of their weights.

Each hidden layer has three runs of units. The *free* ones are SiLUs that never see a constrained
input. The *convex* and the *concave* ones rise with their input, see everything, and take the
constrained inputs and one another with weights of one sign. A sum or a composition of rising
functions rises, and both curvatures together can make any bend.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.embedding import Embedded
from sklaplace.nets._tabular.layers import Activation, Gated, MemberLinear, grad

#: At this sharpness a softplus has the slope and the curvature of a SiLU at zero.
_SHARPNESS = 2.0
#: The free units have the free inputs' share of a layer, up to this.
_MOST_FREE = 0.7


class Monotone(NamedTuple):
    """What is asked of a network: 1, 0 or −1 for each encoded input, and for each output.

    An output moves with an input if their signs agree, and against it if they differ.
    """

    inputs: np.ndarray
    outputs: np.ndarray


def unit_bends(embedded: Embedded, signs: np.ndarray, width: int) -> Tensor:
    """Return 0 for each free unit of a layer, 1 for a convex one, and −1 for a concave one."""
    live = embedded.inputs[:, : len(signs)].any(dim=0).cpu().numpy()
    share = min(live[signs == 0].sum() / max(live.sum(), 1), _MOST_FREE)
    n_free = min(int(share * width), max(width - 2, 0))
    n_concave = (width - n_free) // 2
    sizes = n_free, width - n_free - n_concave, n_concave
    return embedded.inputs.new_tensor(np.repeat([0, 1, -1], sizes))


def rising(x: Tensor, bend: Tensor, sharpness: float) -> Tensor:
    """Return a softplus through the origin or, where ``bend`` is −1, its reflection there."""
    return bend * (F.softplus(bend * x, sharpness, threshold=40) - math.log(2) / sharpness)


@saved("tabular.monotone_units")
class MonotoneUnits(nn.Module):
    """The merged members' activations. The units of any member that is added later are SiLUs."""

    bend: Tensor

    def __init__(self, bend: Tensor, n_members: int) -> None:
        super().__init__()
        self.sharpness, self.n_members, self.n_free = _SHARPNESS, n_members, int((bend == 0).sum())
        self.register_buffer("bend", bend.clone())

    def forward(self, x: Tensor) -> Tensor:
        units = x.unflatten(1, (-1, len(self.bend)))
        own, added, n = units[:, : self.n_members], units[:, self.n_members :], self.n_free
        runs = F.silu(own[..., :n]), rising(own[..., n:], self.bend[n:], self.sharpness)
        return torch.cat([torch.cat(runs, dim=2), F.silu(added)], dim=1).flatten(1)

    def free(self, n_units: int) -> Tensor:
        """Mark the units that no constrained input reaches."""
        own = (self.bend == 0).repeat(self.n_members)
        return torch.cat([own, own.new_zeros(n_units - len(own))])


class MonotoneActivation(Activation):
    """The same in training."""

    def __init__(self, bend: Tensor) -> None:
        super().__init__(bend)
        self._bend, self._n_free = bend[:, None], int((bend == 0).sum())

    def __call__(self, x: Tensor) -> Tensor:
        free, self._x = x[:, : self._n_free], x[:, self._n_free :]
        self._sigmoid = free.sigmoid()
        self._y = free * self._sigmoid
        y = torch.cat([self._y, rising(self._x, self._bend[self._n_free :], _SHARPNESS)], dim=1)
        return y if self.mask is None else y * self.mask

    def backward(self, gradient: Tensor) -> Tensor:
        n = self._n_free
        gradient[:, :n] *= self._y.lerp(self._one, self._sigmoid)
        gradient[:, n:] *= (self._x * (_SHARPNESS * self._bend[n:])).sigmoid_()
        return gradient if self.mask is None else gradient.mul_(self.mask)

    def merged(self, n_members: int) -> nn.Module:
        return MonotoneUnits(self._bend[:, 0], n_members)


class MonotoneGated(Gated):
    """A first layer in which no piece of a constrained column can turn a unit's slope round.

    On a piece, the slope is the column's own plus the piece's. Where that would have the wrong
    sign, the piece's weight is raised until the unit is flat there.
    """

    def __init__(
        self, embedded: Embedded, n_members: int, width: int, gain: float, signs: np.ndarray
    ) -> None:
        super().__init__(embedded, n_members, width, gain)
        module, d = embedded.module, len(signs)
        own = torch.tensor(signs, dtype=torch.float64, device=module.column.device)
        self._pieces = own[module.column].nonzero()[:, 0]
        self._columns = module.column[self._pieces]
        self._signs = own[self._columns]
        #: The weight that makes a piece as steep as its column is under a weight of one.
        self._steep = (module.span / module.height)[self._pieces]
        axes = embedded.axes[self._pieces] * self._signs[:, None].float()
        plain = (F.one_hot(self._columns, d) * (self._signs * self._steep)[:, None]).float()
        # From weights to signed slopes, and from a piece's shortfall to the weights that fill it.
        self._slopes = torch.cat([plain, axes], dim=1).T
        self._fills = torch.cat([torch.zeros_like(plain), axes], dim=1)
        #: Marks the constrained columns among the inputs, and the waves along them.
        self.constrained = torch.cat([own != 0, axes.any(dim=0)])

    def merged(self, n_members: int) -> nn.Module:
        """Fill the shortfalls once more in float64, so that rounding leaves none."""
        layer = super().merged(n_members).double()
        weight, at = layer.get_parameter("weight").data, self._n_plain + self._pieces
        flat = -weight[:, self._columns] * self._steep
        weight[:, at] = (weight[:, at] * self._signs).maximum(flat * self._signs) * self._signs
        return layer

    def _gated(self, gates: Tensor) -> Tensor:
        weight = super()._gated(gates)
        self._shortfall = (weight @ self._slopes).neg().relu()
        return weight + self._shortfall @ self._fills

    def _set_gradients(self, gradient: Tensor) -> None:
        super()._set_gradients(gradient)
        of_shortfall = (grad(self.weight) @ self._fills.T).mul_(self._shortfall > 0)
        grad(self.weight).sub_(of_shortfall @ self._slopes.T)


def parameter_bounds(
    first: Gated, second: MemberLinear, last: MemberLinear, bend: Tensor, asked: Monotone
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return the tensors that are bounded, each with its least and its greatest values."""
    assert isinstance(first, MonotoneGated)

    def padded(signs: np.ndarray, size: int) -> Tensor:
        return F.pad(bend.new_tensor(signs), (0, size - len(signs)))

    free, inputs = (bend == 0)[:, None], padded(asked.inputs, first.weight.shape[2])
    return [
        (first.weight, *_between(inputs, free & first.constrained)),
        (first.gate, *_between(padded(abs(asked.inputs), first.gate.shape[2]))),
        (second.weight, *_between(bend.abs(), free & (bend != 0))),
        (last.weight, *_between(padded(asked.outputs, last.weight.shape[1])[:, None] * bend.abs())),
    ]


def _between(signs: Tensor, zero: Tensor | bool = False) -> tuple[Tensor, Tensor]:
    """Return the bounds of weights that have these signs, where 0 is any, or that are ``zero``."""
    far = torch.full_like(signs, torch.inf)
    return torch.where((signs > 0) | zero, 0.0, -far), torch.where((signs < 0) | zero, 0.0, far)
