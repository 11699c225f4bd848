"""Copy and pickle the modules that torch itself will not: lazy and parametrized ones."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize


class _LazyBuffer(nn.UninitializedBuffer):
    """Can be copied again, as by ``clone``. It becomes a plain tensor once it has a shape."""

    @classmethod
    def like(cls, other: Tensor) -> "_LazyBuffer":
        return cls(device=other.device, dtype=other.dtype)  # type: ignore[call-arg]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LazyBuffer":
        return self.like(self)


def copying_memo(*modules: nn.Module) -> dict[int, Any]:
    """Return a ``deepcopy`` memo with copies of the tensors that ``deepcopy`` refuses.

    Those are lazy buffers, and results that a module has left on itself with their graph.
    """
    memo: dict[int, Any] = {}
    for part in (part for module in modules for part in module.modules()):
        listed = [it for value in vars(part).values() if type(value) is list for it in value]
        for value in (*vars(part).values(), *listed, *part.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                memo[id(value)] = _LazyBuffer.like(value)
            elif isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return memo


def copy_of(module: nn.Module) -> nn.Module:
    """Return a deep copy."""
    return copy.deepcopy(module, copying_memo(module))


def allow_pickling(module: nn.Module) -> None:
    """Let layers under ``spectral_norm`` or another parametrization be pickled.

    torch makes each such layer a class of its own, which no pickle can name. The pickle instead
    has torch parametrize a plain layer again, and names nothing of this package.
    """
    for part in filter(parametrize.is_parametrized, module.modules()):
        type(part).__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]


class _Call(partial[Any]):
    """Is unpickled as the result of the call."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(self.func, **self.keywords), self.args


def _reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
    kind: Any = parametrize.type_before_parametrizations(layer)
    state = {name: _picklable(item) for name, item in kind.__getstate__(layer).items()}
    plain = object.__new__(kind)
    vars(plain).update({name: _picklable(item) for name, item in vars(layer).items()})
    del plain.parametrizations
    rebuilt = plain
    for name in layer.parametrizations:  # With placeholders, which the state then replaces.
        plain.register_buffer(name, Tensor())
        register = parametrize.register_parametrization
        rebuilt = _Call(register, rebuilt, name, nn.Identity(), unsafe=True)
    return *rebuilt.__reduce__(), state


def _picklable(item: Any) -> Any:
    """Copy a layer's container, without the local function that ``weight_norm`` adds as a hook.

    That only reads the checkpoints of its predecessor.
    """
    if not isinstance(item, dict):
        return item
    kept = copy.copy(item)
    for key, value in item.items():
        if "weight_norm.<locals>" in getattr(getattr(value, "hook", None), "__qualname__", ""):
            del kept[key]
    return kept
