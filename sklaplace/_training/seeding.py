"""Seeded randomness that leaves the global generators as it found them."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

#: The generators belong to the process, so threads must take turns with them.
LOCK = threading.RLock()


@contextmanager
def seeded(seed: int, device: Any = "cpu") -> Iterator[None]:
    """Seed the generators of torch, NumPy and Python, and restore them afterwards."""
    on_gpu = torch.cuda.is_available() and str(device) != "cpu"
    devices = list(range(torch.cuda.device_count())) if on_gpu else []
    with LOCK, torch.random.fork_rng(devices):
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
