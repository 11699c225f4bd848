"""The trained members as one network of plain ``Linear`` layers."""

import torch
from torch import Tensor, nn


class AveragedMembers(nn.Module):
    """Members with two hidden layers, side by side under one last layer."""

    def __init__(self, weights: list[Tensor], biases: list[Tensor]) -> None:
        super().__init__()
        n_members = len(weights[0])
        self.first = _linear(torch.cat(list(weights[0]), dim=1), biases[0].flatten())
        self.hidden1 = nn.SiLU()
        self.second = nn.ModuleList(map(_linear, weights[1], biases[1].flatten(1)))
        self.hidden2 = nn.SiLU()
        self.last = _linear(weights[2].flatten(0, 1) / n_members, biases[2].mean(0).flatten())

    def forward(self, inputs: Tensor) -> Tensor:
        parts = self.hidden1(self.first(inputs)).chunk(len(self.second), dim=1)
        hidden = torch.cat([f(part) for f, part in zip(self.second, parts, strict=True)], dim=1)
        return self.last(self.hidden2(hidden))


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Return the float64 layer ``x @ weight + bias``, drawing no random numbers."""
    layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    layer.weight = nn.Parameter(weight.detach().T.double().contiguous())
    layer.bias = nn.Parameter(bias.detach().double().clone())
    return layer
