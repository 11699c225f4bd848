"""Clone, seed and train a net, or find it in the cache."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.base import clone
from skorch import NeuralNet, NeuralNetBinaryClassifier
from torch import nn

from sklaplace._data.fields import Fields
from sklaplace._data.tables import as_key
from sklaplace._network.network import ForwardError
from sklaplace._training.adapter import Adapter, adapt, as_arrays, sample_of
from sklaplace._training.builtin import BuiltinNet
from sklaplace._training.cache import Cache
from sklaplace._training.reuse import Trained, fit_once, is_self_contained
from sklaplace._training.seeding import seeded
from sklaplace._training.supervision import Split, fit_supervised


def warn_if_trained(template: Any) -> None:
    """Warn that a trained net is about to be cloned, and so loses its training."""
    initialized = isinstance(template, NeuralNet) and template.initialized_
    if initialized and (isinstance(template, BuiltinNet) or template.history):
        warnings.warn(
            "The net is already trained, but will be cloned and trained again. To use it as it "
            "is, wrap it in sklearn.frozen.FrozenEstimator.",
            stacklevel=3,
        )


def train(
    template: NeuralNet,
    X: Any,
    y: np.ndarray,
    weights: np.ndarray | None,
    *,
    classifier: bool,
    seed: int,
    cache: Cache | None,
    inspect: Callable[[Adapter], None],
    fields: Fields | None = None,
) -> Trained:
    """Train a clone of ``template``.

    A built-in net takes ``X`` and ``y`` raw. A user's net takes a numeric array with class codes or
    ``(n, k)`` targets, and is first shown, untrained, to ``inspect``, which may refuse it.
    With ``fields``, the array holds named inputs, and the net trains on those.
    """
    warn_if_trained(template)
    evidence: list[Any] = []
    failure = None
    if not isinstance(template, BuiltinNet):
        warn_if_instance(template)
        with seeded(seed, template.device):
            fresh = clone(template).initialize()
            try:
                adapter = adapt(fresh, X, classifier=classifier, fields=fields)
            except ForwardError as error:  # A callback may yet size the module from the data.
                adapter, failure = None, error
        if adapter is not None:
            inspect(adapter)
            network, sample = adapter.network, sample_of(adapter.rows(X))
            with torch.no_grad():
                _require_loss_takes(fresh, network.run(sample.clone()))
            # The first weights and outputs catch whatever the code takes from elsewhere.
            evidence = [network.module.state_dict(), network(sample.clone())]
        X, y = _as_skorch_takes(fresh, adapter, X, y, classifier, fields)
        if cache is not None and not all(is_self_contained(cb) for _, cb in fresh.callbacks_):
            cache = None

    def fit() -> Trained:
        net = clone(template)
        with seeded(seed, template.device):
            if isinstance(net, BuiltinNet):
                return Trained(net.fit(X, y, sample_weight=weights), Split())  # type: ignore[attr-defined]
            try:
                return Trained(net, fit_supervised(net, X, y, weights))
            except (RuntimeError, TypeError, IndexError):
                if failure is None:
                    raise
                raise failure from failure.__cause__

    if cache is None:
        return fit()
    return fit_once(template, [as_key(X), y, weights, seed, evidence], cache, fit)


def _require_loss_takes(net: NeuralNet, returned: Any) -> None:
    """Refuse a tuple or a dict that nothing takes apart on its way to one of torch's losses."""
    steps = ("infer", "get_loss", "train_step", "train_step_single")
    stock = all(getattr(type(net), step).__module__.startswith("skorch.") for step in steps)
    plain = type(getattr(net, "criterion_", None)).__module__.startswith("torch.nn.")
    if stock and plain and not isinstance(returned, torch.Tensor):
        raise ValueError(
            f"The module returned {type(returned).__name__}, and skorch hands all of it to the "
            "criterion. Override the net's get_loss, or pass a criterion that picks the prediction."
        )


def warn_if_instance(template: NeuralNet) -> None:
    if isinstance(template.module, nn.Module) and not template.get_params_for("module"):
        warnings.warn(
            "The net holds a module instance, so its present weights are carried over into every "
            "fit. If they were trained on these rows, cross-validation leaks. Pass the module's "
            "class, or a function that builds it; or wrap a trained net in FrozenEstimator.",
            stacklevel=3,
        )


def _as_skorch_takes(
    net: NeuralNet,
    adapter: Adapter | None,
    X: Any,
    y: np.ndarray,
    classifier: bool,
    fields: Fields | None,
) -> tuple[Any, np.ndarray]:
    """Give rows and targets the dtype and shape that the module and its loss expect."""
    floats = np.float32
    if next(net.module_.parameters()).dtype == torch.float64:
        floats = np.float64  # type: ignore[assignment]
    dtype = np.int64 if adapter is not None and adapter.dtype == torch.int64 else floats
    with np.errstate(over="ignore"):
        if fields is not None:
            X = as_arrays(
                fields.unpack(torch.tensor(X, device="cpu"), getattr(torch, floats.__name__))
            )
        elif sparse.issparse(X):
            X = sparse.csr_matrix(X, dtype=dtype)
        else:
            X = np.array(X, dtype=dtype, order="C")
    if isinstance(net, NeuralNetBinaryClassifier):
        return X, y.astype(floats)
    if adapter is None:
        return X, y.astype(np.int64 if classifier else floats)
    if classifier and adapter.network.n_outputs > 1:
        return X, y.astype(np.int64)
    return X, y.astype(floats).reshape(len(y), *adapter.network.output_shape)
