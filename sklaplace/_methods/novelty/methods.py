"""The scores. Each is fitted to the reference rows, and is higher for a more typical row."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sklaplace._data.tensors import running_sum
from sklaplace._methods.novelty.features import Features
from sklaplace._methods.novelty.neighbors import Neighborhood, nearest
from sklaplace._methods.novelty.reference import Reference
from sklaplace._methods.novelty.scatter import class_means, principal_axes, whitening
from sklaplace._saving.tags import saved

_N_NEIGHBORS = 5
_N_AXES = 24
_SOFTENING = 0.1
_NECO_SHARE = 0.9
#: The model's part in the consensus. Trained for one output, it drops most of what else a row has.
_MODEL_SHARE, _MODEL_SHARE_OF_ONE_OUTPUT = 0.45, 0.22
#: The consensus is steadier than any z-score in it, so it is scaled up, and they are marked down.
_CONSENSUS_GAIN, _HANDICAP = 1.5, 7.0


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


@saved("novelty.combination")
@dataclass(frozen=True)
class Combination:
    """Minus the soft maximum of several alarms, so that any one of them can flag a row.

    One is how far the worst cell lies outside its column's range, from ``low`` to ``high``. Others
    are z-scores of the distances to neighbours in the input, the hidden layer and the logits. Where
    classes overlap, some of those are noise, and their maximum would be too. So their weighted
    mean, the consensus, is the main alarm, and each alone counts only beyond a ``handicap``.

    Attributes
    ----------
    inputs, broad
        The input's neighbours: a few in units of their own spacing, and more in fixed units.
    weights
        Those of the z-scores in the consensus, if there is one.
    """

    low: Tensor
    high: Tensor
    inputs: Neighborhood
    hidden: LayerDistance | None
    logits: LayerDistance | None
    broad: Neighborhood | None = None
    weights: Tensor | None = None
    handicap: float = 0.0

    @classmethod
    def of(cls, reference: Reference) -> "Combination":
        rows, logits = reference.features.inputs, reference.features.logits
        low, high = rows.amin(0), rows.amax(0)
        # A pixel that was always dark may well be lit in an ordinary image.
        low[reference.pixels], high[reference.pixels] = -math.inf, math.inf
        n_classes = 0 if logits is None else logits.shape[1]
        views = (
            None if reference.features.hidden is None else LayerDistance.of_hidden(reference),
            LayerDistance.of_logits(reference, logits)
            if logits is not None and n_classes > 1
            else None,
        )
        n_views = sum(view is not None for view in views)
        share = (_MODEL_SHARE if n_classes > 2 else _MODEL_SHARE_OF_ONE_OUTPUT) * bool(n_views)
        weights = [(1 - share) / 2] * 2 + [share / n_views for view in views if view is not None]
        return cls(
            low,
            high,
            reference.neighborhood(rows, local=True),
            *views,
            reference.neighborhood(rows, local=False, broad=True),
            _CONSENSUS_GAIN * rows.new_tensor(weights),
            _HANDICAP,
        )

    def alarms(self, features: Features) -> Tensor:
        """Return a column for each alarm: the range, the z-scores, and their consensus."""
        x = features.inputs
        beyond = (x - x.clamp(self.low, self.high)).abs_().amax(1, keepdim=True)
        pairs = (self.inputs, x), (self.broad, x)
        more = (self.hidden, features.hidden), (self.logits, features.logits)
        scores = torch.stack(
            [view(values) for view, values in (*pairs, *more) if view and values is not None], 1
        )
        alarms = [2 * (2 * beyond).log(), scores - self.handicap]
        if self.weights is not None:
            alarms.append((scores * self.weights).sum(1, keepdim=True))
        return torch.cat(alarms, 1)

    def __call__(self, features: Features) -> Tensor:
        return -2 * (self.alarms(features) / 2).logsumexp(1)


Method = Combination | Mahalanobis | Neco | NearestNeighbors
METHODS: dict[str, type[Method]] = {
    "auto": Combination,
    "mahalanobis": Mahalanobis,
    "neco": Neco,
    "knn": NearestNeighbors,
}
