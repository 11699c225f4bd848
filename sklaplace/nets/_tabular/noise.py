"""The regressor's second head, for noise that depends on the input."""

import torch
from torch import Tensor, nn

from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.module import AveragedMembers

BOUND = 4.0


def bounded(raw: Tensor, bound: float = BOUND) -> Tensor:
    """Squash the head's output to a log dispersion, relative to the target's overall one."""
    return bound * torch.tanh(raw / bound)


def log_power(means: Tensor, power: Tensor) -> Tensor:
    """Return log(mean ** power), which stays finite where a mean is zero or has overflowed."""
    return power * means.nan_to_num(1e12).clamp(1e-12, 1e12).log()


@saved("tabular.noise_head")
class NoiseHead(nn.Module):
    """Maps encoded rows to each target's log noise variance.

    That is the members' mean log dispersion, plus ``power`` · log(mean), plus an offset.
    """

    weight: Tensor
    bias: Tensor
    offset: Tensor
    power: Tensor
    layer_name = "last:input"  # Where the network has its features.

    def __init__(
        self, network: AveragedMembers, head: tuple[Tensor, Tensor], offset: Tensor, power: Tensor
    ) -> None:
        super().__init__()
        self.network, self.bound = network, BOUND
        self.register_buffer("weight", head[0])
        self.register_buffer("bias", head[1])
        self.register_buffer("offset", offset)
        self.register_buffer("power", power)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.of_features(self.network.features(inputs))

    def of_features(self, features: Tensor) -> Tensor:
        """Return the same from what the network's last layer receives."""
        of_mean = log_power(self.network.link(self.network.last(features)), self.power)
        shape = self.weight.shape[:2]  # A linear member comes last, and has no head.
        features = features[:, : shape.numel()].unflatten(1, shape)
        raw = torch.baddbmm(self.bias, features.transpose(0, 1), self.weight)
        # Where the features overflow, the noise is taken to be as large as it can be.
        return bounded(raw.nan_to_num(torch.inf), self.bound).mean(dim=0) + of_mean + self.offset
