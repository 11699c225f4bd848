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
from torch import nn

from sklaplace._network.network import graph_free_memo
from sklaplace._training.cache import Cache
from sklaplace._training.fingerprint import Fingerprint, digest
from sklaplace._training.seeding import LOCK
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
    callbacks.PrintLog,
    callbacks.ProgressBar,
)

#: A callback whose code uses one of these names is taken to read or write files or logs.
_INPUT_AND_OUTPUT = frozenset(
    [
        "open",
        "write",
        "writelines",
        "write_text",
        "write_bytes",
        "read_text",
        "read_bytes",
        "touch",
        "mkdir",
        "makedirs",
        "save",
        "savez",
        "savez_compressed",
        "savetxt",
        "savefig",
        "save_params",
        "load",
        "load_params",
        "dump",
        "to_csv",
        "to_json",
        "to_parquet",
        "to_pickle",
        "logging",
        "getLogger",
        "log",
        "debug",
        "info",
        "warning",
        "error",
        "add_scalar",
        "log_metric",
        "log_metrics",
        "report",
        "post",
        "send",
    ]
)


@dataclass(frozen=True)
class Trained:
    """A trained net of the caller's own. ``key`` identifies it, if it may be cached."""

    net: NeuralNet
    split: Split
    key: str | None = None


def fit_once(template: NeuralNet, data: Any, cache: Cache, fit: Callable[[], Trained]) -> Trained:
    """Return ``fit()``, or a copy of its earlier result for the same net, code and ``data``."""

    def describe() -> Fingerprint:
        return Fingerprint([type(template), sorted(template.get_params(deep=False).items())])

    settings = torch.get_default_dtype(), torch.get_float32_matmul_precision()
    versions = [sys, np, torch, clone, NeuralNet, fit_once, torch.cuda.is_available()]
    try:
        before = describe()
        key = digest([before.digest, data, settings, versions])
    except TypeError:
        return fit()

    with LOCK, cache.turn(key):  # Whoever else has the same fold waits here, and then finds it.
        entry = cache.get(key, before.code)
        if entry is not None and entry["ambient"].items() <= before.ambient.items():
            # A notebook cell that is run again makes new classes, and only those will pickle.
            renewed = {id(old): before.code.get(name, old) for name, old in entry["code"].items()}
            net = _rebuild(type(template), entry["state"], renewed)
            return Trained(net, entry["split"], digest([key, entry["ambient"]]))
        trained = fit()
        with contextlib.suppress(Exception):  # A net that cannot be copied is not cached.
            steady = dict(sorted(before.ambient.items() & describe().ambient.items()))
            state = vars(_rebuild(type(template), vars(trained.net), {}))
            entry = {"ambient": steady, "state": state, "split": trained.split, "code": before.code}
            cache.put(key, entry, before.code)
            return Trained(trained.net, trained.split, digest([key, steady]))
        return trained


def _rebuild(kind: type, state: dict[str, Any], renewed: dict[int, Any]) -> NeuralNet:
    """Make a net from a copy of its attributes. skorch's own copy pickles, which a lambda fails."""
    modules = [value for value in state.values() if isinstance(value, nn.Module)]
    net: NeuralNet = object.__new__(kind)
    vars(net).update(copy.deepcopy(state, graph_free_memo(*modules) | renewed))
    return net


def is_self_contained(callback: Any) -> bool:
    """Tell whether nothing would be missed if a cache hit skipped this callback."""
    libraries = [kind for kind in type(callback).__mro__ if kind.__module__.startswith("skorch.")]
    if libraries and libraries[0] is not callbacks.Callback:
        plain = issubclass(libraries[0], _SELF_CONTAINED)
        if not plain or getattr(callback, "sink", print) not in (print, None):
            return False
    try:
        found = Fingerprint([type(callback), callback.get_params()])
    except (TypeError, AttributeError):
        return False
    ours = type(callback).__module__.startswith("sklaplace.")
    from_elsewhere = not libraries or not (
        ours or type(callback) in found.code.values() or type(callback) is libraries[0]
    )
    return not from_elsewhere and not found.names & _INPUT_AND_OUTPUT
