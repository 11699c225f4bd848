"""Keep a classifier's doubt from moving the classes' rates on ordinary rows."""

from dataclasses import replace
from typing import cast

import torch

from sklaplace._base.model import Model
from sklaplace._likelihoods.base_rates import intercepts_for
from sklaplace._likelihoods.categorical import Categorical
from sklaplace._likelihoods.links import log_softmax
from sklaplace._training.context import FitContext


def keeping_base_rates(model: Model, context: FitContext) -> Model:
    """Give the link the intercepts at which doubt leaves the held-out rows' mean probabilities.

    Doubt moves every row towards 1/C, which can double a rare class. The rates to keep are the
    network's own. The held-out labels are not asked, since they may be few, or of another mix.
    """
    plain = replace(cast(Categorical, model.likelihood), intercepts=None)
    held_out = model.posterior.held_out(context, plain)
    examples, logs = held_out.examples, log_softmax(held_out.outputs)
    weights = examples.weights / examples.weights.mean()

    def with_doubt(b: torch.Tensor) -> torch.Tensor:
        return replace(plain, intercepts=b).predictive(held_out.latent).log_probabilities()

    intercepts = intercepts_for(weights @ logs.exp(), weights, with_doubt)
    return replace(model, likelihood=replace(plain, intercepts=intercepts))
