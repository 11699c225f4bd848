"""The architecture: several small networks, trained as one batch and then merged into one."""

from collections.abc import Callable

import torch
from torch import Tensor

from sklaplace.nets._tabular.embedding import Embedded
from sklaplace.nets._tabular.layers import Activation, Gated, Head, MemberLinear
from sklaplace.nets._tabular.module import AveragedMembers
from sklaplace.nets._tabular.monotone import (
    Monotone,
    MonotoneActivation,
    MonotoneGated,
    parameter_bounds,
    unit_bends,
)

#: Makes the activation SiLU(2z)/2, which bends more sharply than SiLU(z).
_GAIN = 2.0


class Members:
    """Networks with two hidden layers, whose parameters are parts of one float32 vector.

    Attributes
    ----------
    layers : dict
        In order, under the names that the merged module gives them.
    tensors : list of Tensor
        The layers' parameters, each with the members on its first axis. Autograd can follow them.
    parameters, gradient : Tensor of shape (p,)
        The memory that those and their gradients share.
    kind, member_index : Tensor of shape (p,)
        Each parameter's kind, and the number of the member that it belongs to.
    """

    def __init__(
        self,
        embedded: Embedded,
        n_members: int,
        width: int,
        n_outputs: int,
        n_predictions: int,
        monotone: Monotone | None = None,
    ) -> None:
        zeros = embedded.inputs.new_zeros
        self.n_members, self._embedding = n_members, embedded.module
        if monotone is None:
            self.first = Gated(embedded, n_members, width, _GAIN)
            hidden = [Activation(embedded.inputs) for _ in range(2)]
        else:
            self.first = MonotoneGated(embedded, n_members, width, _GAIN, monotone.inputs)
            bend = unit_bends(embedded, monotone.inputs, width)
            hidden = [MonotoneActivation(bend) for _ in range(2)]
        second = MemberLinear(zeros(n_members, width, width).normal_(std=width**-0.5), 1, _GAIN)
        self.last = Head(zeros(n_members, n_outputs, width), 1 / _GAIN, n_predictions)
        self.layers: dict[str, MemberLinear | Activation] = {
            "first": self.first,
            "hidden1": hidden[0],
            "second": second,
            "hidden2": hidden[1],
            "last": self.last,
        }
        self._bounds: list[tuple[Tensor, Tensor, Tensor]] = []
        if monotone is not None:
            self._bounds = parameter_bounds(self.first, second, self.last, bend, monotone)
            self.keep_monotone()

        pairs = [pair for layer in self.layers.values() for pair in layer.parameters()]
        self.tensors = [tensor for tensor, _ in pairs]
        self.parameters = torch.cat([tensor.flatten() for tensor in self.tensors])
        self.gradient = torch.zeros_like(self.parameters)
        one = embedded.kind.new_ones(())  # Makes a tensor of a kind that is one number.
        self.kind = torch.cat([(one * kind).expand(t.shape).flatten() for t, kind in pairs])
        index = torch.arange(n_members, device=one.device)[:, None, None]
        self.member_index = torch.cat([index.expand(t.shape).flatten() for t in self.tensors])
        sizes = [tensor.numel() for tensor in self.tensors]
        parts = self.parameters.split(sizes), self.gradient.split(sizes)
        for tensor, values, gradient in zip(self.tensors, *parts, strict=True):
            tensor.data = values.view(tensor.shape)
            tensor.requires_grad_().grad = gradient.view(tensor.shape)

    def __call__(
        self, rows: Tensor, masks: Callable[[], Tensor] | None = None, *, on_axes: bool = True
    ) -> Tensor:
        """Map ``(members, n, inputs)`` to ``(members, outputs, n)``.

        Each call of ``masks`` scales one layer's units. Unless they are ``on_axes``, the rows are
        as the embedding gives them.
        """
        x = self.first(rows.mT) if on_axes else self.first.of_pieces(rows.mT)
        for layer in list(self.layers.values())[1:]:
            if isinstance(layer, Activation):
                layer.mask = masks() if masks else None
            x = layer(x)
        return x

    @torch.no_grad()
    def backward(self, gradient: Tensor) -> Tensor:
        """Turn a loss's gradient in the last call's outputs into that in the parameters."""
        for layer in reversed(self.layers.values()):
            gradient = layer.backward(gradient)
        return self.gradient

    @torch.no_grad()
    def keep_monotone(self) -> None:
        """Set to zero any weight that a step has given a sign which it must not have."""
        for tensor, low, high in self._bounds:
            tensor.data.clamp_(low, high)

    @torch.no_grad()
    def merged(self, n_members: int) -> AveragedMembers:
        """Return the average of the first members, as a float64 module of plain layers."""
        layers = {name: layer.merged(n_members) for name, layer in self.layers.items()}
        return AveragedMembers(embedding=self._embedding, **layers).double().eval()
