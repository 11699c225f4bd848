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

    @torch.no_grad()
    def blend(self, slope: Tensor, intercept: Tensor, share: Tensor) -> None:
        """Give each output's ``share`` to one more member, which is linear in the inputs.

        It takes two units of each layer for each output, as SiLU(z) − SiLU(−z) = z.
        """
        (d, k), width = slope.shape, self.first.out_features // len(self.second)
        both = slope.new_zeros((k, width))  # Writes z and −z into the units, and reads z back.
        both[:, :k].diagonal().fill_(1)
        both[:, k:].diagonal().fill_(-1)
        first = slope.new_zeros((self.first.in_features, width))
        first[:d] = slope @ both
        self.first = _linear(
            torch.cat([self.first.weight.T, first], 1),
            torch.cat([self.first.bias, intercept @ both]),
        )
        self.second.append(_linear(both.T @ both, both.new_zeros(width)))
        last = torch.cat([self.last.weight.T * (1 - share), both.T * share])
        self.last = _linear(last, self.last.bias * (1 - share))


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Return the layer ``x @ weight + bias``, drawing no random numbers."""
    layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    layer.weight = nn.Parameter(weight.T.clone(memory_format=torch.contiguous_format))
    layer.bias = nn.Parameter(bias.flatten().clone())
    return layer
