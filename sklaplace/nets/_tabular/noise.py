"""The regressor's second head, for noise that depends on the input."""

import torch
from torch import Tensor, nn

from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.module import AveragedMembers

BOUND = 4.0


def bounded(raw: Tensor) -> Tensor:
    """Squash the head's output to a log variance, relative to the target's overall one."""
    return BOUND * torch.tanh(raw / BOUND)


@saved("tabular.noise_head")
class NoiseHead(nn.Module):
    """Maps encoded rows to each target's log noise variance: the members' mean, plus an offset."""

    weight: Tensor
    bias: Tensor
    offset: Tensor
    layer_name = "last:input"  # Where the network has its features.

    def __init__(
        self, network: AveragedMembers, head: tuple[Tensor, Tensor], offset: Tensor
    ) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("weight", head[0])
        self.register_buffer("bias", head[1])
        self.register_buffer("offset", offset)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.of_features(self.network.features(inputs))

    def of_features(self, features: Tensor) -> Tensor:
        """Return the same from what the network's last layer receives."""
        shape = self.weight.shape[:2]  # A linear member comes last, and has no head.
        features = features[:, : shape.numel()].unflatten(1, shape)
        raw = torch.baddbmm(self.bias, features.transpose(0, 1), self.weight)
        # Where the features overflow, the noise is taken to be as large as it can be.
        return bounded(raw.nan_to_num(torch.inf)).mean(dim=0) + self.offset
