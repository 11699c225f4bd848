"""Digests of nets and data by value, for cache keys.

``joblib.hash`` will not do: it knows a class by its name, so it misses an edited ``forward``.
"""

import functools
import hashlib
import sys
import types
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, staticmethod, classmethod, property)
_BLOCK_BYTES = 2**24


class Fingerprint:
    """The digest of an object, and of all the users' code that it reaches.

    Installed libraries count by name and version; other code counts by its bytecode. An object
    that cannot be taken apart, such as an open file, raises ``TypeError``.

    Attributes
    ----------
    digest
        Covers everything but ``ambient``.
    ambient
        Digests of the variables that the code can see: globals, closures and class attributes.
        They are apart so that one which training itself changes, like a counter, can be ignored.
    code
        The users' classes and functions, by digest.
    names
        The names that the code uses.
    """

    def __init__(self, value: Any) -> None:
        self.ambient: dict[str, str] = {}
        self.code: dict[str, Any] = {}
        self.names: set[str] = set()
        self._known: dict[int, tuple[Any, str]] = {}  # Holds the object, so its id stays its own.
        self._labels: Counter[str] = Counter()
        try:
            self.digest = self._of(value)
        except Exception as error:  # Reducing an arbitrary object can fail in any way.
            raise TypeError(f"Cannot take the fingerprint: {error}") from error

    def _of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) in (tuple, list):  # Cheap to redo; a cycle ends in RecursionError.
            return _join(type(value).__name__, *map(self._of, value))
        if id(value) not in self._known:
            self._known[id(value)] = value, f"cycle to {type(value).__qualname__}"
            self._known[id(value)] = value, self._describe(value)
        return self._known[id(value)][1]

    def _describe(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            # A tensor of at most one element counts as contiguous whatever its stride.
            flat = value.detach().to_dense().cpu().reshape(-1)
            data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return _join(value.dtype, value.shape, value.requires_grad, _array(data.numpy()))
        if isinstance(value, np.ndarray):
            return self._of(value.tolist()) if value.dtype.hasobject else _array(value)
        if sparse.issparse(value):
            value = value.tocsr()
            return _join(value.shape, *map(_array, (value.data, value.indices, value.indptr)))
        if isinstance(value, dict | types.MappingProxyType):
            extra = getattr(value, "__dict__", None)
            return self._of([type(value).__name__, *value.items(), extra or None])
        if isinstance(value, set | frozenset):
            return _join("set", *sorted(map(self._of, value)))
        if isinstance(value, types.CodeType):
            self.names.update(value.co_names)
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_exceptiontable
            parts = value.co_code, value.co_consts, value.co_names, value.co_varnames, counts
            return self._of(parts)
        if isinstance(value, types.ModuleType):
            return _join(value.__name__, _library_version(value.__name__))
        if isinstance(value, property):
            return self._of([value.fget, value.fset])
        if isinstance(value, staticmethod | classmethod):
            return self._of([type(value), value.__func__])
        if isinstance(value, functools.cached_property):
            return self._of(value.func)
        if isinstance(value, types.MethodType):
            return self._of([value.__func__, value.__self__])
        if isinstance(value, type | types.FunctionType):
            return self._code(value)
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):  # Known by its name, as built-in and cached functions are.
            self.names.add(reduced)
            wrapped = getattr(value, "__wrapped__", None)
            return self._of([getattr(value, "__module__", None), reduced, wrapped])
        return self._of([*reduced[:3], *(list(items or ()) for items in reduced[3:5])])

    def _code(self, value: type | types.FunctionType) -> str:
        name, version = value.__qualname__, _library_version(value.__module__)
        self.names.add(value.__name__)
        if version is not None and "<" not in name and not hasattr(value, "__wrapped__"):
            return _join(value.__module__, name, version)
        parts: list[Any]
        if isinstance(value, type):
            parts = [value.__bases__]
            seen = {k: v for k, v in vars(value).items() if callable(v) or not _is_internal(k)}
        else:
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
            seen = _visible(value) | {f"attribute {k}": v for k, v in vars(value).items()}
        for label, item in sorted(seen.items()):
            if isinstance(item, _CODE):
                parts.append((label, item))
            else:
                label = f"{name}.{label}"
                self._labels[label] += 1
                self._see(f"{label}#{self._labels[label]}", item)
        digest = _join(name, version, self._of(parts))
        while digest in self.code:  # Two closures of one function.
            digest = _join(digest)
        self.code[digest] = value
        return digest

    def _see(self, label: str, item: Any, depth: int = 3) -> None:
        """Note a variable, part by part, so that a counter in it hides no setting beside it."""
        parts = item if type(item) is dict else None
        if isinstance(item, types.SimpleNamespace) or not _library_version(type(item).__module__):
            parts = getattr(item, "__dict__", None) if type(item).__base__ is object else None
        if not (parts and depth and all(isinstance(name, str) for name in parts)):
            self.ambient[label] = self._of(item)
            return
        self.ambient[label] = self._of([type(item), list(parts)])
        for name, part in parts.items():
            self._see(f"{label}.{name}", part, depth - 1)


def digest(value: Any) -> str:
    """Return one digest for an object, the variables that its code can see included."""
    found = Fingerprint(value)
    return _join(found.digest, sorted(found.ambient.items()))


def _is_internal(name: str) -> bool:
    return name.startswith(("__", "_abc_"))


def _visible(function: types.FunctionType) -> dict[str, Any]:
    """Return the closure and, outside libraries, the globals that a function names."""
    code = function.__code__
    seen = {
        name: cell.cell_contents
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    }
    if _library_version(function.__globals__.get("__name__")):
        return seen
    names: set[str] = set()
    pending = [code]
    while pending:
        names.update(pending[-1].co_names)
        pending.extend(c for c in pending.pop().co_consts if isinstance(c, types.CodeType))
    spaces, visited = [("", function.__globals__)], set()
    while spaces:  # Follow ``config.RATE`` into the user's own modules.
        prefix, space = spaces.pop()
        for name in sorted(names & space.keys()):
            item = seen[prefix + name] = space[name]
            is_own = isinstance(item, types.ModuleType) and not _library_version(item.__name__)
            if is_own and item.__name__ not in visited:
                visited.add(item.__name__)
                spaces.append((f"{prefix}{name}.", vars(item)))
    return seen


@functools.cache
def _library_version(module_name: str | None) -> str | None:
    """Return what identifies the code of an installed module, or ``None`` for a user's own."""
    package = (module_name or "__main__").partition(".")[0]
    if package in ("__main__", "__mp_main__"):  # In a worker, its file is joblib's.
        return None
    if package == "sklaplace":  # By its source, which changes more often than its number.
        return _join(
            *(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
        )
    location = getattr(sys.modules.get(package), "__file__", None) or ""
    if {"site-packages", "dist-packages"} & set(Path(location).parts):
        version = getattr(sys.modules[package], "__version__", None)
        return str(version or Path(location).stat().st_mtime_ns)
    standard = not location or location.startswith(sys.base_prefix)
    return sys.version if package in sys.stdlib_module_names and standard else None


def _array(values: np.ndarray) -> str:
    """Digest an array's values in C order, without copying much of it at once."""
    state = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
    values = np.atleast_1d(values)
    step = max(1, _BLOCK_BYTES * len(values) // max(1, values.nbytes))
    for start in range(0, len(values), step):
        state.update(values[start : start + step].tobytes())
    return state.hexdigest()


def _join(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
