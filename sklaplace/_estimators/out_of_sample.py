"""The rows that tuning is done on, and what the network would predict for them unseen."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from sklaplace._core.curvature import Curvature
from sklaplace._core.likelihoods import Categorical, Likelihood, LikelihoodModel
from sklaplace._core.smoother import MOST_DIRECTIONS, left_out_outputs
from sklaplace._core.tuning import OutOfSample, VariancePath, variance_path
from sklaplace._estimators.approximation import affordable_layout
from sklaplace._estimators.problem import Problem

_MOST_ROWS = 5000
_MOST_SMOOTHED = 1500  # Leave-one-out decomposes two matrices of this side.
_MOST_SAMPLED_CLASSES = 32


def _subsample(size: int, numbers_per_row: int, most: int = _MOST_ROWS) -> np.ndarray:
    """Pick as many rows as tuning can afford, at random but the same each time."""
    count = int(np.clip(400_000 // numbers_per_row, 100, most))
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


def out_of_sample(problem: Problem) -> OutOfSample:
    """Use held-out rows, else the net's own out-of-fold outputs, else leave-one-out.

    The result belongs to the network, and depends on no parameter of the posterior.
    """
    network, k = problem.network, problem.network.n_outputs
    if problem.held_out is not None:
        examples = problem.held_out.take(_subsample(len(problem.held_out), k))
        return OutOfSample(examples, network.outputs(examples.rows), trained_on=False)
    if problem.out_of_fold is not None:
        positions, outputs, log_variance = problem.out_of_fold
        picked = _subsample(len(positions), k)
        examples = problem.training.take(positions[picked])
        tensor = examples.weights.new_tensor
        noise = None if log_variance is None else tensor(log_variance[picked])
        return OutOfSample(examples, tensor(outputs[picked]), trained_on=True, log_variance=noise)

    training, n_directions = problem.training, min(k, MOST_DIRECTIONS)
    layout = affordable_layout(problem, min(len(training), _MOST_SMOOTHED) * n_directions)
    most = int(np.clip(6e7 / (n_directions * layout.numbers_per_vector), 100, _MOST_SMOOTHED))
    examples = training.take(_subsample(len(training), k, most))
    share = float(examples.weights.sum() / training.weights.sum())
    estimates = problem.memo(
        "left-out outputs",
        lambda: left_out_outputs(
            network, layout, examples, classifier=problem.classifier, share=share
        ),
    )
    return OutOfSample(examples, estimates, trained_on=True)


@dataclass(frozen=True)
class TuningSet:
    """An out-of-sample set, with one posterior's variances on it under every prior."""

    sample: OutOfSample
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
            picked = _subsample(len(sample.examples), k * k, 1000)
            outputs = sample.outputs[torch.tensor(picked, device=sample.outputs.device)]
            sample = OutOfSample(sample.examples.take(picked), outputs, sample.trained_on)
    likelihood = model.at(problem.network, sample.examples.rows)
    path = problem.memo(
        ("path", key, likelihood.view),
        lambda: variance_path(problem.network, curvature, sample, likelihood),
    )
    return TuningSet(sample, path, likelihood)
