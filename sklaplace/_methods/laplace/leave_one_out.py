"""The variance that a posterior would give its training rows, had it not seen them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sklaplace._data.rows import Examples, identity
from sklaplace._likelihoods.base import Likelihood
from sklaplace._likelihoods.gaussian import View, narrow
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.variances import covariances
from sklaplace._network.network import Network

#: Keeps 1 − leverage above the rounding error of a row that the network interpolates.
_MARGIN = 1e-6


def left_out_covariances(
    network: Network,
    curvature: Curvature,
    examples: Examples,
    likelihood: Likelihood,
    priors: list[float],
    view: View,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield ``covariances``, with each example's weighted term taken out of the curvature.

    An approximate structure pools the rows, and holds too little of any one to take out.
    """
    if not curvature.exact:
        yield from covariances(network, curvature.structure, examples.rows, priors, view)
        return
    for part, outputs, V in covariances(
        network, curvature.structure, examples.rows, priors, "joint"
    ):
        matrix, factor = likelihood[part].curvature(outputs, examples.targets[part], curvature.kind)
        weights = examples.weights[part] * factor
        S = matrix.vectors() * weights.sqrt()[:, None, None]
        SV = S @ V
        leverage = SV @ S.mT
        if leverage.shape[-1] == 1:
            solved = SV / (1 - leverage).clamp_min(_MARGIN)
        else:
            remainder = (1 + _MARGIN) * identity(S.shape[1], S) - leverage
            solved = torch.linalg.solve_ex(remainder, SV).result.nan_to_num(0.0, 0.0, 0.0)
        yield part, outputs, narrow(V + SV.mT @ solved, view)
