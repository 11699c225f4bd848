"""How much memory there is, so that work which cannot fit is refused before it starts."""

import contextlib
import os
from pathlib import Path

import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class TooLargeError(MemoryError, ValueError):
    """The work asked for would not fit in memory."""


def total_memory(device: torch.device | str = "cpu") -> int:
    """Return a GPU's bytes, or the least that the machine, container and process allow."""
    if torch.device(device).type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):  # Windows.
        return 16 * 10**9
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [size for size in resource.getrlimit(resource.RLIMIT_AS)[:1] if size > 0]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(needed: float, available: int, what: str, remedy: str) -> None:
    """Refuse work that needs more than half of a device's ``available`` bytes."""
    if needed > available / 2:
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:,.1f} GB, more than half of this device's "
            f"{available / 1e9:,.1f} GB. {remedy}."
        )
