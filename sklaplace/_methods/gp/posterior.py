"""A Gaussian process's posterior, with its distinct rows and their held-out predictions."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from sklaplace._base.posterior import Posterior
from sklaplace._base.unseen_values import UnseenValueVariance
from sklaplace._data.duplicates import row_hashes
from sklaplace._data.examples import Examples
from sklaplace._data.memory import require_memory, total_memory
from sklaplace._data.rows import Rows, slices
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian, Normals, View
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._methods.gp.inference.points import Points, locate
from sklaplace._methods.gp.inference.processes import Processes
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved
from sklaplace._training.context import FitContext


def tuning_size(n_outputs: int) -> int:
    """Return how many rows the noise, or a method on top, is tuned on."""
    return int(np.clip(100_000 // n_outputs, 100, 2000))


@dataclass(frozen=True)
class Sample:
    """Distinct examples, with their held-out outputs and log noise variances if there are any."""

    examples: Examples
    checksums: np.ndarray
    outputs: Tensor | None = None
    log_variance: Tensor | None = None

    @classmethod
    def of(cls, source: Examples | HeldOut, inputs: Tensor | None) -> "Sample":
        """Merge equal examples, adding their weights. ``inputs`` masks the columns to compare.

        They come shuffled, so the first few are a random sample. The shuffle starts from their
        order along a fixed direction, which does not change with rounding, with the order of the
        rows, or with a weight in place of a repeat.
        """
        examples = source if isinstance(source, Examples) else source.examples
        codes, heights = [], []
        for part in slices(len(examples), int(np.prod(examples.rows.data.shape[1:]))):
            x = examples.rows.tensor(part).reshape(part.stop - part.start, -1).double()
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
        if isinstance(source, Examples):
            return cls(merged, checksums)
        extras = _pick(source.finished_outputs(), first), _pick(source.log_variance, first)
        return cls(merged, checksums, *extras)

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
class HeldOutLatent:
    """What a process predicts for some of its training rows without them, by their checksums.

    Each row is left out alone or, under ``cv`` or ``groups``, with its fold.
    """

    checksums: np.ndarray
    latent: Gaussian

    def substitute(self, sample: Sample, latent: Gaussian) -> Gaussian:
        """Return the examples' predictions, with the left-out ones wherever those are known."""
        device = latent.mean.device
        order = self.checksums.argsort()
        ranks = self.checksums.searchsorted(sample.checksums, sorter=order)
        index = torch.tensor(order.take(ranks, mode="clip"), device=device)
        known = torch.tensor(np.isin(sample.checksums, self.checksums), device=device)[:, None]
        return Gaussian(
            self.latent.mean[index].where(known, latent.mean),
            self.latent.variance[index].where(known, latent.variance),
        )


@saved("posterior.gp")
@dataclass(frozen=True, eq=False)
class ProcessPosterior(Posterior):
    """``left_out`` has its held-out predictions for some of its training rows."""

    points: Points
    processes: Processes
    left_out: HeldOutLatent
    surprise: UnseenValueVariance = field(default=UnseenValueVariance())

    @property
    def n_kernel_parameters(self) -> int:
        return self.processes.processes[0].prior.theta.numel()

    @property
    def surprise_variance(self) -> float:
        return self.surprise.variance

    def memory_per_row(self, view: View) -> int:
        own = self.processes.memory_per_row + self.network.memory_per_row
        return super().memory_per_row(view) + own

    @torch.no_grad()
    def marginals(self, batch: Batch, view: View) -> Gaussian:
        prior, z = self.points(self.network, batch.x)
        mean, variance, _ = self.processes.moments(z)
        mean += prior
        batch.require_finite(mean + variance)
        return self.surprise.widen(Gaussian.independent(mean, variance, view), batch)

    @torch.no_grad()
    def means(self, rows: Rows) -> Tensor:
        def work(batch: Batch) -> Tensor:
            prior, z = self.points(self.network, batch.x)
            return batch.require_finite(prior + self.processes.means(z))

        return torch.cat(list(self.network.map(work, rows, (), self.memory_per_row("marginal"))))

    @torch.no_grad()
    def covariance(self, rows: Rows) -> Tensor:
        return self.processes.covariance(self._locate(rows))

    @torch.no_grad()
    def deviations(self, rows: Rows, normals: Normals) -> Tensor:
        return self.processes.deviations(self._locate(rows), normals)

    def _locate(self, rows: Rows) -> Tensor:
        """Return the rows' points, unless their kernel matrix would be too large."""
        what = f"A Gaussian process over {len(rows):,} rows at once"
        remedy = (
            "Pass fewer rows, or use sample_latent of a Laplace estimator, which takes any number"
        )
        require_memory(6 * 8 * len(rows) ** 2, total_memory(rows.device), what, remedy)
        return locate(self.points, self.network, rows)[1]

    def held_out(self, context: FitContext, likelihood: LikelihoodModel) -> HeldOut:
        k, view = self.network.n_outputs, likelihood.view
        sample, latent = self.held_out_sample(
            context, tuning_size(50 * k if view == "joint" else k)
        )
        latent = Gaussian.independent(latent.mean, latent.variance, view)
        return HeldOut(sample.examples, latent, "validation" if context.validation else "estimate")

    def held_out_sample(self, context: FitContext, count: int) -> tuple[Sample, Gaussian]:
        """Return validation rows, or else left-out training rows, with their Gaussians."""
        validation = context.validation
        sample = Sample.of(validation or context.training, context.own_columns)
        known = np.isin(sample.checksums, self.left_out.checksums)
        among = validation is not None and known.sum() == len(self.left_out.checksums)
        if among or (validation is None and known.any()):  # It has trained on the others too.
            sample = sample.take(np.flatnonzero(known))
        sample = sample.head(count)
        return sample, self.left_out.substitute(sample, self.latent(sample.examples.rows))

    def with_surprise(self, context: FitContext) -> "ProcessPosterior":
        """Set the extra variance for rows with values that the table's encoder has not seen."""
        encoding, latent = context.trained.encoding, self.left_out.latent
        if not encoding.raw:
            return self
        even = torch.ones_like(latent.mean[:, 0])
        return replace(self, surprise=UnseenValueVariance.of(latent, even, encoding.most_surprises))
