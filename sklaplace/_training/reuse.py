"""When a trained net may be reused. A stale hit is a wrong result, so when in doubt, train."""

import contextlib
import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from skorch import NeuralNet, callbacks
from skorch.utils import noop
from torch import nn

from sklaplace._network.copying import copy_of, copying_memo
from sklaplace._training.builtin import is_own_net
from sklaplace._training.cache import Cache
from sklaplace._training.replay import recording, replay
from sklaplace._training.seeding import generator_lock
from sklaplace._training.supervision import Split

#: skorch's callbacks that touch nothing but the net, and at most print.
_SELF_CONTAINED = (
    callbacks.EarlyStopping,
    callbacks.EpochScoring,
    callbacks.BatchScoring,
    callbacks.PassthroughScoring,
    callbacks.EpochTimer,
    callbacks.GradientNormClipping,
    callbacks.InputShapeSetter,
    callbacks.LRScheduler,
    callbacks.ParamMapper,
    callbacks.Freezer,
    callbacks.Unfreezer,
    callbacks.Initializer,
    callbacks.PrintLog,
    callbacks.ProgressBar,
)


@dataclass(frozen=True)
class TrainingResult:
    """A trained net, which the caller may modify. ``key`` is its cache key, if it has one."""

    net: NeuralNet
    split: Split
    key: str | None = None


def fit_once(
    template: NeuralNet, data: Any, cache: Cache, fit: Callable[[], TrainingResult]
) -> TrainingResult:
    """Return ``fit()``, or a copy of its earlier result for the same net, code and ``data``."""
    params = sorted(template.get_params(deep=False).items())
    key = cache.key([type(template), params, data, _environment()])
    if key is None or has_side_effects(template):
        return fit()
    with generator_lock(), cache.lock(key):  # Others with the same fold wait, and then find it.
        if (entry := cache.get(key)) is not None:
            state, split, notices = entry
            replay(notices)
            net: NeuralNet = object.__new__(type(template))
            vars(net).update(_copied(state))
            return TrainingResult(net, split, key.digest)
        with recording() as notices:
            trained = fit()
        with contextlib.suppress(Exception):  # A net that cannot be copied is not cached.
            cache.put(key, (_copied(vars(trained.net)), trained.split, notices))
        return TrainingResult(trained.net, trained.split, key.digest)


def cloneable(net: NeuralNet) -> NeuralNet:
    """Return the net or, if ``clone`` would fail on its module instance, a twin with a copy."""
    module = getattr(net, "module", None)
    if not (isinstance(module, nn.Module) and copying_memo(module)):
        return net
    twin: NeuralNet = object.__new__(type(net))
    vars(twin).update(vars(net), module=copy_of(module))
    return twin


def _environment() -> list[Any]:
    """Return the settings that change training, and one object for each library's version."""
    try:
        precision: Any = torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set by backend, which torch's older function refuses to report.
        backends: Any = torch.backends
        precision = backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision
    settings = [torch.get_default_dtype(), precision]
    return [*settings, sys, np, torch, clone, NeuralNet, fit_once]


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """Copy a net's attributes. Copying the net itself would pickle them, which fails on lambdas."""
    modules = [value for value in state.values() if isinstance(value, nn.Module)]
    return copy.deepcopy(state, copying_memo(*modules))


def has_side_effects(net: NeuralNet) -> bool:
    """Tell whether any of a net's callbacks must run in every fit."""
    given = net.callbacks if isinstance(net.callbacks, list | tuple) else []
    if is_own_net(net):  # With skorch's default ones, and their settings.
        given = clone(net).initialize_callbacks().callbacks_
    return not all(_is_harmless(cb[-1] if isinstance(cb, list | tuple) else cb) for cb in given)


def _is_harmless(callback: Any) -> bool:
    """Tell whether a cache hit may skip this callback, and lose nothing but printed text."""
    kind = type(callback)
    known = kind in _SELF_CONTAINED or kind.__module__.startswith("sklaplace.")
    return known and getattr(callback, "sink", None) in (print, noop, None)
