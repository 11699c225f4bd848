"""A regressor's kernel variance at each end of each column, set by how its slope changes there.

RGPR's kernel is a sum over ReLU features, with a kink at every point of every column. Ordinary rows
rule out the kinks that lie among them, and say nothing of those beyond. So each end of a column's
range gets a feature of its own, whose weight is the error in the network's slope from there on.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sklaplace._base.posterior import Posterior
from sklaplace._data.holdout import Holdout
from sklaplace._data.rows import Rows
from sklaplace._data.splits import subsample
from sklaplace._likelihoods.gaussian import Normals
from sklaplace._methods.rgpr.spline import SplineFeatures
from sklaplace._saving.tags import saved
from sklaplace._training.context import FitContext

#: Slopes are taken over so many deviations, on the rows of a sample that lie nearest to the end.
_STEP, _N_NEAREST, _SAMPLE = 0.5, 16, 2000
#: The weight of the bend at the end, beside that of the bend just inside it.
_AT_THE_END = 3.0
#: Each column takes 128 predictions. Wider rows, and images, get no such features.
_MOST_COLUMNS = 1000


@saved("rgpr.edges")
@dataclass(frozen=True)
class Edges:
    """Features relu(low − x) and relu(x − high), with independent weights for each output.

    Attributes
    ----------
    columns
        The positions of the m inputs that have them.
    ends
        ``(2m,)``: minus each one's least training value, and then each one's greatest.
    variance
        ``(2m, k)``: that of the weights.
    """

    columns: Tensor
    ends: Tensor
    variance: Tensor

    def features(self, x: Tensor) -> Tensor:
        """Return how far each row lies beyond each end, ``(n, 2m)``."""
        return (_outwards(x, self.columns) - self.ends).clamp_min_(0)

    def variances(self, x: Tensor) -> Tensor:
        """Return what they add to each row's outputs, ``(n, k)``."""
        return self.features(x).square_() @ self.variance

    def covariance(self, rows: Rows) -> Tensor:
        """Return what they add to each output's covariance between the rows, ``(k, n, n)``."""
        features = self._of_rows(rows)
        return (features * self.variance.T[:, None]) @ features.T

    def deviations(self, rows: Rows, normals: Normals) -> Tensor:
        """Draw ``(normals.count, n, k)`` values of their sum."""
        return self._of_rows(rows) @ (normals(*self.variance.shape) * self.variance.sqrt())

    def moved(self, features: SplineFeatures) -> Self:
        """Put the ends where the rows that ``features`` describes have them."""
        among = features.numeric.nonzero()[:, 0]
        return replace(self, ends=_ends(features, torch.searchsorted(among, self.columns)))

    def _of_rows(self, rows: Rows) -> Tensor:
        return torch.cat(list(rows.map(lambda _, x: self.features(x), 4 * rows.data.shape[1])))


def fit_edges(base: Posterior, features: SplineFeatures, context: FitContext) -> Edges | None:
    """Measure the slopes of the ``base``'s means, unless the rows are no table of numbers.

    With s₁ and s₂ the last two slopes inside an end, and s₃ the first outside it, the weight's
    variance is (s₂ − s₁)² + 3(s₃ − s₂)². So a line is trusted to go on, as far as the base trusts
    it, and a curve is not.
    """
    training = context.training
    shape = training.rows.data.shape
    if len(shape) != 2 or shape[1] > _MOST_COLUMNS or not training.rows.dtype.is_floating_point:
        return None
    among = features.numeric.nonzero()[:, 0]
    wanted = among.new_tensor(context.trained.encoding.unbounded(shape[1]), dtype=torch.bool)
    kept = wanted[among].nonzero()[:, 0]
    if not len(kept):
        return None
    columns, ends = among[kept], _ends(features, kept)
    steps = _STEP * features.scales[0][kept].repeat(2)
    examples = training.take(subsample(len(training), 1, _SAMPLE))
    x = examples.rows.tensor().double()
    distinct = x.unique(dim=0)
    places = ends + steps * steps.new_tensor([[-2], [-1], [0], [1]])
    try:
        means = _means_at(base, distinct, columns, places)
    except (ValueError, RuntimeError, IndexError):  # As a net does that takes a column's logarithm.
        places = (places - steps).maximum(-ends.roll(len(columns)))
        means = _means_at(base, distinct, columns, places)
    inside, at_the_end = (means.diff(2, dim=0) / steps[:, None, None]).square().mean(2)
    # Where held-out rows lay beyond an end, as they do in time, the noise has this error already.
    untested = 1 - _share_passed(context, x, examples.holdout, columns, ends)
    return Edges(columns, ends, (inside + _AT_THE_END * at_the_end) * untested[:, None])


def _outwards(x: Tensor, columns: Tensor) -> Tensor:
    """Return some columns negated, and then as they are, so that every end is a maximum."""
    own = x[:, columns].double()
    return torch.cat([-own, own], 1)


def _ends(features: SplineFeatures, kept: Tensor) -> Tensor:
    return -features.summary.extremes.value[:, kept].flatten()


def _means_at(base: Posterior, x: Tensor, columns: Tensor, places: Tensor) -> Tensor:
    """Move the rows nearest to each end to its ``places``; return ``(places, 2m, rows, k)``."""
    nearest = _outwards(x, columns).argsort(dim=0, descending=True, stable=True)[:_N_NEAREST].T
    low, high = places.chunk(2, dim=1)
    places = torch.cat([-low, high], 1)
    parts = []
    for some in torch.arange(places.shape[1], device=x.device).split(64):
        moved = x[nearest[some]].repeat(len(places), 1, 1, 1)
        own = torch.arange(x.shape[1], device=x.device) == columns[some % len(columns), None]
        moved = torch.where(own[:, None], places[:, some, None, None], moved)
        means = base.means(base.network.rows(moved.flatten(0, 2).cpu().numpy()))
        parts.append(means.unflatten(0, moved.shape[:3]))
    return torch.cat(parts, 1)


def _share_passed(
    context: FitContext, x: Tensor, holdout: Holdout | None, columns: Tensor, ends: Tensor
) -> Tensor:
    """Return the share of held-out rows that lay beyond each end of the rows that trained.

    Without validation rows, those are the test rows of the ``holdout`` among the sample ``x``.
    """
    if context.validation is not None:
        rows = context.held_out.examples.rows
        parts = rows.map(lambda _, batch: _outwards(batch, columns) > ends, 4 * len(columns))
        return torch.cat(list(parts)).double().mean(0)
    if holdout is None or not (splits := holdout.splits()):
        return torch.zeros_like(ends)
    values = _outwards(x, columns)
    passed = [values[test] > values[train].amax(0) for train, test in splits]
    return torch.cat(passed).double().mean(0)
