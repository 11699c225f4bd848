"""Decide whether a regressor's noise rests on too few rows for a Gaussian."""

import math

from sklaplace._base.model import Model
from sklaplace._data.duplicates import count_independent
from sklaplace._likelihoods.student import Student
from sklaplace._likelihoods.support import Support
from sklaplace._training.context import FitContext

#: A Gaussian will do from this many rows in all, if this many of them are held out.
_ENOUGH_ROWS, _ENOUGH_HELD_OUT = 30, 10
#: So few rows, and one more for each of a kernel's parameters, can seem explained by chance alone.
_FITTED_BY_CHANCE = 5
#: Dependent rows must be worth this many independent ones, which is itself only an estimate.
_ENOUGH_EFFECTIVE = 50


def fit_student(
    model: Model, context: FitContext, support: Support, n_earlier: float = 0
) -> Student | None:
    """Return Student's t for a model whose noise was estimated, or ``None`` if rows are many.

    ``n_earlier`` training rows came before the context's.
    """
    n_rows = n_earlier + count_independent(context.training, _ENOUGH_ROWS)
    validation = context.validation
    n_errors = n_rows if validation is None else count_independent(validation, _ENOUGH_ROWS)
    n_rows = max(n_rows, n_errors)  # They may be the same rows, predicted out of fold.
    n_effective = _effective_count(model, context)
    few_rows, few_units = n_rows < _ENOUGH_ROWS, n_effective < _ENOUGH_EFFECTIVE
    if not (few_rows or few_units or n_errors < _ENOUGH_HELD_OUT):
        return None
    n_rows = min(n_rows, max(n_effective, 3))
    freedom = max(n_rows - 1, 1)
    # That of a new draw from the targets' own distribution: s² (1 + 1/n).
    plain = model.trained.targets.moments.deviation.numpy() ** 2 * (n_rows + 1) / freedom
    by_chance = _FITTED_BY_CHANCE + model.posterior.n_kernel_parameters * few_rows
    luck = min(by_chance / freedom, 1) if few_rows or few_units else 0.0
    if validation is not None:
        freedom = min(freedom, max(n_errors, 2))
    noises = (None,) * len(plain)
    return Student(support, noises, None, None, freedom=freedom, plain=plain, luck=luck)


def _effective_count(model: Model, context: FitContext) -> float:
    """Return what the held-out rows are worth, if those of a group or a period err alike."""
    if (context.validation or context.training).holdout is None:
        return math.inf
    found = model.posterior.held_out(context, model.likelihood)
    normal, examples = found.likelihood.predictive(found.latent), found.examples
    errors = (examples.targets.cpu().numpy() - normal.mean()) / normal.std()
    return min(map(examples.holdout.effective_count, errors.T)) if examples.holdout else math.inf
