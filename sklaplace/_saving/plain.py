"""The saved form: a fitted object as arrays, numbers, strings and containers, and the way back.

Whatever is not plain becomes a dict with its tag under ``"__sklaplace__"``. An object that is held
twice becomes one dict that is held twice, so it is stored once. Other libraries' objects, and so a
user's own net, are passed on for the serialiser to handle, once ``foreign`` has them off the GPU.
"""

import dataclasses
import functools
import hashlib
import types
import warnings
import weakref
from typing import Any, Self

import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch import NeuralNet
from skorch.exceptions import DeviceWarning
from skorch.history import History
from torch import Tensor, nn

from sklaplace._network.copying import allow_pickling
from sklaplace._saving import foreign, format1, format2
from sklaplace._saving.tags import BY_TAG, TAGS, saved

#: Raise it, and migrate in ``Saved.__setstate__``, when a released tag or attribute changes.
FORMAT_VERSION = 3
_TAG = "__sklaplace__"
#: The containers that every module has. Empty ones are not saved.
_BLANK = {name for name, item in vars(nn.Module()).items() if isinstance(item, dict | set)}
#: Tensors' values while a serialiser holds them, so that equal ones are stored once.
_ARRAYS: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

# Other libraries' classes that are taken apart too, since ours are made of them or sit in them.
for _kind in (FrozenEstimator, FunctionTransformer, Pipeline):
    saved(f"sklearn.{_kind.__name__}")(_kind)
for _kind in (nn.Linear, nn.ModuleList, nn.Sequential, nn.SiLU):
    saved(f"torch.{_kind.__name__}")(_kind)


class Saved:
    """A mixin for scikit-learn estimators, which pickles them so. List it before their base."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {"_format_version": FORMAT_VERSION, **_Writer(self).values(vars(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("_format_version")) > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved in format {version}, but this release of sklaplace reads "
                f"formats up to {FORMAT_VERSION}. Upgrade sklaplace."
            )
        vars(self).update(format1.migrated(self, state) if version == 1 else _Reader()(state))
        if version <= 2:
            format2.migrate(self)


def _gpu_name(device: torch.device) -> str | None:
    return str(device) if device.type == "cuda" else None


def _is_ours(value: Any) -> bool:
    return type(value) in TAGS and type(value).__module__.startswith("sklaplace")


class _Writer:
    """Turns one object graph into plain data."""

    def __init__(self, root: Any) -> None:
        # It holds each object, so that its id stays its own.
        self._seen: dict[int, tuple[Any, Any]] = {id(root): (root, root)}
        self._packer = foreign.Packer(Saved)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value  # A cycle is left to the serialiser.
            self._seen[id(value)] = value, self._plain(value)
        return self._seen[id(value)][1]

    def values(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        return {name: self(item) for name, item in mapping.items()}

    def _tagged(self, tag: str, /, **parts: Any) -> dict[str, Any]:
        return {_TAG: tag, **self.values(parts)}

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict and all(type(key) is str for key in value):
            return self.values(value)
        if kind is dict:  # skops keeps keys as JSON does, and so turns True into "true".
            return self._tagged("dict", items=list(value.items()))
        if kind in (list, tuple):
            return kind(map(self, value))
        if kind in (Tensor, nn.Parameter) and value.layout == torch.strided:
            order = value.dim_order()  # Rounding depends on how the axes lie in memory.
            data = value.detach().permute(order).contiguous().cpu()
            return {
                _TAG: "tensor",
                "data": _array(data),
                "axes": [order.index(axis) for axis in range(len(order))],
                # The order says nothing of an axis of length one, whose stride can pick the kernel.
                "strides": list(value.stride()) if value.permute(order).is_contiguous() else None,
                **self.values({"dtype": value.dtype, "device": value.device}),
                "trainable": value.requires_grad if kind is nn.Parameter else None,
            }
        if kind is torch.device:
            return self._tagged("device", name=_gpu_name(value) or str(value))
        if kind is torch.dtype:
            return self._tagged("dtype", name=str(value).removeprefix("torch."))
        if kind is History:
            return self._tagged("history", epochs=value.to_list())
        if kind is slice:
            return self._tagged("slice", bounds=(value.start, value.stop, value.step))
        if kind is functools.partial:
            return self._tagged("partial", function=value.func, args=value.args, kw=value.keywords)
        if kind is types.MethodType and _is_ours(value.__self__):
            return self._tagged("method", owner=value.__self__, name=value.__name__)
        if isinstance(value, type | types.FunctionType) and value in TAGS:
            return self._tagged("reference", to=TAGS[value])
        if isinstance(value, nn.Module):
            return self._module(value)
        if kind in TAGS:
            return self._tagged(TAGS[kind], state=_attributes(value))
        return self._net(value) if isinstance(value, NeuralNet) else self._foreign(value)

    def _module(self, module: nn.Module) -> Any:
        if _is_ours(module) or all(type(part) in TAGS for part in module.modules()):
            empty = [k for k, v in vars(module).items() if k in _BLANK and not v]
            state = {name: item for name, item in vars(module).items() if name not in empty}
            return self._tagged(TAGS[type(module)], state=state)
        return self._foreign(module)

    def _foreign(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            allow_pickling(value)
        packed = self._packer.pack(value)
        return value if packed is None else {_TAG: "packed", **packed}

    def _net(self, net: NeuralNet) -> Any:
        """Take a user's kind of net apart only if our code builds its module."""
        for value in vars(net).values():
            if isinstance(value, nn.Module):
                allow_pickling(value)
        build = getattr(getattr(net, "module", None), "func", None)
        if not (
            _is_ours(getattr(build, "__self__", None)) or build is BY_TAG["ensemble.restarted"]
        ):
            return self._foreign(net)
        if not _is_ours(getattr(net, "module_", None)):
            rest, held = self._packer.split(net, [name for name in vars(net) if name[-1] == "_"])
            plain = self._tagged("net", kind=type(net), state=rest.__getstate__())
            return plain | {"held": self._foreign(held)}
        # skorch's own pickle hides the module in bytes, and cuts the optimizer off from it.
        state = {**vars(net), "optimizer_": net.optimizer_.state_dict()}
        if net.iterator_train is BY_TAG["duq.batches"]:  # Our own schedule, which has run out.
            state |= {"callbacks": clone(net.callbacks), "callbacks_": None}
        return self._tagged("net_around_our_module", kind=type(net), state=state)


