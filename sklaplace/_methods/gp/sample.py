"""The rows of a Gaussian process: merged where they repeat, and known again by a checksum."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.duplicates import row_hashes
from sklaplace._data.rows import Examples, HeldOutOutputs
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._saving.tags import saved


def tuning_size(n_outputs: int) -> int:
    """Return how many rows the noise, or a method on top, is tuned on."""
    return int(np.clip(100_000 // n_outputs, 100, 2000))


def distinct(examples: Examples, inputs: Tensor | None) -> tuple[Examples, np.ndarray, np.ndarray]:
    """Merge equal examples, adding their weights; return them, their positions and checksums.

    They come shuffled, so the first few are a random sample. The shuffle starts from their order
    along a fixed direction, which rounding, the order of the rows and a weight in place of a
    repeat all leave as it is.
    """
    codes, heights = [], []
    for part, x in examples.rows.batches(int(np.prod(examples.rows.data.shape[1:]))):
        x = x.reshape(len(x), -1).double()
        targets = examples.targets[part].reshape(len(x), -1)
        table = torch.cat([x if inputs is None else x[:, inputs], targets], 1).cpu().numpy()
        codes.append(row_hashes(table, hashlib.sha256))
        heights.append(table @ np.random.default_rng(0).normal(size=table.shape[1]))
    checksums, first, inverse = np.unique(
        np.concatenate(codes).view("<i8"), return_index=True, return_inverse=True
    )
    weights = np.bincount(inverse, examples.weights.cpu().numpy())
    order = np.random.default_rng(0).permutation(np.concatenate(heights)[first].argsort())
    first, checksums, weights = first[order], checksums[order], weights[order]
    merged = replace(examples.take(first), weights=examples.weights.new_tensor(weights))
    return merged, first, checksums


@dataclass(frozen=True)
class Sample:
    """Distinct examples, with any outputs and log noise variances that stand in for their own."""

    examples: Examples
    checksums: np.ndarray
    outputs: Tensor | None = None
    log_variance: Tensor | None = None

    @classmethod
    def of(cls, source: Examples | HeldOutOutputs, inputs: Tensor | None) -> "Sample":
        """Merge the examples of ``source``. ``inputs`` marks the units that tell rows apart."""
        if isinstance(source, Examples):
            examples, _, checksums = distinct(source, inputs)
            return cls(examples, checksums)
        examples, first, checksums = distinct(source.examples, inputs)
        extras = _pick(source.outputs, first), _pick(source.log_variance, first)
        return cls(examples, checksums, *extras)

    def take(self, positions: np.ndarray) -> "Sample":
        """Return some of the examples."""
        extras = _pick(self.outputs, positions), _pick(self.log_variance, positions)
        return Sample(self.examples.take(positions), self.checksums[positions], *extras)

    def head(self, count: int) -> "Sample":
        """Return at most ``count`` of the examples, at random."""
        return self.take(np.arange(min(count, len(self.examples))))


def _pick(values: Tensor | None, positions: np.ndarray) -> Tensor | None:
    return None if values is None else values[torch.tensor(positions, device=values.device)]


@saved("gp.leave_one_out")
@dataclass(frozen=True)
class LeaveOneOut:
    """What a process would predict for some of its own rows without them, by checksum."""

    checksums: np.ndarray
    latent: Gaussian

    def knows(self, sample: Sample) -> np.ndarray:
        """Mark the examples that are among these."""
        return np.isin(sample.checksums, self.checksums)

    def correct(self, sample: Sample, latent: Gaussian) -> Gaussian:
        """Return the examples' predictions, with the left-out ones wherever those are known."""
        device = latent.mean.device
        order = self.checksums.argsort()
        ranks = self.checksums.searchsorted(sample.checksums, sorter=order)
        index = torch.tensor(order.take(ranks, mode="clip"), device=device)
        known = torch.tensor(self.knows(sample), device=device)[:, None]
        return Gaussian(
            self.latent.mean[index].where(known, latent.mean),
            self.latent.variance[index].where(known, latent.variance),
        )
