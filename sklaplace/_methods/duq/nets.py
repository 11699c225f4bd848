"""The skorch nets that train DUQ: around a user's module, or around a built-in one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from skorch import NeuralNet, NeuralNetClassifier
from skorch.callbacks import LRScheduler
from skorch.utils import to_tensor
from torch import Tensor, nn
from torch.nn import functional as F

from sklaplace._checks import check_count_or
from sklaplace._methods.duq.centroids import KernelLoss, KernelModel
from sklaplace._network.copying import copy_of
from sklaplace._network.device import resolve_device
from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.net import TabularNet

_WIDTH = 64
_BATCH_SIZE = 128


@saved("duq.head")
@dataclass(frozen=True)
class KernelHead:
    """The settings of a ``KernelModel`` and its loss."""

    n_classes: int
    size: int
    length_scale: float
    momentum: float
    penalty: float

    def on(self, module: Any, fixed: bool = False, /, **options: Any) -> KernelModel:
        """Build a module as skorch would, and put the head on it."""
        if not isinstance(module, nn.Module):
            features = module(**options)
        elif options:
            features = type(module)(**options)
        else:
            features = copy_of(module)
        settings = self.n_classes, self.size, self.length_scale, self.momentum
        return KernelModel(features, *settings, fixed=fixed)


@saved("duq.features")
class TableFeatures(nn.Module):
    """A linear map of the encoded rows, with a residual block.

    The linear path keeps rows that are far apart from sharing features. In training, the inputs
    get Gaussian noise of deviation ``noise``.
    """

    def __init__(self, n_inputs: int, width: int, noise: float) -> None:
        super().__init__()
        self.noise = noise
        linear = partial(nn.Linear, dtype=torch.float64, device="cpu")
        self.first = linear(n_inputs, width)
        self.second, self.third = linear(width, width), linear(width, width)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.training:
            inputs = inputs + self.noise * torch.randn_like(inputs)
        hidden = self.first(inputs)
        return hidden + self.third(F.silu(2 * self.second(F.silu(2 * hidden))))


@saved("duq.batches")
class _Batches:
    """Shuffled batches of like size, each taken from a skorch data set in one piece."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self._dataset, self._batch_size = dataset, batch_size

    def __iter__(self) -> Iterator[Any]:
        order = torch.randperm(len(self._dataset), device="cpu").numpy()
        for positions in np.array_split(order, math.ceil(len(order) / self._batch_size)):
            yield to_tensor(self._dataset[positions], "cpu")


def wrap_own_net(net: NeuralNet, head: KernelHead) -> NeuralNet:
    """Return a net that trains as ``net`` does, with its module as the feature extractor."""
    params = clone(net).get_params(deep=False)
    params = {name: value for name, value in params.items() if not name.startswith("criterion")}
    params.update(
        module=partial(head.on, params["module"], False),
        criterion=KernelLoss,
        criterion__penalty=head.penalty,
    )
    return type(net)(**params)


def wrap_frozen_net(net: NeuralNet, head: KernelHead, n_rows: int) -> NeuralNet:
    """Return a net that trains the head alone, on the outputs of a trained net's module."""
    module = copy_of(net.module_)
    device = str(next(module.parameters()).device)
    return _net(partial(head.on, module, True), head, n_rows, None, device)


def make_table_net(
    net: TabularNet, head: KernelHead, X: Any, n_rows: int, n_inputs: int
) -> NeuralNet:
    """Return a net for encoded rows, with the width, epochs and device that ``net`` asks for."""
    defaults = type(net)().get_params()
    used = ["width", "max_epochs", "class_weight", "device", "verbose", "partners"]
    used += ["monotonic_cst"]  # Any that constrains a column has been refused.
    if unused := [k for k, v in net.get_params().items() if k not in used and v != defaults[k]]:
        raise ValueError(
            f"DUQ trains a network of its own, and takes only width, max_epochs, class_weight and "
            f"device from {type(net).__name__}. Leave {', '.join(unused)} at the default."
        )
    noise = min(2.5 * n_rows ** (-1 / 3), 0.5)  # The fewer the rows, the more smoothing.
    width = check_count_or("width", net.width, "auto") or _WIDTH
    max_epochs = check_count_or("max_epochs", net.max_epochs, "auto")
    module = partial(head.on, partial(TableFeatures, n_inputs, width, noise))
    return _net(module, head, n_rows, max_epochs, str(resolve_device(net.device, X)))


def _net(
    module: Any, head: KernelHead, n_rows: int, max_epochs: int | None, device: Any
) -> NeuralNet:
    n_steps = 16 * math.sqrt(n_rows)
    max_epochs = max_epochs or math.ceil(n_steps / math.ceil(n_rows / _BATCH_SIZE))
    return NeuralNetClassifier(
        module,
        criterion=KernelLoss,
        criterion__penalty=head.penalty,
        optimizer=torch.optim.AdamW,
        optimizer__weight_decay=0.1,
        lr=0.01,
        max_epochs=max_epochs,
        batch_size=_BATCH_SIZE,
        iterator_train=_Batches,
        train_split=None,
        callbacks=[LRScheduler("CosineAnnealingLR", T_max=max_epochs)],
        callbacks__print_log=None,
        device=device,
        verbose=0,
    )
