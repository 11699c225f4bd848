"""Keep the warnings that a computation gives, so that a cached result can give them again."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Notice(NamedTuple):
    """A warning, and the line that it is about."""

    message: Warning
    filename: str
    lineno: int


#: The lists that this thread's warnings go to, one for each ``recording`` that it is in.
_OPEN: ContextVar[tuple[list[Notice], ...]] = ContextVar("recordings", default=())


class _WhileRecording(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return bool(_OPEN.get())


class _Recorded(Warning, metaclass=_WhileRecording):
    """As a filter's category, it matches all warnings of a thread that records, and no others."""


@contextmanager
def recording() -> Iterator[list[Notice]]:
    """Yield a list that gains each distinct warning, even one that the caller's filters hide.

    Each is also given at once, under those filters. ``catch_warnings(record=True)`` would hold
    them back, and would take those of other threads too.
    """
    notices: list[Notice] = []
    previous = warnings.showwarning

    def show(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if _OPEN.get():
            _note(Notice(message, filename, lineno))
        else:
            previous(message, category, filename, lineno, *rest)

    with warnings.catch_warnings():
        warnings.simplefilter("always", _Recorded)
        warnings.showwarning = show  # type: ignore[assignment]
        token = _OPEN.set((*_OPEN.get(), notices))
        try:
            yield notices
        finally:
            _OPEN.reset(token)


def replay(notices: Iterable[Notice]) -> None:
    """Give warnings as if from their own lines, so that filters by module still apply."""
    for message, filename, lineno in notices:
        modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        name = next((m["__name__"] for m in modules if m.get("__file__") == filename), filename)
        warnings.warn_explicit(message, type(message), filename, lineno, name)


def _note(notice: Notice) -> None:
    """Add a warning to the innermost list, and pass it outwards unless it is there already."""
    *outer, notices = _OPEN.get()
    if repr(notice) in map(repr, notices):
        return
    notices.append(notice)
    token = _OPEN.set(tuple(outer))
    try:
        replay([notice])
    finally:
        _OPEN.reset(token)
