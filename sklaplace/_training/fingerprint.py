"""Digests of nets and data by value, for cache keys.

``joblib.hash`` will not do: it knows a class by its name, so it misses an edited ``forward``.
"""

import copyreg
import dis
import functools
import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range)
_LIBRARIES = {"sklaplace", "torch", "skorch", "numpy", "scipy", "sklearn"}
_FRAME_LIBRARIES = {"pandas", "polars", "pyarrow"}
_BLOCK_BYTES = 2**24


class Fingerprint:
    """The digest of an object, and of all the code that it reaches.

    Installed code counts by name and version. Other code counts by its bytecode, and by the values
    of the globals, closures and class attributes that it can see. An object that has no value to
    compare, such as a lock or an open file, raises ``TypeError``.

    Parameters
    ----------
    identify
        Is given each class, function or module of the user's, which is any outside the standard
        library and the libraries above. It returns a string to stand for that, or ``None`` to have
        it counted as usual.

    Attributes
    ----------
    digest
        A string that is equal for equal values.
    code
        The classes, functions and modules that were counted by value, under repeatable names.
    """

    def __init__(self, value: Any, identify: Callable[[Any], str | None] | None = None) -> None:
        self.code: dict[str, Any] = {}
        self._identify = identify
        self._known: dict[int, tuple[Any, str]] = {}  # Holds the object, so its id stays its own.
        try:
            self.digest = _join(self._of(value))
        except Exception as error:  # Reducing an arbitrary object can fail in any way.
            raise TypeError(f"Cannot take the fingerprint: {error}") from error

    def _of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) in (tuple, list):  # Cheap to redo; a cycle ends in RecursionError.
            return _join(type(value).__name__, *map(self._of, value))
        if id(value) not in self._known:
            self._known[id(value)] = value, f"cycle to {type(value).__qualname__}"
            found = self._describe(value)
            # A user's subclass of dict or of Tensor has code as well as values.
            if not inspect.isroutine(value) and not _is_library(type(value).__module__):
                found = _join(found, self._of(type(value)))
            self._known[id(value)] = value, found
        return self._known[id(value)][1]

    def _describe(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            # A tensor of at most one element counts as contiguous whatever its stride.
            flat = value.detach().to_dense().cpu().reshape(-1)
            data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return _join(value.dtype, value.shape, value.requires_grad, _array(data.numpy()))
        if isinstance(value, np.ma.MaskedArray):
            return self._of([value.data, np.ma.getmaskarray(value)])
        if isinstance(value, np.ndarray):
            return self._of(value.tolist()) if value.dtype.hasobject else _array(value)
        if sparse.issparse(value):
            value = value.tocsr()
            return _join(value.shape, *map(_array, (value.data, value.indices, value.indptr)))
        if isinstance(value, dict | types.MappingProxyType):
            extra = getattr(value, "__dict__", 0) or 0, getattr(value, "default_factory", None)
            return self._of([type(value).__name__, *value.items(), extra])
        if isinstance(value, set | frozenset):
            return _join("set", *sorted(map(self._of, value)))
        if isinstance(value, types.CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_exceptiontable
            parts = value.co_code, value.co_consts, value.co_names, value.co_varnames, counts
            return self._of(parts)
        if isinstance(value, property):
            return self._of([value.fget, value.fset])
        if isinstance(value, staticmethod | classmethod):
            return self._of([type(value), value.__func__])
        if isinstance(value, functools.cached_property):
            return self._of(value.func)
        if isinstance(value, types.MethodType):
            return self._of([value.__func__, value.__self__])
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            return self._code(value)
        packages = {str(kind.__module__).partition(".")[0] for kind in type(value).__mro__}
        if packages & {"skorch", "sklaplace"} and hasattr(value, "get_params"):
            return self._of([type(value), vars(value)])  # Their pickles can hide code in bytes.
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return self._code(value, reduced)
        return self._of([*reduced[:3], *(list(items or ()) for items in reduced[3:5])])

    def _code(self, value: Any, pickled_as: str | None = None) -> str:
        """Describe code. Built-in and cached functions have only a name, ``pickled_as``."""
        module = _module_of(value)
        if self._identify and not _is_library(module) and (found := self._identify(value)):
            return found
        name = pickled_as or getattr(value, "__qualname__", None)
        version = _installed_version(module)
        if pickled_as or (version and import_path(value)):
            wrapped = getattr(value, "__wrapped__", None) if pickled_as else None
            return _join(module, name, version, self._of(wrapped))
        parts: list[Any]
        if isinstance(value, types.FunctionType):
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, closure, vars(value)]
            names = set() if version else _global_names(value.__code__)
            seen = {k: v for k, v in value.__globals__.items() if k in names}
        else:
            parts = [getattr(value, "__bases__", None)]
            hidden = ("__", "_abc_")
            seen = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith(hidden)}
        found = _join(name, version, self._of([parts, sorted(seen.items())]))
        self.code[f"{len(self.code)} {found}"] = value
        return found


def digest(value: Any) -> str:
    """Return the digest of data. A cache key that may hold a user's code needs ``Cache.key``."""
    return Fingerprint(value).digest


def import_path(code: Any) -> str | None:
    """Return the dotted name that leads to a class, function or module, if one does."""
    is_module = isinstance(code, types.ModuleType)
    module = code.__name__ if is_module else getattr(code, "__module__", "")
    names = [] if is_module else getattr(code, "__qualname__", "").split(".")
    found = sys.modules.get(module)
    for name in names:
        found = getattr(found, name, None)
    return ".".join([module, *names]) if found is code else None


def _module_of(code: Any) -> str | None:
    if isinstance(code, types.ModuleType):
        return code.__name__
    if isinstance(code, types.FunctionType):  # functools.wraps overwrites its __module__.
        return code.__globals__.get("__name__")
    if isinstance(code, np.ufunc) and getattr(np, code.__name__, None) is code:
        return "numpy"  # In NumPy 2.0 it does not say so itself.
    return getattr(code if callable(code) else type(code), "__module__", None)


def _global_names(code: types.CodeType) -> set[str]:
    """Return the globals that code reads, those of the functions inside it included."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    names = {step.argval for step in dis.get_instructions(code) if step.opname in loads}
    return names.union(*(_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


@functools.cache
def _is_library(module_name: str | None) -> bool:
    """Tell whether a module's code is taken not to change while the process runs."""
    package = (module_name or "").partition(".")[0]
    if package not in sys.stdlib_module_names or package not in sys.modules:
        return package in _LIBRARIES | _FRAME_LIBRARIES
    location = getattr(sys.modules.get(package), "__file__", None) or ""  # A user's may shadow it.
    return not location.endswith(".py") or location.startswith(sysconfig.get_path("stdlib"))


@functools.cache
def _installed_version(module_name: str | None) -> str | None:
    """Return what identifies the code of an installed module, or ``None`` for any other."""
    package = (module_name or "__main__").partition(".")[0]
    if package in ("__main__", "__mp_main__"):  # In a worker, its file is joblib's.
        return None
    if package == "sklaplace":  # By its source, which changes more often than its number.
        return _join(
            *(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
        )
    if package in sys.stdlib_module_names and _is_library(package):
        return sys.version
    location = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    if _is_library(package) or {"site-packages", "dist-packages"} & set(location.parts):
        return str(getattr(sys.modules[package], "__version__", 0) or location.stat().st_mtime_ns)
    return None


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
