"""Keep Dask's rows paired with their targets, weights and groups, which are computed apart.

A merge, a sort or a shuffle gives a partition's rows in another order each time that it runs.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from sklaplace._checks import on_host
from sklaplace._data.frames import column_labels
from sklaplace._data.partitions import blocks_of, is_dask
from sklaplace._data.records import Records
from sklaplace._data.tables import count_rows, is_named

#: What Dask calls the tasks that move a frame's rows between partitions.
_SHUFFLES = ("diskshuffle", "taskshuffle", "simpleshuffle", "shuffle-transfer", "join-transfer")


def paired(*values: Any, validation: Sequence[Any] = ()) -> list[Any]:
    """Return rows and what goes with them, and then ``validation``, each safe to compute alone.

    If their order can change, they are computed once, together, and kept where they were made.
    Validation rows that are dicts get the other rows' order of columns.
    """
    every, tables = list(map(on_host, [*values, *validation])), [values, validation]
    if validation and isinstance(rows := every[len(values)], Records):
        labels = column_labels(every[0])
        every[len(values)] = rows.in_order_of(list(map(str, labels))) if labels else rows
    tables = [[part for value in table for part in _parts(value)] for table in tables]
    if not (lazy := [part for table in tables for part in table if is_dask(part)]):
        return every
    shuffled = list(map(_has_one_shuffle, tables))
    if not (any(shuffled) or any(map(_varies, tables))):
        return every
    kept = dict(zip(map(id, lazy), _persisted(lazy), strict=True))
    return [
        {name: kept.get(id(part), part) for name, part in value.items()}
        if is_named(value)
        else kept.get(id(value), value)
        for value in every
    ]


def _parts(value: Any) -> list[Any]:
    return list(value.values()) if is_named(value) else [value]


def _persisted(collections: list[Any]) -> Iterator[Any]:
    """Persist collections in one run, without optimising them.

    That could give each a shuffle of its own, of just the columns that it needs.
    """
    import dask

    delayed = [each.to_delayed(optimize_graph=False) for each in collections]
    kept = dask.persist(*(list(getattr(blocks, "flat", blocks)) for blocks in delayed))
    for collection, blocks in zip(collections, kept, strict=True):
        rebuild, arguments = collection.__dask_postpersist__()
        yield rebuild({block.key: block.dask[block.key] for block in blocks}, *arguments)


def _has_one_shuffle(table: Sequence[Any]) -> bool:
    """Tell whether a table's parts come out of a shuffle, and refuse them if not out of one."""
    parts = [part for part in table if is_dask(part) or count_rows(part)]
    shuffles = list(map(_shuffles, parts))
    if len(set(shuffles)) > 1 and not all(
        _has_sorted_keys(part) for part, own in zip(parts, shuffles, strict=True) if own
    ):
        raise ValueError(
            "The rows cannot be matched to their targets, weights or groups. Some come from a Dask "
            "merge, sort or shuffle, whose order changes from run to run, and the others from "
            "another run or from elsewhere. Pass them all as columns of one Dask frame, or call "
            "frame = frame.persist() before you take arrays from it or compute any part of it."
        )
    return any(shuffles)


def _shuffles(value: Any) -> frozenset[str]:
    """Name the shuffles that a collection comes from."""
    keys = value.__dask_graph__() if is_dask(value) else ()
    names = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
    return frozenset(name for name in names if any(kind in name for kind in _SHUFFLES))


def _has_sorted_keys(value: Any) -> bool:
    """Tell whether a frame is sorted by an index without repeats, which fixes its order."""
    if not getattr(value, "known_divisions", False):
        return False
    return bool(value.map_partitions(_in_strict_order, meta=(None, bool)).compute().all())


def _in_strict_order(block: Any) -> bool:
    return bool(block.index.is_unique and block.index.is_monotonic_increasing)


def _varies(table: Sequence[Any]) -> bool:
    """Tell whether two runs give another first partition, as an unseeded ``sample`` does."""
    if len(lazy := list(filter(is_dask, table))) < 2:
        return False
    for block in blocks_of(lazy[0])[0]:
        if count_rows(first := block.compute()) > 1:
            return not _equal(first, block.compute())
    return False


def _equal(first: Any, second: Any) -> bool:
    if hasattr(first, "equals"):
        return bool(first.equals(second))
    if sparse.issparse(first):
        return first.shape == second.shape and not (first != second).nnz
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
