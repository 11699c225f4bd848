"""Less work in each of skorch's training steps, with the same results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skorch import NeuralNet
from torch import nn, optim

from sklaplace._bridge.standins import standing_in

#: Their two implementations do the same operations on a CPU, in the same order.
_SAME_EITHER_WAY = (optim.Adam, optim.AdamW)


@contextmanager
def lean_steps(net: NeuralNet) -> Iterator[None]:
    """Speed up one pass over the rows. Callbacks find the net as it was between passes."""
    with _grouped_updates(getattr(net, "optimizer_", None)), standing_in(net, _mode_switch(net)):
        yield


def _mode_switch(net: NeuralNet) -> dict[str, Any]:
    """Return a stand-in that skips the walk through the layers while all are in the right mode."""
    modules = [value for value in vars(net).values() if isinstance(value, nn.Module)]
    parts = [part for module in modules for part in module.modules()]
    name = "_set_training"
    stock = getattr(NeuralNet, name, None)
    if getattr(type(net), name, None) is not stock or stock is None:
        return {}
    if any(type(part).train is not nn.Module.train for part in parts):
        return {}

    def switch(training: bool = True) -> None:
        if any(part.training != training for part in parts):
            stock(net, training)

    return {name: switch}


@contextmanager
def _grouped_updates(optimizer: Any) -> Iterator[None]:
    """Loop over the tensors in C++ rather than in Python, which torch does by itself on CUDA."""
    groups = [
        group
        for group in (optimizer.param_groups if type(optimizer) in _SAME_EITHER_WAY else [])
        if group["foreach"] is None
        and not any(group[name] for name in ("fused", "capturable", "differentiable"))
        and all(isinstance(value, float) for value in (group["lr"], *group["betas"]))
        and all(p.is_cpu and p.is_floating_point() and p.itemsize >= 4 for p in group["params"])
    ]
    for group in groups:
        group["foreach"] = True
    try:
        yield
    finally:
        for group in groups:
            group["foreach"] = None
