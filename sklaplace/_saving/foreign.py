"""Other libraries' objects, saved so that they load without the GPU that they were on.

A pickled tensor names its device, and torch refuses to load it where that is missing. Tensors can
be anywhere in a user's module, loss, optimizer or callback, so an object that holds any is copied
with twins on the CPU in their places. The twins are listed beside it, and moved back on loading.
"""

import contextlib
import copy
import io
import pickle
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn

#: Returns the named device, or the CPU in place of a GPU that is gone.
Finder = Callable[[str], torch.device]


class _Survey(pickle.Pickler):
    """Goes through what would be pickled of a value, without entering nets or ``closed`` kinds."""

    def __init__(self, value: Any, closed: type) -> None:
        super().__init__(io.BytesIO())
        self._closed = closed
        self.found: dict[int, Any] = {}
        with contextlib.suppress(Exception):  # The serialiser may manage, or else it says why.
            self.dump(value)

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, Tensor | nn.Module | NeuralNet | self._closed):
            self.found[id(item)] = item
            return None if isinstance(item, nn.Module) else 0
        return 0 if isinstance(item, np.ndarray | type | types.FunctionType) else None


class Packer:
    """Copies objects off the GPU. Whatever they share, the copies share too.

    Objects of the kind ``saves_itself`` are left as they are.
    """

    def __init__(self, saves_itself: type) -> None:
        self._saves_itself = saves_itself
        self._memo: dict[int, Any] = {}
        self._originals: list[Any] = []  # So that their ids stay their own.

    def pack(self, value: Any) -> dict[str, Any] | None:
        """Return the arguments of ``unpack``, or ``None`` if the value has nothing on a GPU."""
        if not self.needs_gpu(value):
            return None
        parts: dict[str, list[Any]] = {"tensors": [], "modules": [], "nets": []}
        return {"value": self._copy(value, parts), **parts}

    def needs_gpu(self, value: Any) -> bool:
        """Tell whether a value holds a tensor on a GPU, or a net that runs on one."""
        return torch.cuda.is_initialized() and any(
            _is_gpu(item.device)
            for item in _Survey(value, self._saves_itself).found.values()
            if isinstance(item, Tensor | NeuralNet) and not isinstance(item, self._saves_itself)
        )

    def split(self, net: NeuralNet, names: Iterable[str]) -> tuple[NeuralNet, dict[str, Any]]:
        """Return a net for the CPU that lacks any of these attributes that need a GPU, and those.

        They must be saved apart, as skorch hides them in bytes and loads them in its own way.
        """
        held = {name: vars(net)[name] for name in names if self.needs_gpu(vars(net)[name])}
        rest: NeuralNet = object.__new__(type(net))
        vars(rest).update(vars(net), **dict.fromkeys(held), device="cpu")
        return rest, held | {"device": net.device}

    def _copy(self, value: Any, parts: dict[str, list[Any]]) -> Any:
        found, memo = _Survey(value, self._saves_itself).found, self._memo
        self._originals.append(found)
        for key, item in found.items():
            if isinstance(item, Tensor) and item.is_cuda:
                memo[key] = memo[key] if key in memo else _twin(item)
                parts["tensors"].append((memo[key], str(item.device)))
            elif key in memo or isinstance(item, nn.Module):
                continue
            elif isinstance(item, NeuralNet) and self.needs_gpu(item):
                memo[key], held = self.split(item, vars(item))
                parts["nets"].append((memo[key], self._copy(held, parts)))
            else:
                memo[key] = item
        copied = copy.deepcopy(value, memo)
        parts["modules"] += [
            memo[key] for key, item in found.items() if isinstance(item, nn.Module) and key in memo
        ]
        return copied


def _is_gpu(device: Any) -> bool:
    return str(device).startswith("cuda")


def _twin(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().cpu().requires_grad_(tensor.requires_grad and tensor.is_leaf)
        twin = copy.deepcopy(tensor)
        twin.data = twin.data.cpu()
        return twin


def unpack(
    find: Finder,
    value: Any,
    tensors: list[tuple[Tensor, str]],
    modules: list[nn.Module],
    nets: list[tuple[NeuralNet, dict[str, Any]]],
) -> Any:
    """Return the value, with its parts back on whichever of their devices are here."""
    for tensor, name in tensors:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.to(find(name))
    for module in modules:
        _settle(module, find)
    for net, held in nets:
        rejoin(find, net, held)
    return value


def rejoin(find: Finder, net: NeuralNet, held: dict[str, Any]) -> NeuralNet:
    """Undo ``Packer.split``."""
    vars(net).update(held)
    if _is_gpu(net.device) and not _is_gpu(find(str(net.device))):
        net.device = "cpu"
    return net


def _settle(module: nn.Module, find: Finder) -> None:
    """Put right what a module remembers of its devices."""
    for name, item in vars(module).items():
        if isinstance(item, torch.device):
            vars(module)[name] = find(str(item))
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()
    elif isinstance(module, nn.DataParallel):
        ids, count = module.device_ids, torch.cuda.device_count()
        module.device_ids = ids if all(index < count for index in ids) else []
