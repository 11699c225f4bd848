"""From the members' held-out errors to the errors to expect of the finished network."""

from typing import Any, cast

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from sklaplace._training.held_out import OutOfFold
from sklaplace.nets._tabular.balance import balance
from sklaplace.nets._tabular.losses import GaussianLoss
from sklaplace.nets._tabular.noise import NoiseHead, bounded, log_power
from sklaplace.nets._tabular.ridge import linear_share
from sklaplace.nets._tabular.training import TrainedMembers

# The share of a member's excess squared error that averaging and the remaining rows remove, under
# random folds. On new groups or times, all the members share most of it.
_REDUCIBLE = 1 / 3
# A lone member is more overconfident than the average of all, by about this factor in its logits.
_TEMPERING = 0.9
# The prior deviation of the logarithm of the logits' factor. It decides where no row is an error.
_DOUBT = 0.3


def sharpen(trained: TrainedMembers) -> OutOfFold | None:
    """Scale a classifier's logits up if held-out rows find them too timid, and return theirs.

    Logits that are too bold stay so: a posterior softens them, most where it is least sure.
    """
    if trained.out_of_fold is None:
        return None
    labels, weights = trained.targets, trained.weights
    rows, logits = trained.out_of_fold.rows, _TEMPERING * trained.out_of_fold.held_out
    shares, truth = weights[rows] / weights[rows].max(), (np.arange(len(rows)), labels[rows])

    def loss(log_factor: float) -> float:
        logs = log_softmax(np.exp(log_factor) * logits, axis=1)[truth]
        return 0.5 * (log_factor / _DOUBT) ** 2 - shares @ logs / shares.mean()

    factor = float(np.exp(minimize_scalar(loss, bounds=(0, 1.5), options={"xatol": 0.01}).x))
    trained.module.scale_outputs(factor)
    return OutOfFold(trained.source[rows], factor * logits, shares=trained.shares[rows])


@torch.no_grad()
def calibrate(trained: TrainedMembers) -> tuple[OutOfFold | None, NoiseHead | None]:
    """Finish a regressor's module, and return its out-of-fold outputs and its noise head.

    The linear model is blended in where it does better, and the totals are then balanced.
    """
    module, targets, weights = trained.module, trained.targets, trained.weights
    k = targets.shape[1]
    loss = cast(GaussianLoss, trained.loss)
    module.link, training = loss.link, (trained.inputs, targets, weights)
    if trained.out_of_fold is None:
        balance(module, loss, None, *training)
        return None, None
    rows, held_out, trained_on, final, average = trained.out_of_fold
    y, shares = torch.from_numpy(targets[rows]), weights[rows] / weights[rows].max()
    tensor = trained.spare_head[0].new_tensor

    def mean(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=shares) + 1e-12

    def deviance(outputs: np.ndarray) -> np.ndarray:
        return loss.deviance(torch.from_numpy(outputs[:, :k]), y)[0].numpy()

    def log_dispersion(outputs: np.ndarray) -> np.ndarray:
        return bounded(torch.from_numpy(outputs[:, k:])).numpy()

    # The finished network errs less than a lone member: by what it gains on training rows, and by
    # part of the error that is not noise. The noise variance lies near the geometric mean of the
    # training and the held-out error.
    unseen, seen, finished = (mean(deviance(each)) for each in (held_out, trained_on, average))
    excess = 1 - np.sqrt(seen / unseen).clip(max=1)
    remaining = 1 - (seen - finished) / unseen - _REDUCIBLE * excess * trained.at_random
    outputs, shrinkage = held_out[:, :k], np.sqrt(remaining.clip(0.25, 1))
    if (linear := trained.linear) is not None and 2 * k <= module.width:

        def blend(share: Any) -> np.ndarray:
            return outputs + share * (linear.held_out - outputs)

        def blended_deviance(share: float) -> np.ndarray:
            return deviance(blend(share)) * (share + (1 - share) * shrinkage) ** 2

        # On new groups and times the two err apart, so a blend gains more. Under a log link, a few
        # rows' deviances would hide any lead.
        share = linear_share(
            blended_deviance, shares, must_lead=trained.at_random & (loss.power == 0)
        )
        if share.any():
            module.blend(tensor(linear.slope), tensor(linear.intercept), tensor(share))
            outputs, shrinkage = blend(share), share + (1 - share) * shrinkage
    head = NoiseHead(module, trained.spare_head, tensor(np.zeros(k)), tensor(loss.power)).eval()
    outputs = outputs + balance(module, loss, head, *training)[rows]

    # Heads learn from training errors, so their level is too low, and it moves in the refit.
    means = loss.link(torch.from_numpy(outputs))
    log_variance = log_dispersion(held_out) + log_power(means, means.new_tensor(loss.power)).numpy()
    offset = np.log(mean((shrinkage * (means - y).numpy()) ** 2 / np.exp(log_variance)))
    drift = mean(log_dispersion(final) - log_dispersion(trained_on))
    head.offset = tensor(offset - drift)
    source, share = trained.source[rows], trained.shares[rows]
    return OutOfFold(source, outputs, log_variance + offset, shrinkage, share), head
