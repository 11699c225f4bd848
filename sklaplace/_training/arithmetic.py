"""The state of torch that training runs under."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def steady_arithmetic() -> Iterator[None]:
    """Use one CPU thread, and flush denormal numbers to zero, for the calling thread.

    Training amplifies rounding, and rounding depends on how sums are split between threads: one
    thread gives the same network under any ``n_jobs``. Decayed weights pass through the denormal
    range, where CPUs are many times slower.
    """
    n_threads = torch.get_num_threads()
    # torch has no getter for this mode.
    was_flushing = not torch.tensor(1e-30, dtype=torch.float32, device="cpu").mul(1e-10).item()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(n_threads)
