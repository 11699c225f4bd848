"""The input space: raw rows, or dicts of them, as points whose distances are meaningful."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sklaplace._data.containers import require_rows
from sklaplace._data.duplicates import hashes, row_hashes
from sklaplace._data.encoding import WITHOUT_COUNTS
from sklaplace._data.fields import Fields
from sklaplace._data.frames import Column, Table
from sklaplace._data.partitions import computed
from sklaplace._data.records import Records
from sklaplace._data.rows import slices, working_on
from sklaplace._data.tables import take_rows
from sklaplace._saving.tags import saved
from sklaplace.preprocessing._categories import count_singles
from sklaplace.preprocessing._encoder import TabularEncoder, fit_for_model
from sklaplace.preprocessing._layout import Layout
from sklaplace.preprocessing._row_numbers import could_be_one
from sklaplace.preprocessing._values import read_levels

#: How many deviations away an unseen category or an unexpected gap lies.
_SURPRISE = 10.0
#: It lies nearer in a column in which more than this share of ordinary rows bring a new value.
_RARE = 0.02
#: Encoded values that differ by less than this differ by rounding, as in single precision.
_ROUNDING = 1e-6


def as_rows(X: Any, name: str) -> Any:
    """Return a frame, records, a CSR matrix or an array of two axes or more, seldom a copy."""
    require_rows(X, name)
    if isinstance(X := computed(X), Records):  # Their keys are checked against those of fit.
        return X
    if sparse.issparse(X) and len(X.shape) == 2 and 0 not in X.shape:
        return X.tocsr()
    if not hasattr(X, "columns") and (array := np.asarray(X)).ndim > 2 and array.size:
        return array
    return Table(X, "NoveltyDetector").data


def width_of(X: Any) -> int:
    """Return how many values a row has."""
    return math.prod(X.shape[1:])


def flat_block(X: Any, part: slice) -> Any:
    """Return some rows as a table."""
    if part.stop - part.start < X.shape[0]:
        X = X.iloc[part] if hasattr(X, "iloc") else X[part]
    return X.reshape(len(X), -1) if len(X.shape) > 2 else X


def _table_of(X: Any, positions: np.ndarray) -> Table:
    block = take_rows(X, positions)
    return Table(flat_block(block, slice(0, block.shape[0])), "NoveltyDetector")


def row_keys(X: Any, positions: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of the content of each of some rows."""
    keys = []
    for part in slices(len(positions), width_of(X)):
        table = _table_of(X, positions[part])
        if (matrix := table.matrix()) is not None:
            keys.append(row_hashes(matrix))
        else:
            columns = (column.values.tolist() for column in table.columns())
            keys.append(hashes(ascii(row).encode() for row in zip(*columns, strict=True)))
    return np.concatenate(keys)


def comparable(X: Any, positions: np.ndarray) -> np.ndarray:
    """Return some rows as numbers, which are equal within a column where the cells are."""
    table = _table_of(X, positions)
    if (matrix := table.matrix()) is not None:
        return matrix
    return np.column_stack([read_levels(column)[0] for column in table.columns()])


def without_identifiers(X: Any) -> Any:
    """Return rows that are equal where those of ``X`` differ only in a number or a name."""
    if sparse.issparse(X) or len(X.shape) > 2:
        return X
    table = Table(X, "NoveltyDetector")
    kept = [not _identifies(column) for column in table.columns()]
    return X if all(kept) or not any(kept) else comparable(X, np.arange(X.shape[0]))[:, kept]


def _identifies(column: Column) -> bool:
    values = column.values
    if values.dtype.kind in "iuf":
        return bool(np.isfinite(values).all()) and could_be_one(values, column.name)
    return values.dtype.kind in "OUT" and len(read_levels(column)[1]) == len(values)


