"""What a network would predict for its training rows, had it not seen them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sklaplace._data.duplicates import Duplicates
from sklaplace._data.examples import Examples, HeldOutOutputs
from sklaplace._data.splits import subsample
from sklaplace._network.layout import Subset, WeightLayout, affordable_subset, find_layout
from sklaplace._network.leave_one_out import MOST_DIRECTIONS, left_out_outputs
from sklaplace._network.network import Network
from sklaplace._training.cache import Memo

_MOST_SMOOTHED = 1500  # Leave-one-out decomposes two matrices of this side.


class OutOfFold(NamedTuple):
    """Training rows' positions, with what networks that did not train on them predicted.

    A regressor's errors have been multiplied by ``shrinkage``, to the size of the final network's.
    """

    positions: np.ndarray
    outputs: np.ndarray
    log_variance: np.ndarray | None
    shrinkage: np.ndarray | float = 1.0


def out_of_fold(folds: OutOfFold, training: Examples) -> HeldOutOutputs:
    """Pair a built-in net's out-of-fold outputs with their examples."""
    copies, tensor = Duplicates.among(training), training.weights.new_tensor
    left_out = copies.weights(training.weights.cpu().numpy())[1][copies.group[folds.positions]]
    noise = None if folds.log_variance is None else tensor(folds.log_variance)
    examples = training.take(folds.positions)
    held_out = HeldOutOutputs(examples, tensor(folds.outputs), True, noise, tensor(left_out))
    return held_out.take(subsample(*folds.outputs.shape))


def leave_one_out(network: Network, training: Examples, memo: Memo) -> HeldOutOutputs:
    """Estimate the outputs for some of the distinct training rows, each without itself."""
    copies, tensor, k = Duplicates.among(training), training.weights.new_tensor, network.n_outputs
    weights, left_out = copies.weights(training.weights.cpu().numpy())
    n_directions = min(k, MOST_DIRECTIONS)

    def layout_of(subset: Subset) -> WeightLayout:
        return cached_layout(network, subset, training, memo)

    n_vectors = min(len(weights), _MOST_SMOOTHED) * n_directions
    layout = layout_of(affordable_subset(network, n_vectors, layout_of))
    stored = layout.memory_per_row(network, n_directions) - network.memory_per_row
    picked = subsample(len(weights), k, int(np.clip(3e7 / stored, 100, _MOST_SMOOTHED)))
    examples = replace(training.take(copies.first[picked]), weights=tensor(weights[picked]))
    own, share = tensor(left_out[picked]), float(examples.weights.sum() / training.weights.sum())
    estimates = memo(
        "left-out outputs",
        lambda: left_out_outputs(
            network, layout, examples, own, classifier=training.classifier, share=share
        ),
    )
    return HeldOutOutputs(examples, estimates, trained_on=True, left_out=own)


def cached_layout(network: Network, subset: Subset, training: Examples, memo: Memo) -> WeightLayout:
    """Return ``find_layout``, from an earlier fit if there was one."""
    return memo(("layout", subset), lambda: find_layout(network, subset, training.rows.sample()))
