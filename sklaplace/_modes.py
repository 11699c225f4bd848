"""The modes of torch that a caller may be in, and that the library's own work must leave."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def ordinary_mode() -> Iterator[None]:
    """Allow gradients, and compute in the tensors' own precision.

    Under ``torch.autocast`` curvature would keep two or three digits. A module that turns it on
    within its own ``forward`` still has it.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
