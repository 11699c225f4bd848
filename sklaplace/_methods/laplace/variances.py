"""The covariance of a linearised network's outputs, J (H + λI)⁻¹ Jᵀ."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._data.tensors import all_finite
from sklaplace._likelihoods.base import Likelihood
from sklaplace._likelihoods.gaussian import View, directions, narrow
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._methods.laplace.structures import Structure
from sklaplace._methods.laplace.structures.base import OwnTerms
from sklaplace._network.blocks import Block
from sklaplace._network.jacobians import Linearization
from sklaplace._network.network import Network
from sklaplace._network.recording import Batch

Forms = tuple[HeadForm, HeadForm]  # The quickest that is accurate, and the same in float64.


def jacobian_memory(network: Network, structure: Structure, n_priors: int, view: View) -> int:
    """Return how many numbers ``covariances`` holds for each row."""
    layout, k, joint = structure.layout, network.n_outputs, view == "joint"
    widest = max((layer.n_outputs for layer in layout.layers), default=0)
    blocks = layout.memory_per_row(network, 1 if layout.output_only and not joint else k)
    return blocks + n_priors * (widest + (k * k if joint else k))


def batch_blocks(
    network: Network, structure: Structure, batch: Batch, view: View, count: int | None = None
) -> tuple[Tensor, list[Block]]:
    """Return a batch's outputs, and the Jacobians of a view of them, or of its first ``count``."""
    linearization = Linearization(network, structure.layout, batch.x)
    outputs = batch.require_finite(linearization.outputs)
    return outputs, linearization.blocks(directions(view, outputs)[None, :count])


def batch_covariance(
    network: Network, structure: Structure, batch: Batch, prior: float, view: View
) -> tuple[Tensor, Tensor]:
    """Return a batch's outputs, and a view of their covariance."""
    mirrored = view == "centered" and network.n_outputs == 2  # Each logit is minus the other.
    outputs, blocks = batch_blocks(network, structure, batch, view, 1 if mirrored else None)
    (covariance,) = structure.covariance(blocks, outputs.new_tensor([prior]), view == "joint")
    return outputs, batch.require_finite(covariance.repeat(1, 2) if mirrored else covariance)


def covariances(
    network: Network,
    structure: Structure,
    rows: Rows,
    priors: list[float],
    view: View,
    own: Callable[[slice, Tensor], OwnTerms] | None = None,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each batch's place among the rows, its outputs, and its ``Structure.path``.

    For rows that are in the curvature, ``own`` gives their terms from the first two.
    """

    def work(batch: Batch) -> tuple[slice, Tensor, Tensor]:
        outputs, blocks = batch_blocks(network, structure, batch, view)
        terms = None if own is None else own(batch.part, outputs)
        path = structure.path(blocks, outputs.new_tensor(priors), view == "joint", terms)
        batch.require_finite(path.transpose(0, 1))
        return batch.part, outputs, path

    return network.map(work, rows, (), jacobian_memory(network, structure, len(priors), view))


def head_forms(network: Network, structure: Structure, prior: float, view: View) -> Forms | None:
    """Return the shortcut for a posterior over a linear output layer alone, if it applies."""
    if view == "joint" or not structure.layout.output_only:
        return None
    layer = network.module.get_submodule(structure.layout.layers[0].name)
    if not isinstance(layer, torch.nn.Linear):
        return None
    eigenvalues = structure.eigenvalues
    vectors = directions(view, eigenvalues.new_empty((0, network.n_outputs)))
    form = structure.head_form(vectors, prior, layer.bias is not None)
    if form is None:
        return None
    least, greatest = map(float, eigenvalues.aminmax()) if len(eigenvalues) else (0.0, 0.0)
    return form.narrowed(layer.weight.dtype, least + prior, greatest + prior), form


def head_variances(
    network: Network, name: str, forms: Forms, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Return a batch's outputs and their variances, given the output layer's name and forms."""

    def run(form: HeadForm, x: Tensor) -> tuple[Tensor, Tensor]:
        variances = []

        def apply(_: str, received: Tensor, returned: Any) -> None:
            variances.append(form(received.reshape(len(x), -1)))

        with torch.no_grad(), network.watching([name], apply):
            outputs = network(x)
        if len(variances) != 1:
            raise ValueError(
                f"The last layer, {name!r}, runs for some rows and not for others, which is not "
                "supported."
            )
        return outputs, variances[0]

    outputs, variances = run(forms[0], batch.x)
    if not all_finite(outputs + variances):  # Single precision overflows early.
        outputs, variances = run(forms[1], batch.rows.tensor(batch.part))
        batch.require_finite(outputs + variances)
    return outputs.double(), variances.double()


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
        return OwnTerms(examples.weights[part] * factor, matrix.vectors)

    structure, rows = curvature.structure, examples.rows
    if not curvature.exact:
        yield from covariances(network, structure, rows, priors, view, own)
        return
    for part, outputs, V in covariances(network, structure, rows, priors, "joint"):
        yield part, outputs, narrow(own(part, outputs).taken_out(V), view)
