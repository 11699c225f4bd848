"""Move a problem's network to the mean of SGD's iterates."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from sklaplace._likelihoods.base import Likelihood
from sklaplace._methods.swag.covariance import Average
from sklaplace._training.cache import Memo
from sklaplace._training.problem import Problem

T = TypeVar("T")


class _Within(Memo):
    """Keeps results for the moved network apart from the original's, by adding to their keys."""

    def __init__(self, outer: Memo, key: object) -> None:
        self._outer, self._key = outer, key

    def __call__(self, key: Any, compute: Callable[[], T]) -> T:
        return self._outer((self._key, key), compute)


def at_the_mean(
    problem: Problem, average: Average, key: object, likelihood_of: Callable[[Problem], Likelihood]
) -> Problem:
    """Return the problem for the network at the mean. ``key`` is the cache key of ``average``.

    The networks that made the out-of-fold outputs did not move. What the mean gains on those rows
    may be overfitting, and is not counted; what it loses there is real.
    """
    trained, folds = problem.trained.with_state(average.state), problem.trained.folds
    if folds is not None:
        examples = problem.training.take(folds.positions)
        before = problem.network.outputs(examples.rows)
        own = before.new_tensor(folds.outputs)
        shifted = own + trained.network.outputs(examples.rows) - before
        likelihood = likelihood_of(Problem(trained, examples))
        fits = [likelihood.log_likelihood(outputs, examples.targets) for outputs in (own, shifted)]
        if bool(examples.average(fits[1]) < examples.average(fits[0])):
            trained = replace(trained, folds=folds._replace(outputs=shifted.cpu().numpy()))
    return replace(problem, trained=trained, memo=_Within(problem.memo, key))
