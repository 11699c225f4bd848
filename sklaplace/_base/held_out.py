"""The rows that tuning is done on, and what the network would predict for them unseen."""

from dataclasses import dataclass, replace

import numpy as np

from sklaplace._base.problem import Problem
from sklaplace._data.duplicates import Duplicates
from sklaplace._likelihoods.base import Categorical, Likelihood, LikelihoodModel
from sklaplace._methods.laplace.approximation import affordable_layout
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.tuning import HeldOutOutputs, VariancePath, variance_path
from sklaplace._network.leave_one_out import MOST_DIRECTIONS, left_out_outputs

_MOST_ROWS = 5000
_MOST_SMOOTHED = 1500  # Leave-one-out decomposes two matrices of this side.
_MOST_SAMPLED_CLASSES = 32


def _subsample(size: int, memory_per_row: int, most: int = _MOST_ROWS) -> np.ndarray:
    """Pick as many rows as tuning can afford, at random but the same each time."""
    count = int(np.clip(400_000 // memory_per_row, 100, most))
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


def out_of_sample(problem: Problem) -> HeldOutOutputs:
    """Use held-out rows, else the net's own out-of-fold outputs, else leave-one-out.

    The result belongs to the network, and depends on no parameter of the posterior.
    """
    network, k = problem.network, problem.network.n_outputs
    if problem.held_out is not None:
        examples = problem.held_out.take(_subsample(len(problem.held_out), k))
        return HeldOutOutputs(examples, network.outputs(examples.rows), trained_on=False)
    return problem.memo_here("out of sample", lambda: _left_out(problem))


def _left_out(problem: Problem) -> HeldOutOutputs:
    network, k, training = problem.network, problem.network.n_outputs, problem.training
    copies, tensor = Duplicates.among(training), training.weights.new_tensor
    weights, left_out = copies.weights(training.weights.cpu().numpy())
    if problem.out_of_fold is not None:
        positions, outputs, log_variance = problem.out_of_fold
        noise = None if log_variance is None else tensor(log_variance)
        own = tensor(left_out[copies.group[positions]])
        sample = HeldOutOutputs(training.take(positions), tensor(outputs), True, noise, own)
        return sample.take(_subsample(len(positions), k))

    n_directions = min(k, MOST_DIRECTIONS)
    layout = affordable_layout(problem, min(len(weights), _MOST_SMOOTHED) * n_directions)
    stored = layout.memory_per_row(network, n_directions) - network.memory_per_row
    picked = _subsample(len(weights), k, int(np.clip(3e7 / stored, 100, _MOST_SMOOTHED)))
    examples = replace(training.take(copies.first[picked]), weights=tensor(weights[picked]))
    own = tensor(left_out[picked])
    share = float(examples.weights.sum() / training.weights.sum())
    estimates = problem.memo(
        "left-out outputs",
        lambda: left_out_outputs(
            network, layout, examples, own, classifier=problem.classifier, share=share
        ),
    )
    return HeldOutOutputs(examples, estimates, trained_on=True, left_out=own)


@dataclass(frozen=True)
class TuningSet:
    """An out-of-sample set, with one posterior's variances on it under every prior."""

    sample: HeldOutOutputs
    path: VariancePath
    likelihood: Likelihood


def tuning_set(
    problem: Problem, curvature: Curvature, key: object, model: LikelihoodModel
) -> TuningSet:
    """Return the tuning set for the curvature known by ``key``, which is under ``model``."""
    sample, k = out_of_sample(problem), problem.network.n_outputs
    if isinstance(model, Categorical) and model.link == "mc":
        if k > _MOST_SAMPLED_CLASSES:  # Too costly to sample, and the centred probit is close.
            model = replace(model, link="centered_probit")
        else:
            sample = sample.take(_subsample(len(sample.examples), k * k, 1000))
    likelihood = model.at(problem.network, sample.examples.rows)
    path = problem.memo(
        ("path", key, likelihood.view),
        lambda: variance_path(problem.network, curvature, sample, likelihood),
    )
    return TuningSet(sample, path, likelihood)
