"""Find the built-in net that has an ``exposure``, among the estimators around it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sklearn.frozen import FrozenEstimator


def exposure_reader(estimator: Any) -> Callable[..., Any] | None:
    """Return the ``_read_exposure`` of the built-in net inside an estimator, if it has an exposure.

    A frozen net reads it as it did in training.
    """
    fitted = False
    while (inner := vars(estimator).get("estimator")) is not None and hasattr(inner, "__dict__"):
        fitted |= isinstance(estimator, FrozenEstimator)
        estimator = vars(inner).get("net_", inner) if fitted else inner
    if not hasattr(type(estimator), "_read_exposure"):
        return None
    fitted &= estimator.initialized_
    setting = estimator.encoder_._layout.exposure if fitted else estimator.exposure
    return None if setting is None else partial(estimator._read_exposure, fitted=fitted)


def has_exposure(model: Any) -> bool:
    """Tell whether a built-in net with an exposure is anywhere among a model's parameters."""
    nets = (it for it in model.get_params().values() if hasattr(type(it), "_read_exposure"))
    return any(net.exposure is not None for net in nets)
