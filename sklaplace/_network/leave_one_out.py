"""Estimate what a network would predict for its training rows, had it not trained on them.

The usual Newton step away from each row assumes that the network sits at the optimum of its
linearisation. Trained networks do not: the step then overshoots several times over in regression,
and goes nowhere for a classifier that fits every row.

So the linearised model is fitted afresh, as ridge regression in the tangent kernel JJᵀ, with the
penalty at which it fits the rows exactly as closely as the network does. Its leave-one-out
predictions have a closed form, and the network's outputs are moved as far as those move. The
trained network's kernel has seen the targets, so it moves them too little; the kernel of the same
weights shuffled has learnt nothing, and moves them too much. The estimate is the mean of the two.
For a linear network at its posterior mode, it is exact.
"""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._data.tensors import all_finite
from sklaplace._network.blocks import Factored
from sklaplace._network.jacobians import Linearization, WeightLayout
from sklaplace._network.network import Network

#: The kernel is summed over at most this many combinations of the outputs.
MOST_DIRECTIONS = 4


def left_out_outputs(
    network: Network,
    layout: WeightLayout,
    examples: Examples,
    left_out: Tensor,
    *,
    classifier: bool,
    share: float = 1.0,
) -> Tensor:
    """Return ``(n, k)`` estimates. ``share`` is the examples' part of all the training weight.

    ``left_out`` is how much of each example's weight is taken out.
    """
    outputs, weights = network.outputs(examples.rows), examples.weights
    if classifier:
        logits = F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
        truth = F.one_hot(examples.targets, logits.shape[1]).bool()
        targets = truth.double() - 1 / logits.shape[1]
        misfits = (weights @ (truth.double() - logits.softmax(1)).square()).sum(0, keepdim=True)
    else:
        targets = examples.targets
        misfits = weights @ (targets - outputs).square()

    shifts = []
    for model in (network, _shuffled(network)):
        kernel = _tangent_kernel(model, layout, examples.rows, _directions(outputs, classifier))
        if not all_finite(kernel) or not bool(kernel.any()):
            continue
        fitted, shift = _ridge(kernel, targets, weights, left_out, misfits, share)
        if classifier:  # From the smoother's scores to logits, by the size of their margins.
            shift *= _margin(logits, truth, weights) / max(_margin(fitted, truth, weights), 1e-3)
            shift = shift.diff(dim=1) if outputs.shape[1] == 1 else shift
        shifts.append(shift)
    if not shifts:
        return outputs
    estimates = outputs + torch.stack(shifts)
    if classifier:
        return estimates.mean(0)
    # Too narrow an interval is the worse fault, so it is the squared errors that are averaged.
    errors = targets - estimates
    wanted, mean = weights @ errors.square().mean(0), errors.mean(0)
    return targets - mean * (wanted / (weights @ mean.square())).sqrt().nan_to_num(1.0, 1.0)


def _shuffled(network: Network) -> Network:
    network, rng = copy.deepcopy(network), np.random.default_rng(0)
    for weight in network.module.parameters():
        order = torch.tensor(rng.permutation(weight.numel()), device=weight.device)
        weight.copy_(weight.flatten()[order].reshape(weight.shape))
    return network


def _directions(outputs: Tensor, classifier: bool) -> Tensor:
    """Return orthonormal combinations of the outputs, as rows: contrasts, for a softmax."""
    k = outputs.shape[1]
    contrasts = classifier and k > 1
    draws = np.random.default_rng(0).normal(size=(k, min(k - contrasts, MOST_DIRECTIONS)))
    return outputs.new_tensor(np.linalg.qr(draws - contrasts * draws.mean(0)).Q.T)


def _tangent_kernel(
    network: Network, layout: WeightLayout, rows: Rows, directions: Tensor
) -> Tensor:
    """Return the ``(n, n)`` sum, over the directions v, of (vᵀJ)(vᵀJ)ᵀ."""

    def factors_of(_: slice, x: Tensor) -> list[tuple[Tensor, ...]]:
        """Return, for each block, factors whose Gram matrices multiply to its kernel."""
        return [
            (block.inputs, block.grads.flatten(1).expand(len(x), -1))
            if isinstance(block, Factored)
            else (block.dense().flatten(1),)
            for block in Linearization(network, layout, x).blocks(directions[None])
        ]

    batches = list(rows.map(factors_of, layout.memory_per_row(network, len(directions))))
    kernel = directions.new_zeros((len(rows), len(rows)))
    for block in zip(*batches, strict=True):
        factors = map(torch.cat, zip(*block, strict=True))
        kernel += math.prod(factor @ factor.T for factor in factors)
    return kernel


def _ridge(
    kernel: Tensor,
    targets: Tensor,
    weights: Tensor,
    left_out: Tensor,
    misfits: Tensor,
    share: float,
) -> tuple[Tensor, Tensor]:
    """Return the fitted values, and how each moves when its row is left out.

    ``misfits`` are the weighted sums of squared residuals to match: one a column, or one for all.
    """
    root = weights.sqrt()[:, None]
    eigenvalues, basis = torch.linalg.eigh(root * kernel * root.T)
    eigenvalues = (eigenvalues / eigenvalues.max()).clamp_min(0)
    projected = basis.T @ (root * targets)
    energies = projected.square().reshape(len(kernel), len(misfits), -1).sum(2)
    spectrum = eigenvalues.cpu().numpy()
    penalties = [
        _matching_penalty(spectrum, energy, misfit)
        for energy, misfit in zip(energies.T.cpu().numpy(), misfits.tolist(), strict=True)
    ]
    unfitted = 1 / (1 + eigenvalues[:, None] / kernel.new_tensor(penalties))
    residuals = basis @ (unfitted * projected) / root
    leverage = (1 - basis.square() @ unfitted) * (left_out / weights)[:, None]
    # Among more rows, each counts for less: in proportion where the fit is loose, and much more
    # slowly where it interpolates.
    thinning = share ** (1 - 0.75 * (weights @ leverage / weights.sum()))
    return targets - residuals, -thinning * residuals * leverage / (1 - leverage)


def _matching_penalty(eigenvalues: np.ndarray, energies: np.ndarray, misfit: float) -> float:
    def excess(log_penalty: float) -> float:
        return float(energies @ (1 + eigenvalues / math.exp(log_penalty)) ** -2.0) - misfit

    low, high = math.log(1e-10), math.log(1e3)
    if excess(low) >= 0 or excess(high) <= 0:
        return math.exp(low if excess(low) >= 0 else high)
    return math.exp(brentq(excess, low, high))


def _margin(scores: Tensor, truth: Tensor, weights: Tensor) -> float:
    """Return the mean distance between the true class's score and the best of the others."""
    margins = scores[truth] - scores.masked_fill(truth, -torch.inf).amax(1)
    return float(weights @ margins.abs() / weights.sum())
