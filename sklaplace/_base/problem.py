"""What a method is given to fit: a trained network and its rows."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from sklaplace._data.rows import Examples
from sklaplace._network.network import Network
from sklaplace._training.adapter import sample_of
from sklaplace._training.cache import Memo


@dataclass
class Problem:
    """It lives for one ``fit``, so that a fitted estimator need not keep the rows.

    Attributes
    ----------
    training
        The rows that the network trained on.
    held_out
        Rows that it did not train on: ``X_val``, or else those its ``train_split`` kept back.
    out_of_fold
        Positions in ``training``, with the outputs and any log noise variances that they got from
        companions which did not train on them.
    noise_head
        A module that predicts the log noise variance, if the network came with one.
    inputs
        Marks the units of a row that are the data's own, where a method has appended others.
    memo
        Results that later fits on the same network and rows can reuse.
    memo_here
        Results for this fit alone, such as those that hold rows.
    """

    network: Network
    classifier: bool
    training: Examples
    held_out: Examples | None = None
    out_of_fold: tuple[np.ndarray, np.ndarray, np.ndarray | None] | None = None
    noise_head: nn.Module | None = None
    inputs: Tensor | None = None
    memo: Memo = field(default_factory=Memo)
    memo_here: Memo = field(default_factory=Memo)
    seed: int = 0

    @cached_property
    def sample(self) -> Tensor:
        """A few training rows."""
        return sample_of(self.training.rows)

    def mean_square(self, examples: Examples, outputs: Tensor) -> Tensor:
        """Return each target's mean squared error, kept above the outputs' rounding error."""
        dtype = next(self.network.module.parameters()).dtype
        size = examples.average(examples.targets.square())
        floor = max(torch.finfo(dtype).eps, 1e-8) ** 2 * size.where(size > 0, 1.0)
        return examples.average((examples.targets - outputs).square()).maximum(floor)
