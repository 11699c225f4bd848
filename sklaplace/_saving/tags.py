"""The names under which classes and functions are saved, wherever their code lives."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

BY_TAG: dict[str, Any] = {}
TAGS: dict[Any, str] = {}


def saved(tag: str) -> Callable[[T], T]:
    """Let a private class or function be part of a saved model.

    The tag, and the names of a class's attributes, are the saved format: once released, they
    change only with a migration. The class's own name and file are free to change.
    """

    def register(item: T) -> T:
        BY_TAG[tag], TAGS[item] = item, tag
        return item

    return register


def publish(module_name: str) -> None:
    """Give a module's public classes and functions their public paths, in pickles and as tags."""
    module = sys.modules[module_name]
    for name in module.__all__:
        item = getattr(module, name)
        if callable(item) and item not in TAGS:
            item.__module__ = module_name
            saved(f"{module_name}.{name}")(item)
