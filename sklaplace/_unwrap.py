"""Reach the estimator inside pipelines, searches and thresholds, which forward no custom method."""

from collections.abc import Iterator
from typing import Any

from sklearn import get_config
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    RandomizedSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted


def unwrap(model: Any, X: Any) -> tuple[Any, Any]:
    """Return a fitted model's final estimator, and the rows as that estimator sees them.

    It passes through ``Pipeline``, ``FrozenEstimator``, fitted searches,
    ``TunedThresholdClassifierCV`` and ``FixedThresholdClassifier``, nested in any order. It stops
    at anything else, because other wrappers (``CalibratedClassifierCV``,
    ``TransformedTargetRegressor``, sklaplace's own estimators) change the probabilities or the
    predicted values.

    The final estimator knows nothing of a threshold around it, so take labels from
    ``model.predict``.

    Parameters
    ----------
    model : estimator
        A fitted estimator, pipeline or search.
    X : array-like or data frame
        Rows as ``model.predict`` takes them.

    Returns
    -------
    estimator : estimator
        The final estimator itself, not a copy.
    X_transformed : array-like or data frame
        ``X`` after every step that comes before the estimator.

    Examples
    --------
    >>> from sklearn.linear_model import BayesianRidge
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> model = make_pipeline(StandardScaler(), BayesianRidge()).fit([[0], [2]], [1, 3])
    >>> unwrap(model, [[3]])
    (BayesianRidge(), array([[2.]]))
    """
    while True:
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif isinstance(model, Pipeline):
            model, X = _through_pipeline(model, X)
        elif applies_threshold(model):
            if not hasattr(model, "estimator_"):  # It may be wrapped round a fitted one.
                check_is_fitted(model.estimator)
            model = _held(model, "estimator_")
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        elif isinstance(model, GridSearchCV | RandomizedSearchCV) or (
            hasattr(model, "cv_results_") and hasattr(model, "best_params_")
        ):
            check_is_fitted(model)
            raise ValueError(
                f"This {type(model).__name__} kept no best_estimator_. Fit it with refit=True, "
                "or with refit set to a scorer's name if it has several."
            )
        else:
            return model, X


def thaw(estimator: Any) -> Any:
    """Return what a ``FrozenEstimator`` holds, or anything else as it is."""
    while isinstance(estimator, FrozenEstimator):
        estimator = estimator.estimator
    return estimator


def applies_threshold(model: Any) -> bool:
    """Tell whether a model only sets the threshold of another, whose probabilities it passes on."""
    return isinstance(model, FixedThresholdClassifier | TunedThresholdClassifierCV)


def is_search(model: Any) -> bool:
    """Tell whether a model, fitted or not, is any library's search over parameters."""
    return hasattr(model, "refit") and hasattr(model, "estimator") and not applies_threshold(model)


def walk(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield a model and all that ``unwrap`` would pass on its way, fitted or not, without rows.

    Each comes with the prefix of its parameters in a grid, to which a search adds nothing. A
    pipeline's ``fit`` takes its arguments under the same prefix.
    """
    prefix = ""
    while True:
        yield prefix, (model := thaw(model))
        if isinstance(model, Pipeline):
            name, model = model.steps[-1]
            prefix += f"{name}__"
        elif applies_threshold(model):
            model = _held(model, "estimator_")
            prefix += "estimator__"
        elif is_search(model):
            model = _held(model, "best_estimator_")
        else:
            return


def final_step(model: Any) -> Any:
    """Return the estimator at the end of any pipelines, searches and thresholds."""
    return list(walk(model))[-1][1]


def fit_keyword(model: Any, name: str) -> str:
    """Return the argument of ``fit`` that reaches the final step's ``fit`` as ``name``."""
    routed = get_config()["enable_metadata_routing"]
    return ("" if routed else list(walk(model))[-1][0]) + name


def _held(wrapper: Any, fitted: str) -> Any:
    """Return the estimator that a wrapper has fitted, or else the one that it was given."""
    return getattr(wrapper, fitted, wrapper.estimator)


def _through_pipeline(pipeline: Pipeline, X: Any) -> tuple[Any, Any]:
    *transformers, final = (step for _, step in pipeline.steps)
    if _is_passthrough(final):
        raise ValueError(f"The pipeline ends in {final!r}, so it has no final estimator.")
    check_is_fitted(pipeline)
    for step in transformers:
        # imbalanced-learn's samplers act only in fit.
        if not (_is_passthrough(step) or hasattr(step, "fit_resample")):
            X = step.transform(X)
    return final, X


def _is_passthrough(step: Any) -> bool:
    return step is None or isinstance(step, str)
