"""Warnings that a user gets once in a call, however often the call reads the rows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_SAID: ContextVar[set[str] | None] = ContextVar("said", default=None)


@contextmanager
def one_call() -> Iterator[None]:
    """Surround a public method. One that it calls in turn counts as part of it."""
    outer = _SAID.get()
    token = _SAID.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _SAID.reset(token)


def warn_once(message: str) -> None:
    """Warn, unless this call already has."""
    said = _SAID.get()
    if said is None or message not in said:
        warnings.warn(message, stacklevel=2)
    if said is not None:
        said.add(message)
