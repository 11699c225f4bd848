"""Pose a problem anew for the network at the mean of SGD's iterates."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from sklaplace._base.noise import training_noise
from sklaplace._base.problem import Problem
from sklaplace._likelihoods.base import Categorical, Likelihood, Normal
from sklaplace._methods.swag.covariance import Average
from sklaplace._training.cache import Memo

T = TypeVar("T")


class _Within(Memo):
    """A memo for what is computed from a network that ``key`` derives from the outer one's."""

    def __init__(self, outer: Memo, key: object) -> None:
        self._outer, self._key = outer, key

    def __call__(self, key: Any, compute: Callable[[], T]) -> T:
        return self._outer((self._key, key), compute)


@torch.no_grad()
def training_likelihood(problem: Problem) -> Likelihood:
    """Return the likelihood that SGD climbs, which depends on no parameter of the posterior."""
    network, rows, head = problem.network, problem.training.rows, problem.noise_head
    if problem.classifier:
        return Categorical("probit", problem.training.weights.new_zeros((0, network.n_outputs)))
    if head is None:
        return training_noise(problem).at(network, rows)
    return Normal(torch.cat([head(x) for _, x in rows.batches(network.memory_per_row)]).exp())


def move_to_mean(problem: Problem, average: Average, memo: Memo, key: object) -> None:
    """Put the problem's network at the mean, and keep its out-of-fold outputs honest.

    The companions that made them did not move. What the mean gains on those rows may be
    overfitting, and is not counted; what it loses there is real. ``memo`` knows ``average`` by
    ``key``, and from now on so will all that is computed from it.
    """
    network, problem.memo = problem.network, _Within(memo, key)
    if problem.out_of_fold is None:
        average.move(network)
        return
    positions, outputs, log_variance = problem.out_of_fold
    examples = problem.training.take(positions)
    before = network.outputs(examples.rows)
    average.move(network)
    own = before.new_tensor(outputs)
    shifted = own + network.outputs(examples.rows) - before
    likelihood = training_likelihood(replace(problem, training=examples, memo=Memo()))
    fits = [
        examples.average(likelihood.log_likelihood(f, examples.targets)) for f in (own, shifted)
    ]
    if bool(fits[1] < fits[0]):
        problem.out_of_fold = positions, shifted.cpu().numpy(), log_variance
