"""Less work in each of skorch's training steps, with the same results.

Each shortcut replaces a private method of skorch's, if that exists and the net has not replaced it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from skorch import NeuralNet
from torch import nn
from torch.optim import Optimizer

from sklaplace._training.joined_adam import JoinedAdam
from sklaplace._training.standins import standing_in


@contextmanager
def lean_steps(net: NeuralNet) -> Iterator[None]:
    """Speed up one pass over the rows. Callbacks find the net as it was between passes."""
    with ExitStack() as changes:
        shortcuts = _mode_switch(net)
        if getattr(net, "_optimizers", None) == ["optimizer"]:
            shortcuts |= _clearing(net) | _stepping(net, changes)
        stock = {name: way for name, way in shortcuts.items() if _inherits(net, NeuralNet, name)}
        changes.enter_context(standing_in(net, stock))
        yield


def _inherits(instance: Any, base: type, name: str) -> bool:
    method = getattr(getattr(instance, name, None), "__func__", None)
    return method is not None and method is getattr(base, name, None)


def _mode_switch(net: NeuralNet) -> dict[str, Any]:
    """Skip the walk through the layers while all are in the right mode."""
    modules = [value for value in vars(net).values() if isinstance(value, nn.Module)]
    parts = [part for module in modules for part in module.modules()]

    def switch(training: bool = True) -> None:
        if any(part.training != training for part in parts):
            NeuralNet._set_training(net, training)

    plain = all(_inherits(part, nn.Module, "train") for part in parts)
    return {"_set_training": switch} if plain else {}


def _clearing(net: NeuralNet) -> dict[str, Any]:
    """Drop the gradients, without torch's bookkeeping for its profiler and compiler."""

    def clear(set_to_none: bool | None = None) -> None:
        if set_to_none is not None or not _inherits(net.optimizer_, Optimizer, "zero_grad"):
            NeuralNet._zero_grad_optimizer(net, set_to_none)
            return
        for group in net.optimizer_.param_groups:
            for weight in group["params"]:
                weight.grad = None

    return {"_zero_grad_optimizer": clear}


def _stepping(net: NeuralNet, changes: ExitStack) -> dict[str, Any]:
    """Take Adam's steps on joined tensors."""
    optimizer = net.optimizer_
    if not JoinedAdam.serves(optimizer):
        return {}
    joined = JoinedAdam(optimizer)
    changes.callback(joined.release)

    def step(step_fn: Any) -> None:
        if net.optimizer_ is optimizer:
            joined.step(step_fn)
        else:
            NeuralNet._step_optimizer(net, step_fn)

    return {"_step_optimizer": step}
