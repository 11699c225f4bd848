"""The scores. Each is fitted to the reference rows, and is higher for a more typical row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sklaplace._core.neighbors import Neighborhood, nearest
from sklaplace._core.scatter import class_means, principal_axes, whitening
from sklaplace._estimators.novelty.features import Features
from sklaplace._estimators.novelty.reference import Reference

_N_NEIGHBORS = 5
_N_AXES = 30
_NECO_SHARE = 0.9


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
        count = 1 + int((variances.cumsum(0) < _NECO_SHARE * variances.sum()).sum())
        return cls(mean, axes[:, :count].clone())

    def __call__(self, features: Features) -> Tensor:
        centered = features.deepest - self.mean
        return ((centered @ self.axes).norm(dim=1) / centered.norm(dim=1)).nan_to_num(1.0)


@dataclass(frozen=True)
class NearestNeighbors:
    """Minus the distance to the fifth nearest reference row."""

    rows: Tensor

    @classmethod
    def of(cls, reference: Reference) -> "NearestNeighbors":
        return cls(reference.features.deepest.contiguous())

    def __call__(self, features: Features) -> Tensor:
        return -nearest(features.deepest, self.rows, _N_NEIGHBORS)[0].amax(1)


@dataclass(frozen=True)
class Embedding:
    """A few coordinates for what the network makes of a row.

    They are the hidden layer's leading axes, half whitened within the classes, and the direction
    of the logits, which tells which classes the row resembles whatever the confidence.
    """

    mean: Tensor
    projection: Tensor
    direction: Tensor | None
    softening: float

    @classmethod
    def of(cls, reference: Reference) -> "Embedding":
        rows, classes, weights = reference.deepest()
        mean = weights @ rows / weights.sum()
        axes = principal_axes(rows - mean, weights)[1][:, :_N_AXES]
        short = (rows - mean) @ axes
        within = short - class_means(short, classes, weights)[classes]
        projection = axes @ whitening(within, weights, ridge=1e-2, power=0.5)
        projection = projection / _spacing((rows - mean) @ projection)
        logits = reference.features.logits
        if logits is None or logits.shape[1] < 3:
            return cls(mean, projection, None, 0.0)
        softening = 0.1 * float(logits.std(1).median()) * logits.shape[1] ** 0.5 or 1.0
        directions = _directions(logits, softening)
        axes = principal_axes(directions, weights)[1][:, : min(_N_AXES, logits.shape[1] - 1)]
        return cls(mean, projection, axes / _spacing(directions @ axes), softening)

    def __call__(self, features: Features) -> Tensor:
        points = (features.deepest - self.mean) @ self.projection
        if self.direction is None or features.logits is None:
            return points
        return torch.cat([points, _directions(features.logits, self.softening) @ self.direction], 1)


def _directions(logits: Tensor, softening: float) -> Tensor:
    centered = logits - logits.mean(1, keepdim=True)
    return centered / (centered.norm(dim=1, keepdim=True) + softening)


def _spacing(points: Tensor) -> float:
    """Return the usual distance from a row to its neighbours."""
    return float(nearest(points[:500], points, _N_NEIGHBORS + 1)[0].mean(1).median()) or 1.0


@dataclass(frozen=True)
class Combination:
    """Distances to neighbours in the input and in the network's embedding, as one score."""

    in_inputs: Neighborhood
    embedding: Embedding | None = None
    in_embedding: Neighborhood | None = None

    @classmethod
    def of(cls, reference: Reference) -> "Combination":
        in_inputs = Neighborhood.of(reference.features.inputs, local=True)
        if reference.features.hidden is None:
            return cls(in_inputs)
        embedding = Embedding.of(reference)
        return cls(in_inputs, embedding, Neighborhood.of(embedding(reference.features), local=False))

    def __call__(self, features: Features) -> Tensor:
        z = self.in_inputs(features.inputs)
        if self.embedding is None or self.in_embedding is None:
            return -z
        # The network counts double, as it knows the classes. But it may be blind to a column, so
        # an input that is clearly far counts for more again.
        return -(z + 2 * self.in_embedding(self.embedding(features)) + 2 * (z - 2).relu()) / 3


Method = Combination | Mahalanobis | Neco | NearestNeighbors
METHODS: dict[str, type[Method]] = {
    "auto": Combination,
    "mahalanobis": Mahalanobis,
    "neco": Neco,
    "knn": NearestNeighbors,
}
