"""From a skorch net to a ``Network``: its dtype, its device and what its module returns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetBinaryClassifier
from torch import Tensor, nn

from sklaplace._data.fields import Fields
from sklaplace._data.partitions import Partitioned
from sklaplace._data.rows import Rows, is_whole
from sklaplace._data.targets import Labels, Values, few
from sklaplace._data.tensors import all_finite
from sklaplace._likelihoods.links import log_softmax
from sklaplace._network.network import ForwardError, Network
from sklaplace._network.recording import first_tensor
from sklaplace._training.builtin import is_own_net
from sklaplace._training.criteria import Meaning, check_class_criterion, output_meaning, stand_in
from sklaplace._training.frozen import FrozenModule
from sklaplace._training.seeding import seeded


def adapt(net: NeuralNet, X: Any, *, classifier: bool, fields: Fields | None = None) -> Network:
    """Study an initialised net on a few rows of ``X``, and refuse one that would mislead."""
    weight = next((p for p in net.module_.parameters() if p.is_floating_point()), None)
    if weight is None:
        raise ValueError("The net's module has no weights to put a posterior on.")
    if weight.device.type == "mps":
        raise ValueError(
            "The net is on the device 'mps', which lacks the float64 that uncertainty is computed "
            "in. Give it device='cpu'; or train it by itself, and pass "
            "sklaplace.nets.freeze(net.module_), which copies it to the CPU."
        )
    dtypes = [weight.dtype]
    embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in net.module_.modules())
    head = X.head if isinstance(X, Partitioned) else X
    if fields is not None:
        dtypes = [torch.float64]
    elif embeds and is_whole(head):
        dtypes.insert(0 if head.dtype.kind in "iu" else 1, torch.int64)

    with seeded(0, weight.device):  # A module that is wrongly random must not disturb others.
        for dtype in dtypes:
            sample = Rows(X, dtype, weight.device).sample()
            try:
                network = Network(net.module_, sample, classifier=classifier, fields=fields)
                break
            except ForwardError:
                if dtype is dtypes[-1]:
                    raise
        # Outputs that overflow are reported later, with their rows.
        if is_own_net(net) and all_finite(network(sample.clone())):
            network.require_independent_rows(sample)
    return network


def read_outputs(net: NeuralNet, network: Network, X: Any, y: np.ndarray) -> Meaning:
    """Refuse a user's net whose outputs would be misread, and tell what a regressor's stand for."""
    meaning: Meaning = "mean"
    if not is_own_net(net) or isinstance(net, FrozenModule):  # That has no loss, and no steps.
        return meaning
    if isinstance(net, NeuralNetBinaryClassifier) and net.threshold != 0.5:
        raise ValueError(
            f"The net has threshold={net.threshold!r}, but an estimator predicts the most probable "
            "class. Leave the net's threshold at 0.5, and wrap the estimator in "
            f"sklearn.model_selection.FixedThresholdClassifier(..., threshold={net.threshold!r})."
        )
    with seeded(0, network.device):
        sample = network.rows(X).sample()
        if y.ndim == 2:
            meaning = output_meaning(net, network, sample, y)
        if all_finite(network(sample.clone())):
            if y.ndim == 1:
                check_class_criterion(net, network, sample)
            _check_agreement(net, network, sample, y.ndim == 1, meaning)
    return meaning


def match_outputs(net: Any, network: Network, targets: Labels | Values, *, frozen: bool) -> Any:
    """Return the targets that the outputs stand for, and keep those outputs, in their order."""
    if isinstance(targets, Values):
        if network.n_outputs != len(targets.scale):
            raise ValueError(
                f"y has {len(targets.scale)} target(s), but the module has {network.n_outputs} "
                "output(s). Give it one output for each target."
            )
        return targets
    size, n_classes = max(network.n_outputs, 2), len(targets.classes)
    if frozen:
        classes = _frozen_classes(net, targets.classes, size)
        order = classes.argsort()  # scikit-learn's tools take classes_ to be sorted.
        if network.n_outputs > 1:
            network.keep_outputs(order)
        else:
            network.negated = bool(order[0])
        return replace(targets, classes=classes[order])
    if n_classes > size:
        raise ValueError(
            f"y has {n_classes} classes, but the module has only {network.n_outputs} output(s). "
            "Give it one output for each class."
        )
    if n_classes < size:  # A fold that lacks a rare class.
        network.keep_outputs(range(n_classes))
    return targets


def _frozen_classes(net: Any, seen: np.ndarray, size: int) -> np.ndarray:
    """Return the label of each of a frozen net's ``size`` classes, given those ``seen`` in y."""
    # skorch's binary classifier says [0, 1] whatever the labels were.
    own = None if isinstance(net, NeuralNetBinaryClassifier) else getattr(net, "classes_", None)
    if plain := isinstance(net, FrozenModule):
        own = net.classes
        if own is not None and len(own) != size:
            raise ValueError(
                f"nets.freeze was given {len(own)} classes, but the module's outputs stand for "
                f"{size}. List one label for each output, or two for a single output."
            )
    trained = getattr(net, "trained_labels_", seen[:0])
    if set(seen.tolist()) <= set(trained.tolist()) and len(trained) <= size:
        classes = trained
    elif own is not None and len(own) == size:
        classes = np.array(own)
    elif seen.dtype.kind in "iuf" and seen.min() >= 0 and seen.max() < size:
        classes = np.arange(size)
    elif seen.dtype.kind == "b" and size == 2:
        classes = np.array([False, True])
    elif seen.dtype.kind not in "iuf" and len(seen) == size and not plain:
        # A net that scikit-learn's tools trained has them sorted; a plain module, in any order.
        classes = seen
    else:
        classes = seen[:0]
    if not set(seen.tolist()) <= set(classes.tolist()):
        known = f"stand for {few(classes)}" if len(classes) else "have no known classes"
        raise ValueError(
            f"y has the labels {few(seen)}, but the frozen net's {size} classes {known}. Encode y "
            f"as it was for training, or give {'nets.freeze' if plain else 'the net'} "
            "classes=[...] in the order of its outputs."
        )
    same = set(seen.tolist()) == set(classes.tolist())
    return classes.astype(seen.dtype) if same else classes


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Return named inputs as skorch takes them."""
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _check_agreement(
    net: NeuralNet, network: Network, sample: Tensor, classifier: bool, meaning: Meaning
) -> None:
    """Refuse a net whose predictions are not its module's: the posterior is the module's alone."""
    returned = network.run(sample.clone())
    if isinstance(returned, Mapping) or torch.bfloat16 in (
        sample.dtype,
        first_tensor(returned).dtype,
    ):
        return  # skorch cannot predict with these.
    twin = stand_in(net, network)
    predict = twin.predict_proba if classifier else twin.predict
    rows = sample.cpu().clone()
    X = rows.numpy() if network.fields is None else as_arrays(network.keywords(rows))
    with torch.device("cpu"):  # Where skorch's data loader expects to be.
        theirs = np.asarray(predict(X), float).reshape(len(sample), -1)

    outputs = network(sample.clone()).double()
    candidates = [outputs, outputs.exp()] if meaning == "log rate" else [outputs]
    if classifier:
        candidates += [log_softmax(outputs).exp(), first_tensor(returned)]
    for candidate in candidates:
        ours = candidate.double().cpu().numpy().reshape(len(sample), -1)
        tolerance = 1e-2 * np.abs(ours).max() + 1e-6
        if ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=tolerance):
            return
    raise ValueError(
        "The net's predictions are not those of its module applied to X. Something else changes "
        "the rows or the outputs: a custom dataset or iterator, predict_nonlinearity, or an "
        "overridden method. Move that step into the module, or into a Pipeline."
    )
