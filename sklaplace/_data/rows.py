"""Rows of data, moved to a network's device one batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from sklaplace._data.holdout import Holdout
from sklaplace._data.sums import running_sum
from sklaplace._progress import bar

T = TypeVar("T")

#: How many numbers the work on one batch may hold at once. Every ``memory_per_row`` in the
#: package is a count of numbers too.
BATCH_BUDGET = 2**22

#: A CPU is quickest on batches that stay in its cache.
_MOST_CPU_ROWS = 2048

#: The most rows that are fetched from a cluster: as many as tuning takes.
MOST_GATHERED = 5000

_CALLERS_ROWS: ContextVar[np.ndarray | None] = ContextVar("callers_rows", default=None)


def batch_size(memory_per_row: int) -> int:
    """Return how many rows of this cost make a batch."""
    return max(1, BATCH_BUDGET // max(1, memory_per_row))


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

    def batches(self, memory_per_row: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield each batch with its place among the rows."""
        if self.device.type == "cpu":
            memory_per_row = max(memory_per_row, BATCH_BUDGET // _MOST_CPU_ROWS)
        long = len(self) > 2 * batch_size(memory_per_row)
        with bar(len(self), "Passing over rows", "row", wanted=long) as done:
            for part in slices(len(self), memory_per_row):
                yield part, self.tensor(part)
                done.update(part.stop - part.start)

    def sample(self, size: int = 8) -> Tensor:
        """Return evenly spaced rows, repeated if there are too few."""
        return self.take(np.linspace(0, len(self) - 1, size).round().astype(int)).tensor()

    def require_finite(self, values: Tensor, part: slice) -> None:
        """Refuse the results of one batch if any overflowed, and name the rows."""
        if all_finite(values):
            return
        bad = (~values.isfinite()).reshape(len(values), -1).any(1).cpu().numpy()
        positions = np.arange(len(self))[part] if self.index is None else self.index[part]
        raise ValueError(
            f"The network or its variance overflows, or is NaN, on {name_rows(positions[bad])}. "
            "Check these rows for extreme values, and scale them as the training rows were scaled."
        )


def identity(size: int, like: Tensor) -> Tensor:
    """Return an identity matrix with the dtype and device of ``like``."""
    return torch.eye(size, dtype=like.dtype, device=like.device)


def is_whole(X: Any) -> bool:
    """Tell whether an array or a sparse matrix holds only whole numbers."""
    values = X.data if sparse.issparse(X) else X
    return bool(values.dtype.kind in "iub" or (values == np.rint(values)).all())


def weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Return the lower median of each column of ``(n, k)`` values."""
    ordered, order = values.sort(0)
    below = running_sum(weights[order]) < (0.5 - 1e-9) * weights.sum()
    return ordered.gather(0, below.sum(0, keepdim=True))[0]


def all_finite(values: Tensor) -> bool:
    """Tell whether all values are finite, in one cheap pass where they are."""
    return math.isfinite(values.sum()) or bool(values.isfinite().all())


@dataclass(frozen=True)
class Examples:
    """Rows with float64 weights, and targets: class codes ``(n,)``, or values ``(n, k)``.

    Whatever splits them must follow their ``holdout``, if they have one.
    """

    rows: Rows
    targets: Tensor
    weights: Tensor
    holdout: Holdout | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def classifier(self) -> bool:
        """Whether the targets are class codes."""
        return self.targets.ndim == 1

    def take(self, positions: np.ndarray) -> "Examples":
        """Return some of the examples."""
        index = torch.tensor(positions, device=self.weights.device)
        rows, holdout = self.rows.take(positions), self.holdout and self.holdout.take(positions)
        return Examples(rows, self.targets[index], self.weights[index], holdout)

    def reduce(self, function: Callable[["Examples"], T], combine: Callable[[T, T], T]) -> T:
        """Return ``function(self)``, which ``combine`` could join from consecutive parts.

        Rows that are spread over a cluster are then worked on where they are.
        """
        spread_out = getattr(self.rows.data, "reduce_examples", None)
        return function(self) if spread_out is None else spread_out(self, function, combine)

    def average(self, values: Tensor) -> Tensor:
        """Return the weighted mean over the examples, which are the first axis."""
        return torch.tensordot(self.weights, values, 1) / self.weights.sum()


@dataclass(frozen=True)
class HeldOutOutputs:
    """Examples with the outputs of a network that did not train on them.

    Attributes
    ----------
    trained_on
        Whether the final network did train on them, so that they are in its curvature.
    log_variance
        The other network's estimate of the noise, if it made one.
    left_out
        The weight to take out of the curvature for each example, if that is not its own.
    """

    examples: Examples
    outputs: Tensor
    trained_on: bool
    log_variance: Tensor | None = None
    left_out: Tensor | None = None

    def take(self, positions: np.ndarray) -> "HeldOutOutputs":
        """Return some of the examples."""
        index = torch.tensor(positions, device=self.outputs.device)
        tensors = {k: v[index] for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, examples=self.examples.take(positions), **tensors)  # type: ignore[arg-type]
