"""Several networks as one batch, in the form that trains fastest."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from sklaplace.nets._tabular.module import Layer

PLAIN, COARSE, FINE, BIAS, GATE = range(5)


class Members:
    """Networks with two hidden layers, whose parameters are the rows of one float32 matrix.

    The first layer's weights are multiplied by a learned gate per group of inputs. Weight decay
    on both factors is a group lasso, which switches off the inputs that do not help.

    Parameters
    ----------
    n_members, width, n_outputs : int
        The sizes.
    live : Tensor of shape (d,)
        Which of the plain inputs are ever non-zero. The others' weights start and stay at zero.
    piece_column, is_fine : Tensor of shape (r,)
        The column of each piece input, and whether it is a fine one. They follow the plain inputs.
        A column's coarse ones share a gate, as do its fine ones.

    Attributes
    ----------
    parameters : Tensor of shape (n_members, p)
    n_live : int
    kind : Tensor of shape (p,)
        ``COARSE`` or ``FINE`` for the pieces' weights, ``PLAIN`` for others, ``BIAS``, ``GATE``.
    """

    def __init__(
        self,
        n_members: int,
        width: int,
        n_outputs: int,
        live: Tensor,
        piece_column: Tensor,
        is_fine: Tensor,
    ) -> None:
        d, device = len(live), live.device
        groups = torch.cat([torch.arange(d, device=device), d + 2 * piece_column + is_fine])
        gates, self._gate_of_input = groups.unique(return_inverse=True)
        self._shapes = [
            *((len(groups), width), (width, width), (width, n_outputs)),
            *((1, width), (1, width), (1, n_outputs)),
            (len(gates), 1),
        ]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.parameters = torch.zeros(
            n_members, sum(self._sizes), dtype=torch.float32, device=device
        )
        self.n_live = int(live.sum())
        w1, w2, _, b1, _, _, gate = self._parts()
        w1[:, :d].normal_(std=max(self.n_live, 1) ** -0.5).mul_(live[:, None])
        w2.normal_(std=width**-0.5)
        b1.normal_(std=0.5)
        gate.fill_(1)
        self.parameters.requires_grad_()

        self.kind = torch.full((sum(self._sizes),), BIAS, device=device)
        self.kind[: sum(self._sizes[:3])] = PLAIN
        self.kind[d * width : self._sizes[0]] = (COARSE + is_fine).repeat_interleave(width)
        self.kind[-len(gates) :] = GATE

    def layers(self) -> list[Layer]:
        """Return the weights and biases that the parameters stand for."""
        w1, w2, w3, b1, b2, b3, gate = self._parts()
        # The twos make the activation SiLU(2z)/2, which bends more sharply than SiLU(z).
        gate = (2 * gate).index_select(1, self._gate_of_input)
        return [(w1 * gate, 2 * b1), (w2, 2 * b2), (w3 / 2, b3)]

    def __call__(self, inputs: Tensor, masks: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Map ``(members, n, d + r)`` to ``(members, n, outputs)``; masks scale hidden units."""
        return forward(self.layers(), inputs, masks)

    def _parts(self) -> list[Tensor]:
        parts = self.parameters.split(self._sizes, dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]


def forward(
    layers: list[Layer], inputs: Tensor, masks: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Run members that have these layers."""
    (weight, bias), *rest = layers
    out = torch.baddbmm(bias, inputs.expand(len(weight), -1, -1), weight)
    for i, (weight, bias) in enumerate(rest):
        hidden = F.silu(out) if masks is None else F.silu(out) * masks[i]
        out = torch.baddbmm(bias, hidden, weight)
    return out
