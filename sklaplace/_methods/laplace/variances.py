"""The linearised network under a Gaussian posterior."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sklaplace._data.rows import Rows, all_finite
from sklaplace._likelihoods.gaussian import Gaussian, View, directions
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.evidence import Hyperparameters
from sklaplace._methods.laplace.head_form import HeadForm
from sklaplace._methods.laplace.structures import Structure
from sklaplace._network.jacobians import Linearization
from sklaplace._network.network import Network

Forms = tuple[HeadForm, HeadForm]  # The quickest that is accurate, and the same in float64.

#: For each structure and view, the forms last used, with their prior. They are never saved.
_FORMS: weakref.WeakKeyDictionary[Structure, dict[View, tuple[float, Forms | None]]]
_FORMS = weakref.WeakKeyDictionary()


def covariances(
    network: Network, structure: Structure, rows: Rows, priors: list[float], view: View
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each batch's place, outputs and J (H + λI)⁻¹ Jᵀ in a view, for every λ given."""
    layout, k, joint = structure.layout, network.n_outputs, view == "joint"
    cost = layout.memory_per_row(network, 1 if layout.output_only and not joint else k)
    widest = max((layer.n_outputs for layer in layout.layers), default=0)
    for part, x in rows.batches(cost + len(priors) * (widest + (k * k if joint else k))):
        linearization = Linearization(network, layout, x)
        outputs = linearization.outputs
        rows.require_finite(outputs, part)
        blocks = linearization.blocks(directions(view, outputs)[None])
        covariance = structure.covariance(blocks, outputs.new_tensor(priors), joint)
        rows.require_finite(covariance.transpose(0, 1), part)
        yield part, outputs, covariance


def latents(
    network: Network, curvature: Curvature, at: Hyperparameters, rows: Rows, view: View
) -> Iterator[tuple[slice, Gaussian]]:
    """Yield each batch's place, and its Gaussian over the outputs under N(θ, (H + λI)⁻¹)."""
    structure, scale = curvature.structure, at.scale(curvature)
    prior = at.prior * scale
    forms = _forms(network, structure, prior, view)
    if forms is None:
        for part, outputs, covariance in covariances(network, structure, rows, [prior], view):
            yield part, Gaussian(outputs, scale * covariance[0], view)
        return
    for part, x in rows.batches(network.memory_per_row + forms[0].memory_per_row):
        for form in forms:
            outputs, covariance = _through_head(network, structure.layout.layers[0].name, form, x)
            if all_finite(outputs + covariance):
                break
            x = rows.tensor(part)  # The module may have written to it.
        else:
            rows.require_finite(outputs + covariance, part)
        covariance = covariance.double()
        yield part, Gaussian(outputs.double(), covariance if scale == 1 else scale * covariance, view)


def _through_head(network: Network, name: str, form: HeadForm, x: Tensor) -> tuple[Tensor, Tensor]:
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


def _forms(network: Network, structure: Structure, prior: float, view: View) -> Forms | None:
    known = _FORMS.setdefault(structure, {})
    entry = known.get(view)
    if entry is None or entry[0] != prior:
        entry = known[view] = prior, _make_forms(network, structure, prior, view)
    return entry[1]


def _make_forms(network: Network, structure: Structure, prior: float, view: View) -> Forms | None:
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
