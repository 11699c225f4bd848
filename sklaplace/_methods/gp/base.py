"""What the Gaussian processes share: a posterior at the points that a network's rows map to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._base.estimator import GaussianEstimator, Unseen
from sklaplace._base.factor_search import best_factor
from sklaplace._base.noise import given_noise, noise_features
from sklaplace._base.problem import Problem
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._base.surprise import Surprise
from sklaplace._data.memory import TooLargeError, total_memory
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import Normal
from sklaplace._likelihoods.gaussian import Gaussian, View, concatenate
from sklaplace._likelihoods.noise import Noise
from sklaplace._likelihoods.varying_noise import fit_varying_noise
from sklaplace._methods.gp.inference.points import Points
from sklaplace._methods.gp.inference.processes import Posterior, independent
from sklaplace._methods.gp.sample import LeaveOneOut, Sample, tuning_size
from sklaplace._methods.laplace.tuning import HeldOutOutputs

#: Parameters that a fitted process does not depend on, or only through the memo's own scope.
_NOT_IN_KEY = frozenset(
    [
        "estimator",
        "cv",
        "device",
        "link",
        "n_mc_samples",
        "ood_score",
        "random_state",
        "memory",
        "verbose",
    ]
)


@dataclass(frozen=True)
class Learnt:
    """A fitted process. ``weights`` are the network's, if they were trained along with it."""

    points: Points
    posterior: Posterior
    left_out: LeaveOneOut
    weights: dict[str, Tensor] | None = None


class ProcessEstimator(GaussianEstimator):
    """Predicts with a Gaussian process. A method supplies ``_learn``."""

    _surprise: Surprise | None

    def _learn(self, problem: Problem, noise: Tensor | None) -> tuple[Learnt, Sample]:
        """Fit the process, under a noise variance if one is given, and return its left-out rows."""
        raise NotImplementedError

    def _infer(self, problem: Problem) -> None:
        params = self.get_params(deep=False)
        settings = sorted((name, params[name]) for name in params.keys() - _NOT_IN_KEY)
        # A given noise is in the targets' own units, which the problem has lost.
        key = type(self), settings, problem.seed, self._targets
        learnt, noise = problem.memo(key, lambda: self._work(problem))
        self._hold(learnt, problem)
        self.n_inducing_ = max(len(process.mean) for process in learnt.posterior.processes)
        if isinstance(self, GaussianRegressor):
            self._set_noise(noise, problem)

    def _work(self, problem: Problem) -> tuple[Learnt, Any]:
        """Do all that a cache may spare."""
        setting = getattr(self, "noise", None)
        if setting is not None and not isinstance(setting, str):
            noise = given_noise(problem, setting, self._targets.scale)
            return self._learn(problem, noise.level)[0], noise
        learnt, sample = self._learn(problem, None)
        if setting is None:
            return learnt, None
        self._hold(learnt, problem)
        latent = learnt.left_out.latent
        if problem.held_out is not None:
            sample, latent = self._recall(problem, tuning_size(problem.network.n_outputs))
        return learnt, _fit_noise(problem, sample, latent, setting)

    def _hold(self, learnt: Learnt, problem: Problem) -> None:
        self._points, self._posterior = learnt.points, learnt.posterior
        self._hold_left_out(learnt.left_out)

    def _hold_left_out(self, left_out: LeaveOneOut) -> None:
        self._left_out, self._surprise = left_out, None
        if self._takes_raw():
            even = torch.ones_like(left_out.latent.mean[:, 0])
            self._surprise = Surprise.of(left_out.latent, even, self.n_features_in_)

    def _latents(self, rows: Rows, view: View) -> Iterator[tuple[slice, Gaussian]]:
        k, surprise = len(self._posterior.unit), self._surprise
        for part, prior, z in self._locate(rows, k * k * (view == "joint")):
            mean, variance, _ = self._posterior.moments(z)
            mean += prior
            rows.require_finite(mean + variance, part)
            latent = independent(mean, variance, view)
            yield part, latent if surprise is None else surprise.widen(latent, rows, part)

    def _means(self, rows: Rows) -> Tensor:
        results = []
        for part, prior, z in self._locate(rows):
            results.append(prior + self._posterior.means(z))
            rows.require_finite(results[-1], part)
        return torch.cat(results)

    def _locate(self, rows: Rows, extra: int = 0) -> Iterator[tuple[slice, Tensor, Tensor]]:
        network = self._adapter.network
        cost = 2 * network.memory_per_row + self._posterior.memory_per_row + extra
        for part, x in rows.batches(cost):
            with torch.no_grad():
                prior, z = self._points(network, x)
            yield part, prior, z

    def _recall(self, problem: Problem, count: int) -> tuple[Sample, Gaussian]:
        """Return held-out rows, or else training rows that were left out, with their Gaussians."""
        held_out = problem.held_out
        sample = Sample.of(problem.training if held_out is None else held_out, problem.inputs)
        if held_out is None and (known := self._left_out.knows(sample)).any():
            sample = sample.take(np.flatnonzero(known))
        sample = sample.head(count)
        latent = concatenate(g for _, g in self._latents(sample.examples.rows, "marginal"))
        return sample, self._left_out.correct(sample, latent)

    def _unseen(self, problem: Problem) -> Unseen:
        k, view = problem.network.n_outputs, self._likelihood.view
        sample, latent = self._recall(problem, tuning_size(50 * k if view == "joint" else k))
        likelihood = self._likelihood.at(problem.network, sample.examples.rows)
        return Unseen(sample.examples, independent(latent.mean, latent.variance, view), likelihood)


def _fit_noise(problem: Problem, sample: Sample, latent: Gaussian, setting: str) -> Noise:
    """Return the noise that, added to the latent variance, best explains unseen rows' errors."""
    examples = sample.examples
    level = problem.mean_square(examples, latent.mean)
    options = [(Noise(level), Normal(level.expand(len(examples), -1)))]
    if setting != "constant":
        errors = HeldOutOutputs(examples, latent.mean, True, sample.log_variance)
        source, force = noise_features(problem), setting != "auto"
        if varying := fit_varying_noise(problem.network, source, errors, level, force=force):
            options = [varying] if force else [*options, varying]

    def loss(normal: Normal, j: int, factor: float) -> Tensor:
        column = Gaussian(latent.mean[:, j, None], latent.variance[:, j, None])
        scaled = Normal(factor * normal.variance[:, j, None])
        return examples.average(scaled.loss(column, examples.targets[:, j, None]))

    def sized(noise: Noise, normal: Normal) -> tuple[float, Noise]:
        factors = [best_factor(partial(loss, normal, j), 1e-3, 10) for j in range(len(level))]
        total = sum(float(loss(normal, j, factor)) for j, factor in enumerate(factors))
        return total, noise.scaled(level.new_tensor(factors))

    return min((sized(*option) for option in options), key=lambda pair: pair[0])[1]


def require_room(device: torch.device, numbers: int, what: str, remedy: str) -> None:
    """Refuse work that holds more float64 numbers than half of a device's memory."""
    if 8 * numbers > (available := total_memory(device)) / 2:
        raise TooLargeError(
            f"{what} needs about {8 * numbers / 1e9:,.1f} GB, more than half of this device's "
            f"{available / 1e9:,.1f} GB. {remedy}."
        )


def require_points(device: torch.device, count: int, copies: int) -> None:
    """Refuse more inducing points than fit, given how many square matrices of them are held."""
    most = int(math.sqrt(total_memory(device) / (16 * copies)))
    what = f"A Gaussian process on {count:,} points"
    require_room(device, copies * count**2, what, f"Use n_inducing={most} or fewer")
