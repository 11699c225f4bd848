"""Process Dask arrays and frames partition by partition. Dask is imported only when needed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np
from scipy import sparse

from sklaplace._checks import on_host
from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._data.tables import count_rows
from sklaplace._modes import ordinary_mode

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

#: The same few rows are asked for several times, and each time would read their whole partitions.
_MOST_KEPT = 16


def is_dask(value: Any) -> bool:
    """Tell whether a value is a Dask array, frame or series."""
    return hasattr(type(value), "__dask_graph__") and hasattr(type(value), "to_delayed")


def computed(value: Any) -> Any:
    """Bring a Dask collection or a tensor into this process's memory; pass anything else on."""
    return value.compute() if is_dask(value) else on_host(value)


def applied(function: Callable[[Any], Any], X: Any) -> Any:
    """Return ``function(X)``, for a function that treats each row by itself."""
    return X.mapped(function) if isinstance(X, Partitioned) else function(X)


@dataclass(frozen=True, eq=False)
class Partitioned:
    """Rows in delayed blocks, none of them empty. ``head`` is the first, computed."""

    blocks: list[Any]
    starts: np.ndarray  # Each block's first row, and then the number of rows.
    head: Any

    @classmethod
    def of(cls, X: Any) -> "Partitioned":
        """Split a Dask array or frame into blocks, and compute their lengths if unknown."""
        import dask

        blocks, sizes = blocks_of(X)
        if np.isnan(sizes).any():
            sizes = list(dask.compute(*map(dask.delayed(count_rows), blocks)))
        blocks = [block for block, size in zip(blocks, sizes, strict=True) if size]
        if not blocks:
            raise ValueError("Found X with 0 sample(s); at least one row is required.")
        return cls(blocks, np.cumsum([0, *filter(None, sizes)]), blocks[0].compute())

    @property
    def shape(self) -> tuple[int, ...]:
        return int(self.starts[-1]), *self.head.shape[1:]

    def mapped(self, function: Callable[[Any], Any]) -> "Partitioned":
        """Apply a function to the head now, and to the blocks when they are computed."""
        shared, pairs = _once(function), zip(self.blocks, self.starts.tolist(), strict=False)
        blocks = [_later(_located, start, shared, block) for block, start in pairs]
        return replace(self, blocks=blocks, head=function(self.head))

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        positions = np.arange(self.starts[-1])[index] if isinstance(index, slice) else index
        if len(positions) > _MOST_KEPT:
            return self._fetch(positions)
        if (key := tuple(positions.tolist())) not in self._samples:
            self._samples[key] = self._fetch(positions)
        return self._samples[key]

    @functools.cached_property
    def _samples(self) -> dict[tuple[int, ...], np.ndarray]:
        return {}

    def _fetch(self, positions: np.ndarray) -> np.ndarray:
        import dask

        owners = self.starts.searchsorted(positions, side="right") - 1
        parts = [
            _later(_dense_rows, self.blocks[i], positions[owners == i] - self.starts[i])
            for i in np.unique(owners)
        ]
        return np.concatenate(dask.compute(*parts))[owners.argsort(kind="stable").argsort()]

    def reduce_examples(
        self, examples: Examples, function: Callable[[Examples], T], combine: Callable[[T, T], T]
    ) -> T:
        """Do ``Examples.reduce``, in a tree whose shape does not depend on the workers."""
        rows, shared, results = examples.rows, _once(function), []
        positions = np.arange(len(rows)) if rows.index is None else rows.index
        cuts = positions.searchsorted(self.starts)  # A large selection of rows is in order.
        for block, start, low, high in zip(self.blocks, self.starts, cuts, cuts[1:], strict=False):
            if low < high:
                own = Rows(None, rows.dtype, rows.device, positions[low:high] - start)
                y, w = (v[low:high].cpu().clone() for v in (examples.targets, examples.weights))
                work = _once(functools.partial(_on_block, Examples(own, y, w)))
                results.append(_later(_located, int(start), work, shared, block))
        while len(results) > 1:
            pairs = zip(results[::2], results[1::2], strict=False)
            results = [_later(combine, *pair) for pair in pairs] + results[len(results) // 2 * 2 :]
        return cast(T, results[0].compute())


def by_partition(method: Method) -> Method:
    """Let an estimator's method take Dask rows, and return lazy Dask arrays for them."""

    @functools.wraps(method)
    def wrapper(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask(X):
            return method(self, X, *args, **kwargs)
        import dask.array as da

        blocks, sizes = blocks_of(X)
        work = functools.partial(_call, method.__name__, self._copy(), args, kwargs)
        # Predicting one row now gives the results' shapes and dtypes, and raises errors early.
        firsts = (_later(_first_row, block).compute() for block in blocks)
        first = next((row for row in firsts if count_rows(row)), None)
        if first is None:
            raise ValueError("Found X with 0 sample(s); at least one row is required.")
        form = work(first)
        templates = [part[:0] for part in _parts(form)]
        shared = _once(functools.partial(_results, work, templates))
        results = [_later(_located, None, shared, block) for block in blocks]
        arrays = [
            da.concatenate(
                [
                    da.from_delayed(result[i], (size, *like.shape[1:]), meta=like)
                    for result, size in zip(results, sizes, strict=True)
                ]
            )
            for i, like in enumerate(templates)
        ]
        if not isinstance(form, tuple):
            return arrays[0]
        return getattr(form, "_make", tuple)(arrays)

    return cast(Method, wrapper)


def blocks_of(X: Any) -> tuple[list[Any], list[Any]]:
    """Return the delayed blocks of whole rows, and their lengths, NaN where those are unknown."""
    if not hasattr(X, "chunks"):
        return list(X.to_delayed()), [np.nan] * X.npartitions
    X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
    return list(X.to_delayed().ravel()), list(X.chunks[0])


def _later(function: Callable[..., Any], *args: Any) -> Any:
    import dask

    return dask.delayed(function, pure=False)(*args)


def _once(value: Any) -> Any:
    """Put a value in the graph whole, to be sent to each worker once."""
    import dask

    return dask.delayed(value, pure=False, traverse=False)


def _located(start: int | None, function: Callable[..., T], *args: Any) -> T:
    """Call a function, and note on a ValueError that its row numbers are a partition's."""
    try:
        return function(*args)
    except ValueError as error:
        where = "their partition" if start is None else f"the partition that starts at row {start}"
        error.add_note(f"Rows are counted within {where}.")
        raise


def _on_block(examples: Examples, function: Callable[[Examples], T], block: Any) -> T:
    rows = replace(examples.rows, data=block)
    with ordinary_mode():
        targets, weights = examples.targets.to(rows.device), examples.weights.to(rows.device)
        return function(Examples(rows, targets, weights))


def _first_row(block: Any) -> Any:
    return block.iloc[:1] if hasattr(block, "iloc") else block[:1]


def _dense_rows(block: Any, positions: np.ndarray) -> np.ndarray:
    return block[positions].toarray() if sparse.issparse(block) else block[positions]


def _call(name: str, estimator: Any, args: Any, kwargs: Any, X: Any) -> Any:
    return getattr(estimator, name)(X, *args, **kwargs)


def _parts(result: Any) -> list[np.ndarray]:
    return list(result) if isinstance(result, tuple) else [result]


def _results(work: Callable[[Any], Any], empty: list[np.ndarray], block: Any) -> list[np.ndarray]:
    return _parts(work(block)) if count_rows(block) else empty