@saved("novelty.input_space")
@dataclass(frozen=True)
class InputSpace:
    """The encoded columns, and a last one for a row's surprises.

    A surprise is an unseen category, an unexpected gap, or another value in a constant column.

    Attributes
    ----------
    scale
        Applied to the encoder's output. An image's pixels share one deviation, and a code that
        an embedding looks up is scaled to zero.
    pixels
        Marks the coordinates that are pixels.
    surprise
        For each original column, how far away a surprise in it lies.
    constants, rounding
        The coordinates that never varied, and how far they may be from zero without a surprise.
    """

    encoder: TabularEncoder
    shape: tuple[int, ...]
    scale: np.ndarray
    pixels: np.ndarray
    surprise: np.ndarray
    constants: tuple[int, ...] = ()
    rounding: float = _ROUNDING

    @classmethod
    def of(
        cls,
        X: Any,
        weights: np.ndarray,
        codes: np.ndarray | None,
        images: list[slice],
        encoder: TabularEncoder | None,
    ) -> "InputSpace":
        """Learn from training rows.

        ``codes`` marks the columns whose sizes mean nothing, and ``images`` has runs of pixels.
        ``encoder`` is the model's own, if it has one, so that rows are encoded once for both.
        """
        table = flat_block(X, slice(0, X.shape[0]))
        if encoder is None:  # Pixels and codes are taken as they are.
            tabular = not images and not (codes is not None and codes.any())
            encoder = fit_for_model(TabularEncoder(robust=tabular), table, None, weights)
        layout = encoder._layout
        origin = layout.origin[WITHOUT_COUNTS]
        scale, pixels = np.ones(len(origin)), np.zeros(len(origin) + 1, dtype=bool)
        numbers = encoder._encode(table)[0][:, : len(layout.quantities)]
        varies = np.ptp(numbers, axis=0) > 0
        for span in images:
            run = np.flatnonzero(np.isin(layout.quantities, np.arange(span.start, span.stop)))
            common = np.sqrt(np.mean((layout.scale[run] * varies[run]) ** 2)) or 1.0
            scale[run], pixels[run] = layout.scale[run] / common, True
        if codes is not None:
            scale[codes[origin]] = 0
        cells = np.flatnonzero(~pixels[: numbers.shape[1]])
        constants, rate = _constants(numbers[:, cells])
        constants, sizes = cells[constants], _surprise_sizes(layout, table)
        sizes[origin[constants]] *= _RARE / max(rate, _RARE)
        return cls(encoder, X.shape[1:], scale, pixels, sizes, tuple(constants.tolist()))

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.scale) + 1

    def check(self, X: Any, name: str) -> None:
        """Refuse rows of another shape. The encoder checks a frame's columns, by name."""
        if not hasattr(X, "columns") and len(X.shape) == 2 and X.shape[1:] != self.shape:
            raise ValueError(
                f"{name} has {X.shape[1]} features, but NoveltyDetector is expecting "
                f"{' × '.join(map(str, self.shape))} features as input."
            )
        if max(len(X.shape) - 1, len(self.shape)) > 1 and X.shape[1:] != self.shape:
            raise ValueError(
                f"{name} has rows of shape {X.shape[1:]}, but NoveltyDetector was fitted on rows "
                f"of shape {self.shape}."
            )

    def encode(self, X: Any, part: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return some rows as the encoder gives them, and a mask of their surprising cells."""
        with working_on(np.arange(part.start, part.stop)):
            encoded, surprising = self.encoder._encode(flat_block(X, part))
        constants = list(self.constants)
        changed = np.abs(encoded[:, constants]) > self.rounding
        surprising[:, self.encoder._layout.origin[constants]] |= changed
        return encoded, surprising

    def points(self, encoded: np.ndarray, surprising: np.ndarray) -> np.ndarray:
        """Return the coordinates of encoded rows, which are overwritten."""
        points = encoded[:, :-1]
        if (self.scale != 1).any():
            with np.errstate(over="ignore"):
                points[:, :-1] *= self.scale
        points[:, -1] = np.sqrt(surprising @ self.surprise**2) if surprising.any() else 0
        return points

    def unknown(self, points: np.ndarray, surprising: np.ndarray) -> np.ndarray:
        """Mark the coordinates of gaps and of surprising cells, but not a gap's indicator."""
        layout, cells = self.encoder._layout, surprising.copy()
        indicators = list(layout._indicators.values())
        cells[:, list(layout._indicators)] |= points[:, indicators] > 0
        unknown = np.zeros(points.shape, dtype=bool)
        if cells.any():
            unknown[:, :-1] = cells[:, layout.origin[WITHOUT_COUNTS]]
            unknown[:, indicators] = False
        return unknown

    def predictable(self, points: np.ndarray, unknown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each coordinate's original column, and whether it is graded.

        The column is −1 for the surprises, for a pixel, and where the known values do not vary.
        """
        layout = self.encoder._layout
        low = points.min(0, where=~unknown, initial=np.inf)
        high = points.max(0, where=~unknown, initial=-np.inf)
        varies = ~self.pixels & (high - low > self.rounding)
        return np.where(varies, layout.origin[:-1], -1), layout.numeric[:-1]

    def by_column(self, squares: np.ndarray, surprising: np.ndarray) -> np.ndarray:
        """Add up squared differences of coordinates by their original column."""
        totals = surprising * self.surprise**2
        np.add.at(totals.T, self.encoder._layout.origin[WITHOUT_COUNTS], squares[:, :-1].T)
        return totals


def _constants(numbers: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the constant columns, and the chance that an ordinary row changes one of them.

    That is Good and Turing's estimate: the share of rows that are some column's only exception.
    """
    exceptions = np.abs(numbers - np.median(numbers, axis=0)) > _ROUNDING
    rate = exceptions[:, exceptions.sum(0) == 1].any(1).mean()
    return np.flatnonzero((np.abs(numbers) <= _ROUNDING).all(0)), float(rate)


def _surprise_sizes(layout: Layout, X: Any) -> np.ndarray:
    # A new value is news in any column, so one that does not matter to the model keeps half.
    sizes = _SURPRISE * (1 + np.sqrt(layout.importance * X.shape[1]).clip(max=1)) / 2
    columns = Table(X, "NoveltyDetector").columns() if layout.vocabularies else []
    for position in layout.vocabularies:
        codes = layout.levels(position, columns[position])[0]
        rate = count_singles(codes) / len(codes)
        sizes[position] *= _RARE / max(rate, _RARE)
    return sizes


@saved("novelty.plain_scale")
@dataclass(frozen=True)
class PlainScale:
    """Undoes the compression of long tails, which brings a high value nearer to ordinary ones.

    Attributes
    ----------
    coordinates, center, scale
        The compressed coordinates, and how their arcsinh was standardised.
    low, high
        The values of that arcsinh beyond which the compression is a straight line.
    deviations
        Those of the plain values, which are divided by them.
    """

    coordinates: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    deviations: np.ndarray

    @classmethod
    def of(cls, space: InputSpace, points: np.ndarray) -> "PlainScale":
        layout = space.encoder._layout
        at = np.searchsorted(layout.quantities, list(layout.compressions))
        ends = np.arcsinh([(it.low, it.high) for it in layout.compressions.values()]).reshape(-1, 2)
        plain = cls(
            at, layout.center[at], layout.scale[at], ends[:, 0], ends[:, 1], np.ones(len(at))
        )
        deviations = plain(points)[:, at].std(0)
        return replace(plain, deviations=np.where(deviations > _ROUNDING, deviations, 1))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        if not len(self.coordinates):
            return points
        values = points[:, self.coordinates] * self.scale + self.center
        inside, points = values.clip(self.low, self.high), points.copy()
        plain = np.sinh(inside) + (values - inside) * np.cosh(inside)
        points[:, self.coordinates] = plain / self.deviations
        return points


@saved("novelty.by_name")
def _by_name(matrix: np.ndarray, fields: Fields) -> dict[str, np.ndarray]:
    """``Fields.by_name``, as a function that a saved pipeline can name."""
    return fields.by_name(matrix)


def taking_matrix(model: Any, fields: Fields) -> Pipeline:
    """Wrap a model that was fitted on a dict of inputs, so that it takes the packed matrix."""
    return make_pipeline(FunctionTransformer(_by_name, kw_args={"fields": fields}), model)
