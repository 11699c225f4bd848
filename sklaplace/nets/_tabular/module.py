"""The trained members as one network of plain ``Linear`` layers, which any method can read."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from sklaplace._data.rows import slices
from sklaplace._likelihoods.regression.link import IDENTITY, MeanLink
from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.embedding import PiecewiseLinearEncoding


@saved("tabular.members")
class AveragedMembers(nn.Module):
    """Runs its layers in order. In a ``ModuleList``, each takes its own member's units.

    ``Members`` says what the layers are. The last one averages the members, and a regressor's
    ``link`` turns that average into the targets' means.
    """

    embedding: PiecewiseLinearEncoding
    first: nn.Linear
    second: nn.ModuleList
    last: nn.Linear

    def __init__(self, **layers: nn.Module) -> None:
        super().__init__()
        self.link: MeanLink = IDENTITY
        for name, layer in layers.items():
            self.add_module(name, layer)

    @property
    def width(self) -> int:
        """The units in one member's hidden layer."""
        return self.first.out_features // len(self.second)

    def features(self, x: Tensor) -> Tensor:
        """Return the last layer's input, one member's units after another's."""
        for layer in list(self.children())[:-1]:
            if isinstance(layer, nn.ModuleList):
                parts = zip(layer, x.chunk(len(layer), dim=1), strict=True)
                x = torch.cat([own(part) for own, part in parts], dim=1)
            else:
                x = layer(x)
        return x

    def unlinked(self, inputs: Tensor) -> Tensor:
        """Return the outputs before the link."""
        return self.last(self.features(inputs))

    @torch.no_grad()
    def unlinked_table(self, inputs: np.ndarray) -> Tensor:
        """Return ``unlinked`` for a whole encoded table, a batch at a time."""
        tensor = self.last.bias.new_tensor
        return torch.cat([self.unlinked(tensor(inputs[at])) for at in slices(len(inputs), 4096)])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.link(self.unlinked(inputs))

    @torch.no_grad()
    def first_members(self, count: int) -> "AveragedMembers":
        """Return a copy with only some members, and so with only their share of the outputs."""
        units, layers = slice(count * self.width), dict(self.named_children())
        layers["first"] = linear(self.first.weight[units], self.first.bias[units])
        layers["second"] = self.second[:count]
        layers["last"] = linear(self.last.weight[:, units], torch.zeros_like(self.last.bias))
        return copy.deepcopy(AveragedMembers(**layers))

    @torch.no_grad()
    def scale_outputs(self, factor: float) -> None:
        """Multiply the outputs by a number."""
        for parameter in self.last.parameters():
            parameter.mul_(factor)

    @torch.no_grad()
    def blend(self, slope: Tensor, intercept: Tensor, share: Tensor) -> None:
        """Give each output's ``share`` to one more member, which is linear in the inputs.

        It takes two units of each layer for each output, as SiLU(z) − SiLU(−z) = z.
        """
        d, k = slope.shape
        both = slope.new_zeros((k, self.width))  # Writes z and −z into the units, and reads z back.
        both[:, :k].diagonal().fill_(1)
        both[:, k:].diagonal().fill_(-1)
        first = slope.new_zeros((self.width, self.first.in_features))
        first[:, :d] = (slope @ both).T
        self.first = linear(
            torch.cat([self.first.weight, first]), torch.cat([self.first.bias, intercept @ both])
        )
        self.second.append(linear(both.T @ both, torch.zeros_like(both[0])))
        last = torch.cat([self.last.weight.T * (1 - share), both.T * share])
        self.last = linear(last.T, self.last.bias * (1 - share))


def linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Return the layer ``x @ weight.T + bias``, drawing no random numbers."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
    layer.bias = nn.Parameter(bias.clone())
    return layer
