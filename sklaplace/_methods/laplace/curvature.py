"""One pass over the training rows: the curvature, and what the evidence needs beside it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._methods.laplace.structures import Structure
from sklaplace._network.jacobians import Linearization
from sklaplace._network.network import Network
from sklaplace._network.output_curvature import CurvatureKind
from sklaplace._saving.tags import saved


@saved("laplace.curvature")
@dataclass(frozen=True)
class Curvature:
    """The curvature under one likelihood. It serves every prior, and every multiple of the noise.

    Attributes
    ----------
    structure, kind
        The matrix, and whether it is the GGN or the empirical Fisher.
    exact
        Whether the structure loses nothing here.
    log_likelihood
        The training rows' weighted sum.
    count
        The sum of their weights.
    misfit
        Regression only: each target's weighted sum of squared residuals over the noise variance.
    """

    structure: Structure
    kind: CurvatureKind = "ggn"
    exact: bool = False
    log_likelihood: float = 0.0
    count: float = 0.0
    misfit: tuple[float, ...] = ()

    @property
    def power(self) -> int:
        """Multiplying the noise variance by s divides the curvature by ``s ** power``."""
        return 2 if self.kind == "ef" else 1


def vectors_per_row(n_outputs: int, kind: CurvatureKind, classifier: bool) -> int:
    """Return how many vectors are back-propagated for each row."""
    return 1 if kind == "ef" or (classifier and n_outputs == 2) else n_outputs


def fit_curvature(
    network: Network,
    structure: Structure,
    kind: CurvatureKind,
    examples: Examples,
    model: LikelihoodModel,
    earlier: Curvature | None = None,
) -> Curvature:
    """Return Σ w JᵀΛJ over the examples, in a structure like the given one.

    ``earlier`` is the curvature of other rows, to be added. Its structure is the given one, open.
    """
    work = partial(_sum_over_rows, network, structure.emptied(), kind, model)
    curvature = examples.reduce(work, _add_curvatures)
    if earlier is not None:
        curvature = _add_curvatures(replace(earlier, structure=structure), curvature)
    curvature.structure.finish()

    exact = structure.is_exact(kind == "ggn" and model.is_proportional(network.n_outputs))
    return replace(curvature, exact=exact)


def _sum_over_rows(
    network: Network,
    empty: Structure,
    kind: CurvatureKind,
    model: LikelihoodModel,
    examples: Examples,
) -> Curvature:
    layout, likelihood = empty.layout, model.at(network, examples.rows)
    n_vectors = vectors_per_row(network.n_outputs, kind, examples.classifier)
    cost = layout.memory_per_row(network, 4 if layout.output_only else n_vectors)

    def add_up(batches: Iterator[tuple[slice, Tensor]]) -> Curvature:
        structure = empty.emptied()
        log_likelihood = misfit = examples.weights.new_zeros(())
        for part, x in batches:
            linearization = Linearization(network, layout, x)
            outputs, targets = linearization.outputs, examples.targets[part]
            examples.rows.require_finite(outputs, part)
            local, weights = likelihood[part], examples.weights[part]
            matrix, factor = local.curvature(outputs, targets, kind)
            if layout.output_only:
                structure.add([linearization.head(matrix)], weights * factor)
            else:
                structure.add(linearization.blocks(matrix.vectors()), weights * factor)
            log_likelihood = log_likelihood + weights @ local.log_likelihood(outputs, targets)
            misfit = misfit + weights @ local.misfit(outputs, targets)
        count = float(examples.weights.sum())
        sums = float(log_likelihood), count, tuple(misfit.tolist())
        return Curvature(structure, kind, False, *sums)

    return examples.rows.consume(add_up, cost)


def _add_curvatures(first: Curvature, second: Curvature) -> Curvature:
    structure = first.structure.reopened(type(first.structure))
    structure.absorb(second.structure)
    return replace(
        first,
        structure=structure,
        log_likelihood=first.log_likelihood + second.log_likelihood,
        count=first.count + second.count,
        misfit=tuple(a + b for a, b in zip(first.misfit, second.misfit, strict=True)),
    )
