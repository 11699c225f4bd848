"""The Jacobians of a network's outputs in a chosen set of weights."""

import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sklaplace._network.blocks import Block, Dense, Factored, OutputBlock, Unrolled
from sklaplace._network.network import Network
from sklaplace._network.output_curvature import OutputCurvature
from sklaplace._saving.tags import saved


@saved("layer")
@dataclass(frozen=True)
class Layer:
    """A linear or convolutional layer whose Jacobian follows from its inputs and gradients."""

    name: str
    n_inputs: int  # With the 1 that stands for the bias.
    n_outputs: int
    places: int = 1
    is_output: bool = False  # Whether what it returns is the network's output, as it is.

    @property
    def size(self) -> int:
        return self.n_inputs * self.n_outputs


@saved("layout")
@dataclass(frozen=True)
class WeightLayout:
    """The weights under a posterior: a block for each layer, then one for all the ``others``."""

    layers: tuple[Layer, ...]
    others: tuple[str, ...] = ()
    n_others: int = 0
    squared_norm: float = 0.0

    @property
    def sizes(self) -> list[int]:
        """The number of weights in each block."""
        return [layer.size for layer in self.layers] + ([self.n_others] if self.others else [])

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def output_only(self) -> bool:
        """Whether no backward pass is needed."""
        return not self.others and all(layer.is_output for layer in self.layers)

    @property
    def memory_per_vector(self) -> int:
        """How many numbers the blocks come to for one row and one back-propagated vector."""
        return self.n_others + sum(
            layer.n_outputs if layer.places == 1 else layer.size + layer.places * layer.n_outputs
            for layer in self.layers
        )

    def memory_per_row(self, network: Network, n_vectors: int) -> int:
        """Return the cost of one row in a batch."""
        inputs = sum(layer.places * layer.n_inputs for layer in self.layers)
        return network.memory_per_row + inputs + n_vectors * self.memory_per_vector


