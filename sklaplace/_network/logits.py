"""Recover the logits of a module that ends in a softmax, a log-softmax or a sigmoid."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sklaplace._saving.tags import saved

OutputKind = Literal["logits", "probabilities", "log-probabilities"]
Source = Literal["squash", "linear"]

_SQUASHES = frozenset(
    {"softmax", "log_softmax", "sigmoid", "special_softmax", "special_log_softmax", "special_expit"}
)


class _Recorder(TorchFunctionMode):
    """Keeps the inputs of squashing functions, or the outputs of linear maps, in this thread."""

    def __init__(self, source: Source, keep: int | None) -> None:
        super().__init__()
        self.source = source
        self.seen: deque[Tensor] = deque(maxlen=keep)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if self.source == "squash" and name in _SQUASHES:
            self.seen.append(args[0] if args else kwargs["input"])
        elif self.source == "linear" and name == "linear":
            self.seen.append(result)
        return result


@saved("readout")
@dataclass(frozen=True)
class Readout:
    """What a module returns and, if that is not logits, which recorded tensor holds them."""

    kind: OutputKind = "logits"
    source: Source | None = None
    from_end: int = 0

    def read(self, forward: Callable[[], Tensor]) -> Tensor:
        """Run ``forward`` and return the logits."""
        if self.source is None:
            return forward()
        with _Recorder(self.source, self.from_end) as recorder:
            forward()
        return recorder.seen[0]


def find_readout(forward: Callable[[], Tensor], n_rows: int) -> Readout:
    """Work out where a classifier's logits are, from a run on a few rows.

    The logits are the tensor that enters the softmax. ``log p`` will not do: it has another
    Jacobian, and is infinite where the softmax saturates.
    """
    raw = forward()
    tolerance = max(1e-4, 8 * torch.finfo(raw.dtype).eps)
    output = raw.double().reshape(n_rows, -1)
    single = output.shape[1] == 1

    def close(a: Tensor, b: Tensor | float) -> bool:
        return bool(((a - b).abs() <= tolerance).all())

    kind: OutputKind
    if bool(((output >= 0) & (output <= 1)).all()) and (single or close(output.sum(1), 1.0)):
        kind = "probabilities"
    elif not single and close(output.logsumexp(1), 0.0):
        kind = "log-probabilities"
    else:
        return Readout()

    sources: tuple[Source, ...] = ("squash", "linear")  # The second finds hand-written softmaxes.
    for source in sources:
        with _Recorder(source, None) as recorder:
            output = forward().double().reshape(n_rows, -1)
        # Those of this very pass: on a GPU, two passes may differ in the third digit.
        probabilities = output if kind == "probabilities" else output.exp()
        for position, candidate in enumerate(recorder.seen):
            if candidate.numel() == output.numel():
                logits = candidate.double().reshape(n_rows, -1)
                if close(logits.sigmoid() if single else logits.softmax(1), probabilities):
                    return Readout(kind, source, len(recorder.seen) - position)
    if single:  # A logit that happens to lie between 0 and 1.
        return Readout()
    raise ValueError(
        f"The module returns {kind}, but they are not the softmax of any tensor in its forward "
        "pass, so its logits cannot be recovered. Have it return the logits; a skorch net then "
        "needs criterion=torch.nn.CrossEntropyLoss."
    )
