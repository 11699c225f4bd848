"""The kinds of layer that the members are made of, with all the members in one batch.

Values are ``(members, units, rows)``, the order in which a few outputs are quickest. Each layer
knows its own backward pass, because autograd's bookkeeping would take a third of a step, and its
``merged`` form: the plain torch module that does the same for the first few members, side by side.
On a GPU each operation is a launch that costs more than its arithmetic, so they are kept few.
"""

import torch
from torch import Tensor, nn

from sklaplace.nets._tabular.embedding import PLAIN, SPIKE, Embedded
from sklaplace.nets._tabular.module import linear

#: The kinds of parameter, after those of the inputs, which their weights have.
BIAS, GATE = SPIKE + 1, SPIKE + 2


class MemberLinear:
    """Each member's own ``gain * weight @ x + bias_gain * bias``."""

    def __init__(self, weight: Tensor, gain: float, bias_gain: float) -> None:
        self.weight, self.bias = weight, weight.new_zeros(*weight.shape[:2], 1)
        self.gain, self.bias_gain = gain, bias_gain

    def parameters(self) -> list[tuple[Tensor, Tensor | int]]:
        """Return each tensor that is trained, with its elements' kinds."""
        return [(self.weight, PLAIN), (self.bias, BIAS)]

    def __call__(self, x: Tensor) -> Tensor:
        self._x = x
        return self._affine(self.weight, x)

    def backward(self, gradient: Tensor) -> Tensor:
        """Set ``grad`` from the gradient in the last result, and return that in its input."""
        self._set_gradients(gradient)
        return torch.baddbmm(self._x, self.weight.mT, gradient, beta=0, alpha=self.gain)

    def merged(self, n_members: int) -> nn.Module:
        return nn.ModuleList(map(linear, *self.scaled(n_members)))

    def scaled(self, n_members: int, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return some members' weights and biases with the gains applied."""
        weight = self.weight if weight is None else weight
        return self.gain * weight[:n_members], self.bias_gain * self.bias[:n_members, :, 0]

    def _affine(self, weight: Tensor, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, weight, x, beta=self.bias_gain, alpha=self.gain)

    def _set_gradients(self, gradient: Tensor) -> None:
        grad(self.weight).baddbmm_(gradient, self._x.mT, beta=0, alpha=self.gain)
        torch.sum(gradient, 2, keepdim=True, out=grad(self.bias))
        if self.bias_gain != 1:
            grad(self.bias).mul_(self.bias_gain)


class Gated(MemberLinear):
    """The first layer. Its weights are multiplied by a learned gate for each group of inputs.

    Weight decay on both factors is a group lasso, which switches off the inputs that do not help.
    Inputs that are zero on every training row start with weights of zero, and keep them.
    """

    def __init__(self, embedded: Embedded, n_members: int, width: int, gain: float) -> None:
        inputs, self._axes, self._kind = embedded.inputs, embedded.axes, embedded.kind
        d = len(self._kind) - len(embedded.group)
        live = inputs[:, :d].any(dim=0)
        self.n_live, self._n_plain = int(live.sum()), d
        super().__init__(inputs.new_zeros(n_members, width, len(self._kind)), gain, gain)
        self.weight[..., :d].normal_(std=max(self.n_live, 1) ** -0.5).mul_(live)
        self.bias.normal_(std=0.5)
        members = embedded.group.unique()[:, None] == embedded.group
        self._groups = members.float().T
        self._gate_of = torch.cat([torch.arange(d, device=inputs.device), d + embedded.group])
        self.gate = inputs.new_ones(n_members, 1, d + len(members))

    def parameters(self) -> list[tuple[Tensor, Tensor | int]]:
        return [(self.weight, self._kind), (self.bias, BIAS), (self.gate, GATE)]

    def __call__(self, x: Tensor) -> Tensor:
        self._x, self._gates = x, self._inputs_gates()
        return self._affine(self._gated(self._gates), x)

    def of_pieces(self, x: Tensor) -> Tensor:
        """Return the same for rows as the embedding gives them, not yet along its axes."""
        return self._affine(self._on_pieces(), x)

    def backward(self, gradient: Tensor) -> Tensor:
        """Set ``grad``, and return the gradient as it came, since nothing below needs one."""
        self._set_gradients(gradient)
        by_input = (grad(self.weight) * self.weight).sum(1, keepdim=True)
        self._carried(by_input, self._groups, out=grad(self.gate))
        grad(self.weight).mul_(self._gates)
        return gradient

    def merged(self, n_members: int) -> nn.Module:
        weight, bias = self.scaled(n_members, self._on_pieces())
        return linear(weight.flatten(0, 1), bias.flatten())

    def _gated(self, gates: Tensor) -> Tensor:
        return self.weight * gates

    def _on_pieces(self) -> Tensor:
        return self._carried(self._gated(self._inputs_gates()), self._axes.T)

    def _inputs_gates(self) -> Tensor:
        if torch.is_grad_enabled():  # A product's backward pass adds in a fixed order on a GPU too.
            return self._carried(self.gate, self._groups.T)
        return self.gate.index_select(2, self._gate_of)

    def _carried(self, values: Tensor, matrix: Tensor, out: Tensor | None = None) -> Tensor:
        """Keep the plain inputs' values, and multiply the others by ``matrix``."""
        plain, others = values.split([self._n_plain, len(matrix)], dim=2)
        return torch.cat([plain, others @ matrix], dim=2, out=out)


class Head(MemberLinear):
    """The last layer. Merged, it averages the members' first ``n_predictions`` outputs."""

    def __init__(self, weight: Tensor, gain: float, n_predictions: int) -> None:
        super().__init__(weight, gain, 1.0)
        self.n_predictions = n_predictions

    def merged(self, n_members: int) -> nn.Module:
        weight, bias = (part[:, : self.n_predictions] for part in self.scaled(n_members))
        return linear(torch.cat(list(weight), dim=1) / n_members, bias.mean(dim=0))

    def spare(self, n_members: int) -> tuple[Tensor, Tensor]:
        """Return the other outputs' weights ``(members, units, k)`` and biases, in float64."""
        weight, bias = (part[:, self.n_predictions :] for part in self.scaled(n_members))
        dense = torch.contiguous_format  # As a saved model has them, and so with its rounding.
        return weight.mT.double().clone(memory_format=dense), bias[:, None].double()


class Activation:
    """SiLU, times any ``mask``. Keeping the sigmoid spares the backward pass an exponential."""

    mask: Tensor | None = None

    def __init__(self, like: Tensor) -> None:
        self._one = like.new_ones(())

    def parameters(self) -> list[tuple[Tensor, Tensor | int]]:
        return []

    def __call__(self, x: Tensor) -> Tensor:
        self._sigmoid = x.sigmoid()
        self._y = x * self._sigmoid
        return self._y if self.mask is None else self._y * self.mask

    def backward(self, gradient: Tensor) -> Tensor:
        gradient *= self._y.lerp(self._one, self._sigmoid)
        return gradient if self.mask is None else gradient.mul_(self.mask)

    def merged(self, n_members: int) -> nn.Module:
        return nn.SiLU()


def grad(parameter: Tensor) -> Tensor:
    """Return a parameter's gradient, which ``Members`` has made room for."""
    assert parameter.grad is not None
    return parameter.grad
