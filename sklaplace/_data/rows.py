"""Rows of data, moved to a network's device one batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from sklaplace._data.memory import total_memory
from sklaplace._data.tensors import all_finite
from sklaplace._progress import bar

T = TypeVar("T")

#: How many numbers the work on one batch may hold at once, unless it is a pass on a GPU. Every
#: ``memory_per_row`` in the package is a count of numbers too.
BATCH_BUDGET = 2**22

#: A CPU is quickest on batches that stay in its cache. A GPU gains little from more than these.
_MOST_CPU_ROWS, _ENOUGH_GPU_ROWS = 2048, 16384

#: The bytes of a GPU's free memory for each number: eight, and room for temporary copies.
_BYTES_PER_NUMBER = 32

#: The most rows that are fetched from a cluster: as many as tuning takes.
MOST_GATHERED = 5000

_CALLERS_ROWS: ContextVar[np.ndarray | None] = ContextVar("callers_rows", default=None)


def batch_size(memory_per_row: int) -> int:
    """Return how many rows of this cost make a batch."""
    return max(1, BATCH_BUDGET // max(1, memory_per_row))


def pass_size(memory_per_row: int, device: torch.device) -> int:
    """Return how many rows of this cost a network takes at once on a device.

    On a GPU it is a power of two, so that small changes in the free memory seldom change it.
    """
    if device.type != "cuda":
        return min(batch_size(memory_per_row), _MOST_CPU_ROWS)
    available = min(_free_memory(device), total_memory())  # A batch passes through the host.
    fitting = available // (_BYTES_PER_NUMBER * max(1, memory_per_row))
    size = min(fitting, max(batch_size(memory_per_row), _ENOUGH_GPU_ROWS))
    return 1 << max(size.bit_length() - 1, 0)


def _free_memory(device: torch.device) -> int:
    """Return the bytes that a GPU has free, with those that torch keeps for reuse.

    Not every driver or allocator reports these. Too high a figure only costs a halving.
    """
    try:
        kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept
    except (AttributeError, RuntimeError):
        return total_memory(device)


def slices(n_rows: int, memory_per_row: int) -> Iterator[slice]:
    """Cut ``range(n_rows)`` into batches."""
    size = batch_size(memory_per_row)
    for start in range(0, n_rows, size):
        yield slice(start, min(start + size, n_rows))


@contextmanager
def working_on(positions: np.ndarray | None) -> Iterator[None]:
    """Within this block the rows are those at ``positions`` of the ones outside it, or all."""
    token = _CALLERS_ROWS.set(_CALLERS_ROWS.get() if positions is None else callers_rows(positions))
    try:
        yield
    finally:
        _CALLERS_ROWS.reset(token)


def callers_rows(positions: np.ndarray) -> np.ndarray:
    """Return where some of the rows at hand stood in the table that the user passed."""
    outer = _CALLERS_ROWS.get()
    # A user's own transformer or resampler in between may have made other rows.
    return (
        positions if outer is None or positions.max(initial=0) >= len(outer) else outer[positions]
    )


def name_rows(positions: Sequence[int] | np.ndarray) -> str:
    """Name some rows in a message."""
    shown = ", ".join(str(position) for position in positions[:5])
    more = f" and {len(positions) - 5} more" if len(positions) > 5 else ""
    return f"row{'s' if len(positions) > 1 else ''} {shown}{more}"


@dataclass(frozen=True)
class Rows:
    """An array or a CSR matrix, which may be a memory map, and is never copied whole."""

    data: Any
    dtype: torch.dtype
    device: torch.device
    index: np.ndarray | None = None

    def __len__(self) -> int:
        return int(self.data.shape[0]) if self.index is None else len(self.index)

    def take(self, positions: np.ndarray) -> "Rows":
        """Return a view of some of the rows; or a copy of a few, if they are on a cluster."""
        index = positions if self.index is None else self.index[positions]
        if hasattr(self.data, "reduce_examples") and len(index) <= MOST_GATHERED:
            return Rows(self.data[index], self.dtype, self.device)
        return replace(self, index=index)

    def array(self, part: slice = slice(None)) -> np.ndarray:
        """Return a copy of some rows, so that a module working in place harms nothing."""
        block = self.data[part if self.index is None else self.index[part]]
        if self.dtype == torch.int64 and not is_whole(block):
            raise ValueError("The module takes integer codes, but X has fractional values.")
        kind = {torch.int64: np.int64, torch.float32: np.float32}.get(self.dtype, np.float64)
        with np.errstate(over="ignore"):  # The infinite outputs are reported, with their rows.
            return np.array(block.toarray() if sparse.issparse(block) else block, kind, order="C")

    def tensor(self, part: slice = slice(None)) -> Tensor:
        """Return ``array`` on the device."""
        return torch.from_numpy(self.array(part)).to(self.device, self.dtype)

    def map(
        self, work: Callable[[slice, Tensor], T], memory_per_row: int, most: int | None = None
    ) -> Iterator[T]:
        """Yield ``work(part, x)`` for each batch ``x`` of at ``most`` so many rows.

        A batch on which the device runs out of memory is halved and tried again, so the work must
        change nothing outside itself.
        """
        start, size = 0, min(self._pass_size(memory_per_row), most or len(self))
        with self._bar(size) as done:
            while start < len(self):
                part = slice(start, min(start + size, len(self)))
                try:
                    result = work(part, self.tensor(part))
                except torch.OutOfMemoryError:
                    if not (size := (part.stop - start) // 2):
                        raise
                    continue
                yield result
                del result
                done.update(part.stop - start)
                start = part.stop

    def consume(
        self, work: Callable[[Iterator[tuple[slice, Tensor]]], T], memory_per_row: int
    ) -> T:
        """Return ``work(batches)``, for work that adds the batches up in place.

        If the device runs out of memory, the sum is begun again on batches of half the size.
        """

        def batches(size: int) -> Iterator[tuple[slice, Tensor]]:
            with self._bar(size) as done:
                for start in range(0, len(self), size):
                    part = slice(start, min(start + size, len(self)))
                    yield part, self.tensor(part)
                    done.update(part.stop - start)

        size = self._pass_size(memory_per_row)
        while True:
            try:
                return work(batches(size))
            except torch.OutOfMemoryError:
                if not (size := size // 2):
                    raise

    def _pass_size(self, memory_per_row: int) -> int:
        return 1 if len(self) < 2 else min(len(self), pass_size(memory_per_row, self.device))

    def _bar(self, size: int) -> Any:
        return bar(len(self), "Passing over rows", "row", wanted=len(self) > 2 * size)

    def sample(self, size: int = 8) -> Tensor:
        """Return evenly spaced rows, repeated if there are too few."""
        return self.take(np.linspace(0, len(self) - 1, size).round().astype(int)).tensor()

    def require_finite(self, values: Tensor, part: slice) -> Tensor:
        """Pass on the results of one batch, unless any overflowed, and then name the rows."""
        if all_finite(values):
            return values
        bad = (~values.isfinite()).reshape(len(values), -1).any(1).cpu().numpy()
        positions = np.arange(len(self))[part] if self.index is None else self.index[part]
        raise ValueError(
            f"The network or its variance overflows, or is NaN, on {name_rows(positions[bad])}. "
            "Check these rows for extreme values, and scale them as the training rows were scaled."
        )


def is_whole(X: Any) -> bool:
    """Tell whether an array or a sparse matrix holds only whole numbers."""
    values = X.data if sparse.issparse(X) else X
    return bool(values.dtype.kind in "iub" or (values == np.rint(values)).all())
