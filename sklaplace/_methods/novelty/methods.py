"""The scores. Each is fitted to the reference rows, and is higher for a more typical row."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.tensors import running_sum
from sklaplace._methods.novelty.cells import Cells, fit_cells
from sklaplace._methods.novelty.features import Features
from sklaplace._methods.novelty.inputs import PlainScale
from sklaplace._methods.novelty.neighbors import Neighborhood, nearest
from sklaplace._methods.novelty.reference import Reference
from sklaplace._methods.novelty.scatter import class_means, principal_axes, whitening
from sklaplace._saving.tags import saved

_N_NEIGHBORS = 5
_N_AXES = 24
_SOFTENING = 0.1
_NECO_SHARE = 0.9
#: The model's part in the distance. Trained for one output, it drops most of what else a row has.
_MODEL_SHARE, _MODEL_SHARE_OF_ONE_OUTPUT = 0.55, 0.25
#: Among neighbours, this many deviations of a cell's error count as one deviation of an input.
_ERROR_UNIT = 2.0
#: A coordinate that lies this far outside its range is as alarming as an average distance.
_STEP = 0.25


@saved("novelty.mahalanobis")
@dataclass(frozen=True)
class Mahalanobis:
    """Minus the distance to the nearest class mean, under the classes' shared covariance."""

    projection: Tensor
    means: Tensor

    @classmethod
    def of(cls, reference: Reference) -> "Mahalanobis":
        rows, classes, weights = reference.deepest()
        means = class_means(rows, classes, weights)
        projection = whitening(rows - means[classes], weights, ridge=1e-3)
        return cls(projection, means @ projection)

    def __call__(self, features: Features) -> Tensor:
        return -nearest(features.deepest @ self.projection, self.means, 1)[0][:, 0]


@saved("novelty.neco")
@dataclass(frozen=True)
class Neco:
    """The share of a centred row's length that lies along the leading principal axes."""

    mean: Tensor
    axes: Tensor

    @classmethod
    def of(cls, reference: Reference) -> "Neco":
        rows, _, weights = reference.deepest()
        mean = weights @ rows / weights.sum()
        variances, axes = principal_axes(rows - mean, weights)
        count = 1 + int((running_sum(variances) < _NECO_SHARE * variances.sum()).sum())
        # With every axis along which the rows vary, they would all score one.
        rank = int((variances > 1e-9 * variances[0]).sum())
        return cls(mean, axes[:, : max(min(count, rank - 1), 1)].clone())

    def __call__(self, features: Features) -> Tensor:
        centered = features.deepest - self.mean
        return ((centered @ self.axes).norm(dim=1) / centered.norm(dim=1)).nan_to_num(1.0)


@saved("novelty.knn")
@dataclass(frozen=True)
class NearestNeighbors:
    """Minus the distance to the fifth nearest reference row."""

    rows: Tensor

    @classmethod
    def of(cls, reference: Reference) -> "NearestNeighbors":
        rows = reference.features.deepest
        copies = rows[reference.common[: len(rows)]].repeat(_N_NEIGHBORS - 1, 1)
        return cls(torch.cat([rows, copies]) if len(copies) else rows)

    def __call__(self, features: Features) -> Tensor:
        return -nearest(features.deepest, self.rows, _N_NEIGHBORS)[0].amax(1)


@saved("novelty.view")
@dataclass(frozen=True)
class LayerDistance:
    """How far a layer's values lie from the reference rows', in a few projected coordinates.

    With ``softening``, only a row's direction counts, unless its length is below about that.
    """

    mean: Tensor
    projection: Tensor
    softening: float | None
    neighborhood: Neighborhood

    @classmethod
    def of_hidden(cls, reference: Reference) -> "LayerDistance":
        """Take the leading axes, half whitened within the classes.

        A classifier's activations grow with its confidence, so it is their direction that is kept.
        """
        rows, classes, weights = reference.deepest()
        mean = weights @ rows / weights.sum()
        axes = principal_axes(rows - mean, weights)[1][:, :_N_AXES]
        short = (rows - mean) @ axes
        within = short - class_means(short, classes, weights)[classes]
        projection = axes @ whitening(within, weights, ridge=1e-2, power=0.5)
        points = (rows - mean) @ projection
        softening = None
        if reference.features.logits is not None:
            softening = _SOFTENING * float(points.norm(dim=1).median()) or 1.0
        neighborhood = reference.neighborhood(_softened(points, softening), local=False)
        return cls(mean, projection, softening, neighborhood)

    @classmethod
    def of_logits(cls, reference: Reference, logits: Tensor) -> "LayerDistance":
        """Take the logits' leading axes, without the common shift that the softmax ignores."""
        weights = reference.weights
        mean = weights @ logits / weights.sum()
        centered = logits - mean
        axes = principal_axes(centered - centered.mean(1, keepdim=True), weights)[1]
        axes = (axes - axes.mean(0))[:, : min(_N_AXES, len(mean) - 1)]
        neighborhood = reference.neighborhood(centered @ axes, local=False, broad=True)
        return cls(mean, axes.clone(), None, neighborhood)

    def __call__(self, values: Tensor) -> Tensor:
        points = torch.addmm(-self.mean @ self.projection, values, self.projection)
        return self.neighborhood(_softened(points, self.softening))


