"""The built-in networks' reading of skorch's ``callbacks`` and ``optimizer``."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import is_classifier

from sklaplace._checks import (
    is_auto,
)
from sklaplace.nets._penalties import Penalty
from sklaplace.nets._sam import SAM, resolve_rho
from sklaplace.nets._terms import require_finite
from sklaplace.preprocessing import TabularEncoder


class Options(NamedTuple):
    """The penalties in force, each with any encoded outliers, and SAM's settings."""

    penalties: list[tuple[Penalty, np.ndarray | None]]
    rho: float  # zero without SAM
    adaptive: bool


def penalties_by_name(callbacks: Any) -> dict[str, Penalty]:
    """Return the penalties among ``callbacks``, under the names that skorch would give them."""
    items = callbacks if isinstance(callbacks, list | tuple) else []
    pairs = [
        item if isinstance(item, list | tuple) and len(item) == 2 else (type(item).__name__, item)
        for item in items
    ]
    pairs = [(str(name), penalty) for name, penalty in pairs if isinstance(penalty, Penalty)]
    totals, seen, named = Counter(name for name, _ in pairs), Counter[str](), {}
    for name, penalty in pairs:
        seen[name] += 1
        named[name if totals[name] == 1 else f"{name}_{seen[name]}"] = penalty
    return named


def choose_options(net: Any, X: Any, encoder: TabularEncoder) -> Options:
    """Check a built-in net's options, and make its outliers from the raw training rows."""
    rho = _rho(net)
    callbacks = [] if net.callbacks is None else net.callbacks
    penalties = list(penalties_by_name(callbacks).values())
    if not isinstance(callbacks, list | tuple) or len(penalties) != len(callbacks):
        raise ValueError(
            f"{type(net).__name__} has its own training loop, so callbacks must be a list of "
            f"FisherPenalty, OutlierExposure or ACET objects; got {callbacks!r}. For other "
            "callbacks, use a skorch net of your own."
        )
    for penalty in penalties:
        penalty._check(is_classifier(net))
    active = [(p, _encode(p._outliers(X), encoder)) for p in penalties if p.weight]
    return Options(active, rho, bool(net.optimizer__adaptive))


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
