"""A dict of inputs, which a user's module takes as keyword arguments."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sklaplace._checks import as_array, on_host
from sklaplace._data.encoding import Encoding
from sklaplace._data.fields import Fields
from sklaplace._data.frames import check_column_order, column_labels
from sklaplace._data.pairing import paired
from sklaplace._data.tables import is_named
from sklaplace._saving.tags import saved


@saved("encoding.named")
@dataclass(frozen=True)
class NamedEncoding(Encoding):
    """Packs the inputs into one matrix, laid out as ``fields`` say."""

    fields: Fields

    @classmethod
    def of(cls, X: Any) -> "NamedEncoding":
        """Learn the inputs' names, shapes and kinds from the training rows."""
        columns = {key: _labels(value) for key, value in X.items()}
        return cls(Fields.of(_arrays(X, "X"), columns))

    def columns(self) -> dict[str, Any]:
        return {"n_features_in_": sum(field.size for field in self.fields.fields)}

    def like_rows(self, values: np.ndarray) -> Any:
        return self.fields.by_name(values)

    def __call__(self, X: Any, name: str = "X") -> np.ndarray:
        if not is_named(X):
            raise wrong_form(name, given_dict=False)
        arrays, fields = _arrays(X, name), self.fields.fields
        shapes = {field.name: field.shape for field in fields}
        if shapes != (found := {key: array.shape[1:] for key, array in arrays.items()}):
            raise ValueError(
                f"{name} has rows of the shapes {found}, but those in fit were {shapes}. Pass the "
                "same inputs, and pad sequences to the same length."
            )
        for field in fields:
            values, labels = arrays[field.name], _labels(X[field.name])
            check_column_order(
                [*map(repr, labels)], [*map(repr, field.columns)], f"{name}[{field.name!r}]"
            )
            kind, dtype = ("integers", int) if field.kind == "i" else ("booleans", bool)
            if field.kind != "f" and (values != values.astype(dtype)).any():
                raise ValueError(f"{name}[{field.name!r}] held {kind} in fit, and must do so now.")
        return self.fields.pack(arrays)


def wrong_form(name: str, *, given_dict: bool) -> ValueError:
    """Return the error for a dict where ``fit`` had none, or the reverse."""
    now, then = ("is", "were not") if given_dict else ("is not", "were")
    return ValueError(
        f"{name} {now} a dict, but the rows in fit {then}. Pass them in the same form."
    )


def _labels(value: Any) -> tuple[str, ...]:
    return tuple(map(str, column_labels(on_host(value)) or ()))


def _arrays(X: Any, name: str) -> dict[str, np.ndarray]:
    arrays = {key: _array(value, f"{name}[{key!r}]") for key, value in paired(X)[0].items()}
    sizes = {key: len(array) for key, array in arrays.items()}
    if len(set(sizes.values())) != 1 or not all(isinstance(key, str) for key in arrays):
        raise ValueError(f"{name} must map names to arrays of one length; got the lengths {sizes}.")
    return arrays


def _array(value: Any, name: str) -> np.ndarray:
    array = as_array(value)
    if array.dtype.kind not in "fiub" or not (array.ndim and array.size):
        raise ValueError(
            f"{name} must be a dense array of numbers with at least one row; got dtype "
            f"{array.dtype} and shape {array.shape}."
        )
    if not (
        fine := np.abs(array) < 2**53 if array.dtype.kind in "iu" else np.isfinite(array)
    ).all():
        raise ValueError(
            f"{name} contains NaN, infinity or an integer beyond 2**53, first in row "
            f"{np.argwhere(~fine)[0, 0]}. Impute, drop or renumber these values."
        )
    return array
