"""The state of torch that training runs under."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from sklaplace._modes import ordinary_mode

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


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
    _set_own_threads(n_threads)
    torch.set_flush_denormal(True)
    try:
        with ordinary_mode(), torch.enable_grad():
            yield
    finally:
        torch.set_flush_denormal(was_flushing)
        _set_own_threads(threads_before)


def _set_own_threads(n_threads: int) -> None:
    """Set this thread's count alone.

    ``torch.set_num_threads`` also sets the count that each new thread starts with and then keeps.
    Only another thread can read that, or put it back. A thread whose first use of torch falls in
    the moment between the two calls still takes ours.
    """
    with _lock:
        default: list[int] = []
        _in_new_thread(lambda: default.append(torch.get_num_threads()))
        torch.set_num_threads(n_threads)
        if n_threads != default[0]:
            _in_new_thread(lambda: torch.set_num_threads(default[0]))


def _in_new_thread(work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