def _array(data: Tensor) -> Any:
    """Return a tensor's values, in single precision if that loses nothing."""
    exact = data.dtype == torch.float64 and torch.equal(data.float().double(), data)
    array = (data.float() if exact or data.dtype == torch.bfloat16 else data).numpy()
    key = array.shape, array.dtype, hashlib.sha256(array.data).digest()
    known = _ARRAYS.get(key)
    # A copy, since a view would change with its tensor and then be served under the old key.
    return _ARRAYS.setdefault(key, array.copy()) if known is None else known


def _attributes(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):  # Without whatever it has cached.
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, Saved) else value.__getstate__() or {}


class _Reader:
    """Undoes a ``_Writer``."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._find = functools.cache(_available)  # It warns once of each device.

    def __call__(self, value: Any) -> Any:
        if type(value) not in (dict, list, tuple):
            return value
        if id(value) not in self._seen:
            if type(value) is dict:
                parts = {name: self(item) for name, item in value.items()}
                found = self._build(parts.pop(_TAG), **parts) if _TAG in parts else parts
            else:
                found = type(value)(map(self, value))
            self._seen[id(value)] = value, found
        return self._seen[id(value)][1]

    def _build(self, tag: str, /, **parts: Any) -> Any:
        if tag == "device":
            return self._find(parts["name"])
        if tag in _PLACING_BUILDERS:
            return _PLACING_BUILDERS[tag](self._find, **parts)
        return _BUILDERS[tag](**parts) if tag in _BUILDERS else _object(BY_TAG[tag], **parts)


def _available(name: str) -> torch.device:
    """Return the named device, or the CPU in place of a GPU that is gone."""
    device = torch.device(name)
    if device.type != "cuda" or (device.index or 0) < torch.cuda.device_count():
        return device
    message = f"The model was fitted on {name}, which is not here. It will use the CPU."
    warnings.warn(message, DeviceWarning, stacklevel=2)
    return torch.device("cpu")


def _tensor(
    data: Any,
    axes: list[int],
    dtype: torch.dtype,
    device: torch.device,
    trainable: bool | None,
    strides: list[int] | None = None,
) -> Tensor:
    with torch.inference_mode(False):
        tensor = torch.tensor(data, dtype=dtype, device=device).permute(axes)
        tensor = tensor.as_strided(tensor.shape, strides) if strides else tensor
        return tensor if trainable is None else nn.Parameter(tensor, trainable)


def _object(kind: type, state: dict[str, Any]) -> Any:
    value: Any = object.__new__(kind)
    if isinstance(value, nn.Module):
        nn.Module.__init__(value)
    if hasattr(kind, "__setstate__") and not isinstance(value, Saved | nn.Module):
        value.__setstate__(state)
    else:
        vars(value).update(state)
    return value


def _net(find: foreign.Finder, kind: type, state: dict[str, Any], held: Any = ()) -> NeuralNet:
    return foreign.rejoin(find, _object(kind, state), held)


def _net_around_our_module(find: foreign.Finder, kind: type, state: dict[str, Any]) -> NeuralNet:
    net = foreign.rejoin(find, object.__new__(kind), state)
    net.initialize_optimizer().optimizer_.load_state_dict(state["optimizer_"])
    return net.initialize_callbacks() if net.callbacks_ is None else net


_BUILDERS: dict[str, Any] = {
    "tensor": _tensor,
    "dtype": lambda name: getattr(torch, name),
    "dict": lambda items: dict(items),
    "history": lambda epochs: History(epochs),
    "slice": lambda bounds: slice(*bounds),
    "partial": lambda function, args, kw: functools.partial(function, *args, **kw),
    "method": lambda owner, name: getattr(owner, name),
    "reference": lambda to: BY_TAG[to],
}
#: These are first given the function that finds devices.
_PLACING_BUILDERS: dict[str, Any] = {
    "packed": foreign.unpack,
    "net": _net,
    "net_around_our_module": _net_around_our_module,
}


@saved("format1.restore")
def _restore(value: Tensor | nn.Module | None, name: str) -> Any:
    """Put a value of format 1 back on its GPU. ``None`` asks for the device."""
    with warnings.catch_warnings():
        if isinstance(value, Tensor):  # The module or the device beside it warns.
            warnings.simplefilter("ignore", DeviceWarning)
        device = _available(name)
    return device if value is None else value.to(device)
