"""What is recorded of a model, through public names alone."""

import numbers

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from sklaplace import NoveltyDetector
from tests.support import everything


def predictions(model, X):
    """Return ``everything``, also where a detector explains a dict or an image in its shape."""
    if not isinstance(model, NoveltyDetector):
        return everything(model, X)
    scores, parts = model.decision_function(X), model.explain(X)
    parts = [parts[name] for name in sorted(parts)] if isinstance(parts, dict) else [parts]
    flat = [np.reshape(part, (len(scores), -1)) for part in parts]
    return np.column_stack([scores, model.p_values(X), *flat])


def fitted_attributes(estimator):
    """Return the public fitted attributes by name, properties among them."""
    names = [name for name in dir(estimator) if name.endswith("_") and not name.startswith("_")]
    return {name: getattr(estimator, name) for name in names if hasattr(estimator, name)}


def is_ours(value):
    return type(value).__module__.partition(".")[0] == "sklaplace"


def parameter_names(estimator):
    """Return the keys of ``get_params``, except those inside other libraries' objects."""
    params = estimator.get_params()
    holders = [key for key, value in params.items() if hasattr(value, "get_params")]
    foreign = tuple(f"{key}__" for key in holders if not is_ours(params[key]))
    return sorted(key for key in params if not key.startswith(foreign))


def estimators_in(value, path="model"):
    """Yield the path to each of sklaplace's estimators that fitted attributes lead to, and it."""
    if isinstance(value, FrozenEstimator):
        yield from estimators_in(value.estimator, path)
    elif isinstance(value, GridSearchCV):
        yield from estimators_in(value.best_estimator_, f"{path}.best_estimator_")
    elif isinstance(value, Pipeline):
        yield from estimators_in([step for _, step in value.steps], path)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from estimators_in(item, f"{path}[{position}]")
    elif is_ours(value) and hasattr(value, "get_params"):
        yield path, value
        for name, item in fitted_attributes(value).items():
            yield from estimators_in(item, f"{path}.{name}")


def plain(value):
    """Return numbers, strings, ``None`` and lists of them as JSON takes them; else "<object>"."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, numbers.Real | str) else "<object>"


def description(model):
    """Return the class, the parameters' names and the fitted attributes of each estimator in it."""
    result = {}
    for path, estimator in estimators_in(model):
        result[path] = type(estimator).__name__
        result[f"{path}.get_params()"] = parameter_names(estimator)
        for name, value in fitted_attributes(estimator).items():
            result[f"{path}.{name}"] = plain(value)
    return result


def is_numeric(value):
    return np.asarray(value).dtype.kind in "fiu"
