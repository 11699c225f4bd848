"""The penalties' mathematics, for a batched ensemble: outputs are ``(members, rows, k)``.

Each term is summed over the members. A user's module is one member.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from sklaplace._data.rows import Rows, slices

#: How many of the outliers' values may be kept on a GPU: 256 MB in single precision.
_MOST_RESIDENT = 2**26


@dataclass(frozen=True)
class Step:
    """What a penalty sees of one training step.

    Attributes
    ----------
    outputs
        Returns the batch's logits, or predicted targets, with their graph.
    outputs_at
        Returns the logits that prediction would give for other rows, ``(members, rows, ...)``.
    weights : Tensor of shape (members, rows)
    parameters
        With the members on their first axis, if there are several.
    noise
        The deviation of each target's noise; ``None`` for a classifier.
    """

    outputs: Callable[[], Tensor]
    outputs_at: Callable[[Tensor], Tensor]
    weights: Tensor
    parameters: list[Tensor]
    noise: Tensor | None


@dataclass(frozen=True)
class Outliers:
    """Outliers, their weights in the loss, and each input's standard deviation in training.

    The rows are a tensor on a GPU, unless they are too many, so that a step need not wait for them.
    """

    rows: Rows | Tensor
    shares: Tensor
    deviation: Tensor

    @staticmethod
    def of(outliers: Any, training: Any, like: Tensor, movable: Any = True) -> "Outliers":
        """Compare outliers with training rows; batches get the dtype and device of ``like``."""
        inside, outside = (Rows(x, torch.float64, like.device) for x in (training, outliers))
        n_rows = len(inside)
        centre = sum(block.sum(0) for block in _blocks(inside)) / n_rows
        variance = sum((block - centre).square().sum(0) for block in _blocks(inside)) / n_rows
        near, far = (
            torch.cat([(b - centre).reshape(len(b), -1).norm(dim=1) for b in _blocks(rows)])
            for rows in (inside, outside)
        )
        # Logits grow with distance, so at full weight the gradients of far rows drown the data's.
        shares = (near.max() / far).nan_to_num(1.0).clamp(max=1).float()
        if not like.is_floating_point():  # Distances between integer codes mean nothing.
            shares.fill_(1)
        deviation = variance**0.5 * torch.tensor(movable, device=like.device)
        rows = Rows(outliers, like.dtype, like.device)
        resident = like.is_cuda and math.prod(outliers.shape) <= _MOST_RESIDENT
        return Outliers(rows.tensor() if resident else rows, shares, deviation.to(like.dtype))

    def draw(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Return random outliers and their shares, with ``shape`` as their first two axes."""
        if isinstance(self.rows, Tensor):
            chosen = torch.randint(len(self.rows), shape, device=self.rows.device)
            return self.rows[chosen], self.shares[chosen]
        chosen = torch.randint(len(self.rows), shape, device="cpu")
        rows = self.rows.take(chosen.flatten().numpy()).tensor()
        return rows.unflatten(0, shape), self.shares[chosen]


def _blocks(rows: Rows) -> Any:
    return (rows.tensor(part) for part in slices(len(rows), math.prod(rows.data.shape[1:])))


def require_finite(outliers: Any, dtype: torch.dtype) -> None:
    """Refuse outliers that a network of this type cannot take."""
    values = outliers.data if sparse.issparse(outliers) else outliers
    if not dtype.is_floating_point:
        if not (np.isfinite(values) & (values == np.rint(values))).all():
            raise ValueError(
                "The module takes integer codes, but outliers has fractional values. Pass rows "
                "of codes, or sklaplace.datasets.permuted_columns."
            )
    elif (
        values.size and not max(float(values.max()), -float(values.min())) < torch.finfo(dtype).max
    ):
        raise ValueError(
            f"outliers contains NaN, or values too large for {dtype}. Drop those rows."
        )


def fisher_norm(step: Step) -> Tensor:
    """Return the norm of the batch's mean gradient, at targets drawn from the predictions."""
    outputs = step.outputs()
    if step.noise is None:
        # The Gumbel-max trick samples a class and, unlike multinomial, does not raise on NaN.
        labels = (outputs.detach() - torch.empty_like(outputs).exponential_().log()).argmax(2)
        losses = F.cross_entropy(outputs.mT, labels, reduction="none")
    else:  # This has the gradient of the Gaussian loss, whose residual is the noise itself.
        losses = (outputs * torch.randn_like(outputs) / step.noise).sum(2)
    # Square roots of the weights, because the variances of independent draws add up.
    total = (losses * step.weights.sqrt()).mean(1).sum()
    gradients = torch.autograd.grad(total, step.parameters, create_graph=True, allow_unused=True)
    parts = [g.to_dense().reshape(len(outputs), -1) for g in gradients if g is not None]
    return torch.cat(parts, dim=1).norm(dim=1).sum()


def distance_from_uniform(logits: Tensor, shares: Tensor) -> Tensor:
    """Return the mean cross-entropy from the uniform distribution to the predictions."""
    return ((logits.logsumexp(2) - logits.mean(2)) * shares).mean(1).sum()


def most_confident(step: Step, rows: Tensor, reach: Tensor, n_steps: int) -> Tensor:
    """Return the most confident points that signed gradient steps find within ``rows ± reach``."""
    best, point, record = rows, rows, rows.new_full(rows.shape[:2], -torch.inf)
    for remaining in range(n_steps, -1, -1):
        point = point.detach().requires_grad_(remaining > 0)
        odds = _top_log_odds(step.outputs_at(point))
        better = (odds > record).reshape(*record.shape, *[1] * (rows.ndim - 2))
        best, record = point.detach().where(better, best), record.maximum(odds.detach())
        if remaining:
            (slope,) = torch.autograd.grad(odds.sum(), point)
            point = point.detach() + slope.sign() * reach * (2 / n_steps)
            point = point.clamp(rows - reach, rows + reach)
    return best


def _top_log_odds(logits: Tensor) -> Tensor:
    """Return the top class's log-odds, which have a gradient even where its probability is 1."""
    top, label = logits.max(dim=2, keepdim=True)
    return top[..., 0] - logits.scatter(2, label, -torch.inf).logsumexp(2)
