"""DUQ's head and loss: a radial basis function around each class's moving centroid."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sklaplace._network.recording import first_tensor
from sklaplace._saving.tags import saved

_NEAREST = 1e-7  # Keeps the odds finite at a centroid.


class TrainingOutputs(NamedTuple):
    """What the loss needs of a forward pass in training."""

    logits: Tensor
    inputs: list[Tensor]
    embeddings: Tensor
    model: "KernelModel"


@saved("duq.model")
class KernelModel(nn.Module):
    """Maps rows to the logit of K_c = exp(−mean((W_c f(x) − e_c)²) / 2σ²), for each class c.

    In training mode it returns a ``TrainingOutputs``.

    Parameters
    ----------
    features
        f. If ``fixed``, it stays in evaluation mode, and its weights do not train. Its
        outputs, which cannot adapt to σ, are then scaled to unit size on the first training batch.
    size, length_scale
        The length of each centroid e_c, and σ.
    momentum
        The share of the centroids' running sums that each batch leaves.
    """

    sums: Tensor
    counts: Tensor
    unit: Tensor

    def __init__(
        self,
        features: nn.Module,
        n_classes: int,
        size: int,
        length_scale: float,
        momentum: float,
        *,
        fixed: bool = False,
    ) -> None:
        super().__init__()
        weight = next((p for p in features.parameters() if p.is_floating_point()), None)
        if weight is None:
            raise ValueError("The net's module has no weights, so it cannot learn features.")
        like = torch.empty(0, dtype=weight.dtype, device=weight.device)  # The weight may be lazy.
        self.features = features.requires_grad_(False) if fixed else features
        self.projection = nn.LazyLinear(n_classes * size, False, like.device, like.dtype)
        self.register_buffer("counts", like.new_ones(n_classes))
        self.register_buffer("sums", like.new_empty((n_classes, size)).normal_(std=length_scale))
        self.register_buffer("unit", like.new_ones(()))
        self._unscaled = fixed
        self.length_scale, self.momentum, self.fixed = length_scale, momentum, fixed

    def train(self, mode: bool = True) -> "KernelModel":
        super().train(mode)
        if self.fixed:
            self.features.eval()
        return self

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor | TrainingOutputs:
        inputs: list[Tensor] = []

        def track(x: Tensor) -> Tensor:
            if not (self.training and x.is_floating_point()):
                return x
            inputs.append(x.detach().requires_grad_())
            return inputs[-1].clone()  # The module may work in place.

        named = {name: track(x) for name, x in kwargs.items()}
        features = first_tensor(self.features(*map(track, args), **named))
        if self.training and self._unscaled:
            self.unit.fill_(float(features.detach().double().square().mean().sqrt()) or 1.0)
            self._unscaled = False
        embeddings = self.projection(features.reshape(len(features), -1) / self.unit)
        embeddings = embeddings.unflatten(1, self.sums.shape)
        gaps = embeddings.double() - self.sums / self.counts[:, None]
        distances = gaps.square().mean(2) / (2 * self.length_scale**2) + _NEAREST
        logits = -distances - torch.log(-torch.expm1(-distances))
        return TrainingOutputs(logits, inputs, embeddings, self) if self.training else logits

    @torch.no_grad()
    def update(self, embeddings: Tensor, membership: Tensor) -> None:
        """Move the centroids, given a batch's embeddings and ``(n, classes)`` one-hot labels."""
        membership = membership.to(embeddings.dtype)
        # An absent class's sum and count would fade together, and end as 0/0.
        share = (1 - self.momentum) * membership.any(0).to(embeddings.dtype)
        self.counts.lerp_(membership.sum(0), share)
        self.sums.lerp_(torch.einsum("ncs,nc->cs", embeddings, membership), share[:, None])


@saved("duq.loss")
class KernelLoss(nn.Module):
    """Each class against the rest, plus ``penalty`` · (‖∇ₓ Σ_c K_c‖ − 1)².

    In training it also moves the centroids, since only the loss sees the labels.
    """

    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty, self.reduction = penalty, "mean"

    def forward(self, outputs: Tensor | TrainingOutputs, labels: Tensor) -> Tensor:
        logits = first_tensor(outputs)
        membership = F.one_hot(labels, logits.shape[1]).to(logits.dtype)
        losses = F.binary_cross_entropy_with_logits(logits, membership, reduction="none").mean(1)
        if isinstance(outputs, TrainingOutputs):
            outputs.model.update(outputs.embeddings, membership)
            if self.penalty:
                losses = (
                    losses + self.penalty * (_gradient_norms(logits, outputs.inputs) - 1).square()
                )
        return losses.mean() if self.reduction == "mean" else losses


def _gradient_norms(logits: Tensor, inputs: list[Tensor]) -> Tensor:
    """Return each row's ‖∇ₓ Σ_c K_c‖."""
    total = logits.sigmoid().sum()
    found = (
        torch.autograd.grad(total, inputs, create_graph=True, allow_unused=True) if inputs else ()
    )
    gradients = [part.reshape(len(logits), -1) for part in found if part is not None]
    if not gradients:
        raise ValueError(
            "The gradient penalty needs features that are differentiable in the input, but this "
            "module takes codes. Set gradient_penalty=0."
        )
    return (torch.cat(gradients, 1).double().square().sum(1) + 1e-24).sqrt()
