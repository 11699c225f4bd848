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
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import joblib
import numpy as np
import torch

from sklaplace._training.fingerprint import Fingerprint, digest, import_path
from sklaplace._training.replay import recording, replay
from sklaplace._training.search import CURRENT, Search

T = TypeVar("T")


class ProcessCache:
    """Keeps the most recently used values, up to a total size.

    Trained networks (the entries with ``code``) cost the most to recompute, and are evicted last.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: OrderedDict[str, tuple[Any, int, bool]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: str) -> Any | None:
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
    """One checksummed file a value, written atomically, so that processes can share a folder.

    A missing ``folder`` is made only if ``create`` is set.
    """

    def __init__(self, folder: Path, *, create: bool = True) -> None:
        self.folder, self._create = folder / "sklaplace", create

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

            def reducer_override(self, item: Any) -> Any:
                if isinstance(item, types.FunctionType) and not import_path(item):  # A lambda.
                    return joblib.wrap_non_picklable_objects(item, keep_wrapper=False).__reduce__()
                return NotImplemented

        with contextlib.suppress(Exception):  # It does not pickle, or cannot be written.
            Writer(buffer := io.BytesIO()).dump(value)
            self.folder.mkdir(parents=self._create, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as scratch:
                draft = Path(scratch, key)
                draft.write_bytes(hashlib.sha256(buffer.getbuffer()).digest() + buffer.getvalue())
                draft.replace(self.folder / key)

    @contextlib.contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Wait while another process makes this value, and then keep the others waiting."""
        with contextlib.ExitStack() as stack:
            # The lock ends with its process. Where there are none, a value may be made twice.
            with contextlib.suppress(OSError, ImportError):
                import fcntl

                self.folder.mkdir(parents=self._create, exist_ok=True)
                file = stack.enter_context((self.folder / f".{key}.lock").open("w"))
                fcntl.lockf(file, fcntl.LOCK_EX)
            yield


PROCESS_CACHE = ProcessCache(max_bytes=512 * 2**20)


class CacheKey(NamedTuple):
    """A cache key. A trained model's also has the user's classes and functions, by stable names."""

    digest: str
    code: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Cache:
    """The cache of one fit: the user's ``folder`` if there is one, or else the process's.

    No fingerprint sees all that a user's code depends on. So without a folder, a key that reaches
    such code is valid within ``search`` alone.
    """

    folder: Path | None
    search: Search | None

    def key(self, value: Any) -> CacheKey | None:
        """Return the key of what is computed from ``value``, or ``None`` if it cannot be reused."""
        code: dict[str, Any] = {}

        def identify(item: Any) -> str:
            found = self._identify(item)
            code.update({f"{len(code)} {name}": part for name, part in (found.code or {}).items()})
            return found.digest

        try:
            whole = Fingerprint(value, identify)
        except TypeError:
            return None
        return CacheKey(whole.digest, code | whole.code)

    def _identify(self, item: Any) -> CacheKey:
        """Return what stands for a class, function or module of the user's in a key."""
        if self.search is None:
            if self.folder is None:
                raise TypeError("A user's code may have changed since the last fit.")
            found = Fingerprint(item)
            return CacheKey(found.digest, found.code)
        if self.folder is not None:
            return self.search.once(_by_value, item)
        key = self.search.once(_across_workers if self.search.in_worker else _by_identity, item)
        return CacheKey(self.search.name + key.digest, key.code)

    def _disk(self, key: CacheKey) -> DiskCache | None:
        """Return the user's folder or, for a trained model, the one that workers share."""
        if self.folder is not None:
            return DiskCache(self.folder)
        shared = self.search.shared_folder() if self.search and key.code is not None else None
        return None if shared is None else DiskCache(shared, create=False)

    def get(self, key: CacheKey) -> Any | None:
        found = PROCESS_CACHE.get(key.digest) if self.folder is None else None
        return disk.get(*key) if found is None and (disk := self._disk(key)) else found

    def put(self, key: CacheKey, value: Any) -> None:
        if self.folder is None:
            PROCESS_CACHE.put(key.digest, value, key.code)
        if disk := self._disk(key):
            disk.put(key.digest, value, key.code)

    def get_or_compute(self, key: CacheKey, compute: Callable[[], T]) -> T:
        """Return ``compute()``; or its earlier result, and then give its warnings again."""
        if (entry := self.get(key)) is None:
            with recording() as notices:
                entry = compute(), notices
            self.put(key, entry)
        else:
            replay(entry[1])
        return entry[0]

    def lock(self, key: CacheKey) -> AbstractContextManager[None]:
        """Wait while another process makes this value, and then keep the others waiting."""
        return disk.lock(key.digest) if (disk := self._disk(key)) else contextlib.nullcontext()


def _by_identity(item: Any) -> CacheKey:
    name = uuid.uuid4().hex
    return CacheKey(name, {name: item})


def _by_value(item: Any, identify: Callable[[Any], str | None] | None = None) -> CacheKey:
    try:
        found = Fingerprint(item, identify)
    except TypeError:
        return _by_identity(item)
    return CacheKey(found.digest, found.code)


def _across_workers(item: Any) -> CacheKey:
    """Count code by name where workers import it, and by value where they are sent a copy."""

    def imported(code: Any) -> str | None:
        path = import_path(code)
        return None if path is None or path.startswith("__main__") else path

    return _by_value(item, imported)


def open_cache(memory: Any) -> Cache | None:
    """Return the cache that a ``memory`` parameter stands for, in the fit that is running."""
    if isinstance(memory, str) and memory == "auto":
        return Cache(None, CURRENT.get())
    folder = memory.location if isinstance(memory, joblib.Memory) else memory
    if not isinstance(folder, str | os.PathLike | None):
        raise ValueError(
            f"memory must be 'auto', None, a folder or a joblib.Memory; got {memory!r}."
        )
    return None if folder is None else Cache(Path(folder).expanduser(), CURRENT.get())


class Memo:
    """Remembers what is computed from one trained network and one set of data.

    Results are shared with other fits through ``cache``, if there is one. ``scope`` is everything
    that they depend on beyond their own keys, and is digested on first use.
    """

    def __init__(self, cache: Cache | None = None, scope: Any = None) -> None:
        self._cache, self._scope = cache, scope
        self._results: dict[str, Any] = {}

    @cached_property
    def _prefix(self) -> CacheKey | None:
        return self._cache.key([Memo, torch.Tensor, self._scope]) if self._cache else None

    def __call__(self, key: Any, compute: Callable[[], T]) -> T:
        """Return ``compute()``, or its earlier result for ``key``. Do not modify the result."""
        cache, prefix = self._cache, self._prefix
        shared = cache.key([prefix.digest, key]) if cache and prefix else None
        try:
            name = shared.digest if shared else digest(key)
        except TypeError:
            return compute()
        if name not in self._results:
            found = cache.get_or_compute(CacheKey(name), compute) if cache and shared else compute()
            self._results[name] = found
        return self._results[name]
