"""The built-in networks' reading of skorch's ``callbacks`` and ``optimizer``."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import is_classifier
from skorch import callbacks as hooks

from sklaplace._checks import is_auto
from sklaplace.nets._penalties import Penalty
from sklaplace.nets._sam import SAM, resolve_rho
from sklaplace.nets._terms import require_finite
from sklaplace.preprocessing import TabularEncoder

_OWN_NET = "Leave it out, or use a skorch net of your own"


class TrainingOptions(NamedTuple):
    """The penalties in force, each with any encoded outliers; SAM's settings; other callbacks."""

    penalties: list[tuple[Penalty, np.ndarray | None]]
    rho: float  # zero without SAM
    adaptive: bool
    callbacks: list[tuple[str, hooks.Callback]]


def callbacks_by_name(callbacks: Any) -> dict[str, hooks.Callback]:
    """Return the callback objects in a list, under the names that skorch would give them."""
    items = callbacks if isinstance(callbacks, list | tuple) else []
    pairs = [
        item if isinstance(item, list | tuple) and len(item) == 2 else (type(item).__name__, item)
        for item in items
    ]
    pairs = [(str(name), item) for name, item in pairs if isinstance(item, hooks.Callback)]
    totals, seen, named = Counter(name for name, _ in pairs), Counter[str](), {}
    for name, callback in pairs:
        seen[name] += 1
        named[name if totals[name] == 1 else f"{name}_{seen[name]}"] = callback
    return named


def choose_options(net: Any, X: Any, encoder: TabularEncoder) -> TrainingOptions:
    """Check a built-in net's options, and make its outliers from the raw training rows."""
    rho = _rho(net)
    given = [] if net.callbacks is None else net.callbacks
    named = callbacks_by_name(given)
    if not isinstance(given, list | tuple) or len(named) != len(given):
        raise ValueError(
            "callbacks must be a list of skorch callback objects, such as [EarlyStopping()], or "
            f"of (name, object) pairs; got {given!r}."
        )
    penalties = [callback for callback in named.values() if isinstance(callback, Penalty)]
    for penalty in penalties:
        penalty._check(is_classifier(net))
    others = [(name, it) for name, it in named.items() if not isinstance(it, Penalty)]
    for name, callback in others:
        if objection := _objection(callback):
            raise ValueError(f"{type(net).__name__} cannot run the callback {name}: {objection}.")
    active = [(p, _encode(p._outliers(X), encoder)) for p in penalties if p.weight]
    return TrainingOptions(active, rho, bool(net.optimizer__adaptive), others)


def _objection(callback: hooks.Callback) -> str | None:
    """Say why a callback would not do here what it does for another net, if it would not."""
    if isinstance(callback, hooks.ProgressBar):
        return "it counts batches, and callbacks see only epochs. Set verbose=1"
    if isinstance(callback, hooks.LRScheduler) and callback.step_every != "epoch":
        return "callbacks see only epochs. Set step_every='epoch'"
    if isinstance(callback, hooks.EpochScoring | hooks.BatchScoring) and not callback.use_caching:
        return "only cached predictions tell held-out rows from the others. Set use_caching=True"
    if isinstance(callback, hooks.ParamMapper | hooks.InputShapeSetter | hooks.LoadInitState):
        return f"the net builds and starts its own module. {_OWN_NET}"
    if type(callback).on_grad_computed is not hooks.Callback.on_grad_computed:
        return f"it needs each step's gradients, and callbacks see only epochs. {_OWN_NET}"
    return None


def _rho(net: Any) -> float:
    rho = resolve_rho(net.optimizer__rho, net.optimizer__adaptive)
    if net.optimizer is SAM:
        return rho
    if net.optimizer is not None:
        raise ValueError(
            f"optimizer must be None or the class sklaplace.nets.SAM; got {net.optimizer!r}. For "
            "another optimizer, use a skorch net of your own."
        )
    if net.optimizer__adaptive or not is_auto(net.optimizer__rho):
        raise ValueError("optimizer__rho and optimizer__adaptive need optimizer=SAM.")
    return 0.0


def _encode(outliers: Any, encoder: TabularEncoder) -> np.ndarray | None:
    if outliers is None:
        return None
    try:
        encoded = encoder._encode(outliers)[0]
    except (TypeError, ValueError) as error:
        raise ValueError(f"outliers must be raw rows with the columns of X: {error}") from error
    require_finite(encoded, torch.float32)
    return encoded
