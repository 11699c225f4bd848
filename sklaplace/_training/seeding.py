"""Seeded randomness that leaves the global generators as it found them."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

_lock = threading.RLock()


def generator_lock() -> AbstractContextManager[Any]:
    """Return the lock by which threads take turns with the process's random generators."""
    return _lock


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # The thread that holds the lock does not exist in a child.
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def seeded(seed: int, device: Any = "cpu") -> Iterator[None]:
    """Seed the generators of torch, NumPy and Python, and restore them afterwards."""
    # Asking whether CUDA is available starts its driver, which a forked child then cannot use.
    on_gpu = not str(device).startswith("cpu") and torch.cuda.device_count() > 0
    devices = list(range(torch.cuda.device_count())) if on_gpu else []
    with _lock, torch.random.fork_rng(devices):
        # Users' modules, splits and callbacks draw from NumPy's legacy generator.
        numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
        try:
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed_all(seed)
            np.random.seed(seed)  # noqa: NPY002
            random.seed(seed)
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)
