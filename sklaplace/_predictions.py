"""Ask any library's fitted estimator for probabilities, deviations or scores, and check them."""

from copy import deepcopy
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.compose import TransformedTargetRegressor

from sklaplace._data.tables import count_rows

from . import metrics
from .metrics._validation import check_labels


def gives_probabilities(estimator: Any) -> bool:
    # skorch's regressors have a predict_proba too, which returns their predictions.
    regressor = hasattr(estimator, "__sklearn_tags__") and is_regressor(estimator)
    return hasattr(estimator, "predict_proba") and not regressor


def probabilities(estimator: Any, X: Any) -> np.ndarray:
    """Return ``predict_proba``, having checked that it gives one distribution a row."""
    proba = estimator.predict_proba(X)
    if isinstance(proba, list) or np.ndim(proba) != 2:
        raise ValueError(
            f"{type(estimator).__name__}.predict_proba must return shape (n, n_classes). "
            "Classifiers with several targets cannot be scored; score one target at a time."
        )
    metrics.mean_confidence(proba)  # refuses logits, which skorch can pass off as probabilities
    return np.asarray(proba)


def aligned_probabilities(estimator: Any, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's column index, and probabilities padded with zeros for new classes."""
    proba = probabilities(estimator, X)
    name = type(estimator).__name__
    if not hasattr(estimator, "classes_"):
        raise TypeError(f"{name} has no classes_, so its probabilities cannot be matched to y.")
    classes, truth = check_labels(estimator.classes_, "classes_"), check_labels(y, "y")
    if len(classes) != proba.shape[1]:
        raise ValueError(
            f"{name} has {len(classes)} classes_, but its predict_proba has {proba.shape[1]} "
            "columns, so they cannot be matched."
        )
    unseen = sorted(set(truth) - set(classes))
    for label in unseen:
        fractional = isinstance(label, float) and not label.is_integer()
        if fractional or isinstance(label, str) != isinstance(classes[0], str):
            raise ValueError(
                f"y holds {label!r}, but the classes_ of {name} are like {classes[0]!r}. "
                "Pass labels of the type that it was trained on."
            )
    column = {label: index for index, label in enumerate(classes + unseen)}
    # At least two columns: the metrics would read a lone one as the second of two classes.
    padding = max(len(column), 2) - len(classes)
    return np.array([column[label] for label in truth]), np.pad(proba, [(0, 0), (0, padding)])


def mean_and_std(estimator: Any, X: Any, needs: str) -> tuple[np.ndarray, np.ndarray]:
    """Call ``predict(X, return_std=True)``. ``needs`` begins the error if that cannot be done."""
    needs += "predict(X, return_std=True)"
    if isinstance(estimator, TransformedTargetRegressor):
        raise TypeError(
            f"{needs}, which TransformedTargetRegressor cannot carry. Remove it: sklaplace's "
            "built-in networks scale the target themselves, and any other transform can be "
            "applied to y before fit and scoring."
        )
    lacking = TypeError(f"{needs}, which {type(estimator).__name__} does not offer.")
    if not hasattr(estimator, "predict"):
        raise lacking
    try:
        result = estimator.predict(X, return_std=True)
    except TypeError as error:
        if "return_std" in str(error):
            raise lacking from error
        raise
    if not isinstance(result, tuple) or len(result) != 2:  # it swallowed the keyword
        raise lacking
    return result


def row_scores(estimator: Any, X: Any, asker: str) -> np.ndarray:
    """Return ``score_samples``; failing that, the top probability, or minus the deviation."""
    if hasattr(estimator, "score_samples"):
        return estimator.score_samples(X)
    if gives_probabilities(estimator):
        return probabilities(estimator, X).max(axis=1)
    _, std = mean_and_std(estimator, X, f"{asker} needs score_samples, predict_proba or ")
    return -np.reshape(std, (len(std), -1)).mean(axis=1)


def outlier_rows(outliers: Any, X: Any, asker: str) -> Any:
    """Return the given outliers, or those that a generator makes from ``X``."""
    # Copies, because a generator or a step with copy=False may write to the rows it is given.
    if not callable(outliers):
        return deepcopy(outliers)
    rows = outliers(deepcopy(X))
    if not count_rows(rows):
        raise ValueError(f"The generator of {asker} returned no rows.")
    return rows
