"""Intercepts under which mean class probabilities are the classes' rates, as a GLM's are."""

from collections.abc import Callable

import torch
from torch import Tensor

from sklaplace._likelihoods.links import log_softmax

#: The deviation of an intercept's normal prior. It decides only for a class with next to no doubt.
_WIDE = 2.0
_MOST_STEPS = 50


def intercepts_for(totals: Tensor, weights: Tensor, logits: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the b, one for each class, at which the rows' probabilities add up to ``totals``.

    ``logits(b)`` gives the rows' logits or log-probabilities, and ``weights`` average one. Exactly,
    it solves totals − Σ w p(b) = b/4, by damped Newton steps for each class by itself.
    """
    b = torch.zeros_like(totals)
    for _ in range(_MOST_STEPS):
        p = log_softmax(logits(b)).exp()
        information = weights @ (p * (1 - p)) + _WIDE**-2
        # Half a step: raising one class also lowers the others, which are moving too.
        step = ((totals - weights @ p - b / _WIDE**2) / (2 * information)).clamp(-1, 1)
        b = b + step
        if float(step.abs().max()) < 1e-4:
            break
    return b


def class_totals(labels: Tensor, weights: Tensor, n_classes: int) -> Tensor:
    """Return the weight in each class."""
    return weights.new_tensor(labels.cpu().bincount(weights.cpu(), n_classes).numpy())
