"""Where trained networks and their curvature are kept: in this process, or on disk.

A cache may lose anything at any time. The worst that follows is training again.
"""

import contextlib
import hashlib
import io
import os
import pickle
import sys
import tempfile
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

import joblib
import numpy as np
import torch

from sklaplace._training.fingerprint import digest

T = TypeVar("T")


class Cache(Protocol):
    """Maps digests to values. ``code`` has the users' classes and functions that a value uses."""

    def get(self, key: str, code: Mapping[str, Any] | None = None) -> Any | None: ...

    def put(self, key: str, value: Any, code: Mapping[str, Any] | None = None) -> None: ...

    def turn(self, key: str) -> AbstractContextManager[None]:
        """Wait while another process makes this value, and then keep the others waiting."""


class ProcessCache:
    """Keeps the most recently used values, up to a total size.

    Networks, the entries that come with ``code``, cost the most to make again and go last.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: OrderedDict[str, tuple[Any, int, bool]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: str, code: Mapping[str, Any] | None = None) -> Any | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: str, value: Any, code: Mapping[str, Any] | None = None) -> None:
        size = _size(value) + 1000
        if size > self.max_bytes:
            return
        with self._lock:
            self._bytes += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size, code is not None
            if self._bytes > self.max_bytes:
                for old in sorted(self._entries, key=lambda name: self._entries[name][2]):
                    self._bytes -= self._entries.pop(old)[1]
                    if self._bytes <= self.max_bytes:
                        break

    def turn(self, key: str) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0


def _size(value: Any) -> int:
    """Estimate the bytes that an object keeps alive."""
    total, seen, pending = 0, set(), [value]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | types.FunctionType | types.ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor | np.ndarray):
            total += item.itemsize * int(np.prod(item.shape))
            continue
        total += sys.getsizeof(item)
        if isinstance(item, dict | list | tuple | set):
            pending.extend(item.values() if isinstance(item, dict) else item)
        pending.extend(getattr(item, "__dict__", {}).values())
    return total


class DiskCache:
    """One checksummed file a value, written atomically, so that processes can share a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "sklaplace"

    def get(self, key: str, code: Mapping[str, Any] | None = None) -> Any | None:
        class Reader(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return (code or {})[name]

        with contextlib.suppress(Exception):  # Whatever is wrong with the entry, it is a miss.
            content = (self.folder / key).read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return Reader(io.BytesIO(content[32:])).load()
        return None

    def put(self, key: str, value: Any, code: Mapping[str, Any] | None = None) -> None:
        # Users' code is stored by its digest: a notebook's classes have no name to import.
        names = {id(item): name for name, item in (code or {}).items()}

        class Writer(pickle.Pickler):
            def persistent_id(self, item: Any) -> str | None:
                return names.get(id(item))

        with contextlib.suppress(Exception):  # It does not pickle, or the disk will not have it.
            Writer(buffer := io.BytesIO()).dump(value)
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as scratch:
                draft = Path(scratch, key)
                draft.write_bytes(hashlib.sha256(buffer.getbuffer()).digest() + buffer.getvalue())
                draft.replace(self.folder / key)

    @contextlib.contextmanager
    def turn(self, key: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # The lock ends with its process. Where there are none, a value may be made twice.
            with contextlib.suppress(OSError, ImportError):
                import fcntl

                self.folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((self.folder / f".{key}.lock").open("w"))
                fcntl.lockf(file, fcntl.LOCK_EX)
            yield


PROCESS_CACHE = ProcessCache(max_bytes=512 * 2**20)


def open_cache(memory: Any) -> Cache | None:
    """Return the cache that a ``memory`` parameter stands for."""
    if isinstance(memory, joblib.Memory):
        return None if memory.location is None else DiskCache(Path(memory.location).expanduser())
    if isinstance(memory, str) and memory == "auto":
        return PROCESS_CACHE
    if isinstance(memory, str | os.PathLike):
        return DiskCache(Path(memory).expanduser())
    if memory is not None:
        raise ValueError(
            f"memory must be 'auto', None, a folder or a joblib.Memory; got {memory!r}."
        )
    return None


class Memo:
    """Remembers what is computed from one trained network and one set of data.

    Parameters
    ----------
    cache
        Where to share results with other fits, if anywhere.
    scope
        Everything that the results depend on, beyond their own keys. It is digested on first use.
    """

    def __init__(self, cache: Cache | None = None, scope: Any = None) -> None:
        self._cache, self._scope = cache, scope
        self._results: dict[str, Any] = {}

    @cached_property
    def _prefix(self) -> str | None:
        try:
            return None if self._cache is None else digest([Memo, torch.Tensor, self._scope])
        except TypeError:
            return None

    def __call__(self, key: Any, compute: Callable[[], T]) -> T:
        """Return ``compute()``, or its earlier result, which nobody may change."""
        name = digest([self._prefix, key])
        if name not in self._results:
            cache = None if self._prefix is None else self._cache
            entry = None if cache is None else cache.get(name)
            if entry is None:
                entry = (compute(),)
                if cache is not None:
                    cache.put(name, entry)
            self._results[name] = entry[0]
        return self._results[name]
