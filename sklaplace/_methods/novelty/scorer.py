"""All that a detector learns from its training rows. No calibration row is fitted here."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.fields import Fields
from sklaplace._data.memory import TooLargeError, total_memory
from sklaplace._data.rows import working_on
from sklaplace._data.tables import take_rows
from sklaplace._methods.novelty import models
from sklaplace._methods.novelty.features import FeatureReader, find_hidden_layer
from sklaplace._methods.novelty.inputs import InputSpace, taking_matrix, width_of
from sklaplace._methods.novelty.methods import METHODS, Combination, Method
from sklaplace._methods.novelty.neighbors import nearest
from sklaplace._methods.novelty.reference import Pool, Reference, rows_that_fit
from sklaplace._saving.tags import saved
from sklaplace._unwrap import unwrap

_N_EXPLAINING = 3


@saved("novelty.scorer")
@dataclass(frozen=True)
class NoveltyScorer:
    """Scores rows by ``method``, or without one by ``model``, and explains them by ``inputs``.

    Attributes
    ----------
    inputs
        The reference rows, in the reader's input space.
    n_rows
        The number of reference rows, of which ``inputs`` lacks some if they are very wide.
    """

    model: Any
    reader: FeatureReader
    method: Method | None
    inputs: Tensor
    n_rows: int

    @classmethod
    def of(
        cls, method: str, model: Any, pool: Pool, most: int, fields: Fields | None
    ) -> "NoveltyScorer":
        """Fit the named method to at most ``most`` rows of the pool, over a fitted model."""
        reader = _fit_reader(models.detached(model), pool, fields)
        model = reader.model
        if method == "model" or (reader.layer is None and method != "auto"):
            reader = FeatureReader(reader.space)
        rows = Reference.of(reader, pool, most, model)
        fitted = None if method == "model" else METHODS[method].of(rows)
        return cls(model, reader, fitted, rows.features.inputs, len(rows.weights))

    def __call__(self, X: Any, name: str) -> np.ndarray:
        if self.method is None:
            model, rows = unwrap(self.model, X)
            return np.asarray(model.score_samples(rows), dtype=np.float64)
        scores = np.empty(X.shape[0])
        for part, features, _ in self.reader(X, name):
            scores[part] = self.method(features).numpy()
        return scores

    def explain(self, X: Any) -> np.ndarray:
        """Return each value's share of the squared distance to the nearest reference rows.

        Where the method predicts each cell from the others, the squared errors count too.
        """
        space, shape = self.reader.space, (X.shape[0], width_of(X))
        if (needed := 8 * shape[0] * shape[1]) > total_memory() / 2:
            raise TooLargeError(
                f"explain returns a dense array, and {shape[0]:,} × {shape[1]:,} needs "
                f"{needed / 1e9:,.0f} GB. Pass fewer rows, such as the flagged ones."
            )
        parts = np.empty(shape)
        for part, features, surprising in FeatureReader(space)(X):
            points = features.inputs
            positions = nearest(points, self.inputs, _N_EXPLAINING)[1]
            each = [(self.inputs[p] - points).square() for p in positions.T]
            squares = torch.stack(each).mean(0).numpy()
            if isinstance(self.method, Combination):
                squares += self.method.squared_errors(features)
            parts[part] = space.by_column(squares, surprising)
        totals = parts.sum(axis=1, keepdims=True)
        return np.divide(parts, totals, out=parts, where=totals > 0)


def _fit_reader(model: Any, pool: Pool, fields: Fields | None) -> FeatureReader:
    """Find the model's hidden layer, and learn the input space."""
    width = width_of(pool.X)
    positions = pool.positions[: rows_that_fit(width)]
    sample, layer, codes, encoder = take_rows(pool.X, positions), None, None, None
    if model is not None:
        given = sample if fields is None else fields.by_name(sample)
        final, rows = unwrap(model, given)
        layer = find_hidden_layer(final, rows)
        if layer is not None and rows is given:  # The network sees the same columns.
            codes, encoder = layer.codes(rows), layer.encoder
        model = model if fields is None else taking_matrix(model, fields)
    images = [slice(0, width)] if len(pool.X.shape) > 2 else []
    if fields is not None:
        pairs = zip(fields.fields, fields.spans(), strict=True)
        images = [span for field, span in pairs if len(field.shape) > 1]
    with working_on(positions):
        space = InputSpace.of(sample, pool.weights[positions], codes, images, encoder)
    return FeatureReader(space, model, layer)
