"""Adam on one tensor, and the course of its learning rate."""

import math

import torch
from torch import Tensor

_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.98
#: The share of the steps before the learning rate starts to fall.
HELD_SHARE = 0.3


class Adam:
    """Adam with a relative learning rate for each element, which ``torch.optim`` lacks."""

    def __init__(self, parameters: Tensor, rates: Tensor) -> None:
        self._parameters, self._rates = parameters.detach(), rates.to(parameters.dtype)
        self._mean, self._square = torch.zeros_like(parameters), torch.zeros_like(parameters)
        self._n_steps = 0

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        """Move the parameters, in place."""
        self._n_steps += 1
        self._mean.lerp_(gradient, 1 - _MEAN_DECAY)
        self._square.mul_(_SQUARE_DECAY).addcmul_(gradient, gradient, value=1 - _SQUARE_DECAY)
        unbias = math.sqrt(1 - _SQUARE_DECAY**self._n_steps) / (1 - _MEAN_DECAY**self._n_steps)
        self._parameters.addcdiv_(
            self._mean * self._rates, self._square.sqrt().add_(1e-8), value=-learning_rate * unbias
        )


def warming(step: int, n_steps: int) -> float:
    """Return the share of the peak rate that the warm-up allows a step, counted from zero."""
    return min((step + 1) / min(10, n_steps // 10 + 1), 1)


def cooling(step: int, n_steps: int) -> float:
    """Return the share that the fall allows it, which is linear and reaches zero at ``n_steps``."""
    return min((1 - step / n_steps) / (1 - HELD_SHARE), 1)
