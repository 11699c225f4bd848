"""Override attributes of one skorch net temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skorch import NeuralNet


@contextmanager
def standing_in(net: NeuralNet, attributes: dict[str, Any]) -> Iterator[None]:
    """Set attributes on the net, and hide them from ``get_params`` and from pickles.

    They are hidden because a callback may save or clone the net meanwhile. The contexts may nest.
    """

    def hiding(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> dict[str, Any]:
            return {k: v for k, v in method(*args, **kwargs).items() if k not in added}

        return call

    added = {name: hiding(getattr(net, name)) for name in ("get_params", "__getstate__")}
    added.update(attributes)
    covered = {name: vars(net)[name] for name in added.keys() & vars(net).keys()}
    vars(net).update(added)
    try:
        yield
    finally:
        for name in added:
            del vars(net)[name]
        vars(net).update(covered)
