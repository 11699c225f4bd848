"""A dict of inputs as one table, so that outliers can be made from it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from skorch.helper import SliceDict

from sklaplace._checks import on_host
from sklaplace._data.frames import Table, column_labels
from sklaplace._data.tables import count_rows, is_named, take_rows


def as_table(X: Any) -> "Table | NamedTable":
    """Take rows in any form. New rows come back in that form."""
    return NamedTable(X) if is_named(X) else Table.flattened(X)


class Input:
    """One value of the dict, as a table whose columns start at ``start`` among those of all.

    Attributes
    ----------
    kinds : ndarray of shape (n_columns,)
        NumPy's letter for each column's dtype.
    is_mask : bool
        Whether it holds only zeros and ones, of whatever dtype.
    """

    def __init__(self, given: Any, start: int) -> None:
        self._device = given.device if isinstance(given, torch.Tensor) else None
        plain = column_labels(given) is None and not sparse.issparse(given)
        self.given = np.asarray(given) if plain and self._device is None else given
        data = on_host(self.given)
        self.shape = tuple(data.shape[1:])
        self.table = Table.flattened(data if self.shape else data[:, None])
        self.span = range(start, start + self.table.n_columns)
        columns = [column.values for column in self.table.columns()]
        self.kinds = np.array([values.dtype.kind for values in columns])
        self.is_mask = all(v.dtype.kind in "biuf" and np.isin(v, (0, 1)).all() for v in columns)

    def gather(self, rows: np.ndarray) -> Any:
        """Return an input whose cell (i, j) is this one's cell (rows[i, j], j)."""
        if (rows == rows[:, :1]).all():
            return take_rows(self.given, rows[:, 0])
        return self._as_given(self.table.gather(rows))

    def rewrite(self, rows: np.ndarray, positions: list[int], values: np.ndarray) -> Any:
        """Return some rows with new values at the positions, rounded where there were integers."""
        if not positions:
            return take_rows(self.given, rows)
        whole = np.isin(self.kinds[positions], ["i", "u"])
        new = self.table.rewrite(rows, positions, np.where(whole, values.round(), values))
        if whole.all() and isinstance(new, np.ndarray):
            limits = np.iinfo(self.table.data.dtype)
            fits = limits.min <= new.min() and new.max() <= limits.max
            new = new.clip(-(2**62), 2**62).astype(limits.dtype if fits else np.int64)
        return self._as_given(new)

    def _as_given(self, new: Any) -> Any:
        new = new if self.shape else new[:, 0]
        return new if self._device is None else torch.as_tensor(new, device=self._device)


class NamedTable:
    """The columns of all the inputs, side by side, with the methods of a ``Table``.

    A module may look an integer up, and may count on the pattern of a mask. So, unless ``columns``
    names them, integers are not among the ``numbers``, and masks not among the ``positions``.
    """

    def __init__(self, X: Mapping[str, Any]) -> None:
        sizes = {name: count_rows(given) for name, given in X.items()}
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise ValueError(
                "X must map names to arrays of one length, with at least one row; got the lengths "
                f"{sizes}."
            )
        self.n_rows, self.n_columns = count_rows(X), 0
        self.inputs: dict[str, Input] = {}
        for name, given in X.items():
            self.inputs[name] = Input(given, self.n_columns)
            self.n_columns = self.inputs[name].span.stop
        self._container = SliceDict if isinstance(X, SliceDict) else dict

    def positions(self, columns: Any) -> list[int]:
        """Resolve names of inputs, and ``(name, column)`` pairs. None is all but the masks."""
        if columns is None:
            columns = [name for name, part in self.inputs.items() if not part.is_mask]
            if not columns:
                raise ValueError(
                    "Every input of X holds only zeros and ones, as a mask does. Name those that "
                    "may change in columns."
                )
        found: set[int] = set()
        for column in [columns] if isinstance(columns, str) else columns:
            name, *within = column if isinstance(column, tuple) and column else [column]
            if not (isinstance(name, str) and name in self.inputs):
                raise ValueError(
                    f"columns holds {column!r}, but X has the inputs {list(self.inputs)}. Pass a "
                    "list of such names, or of (name, column) pairs."
                )
            part = self.inputs[name]
            found.update(part.span[j] for j in part.table.positions(within or None))
        if not found:
            raise ValueError("columns is empty. Pass None for all of them.")
        return sorted(found)

    def numbers(self, columns: Any) -> tuple[list[int], np.ndarray]:
        """Return the positions of the chosen columns, and their values. None is the real ones."""
        chosen = np.zeros(self.n_columns, dtype=bool)
        chosen[self.positions(columns)] = True
        positions, blocks = [], []
        for name, part in self.inputs.items():
            own = np.flatnonzero(chosen[part.span] & (columns is not None or part.kinds == "f"))
            if not len(own):
                continue
            try:
                usable, values = part.table.numbers([part.table.name(j) for j in own.tolist()])
            except ValueError as error:
                raise ValueError(f"In X[{name!r}]: {error}") from error
            positions += [part.span[j] for j in usable]
            blocks.append(values)
        if not positions:
            raise ValueError(
                "X has no floating-point input to change, and its integers may be codes. Use "
                "permuted_columns, or name an input in columns: uniform_noise keeps it in range."
            )
        return positions, np.hstack(blocks)

    def gather(self, rows: np.ndarray) -> dict[str, Any]:
        """Return a dict whose cell (i, j) is this one's cell (rows[i, j], j)."""
        return self._each(lambda part: part.gather(rows[:, part.span]))

    def rewrite(self, rows: np.ndarray, positions: list[int], values: np.ndarray) -> dict[str, Any]:
        """Return the given rows, with new values in the columns at the positions."""

        def rewritten(part: Input) -> Any:
            own = np.isin(positions, part.span)
            within = np.array(positions)[own] - part.span.start
            return part.rewrite(rows, within.tolist(), values[:, own])

        return self._each(rewritten)

    def _each(self, make: Callable[[Input], Any]) -> dict[str, Any]:
        return self._container(**{name: make(part) for name, part in self.inputs.items()})
