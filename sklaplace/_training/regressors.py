"""Train any scikit-learn regressor, and collect its out-of-fold predictions."""

import copy
import warnings
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter
from skorch import NeuralNet

from sklaplace._checks import on_host
from sklaplace._data.holdout import Folds
from sklaplace._data.rows import name_rows, working_on
from sklaplace._data.tables import as_key, take_rows
from sklaplace._progress import bar
from sklaplace._training.cache import Cache
from sklaplace._training.reuse import has_side_effects
from sklaplace._training.seeding import generator_lock, seeded
from sklaplace._unwrap import final_step, fit_keyword


def cross_fit(
    template: Any,
    X: Any,
    y: np.ndarray,
    weights: np.ndarray | None,
    folds: Folds,
    *,
    seed: int,
    cache: Cache | None,
) -> tuple[Any, np.ndarray]:
    """Return a clone trained on all the rows, and ``(n, k)`` predictions from the folds' clones.

    A row that no fold tests has NaN.
    """
    keyword = None if weights is None else _weight_keyword(template)

    def fit(rows: Any) -> Any:
        extra = {keyword: weights[rows]} if keyword and weights is not None else {}
        part = X if isinstance(rows, slice) else take_rows(X, rows)
        model = clone(template)
        with seeded(seed), working_on(np.arange(len(y))[rows]):
            model.fit(part, y[rows, 0] if y.shape[1] == 1 else y[rows], **extra)
        done.update()
        return model

    def fit_all() -> tuple[Any, np.ndarray]:
        model, out_of_fold = fit(slice(None)), np.full(y.shape, np.nan)
        for train, test in folds:
            out_of_fold[test] = predictions(fit(train), take_rows(X, test), y.shape[1])
        return model, out_of_fold

    # A hit would skip the callbacks of a net inside, and they may write files.
    nets = [part for part in template.get_params().values() if isinstance(part, NeuralNet)]
    if any(map(has_side_effects, nets)):
        cache = None
    scope = [cross_fit, clone(template), y, weights, folds, seed, get_config()]
    key = cache.key([*scope, as_key(X)]) if cache else None
    with bar(len(folds) + 1, "Training the model", "fit") as done:
        if cache is None or key is None:
            return fit_all()
        with generator_lock(), cache.lock(key):
            model, out_of_fold = cache.get_or_compute(key, fit_all)
    return copy.deepcopy(model), out_of_fold


def _weight_keyword(model: Any) -> str | None:
    """Return the argument by which the model's ``fit`` takes weights, or warn that it has none."""
    if has_fit_parameter(final := final_step(model), "sample_weight"):
        return fit_keyword(model, "sample_weight")
    warnings.warn(
        f"{type(final).__name__}.fit takes no sample_weight, so the weights reach the Gaussian "
        "process alone.",
        stacklevel=2,
    )
    return None


def predictions(model: Any, X: Any, n_targets: int) -> np.ndarray:
    """Return a model's finite float64 predictions, ``(n, n_targets)``."""
    values = np.asarray(model.predict(on_host(X)), dtype=np.float64)
    values = values.reshape(len(values), -1)
    if values.shape[1] != n_targets:
        raise ValueError(
            f"y has {n_targets} target(s), but the {type(model).__name__} predicts "
            f"{values.shape[1]}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        raise ValueError(
            f"The {type(model).__name__} predicts NaN or infinity on {name_rows(bad)}. Check "
            "that it trained, and these rows for extreme values."
        )
    return values
