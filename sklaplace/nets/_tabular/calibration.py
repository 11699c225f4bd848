"""From the members' held-out errors to the errors to expect of the finished network."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from sklaplace.nets._tabular.noise import NoiseHead, bounded
from sklaplace.nets._tabular.ridge import linear_share
from sklaplace.nets._tabular.training import TrainedMembers

# The share of a member's excess squared error that averaging and the remaining rows remove, under
# random folds. On new groups or times, all the members share most of it.
_REDUCIBLE = 1 / 3
# A lone member is more overconfident than the average of all, by about this factor in its logits.
_TEMPERING = 0.9
# The prior deviation of the logarithm of the logits' factor. It decides where no row is an error.
_DOUBT = 0.3


def sharpen(
    trained: TrainedMembers, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Scale a classifier's logits up if held-out rows find them too timid, and return theirs.

    Logits that are too bold stay so: a posterior softens them, most where it is least sure.
    """
    if trained.out_of_fold is None:
        return None
    rows, logits = trained.out_of_fold.rows, _TEMPERING * trained.out_of_fold.held_out
    shares, truth = weights[rows] / weights[rows].max(), (np.arange(len(rows)), labels[rows])

    def loss(log_factor: float) -> float:
        logs = log_softmax(np.exp(log_factor) * logits, axis=1)[truth]
        return 0.5 * (log_factor / _DOUBT) ** 2 - shares @ logs / shares.mean()

    factor = float(np.exp(minimize_scalar(loss, bounds=(0, 1.5), options={"xatol": 0.01}).x))
    trained.module.scale_outputs(factor)
    return rows, factor * logits


class CalibratedFolds(NamedTuple):
    """Out-of-fold predictions with their rows and log noise variances, and a head to match.

    ``shrinkage`` is what their errors were multiplied by.
    """

    out_of_fold: tuple[np.ndarray, np.ndarray] | None = None
    log_variance: np.ndarray | None = None
    head: NoiseHead | None = None
    shrinkage: np.ndarray | float = 1.0


@torch.no_grad()
def calibrate(trained: TrainedMembers, targets: np.ndarray, weights: np.ndarray) -> CalibratedFolds:
    """Size the held-out errors, if any, and blend the linear rival in where it does better."""
    if trained.out_of_fold is None:
        return CalibratedFolds()
    rows, held_out, trained_on, final, average = trained.out_of_fold
    targets, weights, k = targets[rows], weights[rows] / weights[rows].max(), targets.shape[1]

    def mean(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=weights) + 1e-12

    def log_variance(outputs: np.ndarray) -> np.ndarray:
        return bounded(torch.from_numpy(outputs[:, k:])).numpy()

    # The finished network errs less than a lone member: by what it gains on training rows, and by
    # part of the error that is not noise. The noise variance lies near the geometric mean of the
    # training and the held-out error.
    unseen, seen, finished = (
        mean((outputs[:, :k] - targets) ** 2) for outputs in (held_out, trained_on, average)
    )
    excess = 1 - np.sqrt(seen / unseen).clip(max=1)
    remaining = 1 - (seen - finished) / unseen - _REDUCIBLE * excess * trained.at_random
    shrinkage = np.sqrt(remaining.clip(0.25, 1))
    errors = (held_out[:, :k] - targets) * shrinkage
    if (linear := trained.linear) is not None:
        # On new groups and times the members and the ridge err apart, so a blend gains more.
        share = linear_share(
            errors, linear.held_out - targets, weights, must_lead=trained.at_random
        )
        if share.any():
            tensor = trained.spare_head[0].new_tensor
            trained.module.blend(tensor(linear.slope), tensor(linear.intercept), tensor(share))
            blended = share * linear.held_out + (1 - share) * held_out[:, :k]
            shrinkage = share + (1 - share) * shrinkage
            errors = (blended - targets) * shrinkage
    # Heads learn from training errors, so their level is too low, and it moves in the refit.
    offset = np.log(mean(errors**2 / np.exp(log_variance(held_out))))
    drift = mean(log_variance(final) - log_variance(trained_on))
    shift = trained.spare_head[0].new_tensor(offset - drift)
    head = NoiseHead(trained.module, trained.spare_head, shift).eval()
    return CalibratedFolds(
        (rows, targets + errors), log_variance(held_out) + offset, head, shrinkage
    )
