"""Tell which fits belong to one hyperparameter search, during which no code can change.

A scikit-learn search clones its estimator once. It then clones that clone for each candidate and
for the refit, and calls ``set_params`` and ``fit`` on the result. So:

1. Each clone that a search makes gets a new token, which it hands to its own clones.
2. An inherited token takes effect at ``set_params``.
3. ``fit`` uses the tokens up.

A token is a ``Search``. Tokens are kept here, and are not among an estimator's attributes.
"""

import contextlib
import functools
import os
import shutil
import stat
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_REMEMBERED = 256


class Search:
    """One search. Its ``name`` is unique. In a worker, it also has the search's ``folder``."""

    def __init__(self, name: str | None = None, folder: str = "") -> None:
        self.name, self.in_worker, self._folder = name or uuid.uuid4().hex, bool(name), folder
        self._remembered: dict[Any, tuple[Any, Any]] = {}
        self._lock = threading.RLock()

    def once(self, function: Callable[[Any], T], item: Any) -> T:
        """Return ``function(item)`` as it was when this search first met that very object."""
        with self._lock:
            key = function, id(item)
            # The entry holds the item, so that no other object can take its id.
            self._remembered[key] = entry = self._remembered.pop(key, ()) or (item, function(item))
            if len(self._remembered) > _MOST_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            return entry[1]

    def export(self) -> tuple[str, str]:
        """Return the token as plain data. The first call makes a folder for workers to share."""
        with self._lock, contextlib.suppress(OSError):
            if not self._folder and not self.in_worker:
                self._folder = tempfile.mkdtemp(prefix="sklaplace-search-")
                weakref.finalize(self, _remove, self._folder, os.getpid())
        return self.name, self._folder

    def shared_folder(self) -> Path | None:
        """Return the workers' folder, in a worker, if it exists and belongs to this user."""
        with contextlib.suppress(OSError):
            found = os.lstat(self._folder)
            owned = not hasattr(os, "getuid") or found.st_uid == os.getuid()
            if self.in_worker and owned and stat.S_ISDIR(found.st_mode):
                return Path(self._folder)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _imported, self.export()


@functools.lru_cache(maxsize=4)
def _imported(name: str, folder: str) -> Search:
    """Return the same ``Search`` for all the tasks that a worker gets from one search."""
    return Search(name, folder)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the finalizer.
        shutil.rmtree(folder, ignore_errors=True)


@dataclass
class _Tokens:
    own: Search | None = None  # For this estimator's clones.
    inherited: Search | None = None  # From its parent.
    active: Search | None = None  # The inherited one, after set_params.


_TOKENS: dict[int, _Tokens] = {}  # By the estimator's id, for as long as it lives.
_INNER_CLONES: ContextVar[list[_Tokens] | None] = ContextVar("inner_clones", default=None)

#: The search that the running fit belongs to.
CURRENT: ContextVar[Search | None] = ContextVar("search", default=None)


def _tokens(estimator: Any) -> _Tokens:
    return _TOKENS.get(id(estimator)) or _Tokens()


def _give(estimator: Any, tokens: _Tokens) -> None:
    _TOKENS[id(estimator)] = tokens
    weakref.finalize(estimator, _TOKENS.pop, id(estimator), None)
    if (clones := _INNER_CLONES.get()) is not None:
        clones.append(tokens)


def hand_down(parent: Any, clone: Any) -> None:
    """Give a search's new clone its own token, and hand it its parent's."""
    _give(clone, _Tokens(Search(), _tokens(parent).own))


def activate(estimator: Any) -> None:
    """Make the inherited token take effect. The estimator is a candidate, so it passes none on."""
    tokens = _tokens(estimator)
    tokens.own, tokens.inherited, tokens.active = None, None, tokens.inherited or tokens.active


def use_up(estimator: Any) -> Search | None:
    """Drop an estimator's tokens, and return the one that had taken effect."""
    return _TOKENS.pop(id(estimator), _Tokens()).active


def export_token(estimator: Any) -> tuple[str, str] | None:
    """Return the inherited token as plain data. A search's worker calls ``set_params`` itself."""
    inherited = _tokens(estimator).inherited
    return None if inherited is None else inherited.export()


def import_token(estimator: Any, token: tuple[str, str] | None) -> None:
    """Hand an unpickled estimator what ``export_token`` returned."""
    if token is not None:
        _give(estimator, _Tokens(inherited=_imported(*token)))


@contextlib.contextmanager
def belonging_to(search: Search | None) -> Iterator[None]:
    """Make all fits in the block part of ``search``. Clones made in it lose their tokens after."""
    clones: list[_Tokens] = []
    outer_search, outer_clones = CURRENT.set(search), _INNER_CLONES.set(clones)
    try:
        yield
    finally:
        CURRENT.reset(outer_search)
        _INNER_CLONES.reset(outer_clones)
        for tokens in clones:
            tokens.own = tokens.inherited = tokens.active = None
