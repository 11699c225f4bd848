"""The rows that tuning is done on, and what the network would predict for them unseen."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sklaplace._core.curvature import Curvature
from sklaplace._core.evidence import maximize_evidence
from sklaplace._core.leave_one_out import left_out_outputs
from sklaplace._core.likelihoods import Categorical, Likelihood, LikelihoodModel
from sklaplace._core.tuning import OutOfSample, VariancePath, variance_path
from sklaplace._estimators.approximation import choose
from sklaplace._estimators.problem import Problem

_MOST_ROWS = 5000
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
        positions, outputs = problem.out_of_fold
        picked = _subsample(len(positions), k)
        examples = problem.training.take(positions[picked])
        return OutOfSample(examples, examples.weights.new_tensor(outputs[picked]), trained_on=True)

    examples = problem.training.take(_subsample(len(problem.training), k * max(1, k // 10), 2000))

    def estimate() -> Tensor:
        # How far a row pulled the network depends on how it was regularised in training, for
        # which the evidence is the best guess. The prior being tuned would not do: an infinite
        # one would turn these into the training outputs, and win.
        model = problem.plain_likelihood()
        curvature = choose(problem).curvature(problem, model)
        at = maximize_evidence(curvature, fit_noise=not problem.classifier)
        return left_out_outputs(network, curvature, examples, model.at(network, examples.rows), at)

    return OutOfSample(examples, problem.memo("left-out outputs", estimate), trained_on=True)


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
