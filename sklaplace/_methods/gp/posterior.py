"""A Gaussian process as a posterior: it lives on the points that a network's rows map to."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from sklaplace._base.posterior import HeldOutPredictions, Posterior
from sklaplace._base.surprise import Surprise
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian, View
from sklaplace._methods.gp.inference.points import Points
from sklaplace._methods.gp.inference.processes import Processes
from sklaplace._methods.gp.sample import LeaveOneOut, Sample, tuning_size
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved
from sklaplace._training.problem import Problem


@saved("posterior.gp")
@dataclass(frozen=True, eq=False)
class ProcessPosterior(Posterior):
    """``left_out`` has what it would predict for some of its own rows without them."""

    points: Points
    processes: Processes
    left_out: LeaveOneOut
    surprise: Surprise = field(default=Surprise())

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

    def held_out(self, problem: Problem, likelihood: LikelihoodModel) -> HeldOutPredictions:
        k, view = self.network.n_outputs, likelihood.view
        sample, latent = self.held_out_sample(
            problem, tuning_size(50 * k if view == "joint" else k)
        )
        latent = Gaussian.independent(latent.mean, latent.variance, view)
        local = likelihood.at(self.network, sample.examples.rows)
        return HeldOutPredictions(sample.examples, latent, local)

    def held_out_sample(self, problem: Problem, count: int) -> tuple[Sample, Gaussian]:
        """Return validation rows, or else left-out training rows, with their Gaussians."""
        validation = problem.validation
        sample = Sample.of(validation or problem.training, problem.own_columns)
        if validation is None and (known := self.left_out.knows(sample)).any():
            sample = sample.take(np.flatnonzero(known))
        sample = sample.head(count)
        return sample, self.left_out.correct(sample, self.latent(sample.examples.rows))

    def with_surprise(self, problem: Problem) -> "ProcessPosterior":
        """Size the variance for values that a table's encoder has not seen."""
        encoding, latent = problem.trained.encoding, self.left_out.latent
        if not encoding.raw:
            return self
        even = torch.ones_like(latent.mean[:, 0])
        return replace(self, surprise=Surprise.of(latent, even, encoding.n_features))