def _patches(module: nn.Module, x: Tensor) -> Tensor:
    """Return what a layer's matrix multiplies, ``(n, places, inputs)``."""
    if not isinstance(module, nn.Conv1d | nn.Conv2d):
        return x.reshape(len(x), -1, x.shape[-1])
    kernel, dilation, stride = module.kernel_size, module.dilation, module.stride
    padding = module.padding
    if isinstance(padding, str):
        same = padding == "same"
        padding = tuple(same * d * (k - 1) // 2 for k, d in zip(kernel, dilation, strict=True))
    if isinstance(module, nn.Conv1d):
        x, padding = x[:, :, None], (0, *padding)
        kernel, dilation, stride = (1, *kernel), (1, *dilation), (1, *stride)
    return F.unfold(x, kernel, dilation, padding, stride).mT


def _by_place(module: nn.Module, grad: Tensor) -> Tensor:
    """Arrange the gradient in a layer's output as ``(n, places, outputs)``."""
    if isinstance(module, nn.Linear):
        return grad.reshape(len(grad), -1, grad.shape[-1])
    return grad.flatten(2).mT


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


class Linearization:
    """One forward pass over a batch, from which Jacobian blocks can be drawn.

    Attributes
    ----------
    outputs
        The network's ``(n, k)`` outputs, in float64.
    """

    def __init__(self, network: Network, layout: WeightLayout, x: Tensor) -> None:
        self._network, self._layout = network, layout
        self._x = x.clone() if layout.others else x
        self._modules = {
            layer.name: network.module.get_submodule(layer.name) for layer in layout.layers
        }
        self._inputs: dict[str, list[Tensor]] = {name: [] for name in self._modules}
        self._returns: dict[str, list[Tensor]] = {
            layer.name: [] for layer in layout.layers if not layer.is_output
        }
        with (
            torch.set_grad_enabled(bool(self._returns)),
            network.watching(list(self._modules), self._record),
        ):
            self._graph = network(x)
        self.outputs = self._graph.detach().double()

    def _record(self, name: str, received: Tensor, returned: Tensor) -> Tensor | None:
        module = self._modules[name]
        patches = _patches(module, received.detach())
        width = patches.shape[2]
        has_bias = module.bias is not None
        inputs = patches.new_empty((*patches.shape[:2], width + has_bias), dtype=torch.float64)
        inputs[..., :width] = patches
        inputs[..., width:] = 1
        self._inputs[name].append(inputs)
        if name not in self._returns:
            return None
        self._returns[name].append(returned.requires_grad_())
        return returned.clone()  # An activation may overwrite what it is given.

    def blocks(self, vectors: Tensor) -> list[Block]:
        """Return the Jacobians of ``vectors @ outputs``; ``vectors`` is ``(n or 1, K, k)``."""
        grads = self._backward(vectors)
        blocks: list[Block] = []
        for layer in self._layout.layers:
            if not self._inputs[layer.name]:
                raise ValueError(
                    f"Layer {layer.name!r} runs for some rows and not for others, which is not "
                    "supported. Use subset_of_weights='last_layer'."
                )
            inputs = _join(self._inputs[layer.name], 1)
            if layer.is_output:
                blocks.append(Factored(inputs[:, 0], vectors))
            elif layer.places == inputs.shape[1] == 1:
                blocks.append(Factored(inputs[:, 0], grads[layer.name][:, :, 0]))
            else:
                blocks.append(Unrolled(inputs, grads[layer.name]))
        if self._layout.others:
            others = row_gradients(self._network, self._layout.others, self._x, vectors)
            blocks.append(Dense(others))
        return blocks

    def head(self, curvature: OutputCurvature) -> OutputBlock:
        """Return the one block of a layout that is the output layer alone."""
        return OutputBlock(self._inputs[self._layout.layers[0].name][0][:, 0], curvature)

    def _backward(self, vectors: Tensor) -> dict[str, Tensor]:
        """Return, for each hidden layer, its output gradients ``(n, K, places, outputs)``."""
        returns = [value for calls in self._returns.values() for value in calls]
        by_vector = []
        for vector in vectors.to(self._graph.dtype).unbind(1) if returns else ():
            if self._graph.requires_grad:
                seed = vector.expand_as(self._graph)
                grads = torch.autograd.grad(
                    self._graph, returns, seed, retain_graph=True, materialize_grads=True
                )
            else:
                grads = tuple(map(torch.zeros_like, returns))
            by_vector.append([grad.detach() for grad in grads])
        by_call = iter(zip(*by_vector, strict=True))
        return {
            name: _join(
                [
                    torch.stack([_by_place(self._modules[name], g) for g in next(by_call)], 1)
                    for _ in calls
                ],
                2,
            ).double()
            for name, calls in self._returns.items()
            if calls
        }


def row_gradients(network: Network, names: tuple[str, ...], x: Tensor, vectors: Tensor) -> Tensor:
    """Return the dense Jacobians ``(n, K, p)`` in the named weights, whatever uses them."""
    weights = {name: network.module.get_parameter(name).detach() for name in names}
    vectors = vectors.expand(len(x), -1, -1)

    def one_row(row: Tensor, row_vectors: Tensor) -> dict[str, Tensor]:
        return torch.func.jacrev(lambda w: row_vectors @ network(row[None].clone(), w)[0].double())(
            weights
        )

    try:
        # A tensor from inside vmap can be neither copied nor saved afterwards.
        with network.forgetting(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            grads = torch.func.vmap(one_row)(x, vectors)
    except (RuntimeError, NotImplementedError) as error:  # vmap cannot follow every module.
        if isinstance(error, torch.OutOfMemoryError) and len(x) > 1:  # Half the batch may fit.
            raise
        return looped_gradients(network, names, x, vectors)
    shape = vectors.shape[:2]
    return torch.cat([grads[name].reshape(*shape, -1) for name in names], 2).double()


@torch.enable_grad()
def looped_gradients(
    network: Network, names: tuple[str, ...], x: Tensor, vectors: Tensor
) -> Tensor:
    """Return what ``row_gradients`` does, by one plain backward pass a row and vector."""
    weights = {n: network.module.get_parameter(n).detach().requires_grad_() for n in names}
    size = sum(weight.numel() for weight in weights.values())
    result = vectors.new_zeros((*vectors.shape[:2], size))
    for i, row_vectors in enumerate(vectors):
        output = network(x[i : i + 1].clone(), weights)[0]
        for k, vector in enumerate(row_vectors.to(output.dtype) if output.requires_grad else ()):
            grads = torch.autograd.grad(
                output, list(weights.values()), vector, retain_graph=True, materialize_grads=True
            )
            result[i, k] = torch.cat([grad.detach().to_dense().flatten() for grad in grads])
    return result
