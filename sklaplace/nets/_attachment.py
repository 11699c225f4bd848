"""Connect a penalty to a user's skorch net."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from skorch import NeuralNet
from skorch.dataset import unpack_data
from skorch.utils import data_from_dataset
from torch import Tensor, nn
from torch.nn import functional as F

from sklaplace._checks import on_host
from sklaplace._network.logits import Readout, find_readout
from sklaplace._network.recording import first_tensor
from sklaplace._training.supervision import BATCH_NORMS
from sklaplace._training.weighting import unweigh
from sklaplace.nets._buffers import evaluating, normalising_by_first_half
from sklaplace.nets._terms import Step

_BINARY_LOSSES = (nn.BCELoss, nn.BCEWithLogitsLoss)
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, *_BINARY_LOSSES)
_VALUE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


def classifies(net: NeuralNet) -> bool:
    """Tell a classifier from a regressor, by its class or else by its criterion."""
    if is_classifier(net) or is_regressor(net):
        return bool(is_classifier(net))
    if not isinstance(net.criterion_, _CLASS_LOSSES + _VALUE_LOSSES):
        raise ValueError(
            f"A penalty cannot tell the task from {type(net.criterion_).__name__}. Use skorch's "
            "NeuralNetClassifier or NeuralNetRegressor in place of NeuralNet."
        )
    return isinstance(net.criterion_, _CLASS_LOSSES)


class Attachment:
    """Turns each training batch into a ``Step``. It is built from the first batch.

    Attributes
    ----------
    sample
        That batch's rows.
    """

    def __init__(self, net: NeuralNet, batch: Any) -> None:
        if isinstance(net.optimizer_, torch.optim.LBFGS) or hasattr(net, "accelerator"):
            raise ValueError(
                "A penalty adds to the gradient, and neither LBFGS nor an accelerator would "
                "account for it. Train with an optimizer such as Adam, without AccelerateMixin."
            )
        self._net, self._classifier, self._readout = net, classifies(net), Readout()
        self.sample = unweigh(unpack_data(batch)[0])[0]
        with evaluating(net.module_), torch.no_grad():
            raw = self._raw(self.sample)
            if sum(size > 1 for size in raw.shape[1:]) > 1 or (
                isinstance(net.criterion_, _BINARY_LOSSES) and raw.numel() > len(raw)
            ):
                raise ValueError(
                    "A penalty needs one label, or one vector of targets, for each row; the "
                    f"module returns shape {tuple(raw.shape)} to {type(net.criterion_).__name__}."
                )
            if self._classifier:
                self._readout = find_readout(lambda: self._raw(self.sample), len(raw))
        self._one = raw.new_ones(())

    def describe(self, batch: Any, n_rows: int) -> Step:
        """Return the step on this batch."""
        rows, weights = unweigh(unpack_data(batch)[0])
        return Step(
            outputs=lambda: self._outputs(rows),
            outputs_at=lambda outliers: self._beside(rows, outliers[0]),
            weights=(self._one.expand(n_rows) if weights is None else weights.to(self._one))[None],
            parameters=[p for p in self._net.module_.parameters() if p.requires_grad],
            noise=None if self._classifier else self._one,
        )

    def _raw(self, rows: Any) -> Tensor:
        # A module that works in place must not change rows that another pass will read.
        return first_tensor(self._net.infer(_copied(rows)))

    def _outputs(self, rows: Any) -> Tensor:
        outputs = self._readout.read(lambda: self._raw(rows))
        outputs = outputs.reshape(1, len(outputs), -1)
        return F.pad(outputs, (1, 0)) if self._classifier and outputs.shape[2] == 1 else outputs

    def _beside(self, rows: Tensor, outliers: Tensor) -> Tensor:
        """Return the outliers' outputs, with any batch norm on the statistics of ``rows``.

        The outliers' own statistics would hide how unusual they are. Running statistics carry no
        gradient, so training would chase changes of scale that their next update undoes.
        """
        module = self._net.module_
        norms = [
            part
            for part in module.modules()
            if isinstance(part, BATCH_NORMS) and part.training and part.track_running_stats
        ]
        batch = torch.cat([rows.to(outliers), outliers]) if norms else outliers
        with evaluating(module), normalising_by_first_half(norms):
            return self._outputs(batch)[:, -len(outliers) :]


def _copied(rows: Any) -> Any:
    if isinstance(rows, dict):
        return {name: _copied(part) for name, part in rows.items()}
    return rows.clone() if isinstance(rows, Tensor) else rows


def training_rows(dataset: Any, sample: Any) -> Any:
    """Return the rows of a training set, which must be what the module receives."""
    try:
        rows = data_from_dataset(dataset)[0]
    except AttributeError:
        rows = None
    if not (isinstance(sample, Tensor) and getattr(rows, "shape", ())[1:] == sample.shape[1:]):
        raise ValueError(
            "Training on outliers needs X to be one array, whose rows reach the module as they "
            "are. Join the inputs into one array, and move any reshaping into the module."
        )
    return as_matrix(rows, "X")


def as_matrix(rows: Any, name: str) -> Any:
    """Return an array or a CSR matrix of numbers."""
    if sparse.issparse(rows):
        return rows.tocsr()
    values = np.asarray(on_host(rows))
    if hasattr(rows, "columns") or values.dtype.kind not in "fiub":
        raise ValueError(
            f"Your own net sees no column names, so {name} must be a numeric array, with its "
            f"columns ordered and scaled as the net receives them; got {type(rows).__name__}."
        )
    return values
