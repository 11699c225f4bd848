"""A parameter grid on the scale of what ``fit`` found."""

import inspect
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from sklaplace._unwrap import thaw, walk

#: Ordinary rows ask for less variance than unfamiliar ones, so the grid reaches further that way.
_PRIOR_FACTORS, _KERNEL_FACTORS = (0.01, 0.1, 10), (0.1, 3, 10, 30)


def search_grid(fitted: Any) -> dict[str, list[Any]]:
    """Return a ``param_grid`` around the prior precision and kernel variance that ``fit`` found.

    Good values differ by orders of magnitude between tables, so no fixed grid serves. Each list
    starts with the estimator's default, so that a search can always keep that.

    Parameters
    ----------
    fitted : estimator
        A fitted Laplace, ICLA or RGPR estimator, or a pipeline, search or threshold classifier
        that ends in one.

    Returns
    -------
    dict
        Candidates for ``prior_precision`` and, under RGPR, ``kernel_variance``, with the prefixes
        of pipelines and threshold classifiers. A kernel variance is a list: the input's, and then
        each layer's.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.pipeline import Pipeline
    >>> from sklaplace import RGPRClassifier
    >>> from sklaplace.model_selection import search_grid
    >>> fitted = Pipeline([("model", RGPRClassifier())]).fit(*load_iris(return_X_y=True))
    >>> {name: values[0] for name, values in search_grid(fitted).items()}
    {'model__prior_precision': 'auto', 'model__kernel_variance': 'auto'}
    """
    prefix, model = list(walk(fitted))[-1]
    params = model.get_params(deep=False) if hasattr(model, "get_params") else {}
    if "prior_precision" not in params:
        raise ValueError(
            "search_grid needs a Laplace, ICLA or RGPR estimator, or a pipeline that ends in one; "
            f"{type(model).__name__} has no prior precision or kernel variance."
        )
    check_is_fitted(model, msg="search_grid starts from what fit found. Fit the %(name)s first.")
    grid: dict[str, list[Any]] = {}
    if (default := _default_prior(model)) is not None:
        values = [_rounded(factor * model.prior_precision_) for factor in _PRIOR_FACTORS]
        grid[f"{prefix}prior_precision"] = [default, *values]
    if "kernel_variance" in params:
        lists = [list(map(_rounded, factor * model.kernel_variance_)) for factor in _KERNEL_FACTORS]
        grid[f"{prefix}kernel_variance"] = ["auto", *lists]
    return grid


def _default_prior(model: Any) -> str | None:
    """Return the default of the estimator that has the prior, if there is one that can be refit."""
    while hasattr(model, "kernel_variance_"):
        if isinstance(model.estimator_, FrozenEstimator):
            return None
        model = thaw(model.estimator_)
    if not hasattr(model, "prior_precision_"):
        return None
    parameter = inspect.signature(type(model)).parameters.get("prior_precision")
    return parameter and parameter.default  # type: ignore[return-value]


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
