"""Find the built-in net that has an ``exposure``, among the estimators around it."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted

from sklaplace._checks import check_weights
from sklaplace._data.partitions import computed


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


def require_exposure(estimator: Any, X: Any, y: Any, sample_weight: Any) -> None:
    """Refuse a target that accrued in no exposure, if a fitted estimator reads one."""
    encoder = getattr(estimator, "encoder_", None)
    if hasattr(type(estimator), "_models"):
        check_is_fitted(estimator)
        encoder = getattr(estimator._models()[0].trained.encoding, "encoder", None)
    if exposure := getattr(getattr(encoder, "_layout", None), "exposure", None):
        table = cast(Any, encoder)._table(computed(X))
        y = check_array(computed(y), ensure_2d=False, dtype=np.float64, input_name="y")
        check_consistent_length(table.data, y)
        weights = check_weights(computed(sample_weight), len(y))
        exposure.with_targets(table, y.reshape(len(y), -1), weights, "y")


def has_exposure(model: Any) -> bool:
    """Tell whether a built-in net with an exposure is anywhere among a model's parameters."""
    nets = (it for it in model.get_params().values() if hasattr(type(it), "_read_exposure"))
    return any(net.exposure is not None for net in nets)
