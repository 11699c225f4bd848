"""A list of dicts as a table, whose columns are its keys."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Self

import numpy as np

_NUMBERS = {float, int, type(None)}


def are_records(X: Any) -> bool:
    """Tell whether ``X`` is a plain list of dicts, each of which is a row."""
    return type(X) in (list, tuple) and len(X) > 0 and isinstance(X[0], Mapping)


class Records(list[Any]):
    """Dicts, and the order in which their keys are ``columns``: by default, as they first appear.

    It is still a list of the same dicts, so another library's step that takes those takes it.
    """

    def __init__(self, rows: Iterable[Any] = (), columns: Sequence[Any] | None = None) -> None:
        super().__init__(rows)
        dicts = (row for row in self if isinstance(row, Mapping))
        self.columns = list(dict.fromkeys(chain(*dicts)) if columns is None else columns)

    @classmethod
    def of_columns(cls, labels: Sequence[Any], columns: Iterable[np.ndarray]) -> Self:
        """Return the records that have these values."""
        rows = zip(*(values.tolist() for values in columns), strict=True)
        return cls((dict(zip(labels, row, strict=True)) for row in rows), labels)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.columns)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Records(super().__getitem__(index), self.columns)
        if np.ndim(index):
            return Records(map(super().__getitem__, np.arange(len(self))[index]), self.columns)
        return super().__getitem__(index)

    def in_order_of(self, names: Sequence[str] | None) -> "Records":
        """Return the same rows with the columns of ``fit``. JSON's keys are text, so "0" is 0."""
        if not names:
            raise ValueError(
                "X is a list of dicts, which is read by name, but the columns had no names in fit. "
                "Pass each row as a list, or fit on a data frame or on dicts."
            )
        keys = {str(key): key for key in self.columns}
        return Records(self, [keys.get(name, name) for name in names])

    def require_same_keys(self, numbers: Iterable[int]) -> None:
        """Refuse a record whose keys are not the columns. Messages give rows ``numbers``."""
        wanted = set(self.columns)
        for number, row in zip(numbers, self, strict=True):
            if not isinstance(row, Mapping):
                raise TypeError(
                    f"X is a list of dicts, but row {number} is a {type(row).__name__}. Give every "
                    "row as a dict from the columns' names to its values."
                )
            if row.keys() != wanted:
                missing = [key for key in self.columns if key not in row]
                raise _wrong_keys(number, missing, [key for key in row if key not in wanted])

    def values_of(self, key: Any) -> np.ndarray:
        """Return a column, with the dtype that a data frame would give it. ``None`` is a gap."""
        values = [row[key] for row in self]
        types = set(map(type, values))
        if types in ({int}, {bool}) or (float in types and types <= _NUMBERS):
            array = np.array(values, float if float in types else None)
            if float in types or array.dtype.kind != "f":  # Huge integers would be rounded.
                return array
        return np.fromiter(values, object, len(values))


def _wrong_keys(number: int, missing: list[Any], unknown: list[Any]) -> ValueError:
    def listed(keys: list[Any]) -> str:
        more = f" and {len(keys) - 10} more" * (len(keys) > 10)
        return f"key{'s' * (len(keys) > 1)} {', '.join(map(repr, keys[:10]))}{more}"

    faults = [f"lacks the {listed(missing)}"] * bool(missing)
    faults += [f"has the unknown {listed(unknown)}"] * bool(unknown)
    return ValueError(
        f"Row {number} of X, counting from 0, {' and '.join(faults)}. A record needs a key for "
        "each column of fit, and no other. Give None for a value that is not known."
    )
