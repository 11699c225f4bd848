"""Named inputs, packed side by side so that each row is still one vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._saving.tags import saved


@saved("field")
@dataclass(frozen=True)
class Field:
    """One input: the shape of a row's part, and NumPy's letter for its kind, of ``"fib"``.

    ``columns`` are the labels that it had, if it was a data frame.
    """

    name: str
    shape: tuple[int, ...]
    kind: str
    columns: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@saved("fields")
@dataclass(frozen=True)
class Fields:
    """The inputs that a module takes as keyword arguments, in the order of their columns."""

    fields: tuple[Field, ...]

    @classmethod
    def of(
        cls, arrays: Mapping[str, np.ndarray], columns: Mapping[str, tuple[str, ...]]
    ) -> "Fields":
        """Describe the training rows' inputs."""
        described = (
            Field(k, v.shape[1:], v.dtype.kind.replace("u", "i"), columns[k])
            for k, v in arrays.items()
        )
        return cls(tuple(sorted(described, key=lambda field: field.name)))

    def spans(self) -> list[slice]:
        """Return each input's columns in the packed matrix."""
        ends = accumulate(field.size for field in self.fields)
        return [slice(end - field.size, end) for field, end in zip(self.fields, ends, strict=True)]

    def by_name(self, matrix: np.ndarray) -> dict[str, np.ndarray]:
        """Cut a matrix with those columns into arrays of the inputs' shapes."""
        pairs = zip(self.fields, self.spans(), strict=True)
        return {field.name: matrix[:, span].reshape(-1, *field.shape) for field, span in pairs}

    def pack(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return one float64 matrix, which holds every integer below 2⁵³ exactly."""
        parts = [arrays[field.name].reshape(-1, field.size) for field in self.fields]
        return np.concatenate(parts, axis=1, dtype=np.float64)

    def unpack(self, x: Tensor, floats: torch.dtype) -> dict[str, Any]:
        """Return a batch's inputs by name."""
        dtypes = {"f": floats, "i": torch.int64, "b": torch.bool}
        parts = x.split([field.size for field in self.fields], 1)
        return {
            field.name: part.reshape(-1, *field.shape).to(dtypes[field.kind]).contiguous()
            for field, part in zip(self.fields, parts, strict=True)
        }

    def integers(self, device: torch.device) -> Tensor:
        """Mark the columns of the integer inputs."""
        marks = [field.kind == "i" for field in self.fields for _ in range(field.size)]
        return torch.tensor(marks, device=device)
