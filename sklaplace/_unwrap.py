"""Reach the estimator inside pipelines and searches, which forward no custom method."""

from collections.abc import Iterator
from typing import Any

from sklearn import get_config
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted


def unwrap(model: Any, X: Any) -> tuple[Any, Any]:
    """Return a fitted model's final estimator, and the rows as that estimator sees them.

    It passes through ``Pipeline``, ``FrozenEstimator`` and fitted searches, nested in any
    order. It stops at anything else, because other wrappers (``CalibratedClassifierCV``,
    ``TransformedTargetRegressor``, sklaplace's own estimators) change the predictions.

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


def walk(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield a model and all that ``unwrap`` would pass on its way, fitted or not, without rows.

    Each comes with the prefix that leads to it among the arguments of the model's ``fit``.
    """
    prefix = ""
    while True:
        yield prefix, (model := thaw(model))
        if isinstance(model, Pipeline):
            name, model = model.steps[-1]
            prefix += f"{name}__"
        elif hasattr(model, "refit") and hasattr(model, "estimator"):
            model = getattr(model, "best_estimator_", model.estimator)
        else:
            return


def final_step(model: Any) -> Any:
    """Return the estimator at the end of any pipelines and searches."""
    return list(walk(model))[-1][1]


def fit_keyword(model: Any, name: str) -> str:
    """Return the argument of ``fit`` that reaches the final step's ``fit`` as ``name``."""
    routed = get_config()["enable_metadata_routing"]
    return ("" if routed else list(walk(model))[-1][0]) + name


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
