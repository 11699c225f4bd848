"""What a network would predict for its training rows, had it not seen them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from sklaplace._data.duplicates import Duplicates
from sklaplace._data.examples import Examples
from sklaplace._data.splits import subsample
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.link import CurvedLink, MeanLink
from sklaplace._network.layout import Subset, WeightLayout, affordable_subset, find_layout
from sklaplace._network.leave_one_out import MOST_DIRECTIONS, left_out_outputs
from sklaplace._network.network import Network
from sklaplace._saving.tags import saved
from sklaplace._training.cache import Memo

_MOST_SMOOTHED = 1500  # Leave-one-out decomposes two matrices of this side.


@saved("out_of_fold")
@dataclass(frozen=True)
class OutOfFold:
    """What a built-in net keeps of a ``HeldOut``: the rows' positions, in place of the rows.

    Where weights count rows, a position recurs, each time with a share of that row's weight.
    """

    positions: np.ndarray
    outputs: np.ndarray
    log_variance: np.ndarray | None = None
    shrinkage: np.ndarray | float = 1.0
    shares: np.ndarray | float = 1.0

    def among(self, training: Examples) -> HeldOut:
        """Pair the outputs with their examples."""
        copies, tensor = Duplicates.among(training), training.weights.new_tensor
        left_out = copies.weights(training.weights.cpu().numpy())[1][copies.group[self.positions]]
        noise = None if self.log_variance is None else tensor(self.log_variance)
        examples, latent = training.take(self.positions), Gaussian.certain(tensor(self.outputs))
        examples = replace(examples, weights=examples.weights * tensor(self.shares))
        held_out = HeldOut(examples, latent, "folds", self.shrinkage, noise, tensor(left_out))
        return held_out.take(subsample(*self.outputs.shape))


def leave_one_out(network: Network, link: MeanLink, training: Examples, memo: Memo) -> HeldOut:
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

    def estimate() -> Tensor:
        working = examples
        if isinstance(link, CurvedLink):  # The targets, on the scale of the outputs.
            outputs = network.outputs(examples.rows)
            step = (examples.targets - link(outputs)) / link.slope(outputs)
            # A target far above a small mean would be a step far beyond any output.
            reach = outputs.std(0, correction=0)
            working = replace(examples, targets=outputs + step.nan_to_num(0.0).clamp(-reach, reach))
        options: dict[str, Any] = {"classifier": training.classifier, "share": share}
        return left_out_outputs(network, layout, working, own, **options)

    latent = Gaussian.certain(memo("left-out outputs", estimate))
    return HeldOut(examples, latent, "estimate", left_out=own)


def cached_layout(network: Network, subset: Subset, training: Examples, memo: Memo) -> WeightLayout:
    """Return ``find_layout``, from an earlier fit if there was one."""
    return memo(("layout", subset), lambda: find_layout(network, subset, training.rows.sample()))
