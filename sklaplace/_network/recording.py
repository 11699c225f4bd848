"""What a forward pass leaves for others to read, so that the network runs only once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sklaplace._data.rows import Rows

#: Appended to a submodule's name, to mean what it receives rather than what it returns.
INPUT_SUFFIX = ":input"


def first_tensor(value: Any) -> Tensor:
    """Return a module's main output: the first of a tuple, as in skorch, or a dict's logits."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping) and value:
        value = value["logits"] if "logits" in value else next(iter(value.values()))
    while isinstance(value, tuple | list) and value:
        value = value[0]
    if not isinstance(value, Tensor):
        raise ValueError(
            f"A module returned {type(value).__name__}. It must return a tensor, a tuple "
            "whose first item is the prediction, or a dict with 'logits'."
        )
    return value


class Recording:
    """The outputs and some layers' activations, from the first pass over a batch.

    Whoever reads it before the network has run makes it ``run``. Readers change nothing in place.
    """

    def __init__(self, layer_names: Sequence[str], n_rows: int, run: Callable[[], Any]) -> None:
        self._calls: dict[str, list[Tensor]] = {name: [] for name in layer_names}
        self._n_rows, self._run = n_rows, run
        self._outputs: Tensor | None = None

    def note_layer(self, name: str, received: Any, returned: Any) -> None:
        """Copy what a submodule took or gave, which a later step may overwrite."""
        for key, value in ((name + INPUT_SUFFIX, received), (name, returned)):
            if key in self._calls:
                value = first_tensor(value).detach()
                if value.shape[:1] != (self._n_rows,):
                    raise ValueError(f"Layer {key!r} does not have the rows on its first axis.")
                self._calls[key].append(value.clone().reshape(self._n_rows, -1))

    def note_outputs(self, outputs: Tensor) -> None:
        """End the pass."""
        self._outputs = outputs.detach()

    def outputs(self) -> Tensor:
        """Return the ``(n, k)`` outputs, in the module's dtype."""
        if self._outputs is None:
            with torch.no_grad():
                self._run()
        assert self._outputs is not None
        return self._outputs

    def layer(self, name: str) -> Tensor:
        """Return ``(n, units)`` activations, with the calls of a reused submodule side by side."""
        self.outputs()
        if not (calls := self._calls[name]):
            raise ValueError(f"Layer {name!r} is never called in the module's forward pass.")
        return calls[0] if len(calls) == 1 else torch.cat(calls, 1)


class Batch(NamedTuple):
    """The ``part`` of ``rows`` that is on the device as ``x``, which a module may overwrite."""

    rows: Rows
    part: slice
    x: Tensor
    recording: Recording

    def require_finite(self, values: Tensor) -> Tensor:
        """Pass on one result a row, unless any overflowed."""
        return self.rows.require_finite(values, self.part)
