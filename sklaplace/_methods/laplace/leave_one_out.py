"""The variance that a posterior would give its training rows, had it not seen them."""

from collections.abc import Iterator

from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._likelihoods.base import Likelihood
from sklaplace._likelihoods.gaussian import View, narrow
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.structures.base import OwnTerms
from sklaplace._methods.laplace.variances import covariances
from sklaplace._network.network import Network


def left_out_covariances(
    network: Network,
    curvature: Curvature,
    examples: Examples,
    likelihood: Likelihood,
    priors: list[float],
    view: View,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield ``covariances``, with each example's weighted term taken out of the curvature.

    An approximate structure pools the rows, and takes out only what it still holds of each.
    """

    def own(part: slice, outputs: Tensor) -> OwnTerms:
        matrix, factor = likelihood[part].curvature(outputs, examples.targets[part], curvature.kind)
        return OwnTerms(examples.weights[part] * factor, matrix.vectors())

    structure, rows = curvature.structure, examples.rows
    if not curvature.exact:
        terms = own if curvature.downdated else None
        yield from covariances(network, structure, rows, priors, view, terms)
        return
    for part, outputs, V in covariances(network, structure, rows, priors, "joint"):
        yield part, outputs, narrow(own(part, outputs).taken_out(V), view)
