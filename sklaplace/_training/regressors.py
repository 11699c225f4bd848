"""Train any scikit-learn regressor, and collect its out-of-fold predictions."""

import copy
import warnings
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.model_selection import check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter
from skorch import NeuralNet

from sklaplace._data.rows import name_rows
from sklaplace._data.tables import as_key, take_rows
from sklaplace._progress import bar
from sklaplace._training.cache import Cache
from sklaplace._training.reuse import has_side_effects
from sklaplace._training.seeding import generator_lock, seeded

Folds = list[tuple[np.ndarray, np.ndarray]]


def deal_folds(table: np.ndarray, n_folds: int, seed: int) -> Folds:
    """Return shuffled folds that keep equal rows together, whatever order the rows are in."""
    groups = np.unique(table, axis=0, return_inverse=True)[1].ravel()
    if (count := int(groups.max()) + 1) < 2:
        raise ValueError(
            "Out-of-sample residuals need at least two different rows; got n_samples=1 after "
            "merging equal ones. Pass more rows, or X_val and y_val."
        )
    fold = np.random.default_rng(seed).permutation(count)[groups] % n_folds
    return [(np.flatnonzero(fold != f), np.flatnonzero(fold == f)) for f in np.unique(fold)]


def split_folds(cv: Any, X: Any, kept: np.ndarray) -> Folds:
    """Return a splitter's training and test positions, among the ``kept`` rows of ``X``."""
    try:
        splits = list(check_cv(cv).split(X))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"cv cannot split X alone: {error} If it needs y or groups, pass "
            "cv=list(splitter.split(X, y, groups))."
        ) from error
    folds = [
        (np.flatnonzero(np.isin(kept, a)), np.flatnonzero(np.isin(kept, b))) for a, b in splits
    ]
    if any(np.intersect1d(train, test).size for train, test in folds):
        raise ValueError("cv tests on rows that it trains on. Its two parts must be disjoint.")
    if not (folds := [fold for fold in folds if all(map(len, fold))]):
        raise ValueError("cv gives no split with rows of positive weight on both sides.")
    return folds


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
        with seeded(seed):
            model.fit(part, y[rows, 0] if y.shape[1] == 1 else y[rows], **extra)
        done.update()
        return model

    def fit_all() -> tuple[Any, np.ndarray]:
        model, unseen = fit(slice(None)), np.full(y.shape, np.nan)
        for train, test in folds:
            unseen[test] = predictions(fit(train), take_rows(X, test), y.shape[1])
        return model, unseen

    # A hit would skip the callbacks of a net inside, and they may write files.
    nets = [part for part in template.get_params().values() if isinstance(part, NeuralNet)]
    if any(has_side_effects(net) or net.get_params_for("callbacks") for net in nets):
        cache = None
    scope = [cross_fit, clone(template), y, weights, folds, seed, get_config()]
    key = cache.key([*scope, as_key(X)]) if cache else None
    with bar(len(folds) + 1, "Training the model", "fit") as done:
        if cache is None or key is None:
            return fit_all()
        with generator_lock(), cache.lock(key):
            if (entry := cache.get(key)) is None:
                cache.put(key, entry := fit_all())
    model, unseen = entry
    return copy.deepcopy(model), unseen


def _weight_keyword(model: Any) -> str | None:
    """Return the argument by which the model's ``fit`` takes weights, or warn that it has none."""
    prefix = ""
    while isinstance(model, Pipeline):
        name, model = model.steps[-1]
        prefix += f"{name}__"
    if has_fit_parameter(model, "sample_weight"):
        return ("" if get_config()["enable_metadata_routing"] else prefix) + "sample_weight"
    warnings.warn(
        f"{type(model).__name__}.fit takes no sample_weight, so the weights reach the Gaussian "
        "process alone.",
        stacklevel=2,
    )
    return None


def predictions(model: Any, X: Any, n_targets: int) -> np.ndarray:
    """Return a model's finite float64 predictions, ``(n, n_targets)``."""
    values = np.asarray(model.predict(X), dtype=np.float64)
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
