"""Decide, for each weight under a posterior, whether its Jacobian can be kept in factors."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sklaplace._network.jacobians import Layer, Linearization, WeightLayout, looped_gradients
from sklaplace._network.layers import (
    NoLastLayerError,
    last_layers,
    require_submodules,
    tracked_weights,
    weight_layers,
)
from sklaplace._network.network import Network

#: Which weights are under a posterior. A tuple has the names of submodules.
Subset = Literal["last_layer", "all"] | tuple[str, ...]

#: Multiplications that an automatic choice may spend on the training rows: seconds of one core.
MOST_WORK = 2e11
#: Outputs times weights, which keeps the prediction of a row to about a millisecond.
_MOST_ROW_WORK = 5e6


def affordable_subset(
    network: Network,
    n_vectors: int,
    layout_of: Callable[[Subset], WeightLayout],
    fits: Callable[[WeightLayout], bool] = lambda layout: True,
) -> Subset:
    """Choose all the weights if so many backward passes are cheap, and otherwise the last layer.

    ``fits`` tells whether what is to be kept for all the weights is small enough.
    """
    weights = network.module.named_parameters()
    size = sum(
        p.numel() for name, p in weights if name in network.trainable or not network.trainable
    )
    if size * network.n_outputs <= _MOST_ROW_WORK and size * n_vectors <= MOST_WORK:
        layout = layout_of("all")
        # Dense Jacobians and convolutions cost far more for each weight than linear layers do.
        if layout.memory_per_vector * n_vectors <= MOST_WORK / 200 and fits(layout):
            return "all"
    try:
        layout_of("last_layer")
    except NoLastLayerError:
        return "all"
    return "last_layer"


def find_layout(network: Network, subset: Subset, sample: Tensor) -> WeightLayout:
    """Lay out the weights of the last layer or of named submodules, or all the trainable ones.

    A layer is kept in factors only if they reproduce plain autograd's gradient on the sample.
    That one test catches tied weights, overridden layers and every other surprise, which then
    take the slower, general route.
    """
    weights = tracked_weights(network)
    names = {id(p): name for name, p in network.module.named_parameters()}
    layers = weight_layers(network)

    def owned(layer: str) -> list[str]:
        return [names[id(p)] for p in network.module.get_submodule(layer).parameters()]

    if isinstance(subset, tuple):
        require_submodules(network, subset, sample)
    if subset == "all":
        chosen = network.trainable or list(weights)
    else:
        parts = last_layers(network, sample) if subset == "last_layer" else subset
        # Each may be a container of several layers, and two may share a weight.
        chosen = list(dict.fromkeys(k for part in parts for k in owned(part) if k in weights))
        layers = [k for k in layers if any(f"{k}.".startswith(f"{part}.") for part in parts)]
    if not chosen:
        raise ValueError("The module has no weights to put a posterior on.")

    unclaimed, plain = dict.fromkeys(chosen), []
    for layer in layers:
        if _is_plain(network.module.get_submodule(layer)) and unclaimed.keys() >= {*owned(layer)}:
            plain.append(layer)
            unclaimed = {name: None for name in unclaimed if name not in owned(layer)}
    sample = sample[:3]
    factored = _verified(network, _described(network, plain, sample), owned, sample)
    taken = {name for layer in factored for name in owned(layer.name)}
    others = tuple(name for name in chosen if name not in taken)
    return WeightLayout(
        factored,
        others,
        sum(weights[name].numel() for name in others),
        sum(float(weights[name].detach().double().square().sum()) for name in chosen),
    )


def _is_plain(module: nn.Module) -> bool:
    """Tell whether a layer is one matrix, and perhaps a bias, applied to patches of its input."""
    if not isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
        return False
    if getattr(module, "groups", 1) != 1:
        return False
    if isinstance(module, nn.Conv1d | nn.Conv2d) and module.padding == "same":
        spans = zip(module.kernel_size, module.dilation, strict=True)
        if any(dilation * (size - 1) % 2 for size, dilation in spans):
            return False
    expected = ["weight"] if module.bias is None else ["weight", "bias"]
    return [name for name, _ in module.named_parameters()] == expected


@torch.no_grad()
def _described(network: Network, names: list[str], sample: Tensor) -> tuple[Layer, ...]:
    """Describe those layers that run, and have the rows on their first axis when they do."""
    calls: dict[str, list[tuple[Tensor, int]]] = {name: [] for name in names}
    irregular: set[str] = set()

    def note(name: str, received: Any, returned: Tensor) -> None:
        calls[name].append((returned, returned._version))
        weight = network.module.get_submodule(name).weight
        assert isinstance(weight, Tensor)
        if not returned.shape[:1] == received.shape[:1] == x.shape[:1]:
            irregular.add(name)
        if received.ndim < weight.ndim or returned.numel() % (len(x) * len(weight)):
            irregular.add(name)

    for x in (sample[:2], sample):  # Another axis cannot match two batch sizes by chance.
        for seen in calls.values():
            seen.clear()
        with network.watching(names, note):
            outputs = network(x.clone())

    layers = []
    for name in names:
        if not calls[name] or name in irregular:
            continue
        module = network.module.get_submodule(name)
        assert isinstance(module.weight, Tensor)
        n_outputs, n_inputs = len(module.weight), module.weight[0].numel()
        places = sum(value.numel() for value, _ in calls[name]) // (len(sample) * n_outputs)
        value, version = calls[name][0]
        is_output = (
            places == 1
            and (value.data_ptr(), value.numel()) == (outputs.data_ptr(), outputs.numel())
            and value._version == version
            and outputs.is_contiguous()
        )
        n_inputs += module.bias is not None
        layers.append(Layer(name, n_inputs, n_outputs, places, is_output))
    return tuple(layers)


def _verified(
    network: Network, layers: tuple[Layer, ...], owned: Callable[[str], list[str]], sample: Tensor
) -> tuple[Layer, ...]:
    """Keep the layers whose factors give the gradient that autograd gives."""
    if not layers:
        return ()
    linearization = Linearization(network, WeightLayout(layers), sample.clone())
    outputs = linearization.outputs
    # Any fixed vectors without a pattern will do.
    vectors = torch.arange(1, outputs.numel() + 1, device=outputs.device).double().sin()
    vectors = vectors.reshape(len(sample), 1, -1)
    names = tuple(name for layer in layers for name in owned(layer.name))
    truths = looped_gradients(network, names, sample, vectors).split([k.size for k in layers], 2)
    kept = []
    for layer, block, truth in zip(layers, linearization.blocks(vectors), truths, strict=True):
        weight = network.module.get_parameter(owned(layer.name)[0])
        parts = truth[:, 0].split(weight.numel(), 1)  # The matrix, then any bias.
        truth = torch.cat([part.reshape(len(sample), layer.n_outputs, -1) for part in parts], 2)
        dense, truth = block.dense().flatten(1), truth.flatten(1)
        least = 1e-2 if truth.is_cuda else 1e-3  # By default, cuDNN convolves with ten bits.
        tolerance = max(least, 16 * torch.finfo(weight.dtype).eps) * truth.norm()
        if dense.shape == truth.shape and bool((dense - truth).norm() <= tolerance):
            kept.append(layer)
    return tuple(kept)
