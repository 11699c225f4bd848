"""The state of torch that training runs under."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def steady_arithmetic(n_threads: int = 1) -> Iterator[None]:
    """Use so many CPU threads, and flush denormal numbers to zero, for the calling thread.

    Training amplifies rounding, and rounding depends on how sums are split between threads: a
    fixed number gives the same network in any worker. Decayed weights pass through the denormal
    range, where CPUs are many times slower.
    """
    threads_before = torch.get_num_threads()
    # torch has no getter for this mode.
    was_flushing = not torch.tensor(1e-30, dtype=torch.float32, device="cpu").mul(1e-10).item()
    torch.set_num_threads(n_threads)
    torch.set_flush_denormal(True)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(threads_before)
