"""From the members' held-out errors to the errors to expect of the finished network."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from sklaplace._training.held_out import OutOfFold
from sklaplace.nets._tabular.balance import balance, balance_classes, shift_to_rates, shift_to_total
from sklaplace.nets._tabular.loop import FoldOutputs
from sklaplace.nets._tabular.losses import GaussianLoss
from sklaplace.nets._tabular.noise import NoiseHead, bounded, log_power
from sklaplace.nets._tabular.partners import Partners, to_means
from sklaplace.nets._tabular.partnership import Partnership
from sklaplace.nets._tabular.training import TrainedMembers

# The share of a member's excess squared error that averaging and the remaining rows remove, under
# random folds. On new groups or times, all the members share most of it.
_REDUCIBLE = 1 / 3
# A lone member is more overconfident than the average of all, by about this factor in its logits.
_TEMPERING = 0.9
# The prior deviation of the logarithm of the logits' factor. It decides where no row is an error.
_DOUBT = 0.3


def sharpen(
    trained: TrainedMembers, *, trees: bool, rates: bool
) -> tuple[OutOfFold | None, Partners | None]:
    """Finish a classifier's module, and return its out-of-fold logits and its partners.

    Logits that held-out rows find too timid are scaled up, first the network's and then the
    average's. Those that are too bold stay so: a posterior softens them where it is least sure.
    Scaling would make a rare class rarer, so the intercepts then restore the classes' ``rates``.
    That is left out for a network whose intercepts were trained to leave outliers uniform.
    """
    training = trained.inputs, trained.targets, trained.weights
    if trained.out_of_fold is None:
        if rates:
            balance_classes(trained.module, *training)
        return None, None
    rows, logits = trained.out_of_fold.rows, _TEMPERING * trained.out_of_fold.held_out
    weights, truth = trained.weights[rows], (np.arange(len(rows)), trained.targets[rows])
    weights = weights / weights.mean()

    def loss(probabilities: np.ndarray, which: Any = None) -> float:
        return -float(weights @ np.log(probabilities[truth].clip(1e-300)))

    def best_factor(logits: np.ndarray) -> float:
        def penalised(log: float) -> float:
            return loss(softmax(np.exp(log) * logits, axis=1)) + 0.5 * (log / _DOUBT) ** 2

        return float(np.exp(minimize_scalar(penalised, bounds=(0, 1.5), options={"xatol": 0.01}).x))

    trained.module.scale_outputs(factor := best_factor(logits))
    if not rates:  # Nor has it partners.
        return OutOfFold(trained.source[rows], factor * logits, shares=trained.shares[rows]), None
    balance_classes(trained.module, *training)
    # On other groups or times, a gap between predicted and true rates is an error to expect again.
    totals = weights @ softmax(trained.out_of_fold.held_out, axis=1)
    if trained.at_random:
        totals = np.bincount(trained.targets[rows], weights, len(totals))
    logits = factor * logits + shift_to_rates(factor * logits, weights, totals)
    if trained.at_random:
        lifted = totals * _lift_for_new_rows(trained.out_of_fold, weights)
        bias = trained.module.last.bias.detach()
        bias.add_(bias.new_tensor(shift_to_rates(logits, weights, lifted)))
    team = Partnership(trained, None, trees=trees)
    own = softmax(logits, axis=1)
    partners = team.partners(team.shares([own], loss))
    if partners.trees:
        logits = partners.outputs_of(np.array([own, *team.held_out]))
        factor = best_factor(logits)
        shift = shift_to_rates(factor * logits, weights, totals)
        partners, logits = replace(partners, factor=factor, shift=shift), factor * logits + shift
    out_of_fold = OutOfFold(trained.source[rows], logits, shares=trained.shares[rows])
    return out_of_fold, team.with_recall(partners, logits, loss)


def _lift_for_new_rows(folds: FoldOutputs, weights: np.ndarray) -> np.ndarray:
    """Return each class's mean probability on training rows, over that on new ones.

    A network knows the few rows of a rare class by heart, and finds fewer among new rows. The
    members show by how much. Their average has about half of that gap, on the log scale.
    """
    seen, unseen = (weights @ softmax(it, axis=1) + 1 for it in (folds.trained_on, folds.held_out))
    return np.asarray(np.sqrt(seen / unseen))


@torch.no_grad()
def calibrate(
    trained: TrainedMembers, *, ridge: bool, trees: bool
) -> tuple[OutOfFold | None, NoiseHead | None, Partners | None]:
    """Finish a regressor's module, and return its out-of-fold outputs, noise head and partners.

    A ridge that earns a share becomes one more member, and so is under the posterior.
    """
    module, targets, weights = trained.module, trained.targets, trained.weights
    k = targets.shape[1]
    loss = cast(GaussianLoss, trained.loss)
    module.link, training = loss.link, (trained.inputs, targets, weights)
    if trained.out_of_fold is None:
        balance(module, loss, None, *training)
        return None, None, None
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
    precision = shares[:, None] / np.exp(log_dispersion(held_out))

    def misfit(means: np.ndarray, which: Any) -> float:
        """Return the quasi-likelihood's loss, at its best dispersion for each target."""
        sums = (precision[:, which] * loss.deviance_of_means(means, targets[rows], which)).sum(0)
        return len(rows) / 2 * float(loss.worth[which] @ np.log(sums + 1e-300))

    linear = trained.linear if ridge and 2 * k <= module.width else None
    team = Partnership(trained, loss.link, trees=trees)
    others = [to_means(it, loss.link) for it in (outputs, *([linear.held_out] if linear else []))]
    earned = team.shares(others, misfit)
    own = earned[: len(others)].sum(axis=0)
    if linear and (share := earned[1] / own).any():
        module.blend(tensor(linear.slope), tensor(linear.intercept), tensor(share))
        outputs = outputs + share * (linear.held_out - outputs)
    shrinkage = 1 - earned[0] * (1 - shrinkage)
    head = NoiseHead(module, trained.spare_head, tensor(np.zeros(k)), tensor(loss.power)).eval()
    outputs = outputs + balance(module, loss, head, *training)[rows]
    partners = team.partners(np.vstack([own, earned[len(others) :]]))
    if partners.trees:
        outputs = partners.outputs_of(np.array([to_means(outputs, loss.link), *team.held_out]))
    if found := team.with_recall(partners, outputs, misfit):
        found = replace(found, shift=shift_to_total(found, trained.as_new(), targets, weights))
        outputs = outputs + found.shift

    # Heads learn from training errors, so their level is too low, and it moves in the refit.
    means = loss.link(torch.from_numpy(outputs))
    log_variance = log_dispersion(held_out) + log_power(means, means.new_tensor(loss.power)).numpy()
    offset = np.log(mean((shrinkage * (means - y).numpy()) ** 2 / np.exp(log_variance)))
    drift = mean(log_dispersion(final) - log_dispersion(trained_on))
    head.offset = tensor(offset - drift)
    source, share = trained.source[rows], trained.shares[rows]
    return OutOfFold(source, outputs, log_variance + offset, shrinkage, share), head, found
