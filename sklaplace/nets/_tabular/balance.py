"""Make a network's means or probabilities add up to its training targets, as those of a GLM do."""

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._likelihoods.base_rates import class_totals, intercepts_for
from sklaplace.nets._tabular.losses import GaussianLoss
from sklaplace.nets._tabular.module import AveragedMembers
from sklaplace.nets._tabular.monotone import MonotoneUnits
from sklaplace.nets._tabular.noise import NoiseHead
from sklaplace.nets._tabular.partners import Partners

#: The rows that set the direction of the step, and its ridge penalty as a share of the trace.
_MOST_ROWS, _PENALTY = 2000, 1e-3


@torch.no_grad()
def balance(
    module: AveragedMembers,
    loss: GaussianLoss,
    head: NoiseHead | None,
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Move the last layer until the weighted totals agree, and return each output's change.

    Under a log link the intercept moves, which scales all the means alike. Otherwise a shortfall on
    a few noisy rows would be added to the exact ones too. So each row moves in proportion to its
    noise variance, as nearly as the last layer allows: that is the step which costs least. Under
    monotonic constraints, only the units that those do not bind take part.
    """
    last, tensor = module.last, module.last.bias.new_tensor
    slopes = torch.zeros_like(last.weight)
    intercepts = torch.ones_like(last.bias)
    if head is not None:
        some = slice(None, None, len(inputs) // _MOST_ROWS + 1)
        features = module.features(tensor(inputs[some]))
        variances = head.of_features(features).exp()
        if isinstance(units := module.hidden2, MonotoneUnits):
            features = features * units.free(last.in_features)
        for j in np.flatnonzero(loss.power == 0):
            slopes[j], intercepts[j] = _fit(features, variances[:, j], tensor(weights[some]))

    parts = []
    for part in slices(len(inputs), 4096):
        features = module.features(tensor(inputs[part]))
        parts.append(torch.stack([last(features), features @ slopes.T + intercepts]))
    outputs, change = torch.cat(parts, 1)
    step = loss.link.step_to_total(outputs, change, tensor(weights), tensor(weights @ targets))
    last.weight.add_(step[:, None] * slopes)
    last.bias.add_(step * intercepts)
    return (step * change).cpu().numpy()


@torch.no_grad()
def shift_to_total(
    partners: Partners, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return what to add to the outputs of a network with its partners, for the same end."""
    module = partners.network
    outputs, tensor = module.unlinked_table(inputs), module.last.bias.new_tensor
    outputs, total = partners.added_to(outputs, inputs), tensor(weights @ targets)
    step = module.link.step_to_total(outputs, torch.ones_like(outputs), tensor(weights), total)
    return step.cpu().numpy()


@torch.no_grad()
def balance_classes(
    module: AveragedMembers, inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> None:
    """Move the intercepts until each class's probabilities add up to its weight.

    Averaging the members' logits, and training on noisy inputs, leave a rare class too rare.
    """
    logits = module.unlinked_table(inputs)
    shares = logits.new_tensor(weights / weights.mean())
    totals = class_totals(torch.from_numpy(labels), shares, logits.shape[1])
    module.last.bias.add_(intercepts_for(totals, shares, logits.add))


def shift_to_rates(logits: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the intercepts at which the classes' probabilities add up in these proportions."""
    own, shares, wanted = map(torch.from_numpy, (logits, weights, totals))
    return intercepts_for(wanted * shares.sum() / wanted.sum(), shares, own.add).numpy()


def _fit(features: Tensor, variances: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Regress the variances on the features, weighting each row by its precision."""
    shares = weights / variances / (weights / variances).sum()
    centre = shares @ features
    centred = features - centre
    gram = (centred.T * shares) @ centred
    gram.diagonal().add_(_PENALTY * gram.trace() + 1e-12)
    slope = torch.linalg.solve(gram, (shares * variances) @ centred)
    return slope, shares @ variances - centre @ slope
