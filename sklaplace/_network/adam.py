"""Adam on one tensor."""

import math

import torch
from torch import Tensor

_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.98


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
