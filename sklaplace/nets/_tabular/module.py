"""The trained members as one network of plain ``Linear`` layers."""

import torch
from torch import Tensor, nn

from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.embedding import PiecewiseLinearEncoding

Layer = tuple[Tensor, Tensor]  # weights (members, inputs, outputs), biases (members, 1, outputs)


@saved("tabular.members")
class AveragedMembers(nn.Module):
    """Members with two hidden layers, side by side under one last layer that averages them."""

    def __init__(
        self, embedding: PiecewiseLinearEncoding, first: Layer, second: Layer, last: Layer
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.first = _linear(torch.cat(list(first[0]), dim=1), first[1])
        self.hidden1 = nn.SiLU()
        self.second = nn.ModuleList(map(_linear, *second))
        self.hidden2 = nn.SiLU()
        self.last = _linear(last[0].flatten(0, 1) / len(self.second), last[1].mean(dim=0))

    def features(self, inputs: Tensor) -> Tensor:
        """Return the last layer's input, one member's units after another's."""
        parts = self.hidden1(self.first(self.embedding(inputs))).chunk(len(self.second), dim=1)
        hidden = [layer(part) for layer, part in zip(self.second, parts, strict=True)]
        return self.hidden2(torch.cat(hidden, dim=1))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.last(self.features(inputs))


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Return the layer ``x @ weight + bias``, drawing no random numbers."""
    layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    layer.weight = nn.Parameter(weight.T.clone(memory_format=torch.contiguous_format))
    layer.bias = nn.Parameter(bias.flatten().clone())
    return layer
