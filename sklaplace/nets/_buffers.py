"""Contexts for extra forward passes, which must not change batch norm's statistics or modes."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def keeping_buffers(parts: Iterable[nn.Module]) -> Iterator[None]:
    """Restore these layers' buffers on exit, by letting them work on copies."""
    saved = [(part, *item) for part in parts for item in part.named_buffers(recurse=False)]
    try:
        for part, name, buffer in saved:
            setattr(part, name, buffer.clone())
        yield
    finally:
        for part, name, buffer in saved:
            setattr(part, name, buffer)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run a module as it will predict, and then put each layer back in the mode that it had."""
    # cuDNN runs recurrent layers backwards in training mode only.
    parts = [p for p in module.modules() if p.training and not isinstance(p, nn.RNNBase)]
    for part in parts:
        part.training = False
    try:
        yield
    finally:
        for part in parts:
            part.training = True


@contextmanager
def normalising_by_first_half(norms: Iterable[nn.Module]) -> Iterator[None]:
    """Make batch norm layers in evaluation mode use the statistics of half of their rows."""

    def rescale(norm: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, others = args[0], [0, *range(2, args[0].ndim)]
        variance, mean = torch.var_mean(x.chunk(2)[0], others, correction=0, keepdim=True)
        ratio = (norm.running_var.view_as(mean) + norm.eps) / (variance + norm.eps)
        return (x - mean) * ratio.sqrt() + norm.running_mean.view_as(mean), *args[1:]

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(rescale))
        yield


@contextmanager
def finding_layers() -> Iterator[set[nn.Module]]:
    """Collect the modules that this thread runs inside the context, and their submodules."""
    found: set[nn.Module] = set()
    thread = threading.get_ident()

    def note(module: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread and module not in found:
            found.update(module.modules())

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield found
