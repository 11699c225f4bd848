"""SWAG's Gaussian over the weights: the mean, and a diagonal plus low-rank covariance."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import slices
from sklaplace._likelihoods.base import Likelihood
from sklaplace._methods.laplace.structures.base import Structure, total
from sklaplace._methods.swag.iterates import Descent, SGDSchedule, refresh_norms, set_weights
from sklaplace._network.blocks import Block, Dense, Stored
from sklaplace._network.copying import copying_memo
from sklaplace._network.jacobians import WeightLayout
from sklaplace._network.network import Network
from sklaplace._saving.tags import saved
from sklaplace._training.cache import Memo
from sklaplace._training.context import FitContext

T = TypeVar("T")


@saved("structure.swag")
class LowRankCovariance(Structure):
    """Σ = diag(``diagonal``) + ``factor``ᵀ ``factor``, in the layout's order of the weights.

    It stands where a curvature would, with 1/λ as a multiplier: its covariance is J Σ Jᵀ / λ. The
    multiplier is then tuned as a prior precision is.
    """

    def __init__(self, layout: WeightLayout, diagonal: Tensor, factor: Tensor) -> None:
        super().__init__(layout)
        self.diagonal, self.factor = diagonal, factor
        self.eigenvalues = diagonal.new_zeros(0)

    def covariance(self, blocks: Sequence[Block], priors: Tensor, joint: bool) -> Tensor:
        n_rows, n_vectors = blocks[0].shape
        widest = max([n_vectors, *(layer.n_outputs for layer in self.layout.layers)])
        parts = slices(n_rows, 2 * len(self.factor) * widest)
        unit = torch.cat([self._covariance([b[part] for b in blocks], joint) for part in parts], 1)
        return unit / priors.reshape(-1, *[1] * (unit.ndim - 1))

    def features(self, blocks: Sequence[Block]) -> list[Stored]:
        rows = super().features(blocks)
        pairs = zip(rows, self.factor.split(self.layout.sizes, 1), strict=True)
        return [*rows, Dense(total([block.times(factor) for block, factor in pairs]))]

    def variances(self, prior: Tensor) -> list[Tensor]:
        diagonals = (self.diagonal / prior).split(self.layout.sizes)
        return [*diagonals, (1 / prior).expand(len(self.factor))]

    def _covariance(self, blocks: Sequence[Block], joint: bool) -> Tensor:
        pairs = zip(self.features(blocks), self.variances(self.diagonal.new_ones(())), strict=True)
        return total([block.covariance(part[None], joint) for block, part in pairs])


@dataclass(frozen=True)
class Average:
    """The iterates' covariance, and the weights and running statistics at their mean."""

    covariance: LowRankCovariance
    state: dict[str, Tensor]
    learning_rate: float


def average_iterates(
    network: Network,
    layout: WeightLayout,
    examples: Examples,
    likelihood: Likelihood,
    schedule: SGDSchedule,
    seed: int,
) -> Average:
    """Run SGD on the layout's weights, and leave ``network`` as it is."""
    names, order = _names_and_order(network, layout)
    descent = Descent(network, names, examples, likelihood, schedule, seed)
    moments, rate = descent.run()

    diagonal, factor = moments.variance[order], moments.deviations(order)
    if len(factor):  # Each part estimates the whole covariance, so each counts half.
        diagonal /= 2
        factor /= math.sqrt(2 * max(len(factor) - 1, 1))

    mean = copy.deepcopy(network, copying_memo(network.module))
    set_weights([mean.module.get_parameter(name) for name in names], moments.mean)
    refresh_norms(mean, descent.norms, examples)
    moved = {*names, *(name for name, _ in mean.module.named_buffers())}
    state = {name: value for name, value in mean.module.state_dict().items() if name in moved}
    return Average(LowRankCovariance(layout, diagonal, factor), state, rate)


def _names_and_order(network: Network, layout: WeightLayout) -> tuple[list[str], Tensor]:
    """Name the layout's weights, and index their concatenation into the layout's order."""
    module, groups = network.module, []
    known = {id(weight): name for name, weight in module.named_parameters()}
    for layer in layout.layers:
        weights = module.get_submodule(layer.name).parameters()
        groups.append(([known[id(weight)] for weight in weights], layer.n_outputs))
    groups += [([name], 1) for name in layout.others]

    names = [name for group, _ in groups for name in group]
    sizes = [module.get_parameter(name).numel() for name in names]
    places = iter(
        torch.arange(sum(sizes), device=module.get_parameter(names[0]).device).split(sizes)
    )
    # A layer's bias is the last column of its matrix.
    blocks = [torch.cat([next(places).view(n, -1) for _ in group], 1) for group, n in groups]
    return names, torch.cat([block.flatten() for block in blocks])


class _PrefixedMemo(Memo):
    """Keeps results for the moved network apart from the original's, by adding to their keys."""

    def __init__(self, outer: Memo, key: object) -> None:
        self._outer, self._key = outer, key

    def __call__(self, key: Any, compute: Callable[[], T]) -> T:
        return self._outer((self._key, key), compute)


def at_the_mean(
    context: FitContext,
    average: Average,
    key: object,
    likelihood_of: Callable[[FitContext], Likelihood],
) -> FitContext:
    """Return the context for the network at the mean. ``key`` is the cache key of ``average``.

    The networks that made the out-of-fold outputs did not move. What the mean gains on those rows
    may be overfitting, and is not counted; what it loses there is real.
    """
    trained, folds = context.trained.with_state(average.state), context.trained.folds
    if trained.encoding.raw and not context.classifier:
        trained = context.trained.with_state(_with_same_totals(context, trained.network, average))
    if folds is not None:
        examples = context.training.take(folds.positions)
        before = context.network.outputs(examples.rows)
        own = before.new_tensor(folds.outputs)
        shifted = own + trained.network.outputs(examples.rows) - before
        likelihood = likelihood_of(FitContext(trained, examples))
        fits = [likelihood.log_likelihood(outputs, examples.targets) for outputs in (own, shifted)]
        if bool(examples.average(fits[1]) < examples.average(fits[0])):
            trained = replace(trained, folds=replace(folds, outputs=shifted.cpu().numpy()))
    return replace(context, trained=trained, memo=_PrefixedMemo(context.memo, key))


def _with_same_totals(context: FitContext, moved: Network, average: Average) -> dict[str, Tensor]:
    """Return a built-in regressor's mean weights, with the intercept that keeps its totals."""
    rows, weights, link = context.training.rows, context.training.weights, context.trained.link
    outputs, total = moved.outputs(rows), weights @ link(context.network.outputs(rows))
    step = link.step_to_total(outputs, torch.ones_like(outputs), weights, total)
    return {**average.state, "last.bias": moved.module.get_parameter("last.bias") + step}
