"""Find a network's last layer and its hidden activations, with no help from the module."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sklaplace._data.rows import Rows, batch_size
from sklaplace._network.network import Network
from sklaplace._network.recording import INPUT_SUFFIX

_WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MAX_HIDDEN_LAYERS = 8
_REMEDY = "Name it with last_layer_name, or use a Laplace estimator with subset_of_weights='all'."


class NoLastLayerError(ValueError):
    """The outputs do not come from a linear or convolutional layer."""


def weight_layers(network: Network) -> list[str]:
    """Name the linear and convolutional submodules."""
    modules = network.module.named_modules()
    return [name for name, module in modules if isinstance(module, _WEIGHT_LAYERS)]


def tracked_weights(network: Network) -> dict[str, Tensor]:
    """Return stand-ins for the network's weights that autograd follows."""
    weights = network.module.named_parameters()
    return {name: p.detach().requires_grad_() for name, p in weights if p.is_floating_point()}


@torch.enable_grad()
def last_layers(network: Network, sample: Tensor) -> list[str]:
    """Name the weight layers that reach the outputs through no other: one for each head."""
    if network.last_layer is not None:
        _require_reach(network, network.last_layer, sample, "last_layer_name")
        return [network.last_layer]
    producers: dict[Any, str] = {}

    def mark(name: str, received: Any, returned: Tensor) -> Tensor:
        returned = returned.clone()  # A node of its own, whatever is later done in place.
        producers[returned.grad_fn] = name
        return returned

    weights = tracked_weights(network)
    with network.watching(weight_layers(network), mark):
        pending = [network(sample.clone(), weights).grad_fn]
    matrices = {id(weight): name for name, weight in weights.items() if weight.ndim > 1}
    found, visited = set(), set()
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        if node in producers:
            found.add(producers[node])
        elif name := matrices.get(id(getattr(node, "variable", None))):
            raise NoLastLayerError(
                f"The outputs come from the weights {name!r}, which are not applied by an "
                f"nn.Linear or a convolution, so there is no last layer to use. {_REMEDY}"
            )
        else:
            pending.extend(parent for parent, _ in node.next_functions)
    if not found:
        raise NoLastLayerError(
            "No nn.Linear or convolution feeds the module's outputs, so there is no last layer "
            f"to use. {_REMEDY}"
        )
    return [name for name in weight_layers(network) if name in found]


def last_layers_if_any(network: Network, sample: Tensor) -> list[str]:
    """Return ``last_layers``, or none for a network whose outputs come from something else."""
    try:
        return last_layers(network, sample)
    except NoLastLayerError:
        return []


@torch.enable_grad()
def require_submodules(network: Network, names: Sequence[str], sample: Tensor) -> None:
    """Refuse names in ``subset_of_weights`` that cannot carry a posterior."""
    known = network.weighted_submodules()
    if unknown := [name for name in names if name not in known]:
        raise not_submodules(unknown, known)
    for name in names:
        _require_reach(network, name, sample, "subset_of_weights")


def not_submodules(unknown: Sequence[str], known: Sequence[str]) -> ValueError:
    """Return the error for names in ``subset_of_weights`` that are not among the ``known``."""
    return ValueError(
        f"subset_of_weights must name submodules that have weights; got {list(unknown)}. Those "
        f"of this module are {list(known[:40])}{' and more' if len(known) > 40 else ''}."
    )


def _require_reach(network: Network, name: str, sample: Tensor, parameter: str) -> None:
    """Refuse a named layer that the outputs ignore: its posterior would give them no variance."""
    own = {id(weight) for weight in network.module.get_submodule(name).parameters()}
    weights = {
        key: weight
        for key, weight in tracked_weights(network).items()
        if id(network.module.get_parameter(key)) in own
    }
    if not network(sample.clone(), weights).requires_grad:
        raise ValueError(
            f"{parameter} names {name!r}, but the module's main output does not depend on that "
            "submodule's weights, or it runs under torch.no_grad. Name one that takes part in the "
            "prediction."
        )


@torch.enable_grad()
def hidden_layers(network: Network, sample: Tensor) -> list[str]:
    """Name the hidden activations: what one weight layer hands on to the next.

    Each is named after the submodule that returned it. Where none did, as with ``F.relu``, or
    where that submodule runs more than once, it is named as the input of the layer that takes it.
    A deep network gives a few evenly spaced ones, ending with the last.
    """
    layers = set(weight_layers(network))
    calls: Counter[str] = Counter()
    producers: dict[tuple[int, int], list[str]] = {}
    consumers: dict[tuple[int, int], str] = {}
    alive = []  # While a tensor lives, no other can take its address.

    def identify(value: Any) -> tuple[int, int] | None:
        if not (isinstance(value, Tensor) and value.requires_grad):
            return None
        alive.append(value)
        by_row = value.shape[:1] == sample.shape[:1]
        return (value.untyped_storage().data_ptr(), value._version) if by_row else None

    def note(name: str, received: Any, returned: Any) -> None:
        calls[name] += 1
        if name in layers and (key := identify(received)):
            consumers.setdefault(key, name)
        if key := identify(returned):
            producers.setdefault(key, []).append(name)

    with network.watching([name for name, _ in network.module.named_modules() if name], note):
        network(sample.clone(), tracked_weights(network))

    def layer_name(key: tuple[int, int]) -> str:
        once = (name for name in producers.get(key, []) if calls[name] == 1)
        return next(once, consumers[key] + INPUT_SUFFIX)

    layer_names = list(dict.fromkeys(map(layer_name, consumers)))
    if len(layer_names) <= _MAX_HIDDEN_LAYERS:
        return layer_names
    return [layer_names[round(i)] for i in np.linspace(0, len(layer_names) - 1, _MAX_HIDDEN_LAYERS)]


@torch.no_grad()
def code_columns(network: Network, rows: Rows) -> Tensor:
    """Mark the input's units that an embedding looks up: category codes and token ids."""
    # As many rows as are cheap, since a code must vary to be seen.
    sample = rows.sample(min(256, max(2, batch_size(network.memory_per_row))))
    flat = sample.reshape(len(sample), -1)
    codes = torch.zeros(flat.shape[1], dtype=torch.bool, device=flat.device)
    if not sample.is_floating_point():
        return ~codes

    def match(name: str, received: Tensor, returned: Any) -> None:
        if received.shape[:1] == sample.shape[:1]:
            for column in received.reshape(len(sample), -1).T:
                # An offset is allowed: several columns often share one table.
                offset = flat - column[:, None]
                codes.logical_or_(
                    (offset == offset[0].round()).all(0) & (column != column[0]).any()
                )

    modules = network.module.named_modules()
    embeddings = [name for name, m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    if embeddings and network.fields is not None:
        codes |= network.fields.integers(flat.device)
    if embeddings:
        with network.watching(embeddings, match):
            network(sample.clone())
    return codes
