"""Take in a module that was trained in plain torch."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet
from torch import nn

from sklaplace._network.copying import copy_of
from sklaplace._network.device import resolve_device
from sklaplace._network.network import uncompiled
from sklaplace._training.frozen import FrozenModule


def freeze(module: nn.Module, *, device: Any = None, classes: Any = None) -> FrozenEstimator:
    """Make a trained torch module ready to be an estimator's first argument.

    The module is copied as it is now. Yours keeps its weights, mode and device, and what you do to
    it later does not reach the copy. The estimator decides whether the outputs stand for classes or
    for targets. Fit that on the rows that the module was trained on, scaled as they were then.

    Parameters
    ----------
    module : torch.nn.Module
        A trained module. For classes it may return logits, one logit, a softmax, a log-softmax or
        a sigmoid. ``DataParallel`` and ``torch.compile`` around it are taken off.
    device : str, torch.device or None, default=None
        Where the copy runs: ``"cpu"``, a CUDA device, or ``"auto"`` for CUDA if there is one.
        ``None`` is where the module is, or the CPU for one on ``"mps"``, which lacks float64.
    classes : array-like or None, default=None
        The label of each output, in the outputs' order; for a single output, the negative label
        and then the positive one. Without it, the labels must be the outputs' positions: 0, 1, 2
        and so on.

    Returns
    -------
    frozen : sklearn.frozen.FrozenEstimator
        For any estimator but an ensemble. It survives ``clone`` and pickling, and does not predict
        by itself.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from torch import nn
    >>> from sklaplace import LaplaceClassifier, nets
    >>> X, y = load_iris(return_X_y=True)
    >>> module = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))  # Yours, trained.
    >>> LaplaceClassifier(nets.freeze(module)).fit(X, y).predict_proba(X).shape
    (150, 3)
    """
    module, labels = _unwrapped(module), None if classes is None else _labels(classes)
    tensors = list(chain(module.parameters(), module.buffers()))
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise ValueError(
            "Some of the module's weights have no values yet: they are lazy, or on the meta "
            "device. Load the trained ones first, with module.load_state_dict."
        )
    if not any(weight.is_floating_point() for weight in module.parameters()):
        raise ValueError("The module has no weights to put a posterior on.")
    if device is None and any(tensor.device.type == "mps" for tensor in tensors):
        device = "cpu"
    place = None if device is None else resolve_device(device)
    with torch.inference_mode(False):
        module = copy_of(module).eval().to(device=place)
    return FrozenEstimator(FrozenModule(module, labels))


def _unwrapped(module: Any) -> nn.Module:
    """Return the module under any wrappers that only change how it is run."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"freeze takes a trained torch.nn.Module; got {_what_to_do(module)}")
    module = uncompiled(module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return module


def _what_to_do(given: Any) -> str:
    load = "Build the module, give it its weights with load_state_dict, and pass that."
    if isinstance(given, type):
        return f"the class {given.__name__}, which has no weights. {load}"
    if isinstance(given, FrozenEstimator):
        return "a FrozenEstimator. That can go into an estimator as it is."
    if isinstance(given, NeuralNet):
        return "a skorch net. Pass its module, or wrap the net in sklearn.frozen.FrozenEstimator."
    return f"{'a dict' if isinstance(given, Mapping) else type(given).__name__}. {load}"


def _labels(classes: Any) -> np.ndarray:
    """Return a copy of the outputs' labels."""
    labels = np.array(classes.tolist() if hasattr(classes, "tolist") else classes)
    plain = labels.ndim == 1 and labels.dtype.kind in "biufU"
    if not (plain and len(set(labels.tolist())) == len(labels) > 1):
        raise ValueError(
            "classes must be a list of two or more distinct labels, in the order of the module's "
            f"outputs; got {classes!r}."
        )
    return labels
