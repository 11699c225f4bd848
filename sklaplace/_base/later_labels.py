"""Tell whether the labels that ``partial_fit`` is given bear out a classifier's confidence.

The GGN does not read labels, so any rows narrow the posterior. That is sound only for labels that
could have come from the model. Page's cumulative sum tests this, and runs on from call to call, so
that wrong rows show even if they come one at a time.
"""

from dataclasses import replace

from sklaplace._base.model import Model
from sklaplace._data.examples import Examples
from sklaplace._data.splits import subsample

#: The share of labels that are drawn at random if the model is right, and if it is wrong. The first
#: keeps a few stray labels from deciding, however sure the model is.
_STRAY, _WRONG = 0.02, 0.2
#: The nats beyond which it is wrong. By chance, under one part in e⁵ = 148 has that many.
MOST_DISSENT = 5.0


def dissent(model: Model, examples: Examples, earlier: float) -> float:
    """Add to the ``earlier`` dissent how much likelier the labels are if the model is wrong.

    It stops at zero, so that right rows do not hide later wrong ones. No label counts more than
    once, however heavy its row.
    """
    some = examples.take(subsample(len(examples), model.posterior.network.n_outputs))
    likelihood = model.likelihood.without_sampling()
    latent = model.posterior.latent(some.rows, likelihood.view)
    latent = replace(latent, mean=model.trained.with_partners(latent.mean, some.rows))
    p = (-likelihood.at(model.posterior.network, some.rows).loss(latent, some.targets)).exp()
    at_random = 1 / len(model.trained.targets.classes)
    right, wrong = ((1 - share) * p + share * at_random for share in (_STRAY, _WRONG))
    gain = float(some.weights @ (wrong / right).log() / some.weights.max())
    return max(earlier + gain, 0.0)
