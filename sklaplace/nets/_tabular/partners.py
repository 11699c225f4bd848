"""What a network's partners add to its outputs."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._likelihoods.regression.link import MeanLink
from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.module import AveragedMembers
from sklaplace.nets._tabular.recall import Recall
from sklaplace.nets._tabular.trees import Trees


@saved("tabular.partners")
@dataclass(frozen=True, eq=False)
class Partners:
    """An offset that turns the network's outputs into those of its average with the trees.

    It is worked out at the nearest point of the training range, so it is bounded. Beyond the range
    the outputs move as the network's do, and the posterior is over the network alone.

    Under monotonic constraints, that would mix the network's slopes at two different rows. So there
    it is the network's outputs that are brought within their training range, the ``reach``.

    Attributes
    ----------
    link
        From the outputs to the means that are averaged. ``None`` stands for the softmax.
    ends
        ``(2, d)``: the training range.
    shares
        ``(1 + trees, k)``: the network's, and then those of the ``trees``.
    factor, shift
        Sharpen a classifier's logits, and balance the totals of either task.
    """

    network: AveragedMembers
    link: MeanLink | None
    ends: np.ndarray
    trees: tuple[Trees, ...]
    shares: np.ndarray
    recall: Recall | None = None
    factor: float = 1.0
    shift: np.ndarray | float = 0.0
    reach: np.ndarray | None = None

    def __call__(self, inputs: np.ndarray, outputs: np.ndarray | None = None) -> np.ndarray:
        """Return the offsets, ``(n, k)``, for encoded rows.

        Given the network's ``outputs`` for them, it is run only on rows beyond the training range.
        """
        first = self.network.first
        parts = list(slices(len(inputs), first.in_features + 2 * first.out_features))
        if outputs is None:
            outputs = np.concatenate([unlinked(self.network, inputs[part]) for part in parts])
        return np.concatenate([self._offsets(inputs[part], outputs[part]) for part in parts])

    def _offsets(self, inputs: np.ndarray, own: np.ndarray) -> np.ndarray:
        inside = inputs.clip(*self.ends)
        if self.reach is not None:
            own = own.clip(*self.reach)
        elif (beyond := (inside != inputs).any(axis=1)).any():
            own = own.copy()
            own[beyond] = unlinked(self.network, inside[beyond])
        rounded = inside.astype(np.float32)
        each = [to_means(own, self.link), *(trees(rounded) for trees in self.trees)]
        outputs = self.outputs_of(np.array(each))
        if self.link is not None:  # Totals are balanced last, over recalled rows too.
            return self._recalled(inputs, outputs) - own + self.shift
        offsets = self._recalled(inputs, outputs + self.shift) - own
        return offsets - offsets.mean(axis=1, keepdims=True)  # The softmax ignores the logits' sum.

    def _recalled(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        if self.recall is None:
            return outputs
        return to_outputs(self.recall(inputs, to_means(outputs, self.link)), self.link)

    def outputs_of(self, means: np.ndarray) -> np.ndarray:
        """Return the outputs that stand for the average of the models' stacked means."""
        average = (self.shares[:, None] * possible(means, self.link)).sum(axis=0)
        return self.factor * to_outputs(average, self.link)

    def added_to(self, outputs: Tensor, inputs: np.ndarray) -> Tensor:
        """Return the network's own outputs, before its link, with their rows' offsets."""
        return outputs + outputs.new_tensor(self(inputs, outputs.numpy(force=True)))


@torch.no_grad()
def unlinked(network: AveragedMembers, inputs: np.ndarray) -> np.ndarray:
    """Return the network's outputs before its link, for a batch of encoded rows."""
    return network.unlinked(network.last.bias.new_tensor(inputs)).cpu().numpy()


def to_means(outputs: np.ndarray, link: MeanLink | None) -> np.ndarray:
    """Return probabilities, or the means of scaled targets."""
    return softmax(outputs, axis=-1) if link is None else link(torch.from_numpy(outputs)).numpy()


def to_outputs(means: np.ndarray, link: MeanLink | None) -> np.ndarray:
    """Undo ``to_means``."""
    return np.log(means.clip(1e-300)) if link is None else link.inverse(means)


def possible(means: np.ndarray, link: MeanLink | None) -> np.ndarray:
    """Raise to zero the means of targets that cannot be negative."""
    return np.where(getattr(link, "positive", False), means.clip(0), means)
