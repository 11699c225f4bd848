"""The saved form of a fitted object: it has a version, and opens without the GPU it came from."""

import copy
import warnings
from itertools import chain
from typing import Any, Self

import torch
from skorch import NeuralNet
from skorch.exceptions import DeviceWarning
from torch import Tensor, nn

from sklaplace._network.network import Network, graph_free_memo

#: The layout of a pickled estimator. Raise it, and migrate in ``loaded_state``, on any change.
FORMAT_VERSION = 1


class Saved:
    """A mixin for scikit-learn estimators. List it before ``BaseEstimator``."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return saved_state(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(loaded_state(state))  # type: ignore[misc]


def saved_state(state: Any) -> dict[str, Any]:
    """Return attributes as they are pickled. The version comes first, so it is read first."""
    return {"_format_version": _Version(FORMAT_VERSION), **_portable(state, {})}


def loaded_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return pickled attributes in the present format."""
    check_version(state["_format_version"])
    return {name: value for name, value in state.items() if name != "_format_version"}


# Pickles name the next two functions, so they stay here for good.


def check_version(version: int) -> int:
    """Refuse a newer format, before unpickling trips over a class that this release lacks."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version}, but this release of sklaplace reads "
            f"formats up to {FORMAT_VERSION}. Upgrade sklaplace."
        )
    return version


def restore(value: Tensor | nn.Module | None, name: str) -> Any:
    """Put a value back on its GPU, or on the CPU if that is gone. ``None`` asks for the device."""
    device = torch.device(name)
    if (device.index or 0) >= torch.cuda.device_count():
        device = torch.device("cpu")
        if not isinstance(value, Tensor):
            message = f"The model was fitted on {name}, which is not here. It will use the CPU."
            warnings.warn(message, DeviceWarning, stacklevel=2)
    return device if value is None else value.to(device)


class _Version(int):
    def __reduce__(self) -> tuple[Any, ...]:
        return check_version, (int(self),)


class _Moved:
    """Stands for something on a GPU, and unpickles as that."""

    def __init__(self, value: Tensor | nn.Module | None, name: str) -> None:
        self.arguments = value, name

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, self.arguments


def _gpu_name(device: torch.device) -> str | None:
    return str(device) if device.type == "cuda" else None


def _portable(value: Any, seen: dict[int, Any]) -> Any:
    """Replace what is on a GPU, copying only the containers on the way to it."""
    if id(value) not in seen:
        seen[id(value)] = value, value  # Holds the original, so that its id stays its own.
        seen[id(value)] = value, _replaced(value, seen)
    return seen[id(value)][1]


def _replaced(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, torch.device):
        return _Moved(None, name) if (name := _gpu_name(value)) else value
    if isinstance(value, Tensor):
        return _Moved(value.cpu(), name) if (name := _gpu_name(value.device)) else value
    if isinstance(value, nn.Module):
        first = next(chain(value.parameters(), value.buffers()), None)
        if first is None or not (name := _gpu_name(first.device)):
            return value
        return _Moved(copy.deepcopy(value, graph_free_memo(value)).cpu(), name)
    if isinstance(value, list | tuple):
        items = [_portable(item, seen) for item in value]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else getattr(value, "_make", type(value))(items)
    ours = type(value).__module__.startswith("sklaplace.") and hasattr(value, "__dict__")
    if type(value) is not dict and (not ours or isinstance(value, NeuralNet | _Moved | type)):
        return value  # skorch's nets, and estimators inside other libraries', see to themselves.
    old = vars(value) if ours else value
    if isinstance(value, Network):  # Another thread may be running its own module.
        old = vars(copy.copy(value))
    new = {name: _portable(item, seen) for name, item in old.items()}
    if all(new[name] is old[name] for name in old):
        return value
    if not ours:
        return new
    twin = object.__new__(type(value))
    vars(twin).update(new)
    return twin
