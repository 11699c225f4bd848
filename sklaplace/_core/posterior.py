"""The linearised network under a Gaussian posterior."""

from collections.abc import Iterator

from torch import Tensor

from sklaplace._core.curvature import Curvature
from sklaplace._core.evidence import Hyperparameters
from sklaplace._core.gaussian import Gaussian, View, directions
from sklaplace._core.jacobians import Linearization
from sklaplace._core.network import Network
from sklaplace._core.rows import Rows
from sklaplace._core.structures import Structure


def spreads(
    network: Network, structure: Structure, rows: Rows, priors: list[float], view: View
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each batch's place, outputs and J (H + λI)⁻¹ Jᵀ in a view, for every λ given."""
    layout, k, joint = structure.layout, network.n_outputs, view == "joint"
    cost = layout.numbers_per_row(network, 1 if layout.output_only and not joint else k)
    widest = max((layer.n_outputs for layer in layout.layers), default=0)
    for part, x in rows.batches(cost + len(priors) * (widest + (k * k if joint else k))):
        linearization = Linearization(network, layout, x)
        outputs = linearization.outputs
        rows.require_finite(outputs, part)
        blocks = linearization.blocks(directions(view, outputs)[None])
        spread = structure.spread(blocks, outputs.new_tensor(priors), joint)
        rows.require_finite(spread.transpose(0, 1), part)
        yield part, outputs, spread


def latents(
    network: Network, curvature: Curvature, at: Hyperparameters, rows: Rows, view: View
) -> Iterator[tuple[slice, Gaussian]]:
    """Yield each batch's place, and its Gaussian over the outputs under N(θ, (H + λI)⁻¹)."""
    scale = at.scale(curvature)
    priors = [at.prior * scale]
    for part, outputs, spread in spreads(network, curvature.structure, rows, priors, view):
        yield part, Gaussian(outputs, scale * spread[0], view)
