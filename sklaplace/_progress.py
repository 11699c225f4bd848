"""Progress bars for long work. They are silent unless the caller has asked for them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

_SHOWN = ContextVar("shown", default=False)


@contextmanager
def showing(verbose: Any) -> Iterator[None]:
    """If ``verbose``, show the bars of all the work that this thread does meanwhile."""
    token = _SHOWN.set(bool(verbose) or _SHOWN.get())
    try:
        yield
    finally:
        _SHOWN.reset(token)


class _Silent:
    total: int | None = None

    def update(self, count: int = 1) -> None:
        pass


def bar(total: int | None, title: str, unit: str, *, wanted: bool = True) -> Any:
    """Return a context manager, whose value counts the work done with ``update(count)``."""
    if wanted and _SHOWN.get():
        return tqdm(total=total, desc=title, unit=unit, leave=False)
    return nullcontext(_Silent())
