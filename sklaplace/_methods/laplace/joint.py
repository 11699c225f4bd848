"""A linearised network's outputs on many rows at once: their covariance, and joint draws."""

from collections.abc import Iterator

from torch import Tensor

from sklaplace._data.memory import require_memory, total_memory
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.gaussian import Normals
from sklaplace._methods.laplace.structures.base import Structure, total
from sklaplace._methods.laplace.variances import batch_blocks, jacobian_memory
from sklaplace._network.blocks import Stored, concatenate
from sklaplace._network.network import Network
from sklaplace._network.recording import Batch


def between_rows(network: Network, structure: Structure, rows: Rows, prior: float) -> Tensor:
    """Return J (H + λI)⁻¹ Jᵀ for each output, ``(k, n, n)``."""
    per_row = structure.layout.memory_per_row(network, network.n_outputs)
    what = f"The covariance of {len(rows):,} rows over {structure.layout.size:,} weights"
    remedy = "Pass fewer rows, or use sample_latent"
    require_memory(2 * 8 * len(rows) * per_row, total_memory(rows.device), what, remedy)

    blocks = map(concatenate, zip(*_features(network, structure, rows), strict=True))
    variances = structure.variances(structure.eigenvalues.new_tensor(prior))
    result = variances[0].new_zeros((network.n_outputs, len(rows), len(rows)))
    for block, part in zip(blocks, variances, strict=True):
        result += block.between_rows(part)
    return result


def deviations(
    network: Network, structure: Structure, rows: Rows, prior: float, normals: Normals
) -> Tensor:
    """Draw steps δ in the weights, and return J δ, ``(count, n, k)``, a batch of rows at a time."""
    like, layout = structure.eigenvalues, structure.layout
    result = like.new_empty((normals.count, len(rows), network.n_outputs))
    widest = max([network.n_outputs, *(layer.n_outputs for layer in layout.layers)])
    for part, some in normals.chunks(layout.size):
        steps, start = structure.draw(like.new_tensor(prior), some), 0
        for blocks in _features(network, structure, rows, some.count * widest):
            moved = total([block.times(step) for block, step in zip(blocks, steps, strict=True)])
            result[part, start : start + len(moved)] = moved.permute(2, 0, 1)
            start += len(moved)
    return result


def _features(
    network: Network, structure: Structure, rows: Rows, more_memory: int = 0
) -> Iterator[list[Stored]]:
    def work(batch: Batch) -> list[Stored]:
        return structure.features(batch_blocks(network, structure, batch, "marginal")[1])

    memory = jacobian_memory(network, structure, 1, "joint") + more_memory
    return network.map(work, rows, (), memory)
