"""A network's representation of rows."""

from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet

from sklaplace._base.durable import DurableEstimator
from sklaplace._base.estimator import GaussianEstimator
from sklaplace._data.inputs import encode_for_own_net
from sklaplace._data.rows import Rows
from sklaplace._modes import ordinary_mode
from sklaplace._network.layers import NoLastLayerError, last_layers
from sklaplace._network.network import Network
from sklaplace._network.recording import INPUT_SUFFIX
from sklaplace._training.adapter import adapt
from sklaplace._training.builtin import builtin_setting
from sklaplace._unwrap import unwrap


def features(estimator: Any, X: Any, layer: str | None) -> np.ndarray:
    """Return the ``(n, units)`` activations at a layer: by default, the last layer's input."""
    with ordinary_mode():
        network, rows = _network(estimator, X)
        layer_names = _layer_names(network, rows, layer)

        def work(part: slice, x: torch.Tensor) -> np.ndarray:
            values = torch.cat(network.activations(x, layer_names)[1], 1)
            return rows.require_finite(values, part).cpu().numpy()

        return np.concatenate(list(rows.map(work, network.memory_per_row)))


def _network(estimator: Any, X: Any) -> tuple[Network, Rows]:
    if isinstance(estimator, NeuralNet):
        estimator.check_is_fitted()
        if encoder := builtin_setting(estimator, "encoder_"):
            X = encoder._encode(X)[0]
        else:
            X = encode_for_own_net(type(estimator).__name__, X)[1]
        network = adapt(estimator, X, classifier=is_classifier(estimator))
        return network, network.rows(X)
    inner = getattr(estimator, "estimator_", None)
    if isinstance(estimator, GaussianEstimator):
        check_is_fitted(estimator)
        if isinstance(getattr(estimator, "net_", None), NeuralNet):
            return estimator._model.trained.network, estimator._model.trained.encode(X)
    elif isinstance(estimator, DurableEstimator) and inner is not None:
        return _network(*unwrap(inner, X))
    raise TypeError(
        f"{type(estimator).__name__} has no single fitted network with a last layer to read. Pass "
        "a fitted skorch net or an estimator over one, or give your own features to "
        "EmbeddingDisplay.from_predictions."
    )


def _layer_names(network: Network, rows: Rows, layer: str | None) -> list[str]:
    known = [name for name, _ in network.module.named_modules() if name][:40]
    if layer is None:
        try:
            return [name + INPUT_SUFFIX for name in last_layers(network, rows.sample())]
        except NoLastLayerError as error:
            raise ValueError(
                "The network's outputs do not come from an nn.Linear or a convolution, so it has "
                f"no last layer. Name a submodule with layer=; it has {known}."
            ) from error
    if str(layer).removesuffix(INPUT_SUFFIX) not in dict(network.module.named_modules()):
        raise ValueError(f"The module has no layer {layer!r}. Its submodules include {known}.")
    return [layer]
