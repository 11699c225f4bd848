"""A few numbers for each row, which are alike for rows that a network treats alike."""

from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._network.layers import hidden_layers
from sklaplace._network.network import Network
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved

#: A wider layer is folded to this width, by adding up every so manyth unit.
_WIDEST = 512


@saved("row_features")
@dataclass(frozen=True)
class RowFeatures:
    """A constant, and the leading principal components of the input and the last hidden layer.

    Before the components are taken, each of the two layers is scaled to a total variance of 1.
    Where there is no hidden layer, the input's absolute values supply the bends instead.
    """

    layer_names: tuple[str, ...]
    widest: int
    centre: np.ndarray
    projection: np.ndarray

    @classmethod
    def of(cls, network: Network, examples: Examples, most: int) -> "RowFeatures":
        """Find at ``most`` so many components on some examples."""
        names = tuple(hidden_layers(network, examples.rows.sample())[-1:])
        layers = _layers(network, examples.rows, names, _WIDEST)
        shares = (examples.weights / examples.weights.sum()).cpu().numpy()
        units = np.hstack(layers)
        centre = shares @ units
        scales = []
        for layer in layers:
            mean = shares @ layer
            size = np.sqrt(shares @ ((layer - mean) ** 2).sum(1))
            scales += [1 / size if size > 1e-9 * np.linalg.norm(mean) else 0.0] * len(mean)
        scaled = (units - centre) * scales * np.sqrt(shares)[:, None]
        variances, axes = np.linalg.eigh(scaled.T @ scaled)
        axes = axes[:, variances > 1e-9][:, -most:]
        return cls(names, _WIDEST, centre, (axes.T * scales).T.astype(np.float32))

    def at(self, network: Network, rows: Rows) -> np.ndarray:
        """Return the features of a few rows."""
        return self._projected(np.hstack(_layers(network, rows, self.layer_names, self.widest)))

    def of_input(self, x: Tensor) -> np.ndarray:
        """Return the input's units. Call it before the network runs, which may overwrite them."""
        return _folded(x, self.widest)

    def of_batch(self, batch: Batch, of_input: np.ndarray) -> np.ndarray:
        """Return the rows' features."""
        hidden = _hidden(batch, of_input, self.layer_names, self.widest)
        return self._projected(np.hstack([of_input, hidden]))

    def _projected(self, units: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(units)), (units - self.centre) @ self.projection])


def _layers(network: Network, rows: Rows, names: tuple[str, ...], widest: int) -> list[np.ndarray]:
    def work(batch: Batch) -> list[np.ndarray]:
        of_input = _folded(batch.x, widest)
        return [of_input, _hidden(batch, of_input, names, widest)]

    batches = network.map(work, rows, names, 2 * network.memory_per_row)
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _hidden(batch: Batch, of_input: np.ndarray, names: tuple[str, ...], widest: int) -> np.ndarray:
    return _folded(batch.recording.layer(names[0]), widest) if names else abs(of_input)


def _folded(layer: Tensor, widest: int) -> np.ndarray:
    flat = layer.reshape(len(layer), -1).double()
    if flat.shape[1] > widest:
        flat = F.pad(flat, (0, -flat.shape[1] % widest)).reshape(len(flat), -1, widest).sum(1)
    return flat.cpu().numpy().copy()
