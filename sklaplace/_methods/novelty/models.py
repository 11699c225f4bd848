"""The model under a detector: which one it is, and its training."""

import copy
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet

from sklaplace._base.durable import DurableEstimator
from sklaplace._checks import as_array, is_integer
from sklaplace._data.fit_data import check_labels
from sklaplace._data.rows import slices
from sklaplace._data.tables import take_rows
from sklaplace._data.targets import guess_task
from sklaplace._methods.map import MAPClassifier, MAPRegressor
from sklaplace._methods.novelty.inputs import width_of
from sklaplace._methods.rgpr.estimators import RGPRClassifier, RGPRRegressor
from sklaplace._training.builtin import is_own_net
from sklaplace._training.frozen import refuse_unwrapped
from sklaplace._unwrap import applies_threshold, final_step, thaw, unwrap


def task_of(model: Any) -> str | None:
    """Return the task that a model or a net declares, if any."""
    if model is None:
        return None
    if is_classifier(thaw(model)):
        return "classification"
    return "regression" if is_regressor(thaw(model)) else None


def holds_trained_model(estimator: Any) -> bool:
    """Tell whether a frozen model is the estimator, or anywhere inside it."""
    return any(
        isinstance(it, FrozenEstimator) and hasattr(it, "predict") for it in _parts(estimator)
    )


def holds_own_net(estimator: Any) -> bool:
    """Tell whether a user's net, which trains only once in a fit, is the estimator or in it."""
    return any(map(is_own_net, _parts(estimator)))


def _parts(estimator: Any) -> list[Any]:
    return [
        estimator,
        *(estimator.get_params().values() if hasattr(estimator, "get_params") else ()),
    ]


def splitter_of(estimator: Any) -> Any:
    """Return the outermost splitter or splits that the model or its parts have been given."""
    if estimator is None or holds_trained_model(estimator):
        return None
    cv = getattr(model := final_step(estimator), "cv", None)
    return splitter_of(getattr(model, "estimator", None)) if cv is None or is_integer(cv) else cv


def without_posterior(model: Any) -> Any:
    """Return the default model's plain network, which has the same layers at less cost."""
    settings = {name: getattr(model, name) for name in ("estimator", "random_state", "memory")}
    if is_classifier(model):
        return MAPClassifier(**settings)
    return MAPRegressor(**settings, noise="constant", distribution="normal")


def check_estimator(estimator: Any, task: str) -> None:
    """Refuse what cannot be the model, or contradicts ``task``."""
    if estimator is None:
        return
    refuse_unwrapped(estimator)
    final = final_step(estimator)
    ours = isinstance(final, DurableEstimator) and task_of(final) is not None
    if not (ours or isinstance(thaw(estimator), NeuralNet)):
        raise ValueError(
            "estimator must be one of sklaplace's classifiers or regressors, a Pipeline that ends "
            f"in one, a skorch net, a FrozenEstimator of any of these, or None; got "
            f"{type(final).__name__}."
        )
    if task != "auto" and task_of(final) not in (None, task):
        raise ValueError(
            f"task is {task!r}, but estimator is a {type(final).__name__}. Leave task as 'auto'."
        )


def choose_model(estimator: Any, y: Any, task: str, **settings: Any) -> Any:
    """Return a model to fit, a frozen one, or None if there is no model and nothing to learn.

    ``settings`` configure the default model, which a net or None gets.
    """
    given = thaw(estimator)
    if given is not estimator and not isinstance(given, NeuralNet):
        return _snapshot(given)
    if given is None and (y is None or _is_constant(y)):
        return None
    if y is None:
        raise ValueError(
            f"NoveltyDetector requires y to be passed, to fit a model with {type(given).__name__}, "
            "but the target y is None. To work on the input alone, leave estimator as None."
        )
    if given is not None and not isinstance(given, NeuralNet):
        return clone(given)
    task = task_of(given) or (guess_task(y) if task == "auto" else task)
    return (RGPRClassifier if task == "classification" else RGPRRegressor)(estimator, **settings)


def class_codes(model: Any, y: Any) -> np.ndarray | None:
    """Return each row's class as a number, or None if there are no labels."""
    if y is None or task_of(final_step(model)) != "classification":
        return None
    labels = as_array(y)
    if labels.ndim == 2 and labels.shape[1] == 1:  # The model warns of it.
        labels = labels[:, 0]
    return np.unique(check_labels(labels, "y"), return_inverse=True)[1]


def detached(model: Any) -> Any:
    """Return a copy of a fitted model that is not affected if the original is fitted again."""
    if isinstance(model, DurableEstimator):
        return model._copy()
    if isinstance(model, Pipeline):
        *steps, (name, last) = model.steps
        model = copy.copy(model)
        model.steps = [*copy.deepcopy(steps), (name, detached(last))]
    elif "best_estimator_" in getattr(model, "__dict__", ()):
        return detached(model.best_estimator_)
    elif applies_threshold(model):
        return detached(model.estimator_)
    return model


def predicted_classes(model: Any, X: Any, positions: np.ndarray) -> np.ndarray:
    """Return the classes that a model gives some rows; zeros, if it is no classifier."""
    if task_of(final_step(model)) != "classification":
        return np.zeros(len(positions))
    parts = slices(len(positions), width_of(X))
    # The network's own classes: what is novel does not depend on a threshold around it.
    unwrapped = (unwrap(model, take_rows(X, positions[part])) for part in parts)
    return np.concatenate([final.predict(rows) for final, rows in unwrapped])


def _is_constant(y: Any) -> bool:
    values = as_array(y)
    if values.dtype == object:
        return len(set(map(repr, values))) == 1
    return (values == values[0]).all()


def _snapshot(model: Any) -> FrozenEstimator:
    """Freeze a copy, so that refitting the user's model cannot undo the calibration."""
    try:
        check_is_fitted(model)
    except NotFittedError as error:
        raise ValueError(
            "estimator is frozen but not fitted. Fit it before freezing it."
        ) from error
    ours = isinstance(model, DurableEstimator)
    return FrozenEstimator(model._copy() if ours else copy.deepcopy(model))
