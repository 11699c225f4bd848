"""Other libraries' objects, saved so that they load without the GPU that they were on.

A pickled tensor names its device, and torch refuses to load it where that is missing. Tensors can
be anywhere in a user's module, loss, optimizer or callback, so an object that holds any is copied
with twins on the CPU in their places. The twins are listed beside it, and moved back on loading.
"""

import contextlib
import copy
import io
import pickle
import re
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
        self._move = _Mover()

    def pack(self, value: Any) -> dict[str, Any] | None:
        """Return the arguments of ``unpack``, or ``None`` if the value has nothing on a GPU."""
        if not self.needs_gpu(value):
            return None
        parts: dict[str, list[Any]] = {"tensors": [], "modules": [], "nets": []}
        return {"value": self._copy(value, parts), **parts}

    def needs_gpu(self, value: Any) -> bool:
        """Tell whether a value holds a tensor on a GPU, or a net that runs on one."""
        return torch.cuda.is_initialized() and any(
            _gpu_named(item.device)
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
            if isinstance(item, Tensor) and item.is_cuda and not nn.parameter.is_lazy(item):
                if key not in memo:
                    with torch.inference_mode(item.is_inference()):
                        memo[key] = copy.copy(item)
                    self._move(memo[key], torch.device("cpu"))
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


class _Mover:
    """Moves tensors in place. Views of one block of memory stay so."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor, device: torch.device) -> None:
        with torch.inference_mode(tensor.is_inference()):
            data = tensor.data
            if data.layout != torch.strided or not data.numel() or data.device == device:
                tensor.data = data.to(device)
                return
            memory = data.untyped_storage()
            if (key := (memory.data_ptr(), data.device, data.dtype, device)) not in self._blocks:
                whole = data.as_strided([memory.nbytes() // data.itemsize], [1], 0)
                self._blocks[key] = whole, whole.to(device)
            block = self._blocks[key][1]
            tensor.data = block.as_strided(data.shape, data.stride(), data.storage_offset())


def _gpu_named(device: Any) -> str | None:
    """Return the name of the GPU that a device, a string or skorch's integer stands for."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    return name if re.fullmatch(r"cuda(:\d+)?", name) else None


def _is_gone(device: Any, find: Finder) -> bool:
    name = _gpu_named(device)
    return name is not None and find(name).type == "cpu"


def unpack(
    find: Finder,
    value: Any,
    tensors: list[tuple[Tensor, str]],
    modules: list[nn.Module],
    nets: list[tuple[NeuralNet, dict[str, Any]]],
) -> Any:
    """Return the value, with its parts back on whichever of their devices are here."""
    move = _Mover()
    for tensor, name in tensors:
        move(tensor, find(name))
    for module in modules:
        _update_devices(module, find)
    for net, held in nets:
        rejoin(find, net, held)
    return value


def rejoin(find: Finder, net: NeuralNet, held: dict[str, Any]) -> NeuralNet:
    """Undo ``Packer.split``."""
    vars(net).update(held)
    if _is_gone(net.device, find):
        net.device = "cpu"
    return net


def _update_devices(module: nn.Module, find: Finder) -> None:
    """Put right what a module remembers of its devices."""
    for name, item in vars(module).items():
        if isinstance(item, torch.device | str) and _is_gone(item, find):
            vars(module)[name] = type(item)("cpu")
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()
    elif isinstance(module, nn.DataParallel):
        ids, count = module.device_ids, torch.cuda.device_count()
        module.device_ids = ids if all(index < count for index in ids) else []
