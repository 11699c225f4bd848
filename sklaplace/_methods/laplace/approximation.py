"""Choose the weights and the structure of a Laplace approximation, and compute its curvature."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from sklaplace._data.memory import require_memory, total_memory
from sklaplace._data.tensors import identity
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._methods.laplace.curvature import Curvature, fit_curvature, vectors_per_row
from sklaplace._methods.laplace.structures import STRUCTURES, cheapest
from sklaplace._network.blocks import Block
from sklaplace._network.jacobians import Linearization, WeightLayout
from sklaplace._network.layout import MOST_WORK, Subset, affordable_subset
from sklaplace._network.output_curvature import CurvatureKind
from sklaplace._saving.tags import saved
from sklaplace._training.context import FitContext

# What "auto" will spend: seconds of one core to fit, and about a millisecond to predict a row.
_MOST_MEMORY = 3e7  # Held by a structure.
_LARGEST_FULL = 750  # The weights under "full", which then saves to 4.5 MB.
_LARGEST_NAMED_FULL = 2000  # The side of the matrix to decompose, if the user asks for "full".
_MOST_LOW_RANK_OUTPUTS = 3
_MOST_FULL_OUTPUTS = 32  # Leaving a row out of it takes the covariance of all the outputs.


@saved("laplace.approximation")
@dataclass(frozen=True)
class Approximation:
    """The settings of a Laplace approximation, with every ``"auto"`` resolved.

    An ``automatic`` structure keeps no rows.
    """

    subset: Subset
    structure: str
    kind: CurvatureKind
    automatic: bool = False

    def curvature(self, context: FitContext, model: LikelihoodModel, key: str) -> Curvature:
        """Return ``compute``, from an earlier fit if there was one. ``key`` is the cache key."""
        return context.memo(("curvature", key), lambda: self.compute(context, model))

    def compute(self, context: FitContext, model: LikelihoodModel) -> Curvature:
        """Return its curvature under a likelihood, by a pass over the training rows."""
        network, training, layout = context.network, context.training, context.layout(self.subset)
        n_vectors = _n_vectors(context, self.kind)
        structure_type = cheapest(self.structure, layout, n_vectors, not self.automatic)
        empty = structure_type.start(layout, partial(_sample_blocks, context, layout))
        return fit_curvature(network, empty, self.kind, training, model)

    def extend(
        self,
        context: FitContext,
        model: LikelihoodModel,
        earlier: Curvature,
        n_rows: int | None = None,
    ) -> Curvature:
        """Add the training rows to an earlier curvature, so that there are ``n_rows`` in all.

        A "full" one that is held as a kernel over the rows becomes a matrix over the weights once
        that is smaller.
        """
        layout, name = earlier.structure.layout, self.structure
        n_vectors = _n_vectors(context, self.kind, n_rows)
        structure_type = cheapest(name, layout, n_vectors, not self.automatic)
        if not earlier.structure.can_become(structure_type):
            structure_type = cheapest(name, layout, n_vectors)
        _check_size(context, self.subset, name, layout, n_vectors)
        opened = earlier.structure.reopened(structure_type)
        network, training = context.network, context.training
        return fit_curvature(network, opened, self.kind, training, model, earlier)


def choose(
    context: FitContext,
    subset: str | Subset = "auto",
    structure: str = "auto",
    kind: CurvatureKind = "ggn",
    *,
    growing: bool = False,
) -> Approximation:
    """Resolve each ``"auto"`` to the richest choice that is cheap, and refuse what cannot fit.

    ``growing`` says that more rows may be added later.
    """
    n_vectors, named = _n_vectors(context, kind), structure != "auto"
    if subset == "auto" and context.network.last_layer is not None:
        subset = "last_layer"
    elif subset == "auto":
        name = "kron" if structure == "auto" else structure
        subset = affordable_subset(
            context.network,
            n_vectors,
            context.layout,
            lambda it: _is_cheap(name, it, n_vectors, named),
        )
    layout = context.layout(cast(Subset, subset))
    if structure == "auto":
        structure = _choose_structure(context, layout, n_vectors, growing)
    _check_size(context, subset, structure, layout, n_vectors)
    return Approximation(cast(Subset, subset), structure, kind, not named)


def _n_vectors(context: FitContext, kind: CurvatureKind, n_rows: int | None = None) -> int:
    per_row = vectors_per_row(context.network.n_outputs, kind, context.classifier)
    return (n_rows or len(context.training)) * per_row


def _sample_blocks(context: FitContext, layout: WeightLayout, count: int) -> list[Block]:
    """Return the Jacobians of every output on some random training rows, the same each time."""
    rows = context.training.rows
    chosen = rows.take(np.random.default_rng(0).permutation(len(rows))[:count])
    linearization = Linearization(context.network, layout, chosen.tensor())
    outputs = linearization.outputs
    return linearization.blocks(identity(outputs.shape[1], outputs).expand(len(chosen), -1, -1))


def _choose_structure(
    context: FitContext, layout: WeightLayout, n_vectors: int, growing: bool
) -> str:
    k = context.network.n_outputs
    suits = {
        "full": k <= _MOST_FULL_OUTPUTS,
        # Kronecker factors count each row once in every layer. A classifier's prior makes up for
        # that, but a regressor's noise would be taken for the weights' uncertainty.
        "lowrank": not (context.classifier or growing or layout.output_only)
        and k <= _MOST_LOW_RANK_OUTPUTS,
    }
    names = [name for name in STRUCTURES if suits.get(name, True)]
    return next((name for name in names if _is_cheap(name, layout, n_vectors)), "diag")


def _memory_cost(structure: str, layout: WeightLayout, n_vectors: int) -> int:
    return cheapest(structure, layout, n_vectors).memory_cost(layout, n_vectors)


def _is_cheap(structure: str, layout: WeightLayout, n_vectors: int, named: bool = False) -> bool:
    if structure == "full":
        side = min(layout.size, n_vectors) if named else layout.size
        largest = _LARGEST_NAMED_FULL if named else _LARGEST_FULL
        if side > largest or n_vectors * side**2 > MOST_WORK / 2:
            return False
    return _memory_cost(structure, layout, n_vectors) <= _MOST_MEMORY


def _check_size(
    context: FitContext, subset: str | Subset, structure: str, layout: WeightLayout, n_vectors: int
) -> None:
    def needed(name: str) -> int:
        return 4 * 8 * _memory_cost(name, layout, n_vectors)  # A decomposition holds four copies.

    available = total_memory(context.training.rows.device)
    remedies = [f"hessian_structure={n!r}" for n in STRUCTURES if needed(n) <= available / 2]
    remedies += ["subset_of_weights='last_layer'"] * (subset == "all")
    remedies += ["smaller submodules in subset_of_weights"] * isinstance(subset, tuple)
    what = f"hessian_structure={structure!r} over {layout.size:,} weights"
    remedy = f"Use {' or '.join(remedies) or 'a smaller network'}"
    require_memory(needed(structure), available, what, remedy)