def _softened(points: Tensor, softening: float | None) -> Tensor:
    return points if softening is None else points / (points.norm(dim=1, keepdim=True) + softening)


@saved("novelty.two_alarms")
@dataclass(frozen=True)
class Combination:
    """Minus the soft maximum of two alarms: one for the whole row, and one for its worst cell.

    A row's coordinates are its inputs, and their errors when ``cells`` predicts each from the
    others. The worst cell is the coordinate that lies furthest outside its range, from ``low`` to
    ``high``. The whole row's alarm is a weighted mean of z-scores of its distance to neighbours.
    Where classes overlap, those in the model's layers are noise, and a maximum would be too.

    Attributes
    ----------
    steps
        The units of the distance outside the range. Those of the errors are longer where ordinary
        rows' errors often leave it, as they do among many sparse columns.
    near
        A few neighbours by all the coordinates, in units of their own spacing.
    broad, scale
        More neighbours by the inputs alone, in fixed units, and with long tails at full length.
    weights
        Those of ``near``, ``broad``, and whichever there are of ``hidden`` and ``logits``.
    """

    cells: Cells
    low: Tensor
    high: Tensor
    steps: Tensor
    near: Neighborhood
    broad: Neighborhood
    scale: PlainScale
    hidden: LayerDistance | None
    logits: LayerDistance | None
    weights: Tensor
    error_unit: float = _ERROR_UNIT

    @classmethod
    def of(cls, reference: Reference) -> "Combination":
        features, space = reference.features, reference.space
        rows, logits = features.inputs, features.logits
        common = reference.common[: len(rows)].numpy()
        cells, errors = fit_cells(
            rows.numpy(),
            features.unknown,
            common,
            *space.predictable(rows.numpy(), features.unknown),
        )
        errors /= _ERROR_UNIT
        points = torch.cat([rows, torch.from_numpy(errors)], 1)
        steps = rows.new_full(points.shape[1:], _STEP)
        steps[rows.shape[1] :] = max(_STEP, _usual_excess(errors))
        low, high = points.amin(0), points.amax(0)
        # A pixel that was always dark may well be lit in an ordinary image.
        pixels = np.flatnonzero(space.pixels)
        low[pixels], high[pixels] = -math.inf, math.inf
        scale = PlainScale.of(space, rows.numpy())
        n_classes = 0 if logits is None else logits.shape[1]
        views = (
            None if features.hidden is None else LayerDistance.of_hidden(reference),
            LayerDistance.of_logits(reference, logits)
            if logits is not None and n_classes > 1
            else None,
        )
        n_views = sum(view is not None for view in views)
        share = (_MODEL_SHARE if n_classes > 2 else _MODEL_SHARE_OF_ONE_OUTPUT) * bool(n_views)
        weights = [(1 - share) / 2] * 2 + [share / n_views for view in views if view is not None]
        return cls(
            cells,
            low,
            high,
            steps,
            reference.neighborhood(points, local=True),
            reference.neighborhood(torch.from_numpy(scale(rows.numpy())), local=False, broad=True),
            scale,
            *views,
            rows.new_tensor(weights),
        )

    def __call__(self, features: Features) -> Tensor:
        x = features.inputs
        errors = self.cells(x.numpy(), features.unknown) / self.error_unit
        points = torch.cat([x, torch.from_numpy(errors)], 1)
        beyond = (points - points.clamp(self.low, self.high)).abs_().div_(self.steps).amax(1)
        scores = [self.near(points), self.broad(torch.from_numpy(self.scale(x.numpy())))]
        for view, values in (self.hidden, features.hidden), (self.logits, features.logits):
            if view is not None and values is not None:
                scores.append(view(values))
        distance = (torch.stack(scores, 1) * self.weights).sum(1)
        return -2 * torch.logaddexp(distance / 2, beyond.log())

    def squared_errors(self, features: Features) -> np.ndarray:
        """Return each input's squared error, in the units of ``near``.

        An input outside its range predicts none that is inside, which would share its blame.
        """
        x, targets = features.inputs.numpy(), self.cells.targets
        outside = x != x.clip(self.low[: x.shape[1]].numpy(), self.high[: x.shape[1]].numpy())
        by_all, by_sound = (self.cells(x, features.unknown | mask) for mask in (False, outside))
        squares = np.zeros(x.shape)
        squares[:, targets] = np.where(outside[:, targets], by_all, by_sound) ** 2
        return squares / self.error_unit**2


def _usual_excess(errors: np.ndarray) -> float:
    """Return how far one row in twenty has an error outside the range of the other rows'."""
    if not errors.size:
        return 0.0
    low, high = np.partition(errors, [1, -2], axis=0)[[1, -2]]
    return float(np.quantile(np.abs(errors - errors.clip(low, high)).max(1), 0.95))


Method = Combination | Mahalanobis | Neco | NearestNeighbors
METHODS: dict[str, type[Method]] = {
    "auto": Combination,
    "mahalanobis": Mahalanobis,
    "neco": Neco,
    "knn": NearestNeighbors,
}
