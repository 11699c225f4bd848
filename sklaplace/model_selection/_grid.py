"""A parameter grid on the scale of what ``fit`` found."""

from typing import Any

from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from sklaplace._unwrap import thaw, walk

#: Ordinary rows ask for less variance than unfamiliar ones, so the grid reaches further that way.
_PRIOR_FACTORS, _KERNEL_FACTORS = (0.01, 0.1, 10), (0.1, 3, 10, 30)
#: The evidence, or a guess, can be too loose by several orders of magnitude.
_UNTUNED_PRIOR_FACTORS = (0.1, 10, 100, 1000, 10_000)
#: A number replaces a regressor's variances at the columns' ends, so it must be large to be of use.
_REGRESSORS_KERNEL_FACTORS = (10, 30, 100, 300)


def search_grid(fitted: Any) -> dict[str, list[Any]]:
    """Return a ``param_grid`` around the prior precision and kernel variance that ``fit`` found.

    Good values differ by orders of magnitude between tables, so no fixed grid serves. Each list
    starts with ``"auto"``, the default, so that a search can always keep that.

    Parameters
    ----------
    fitted : estimator
        A fitted Laplace, ICLA, RGPR or SWAG estimator, or a pipeline, search or threshold
        classifier that ends in one.

    Returns
    -------
    dict
        Candidates for ``prior_precision`` and, under RGPR, ``kernel_variance``, with the prefixes
        of pipelines and threshold classifiers. A kernel variance is a list: the input's, and then
        each layer's. For SWAG they are for ``covariance_scale``.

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
    if not params.keys() & {"prior_precision", "covariance_scale"}:
        raise ValueError(
            "search_grid needs a Laplace, ICLA, RGPR or SWAG estimator, or a pipeline that ends in "
            f"one; {type(model).__name__} has no prior precision or kernel variance."
        )
    check_is_fitted(model, msg="search_grid starts from what fit found. Fit the %(name)s first.")
    grid: dict[str, list[Any]] = {}
    if "covariance_scale" in params:
        grid["covariance_scale"] = [_rounded(model.covariance_scale_ / f) for f in _PRIOR_FACTORS]
    if (base := _owner_of_prior(model)) is not None:
        tuned = base.prior_precision in ("auto", "nll")
        factors = _PRIOR_FACTORS if tuned else _UNTUNED_PRIOR_FACTORS
        grid["prior_precision"] = [_rounded(f * base.prior_precision_) for f in factors]
    if "kernel_variance" in params:
        ends = not is_classifier(model) and model._objective() == "auto"
        grid["kernel_variance"] = [
            list(map(_rounded, f * model.kernel_variance_))
            for f in (_REGRESSORS_KERNEL_FACTORS if ends else _KERNEL_FACTORS)
        ]
    return {f"{prefix}{name}": ["auto", *values] for name, values in grid.items()}


def _owner_of_prior(model: Any) -> Any:
    """Return the estimator that has the prior, if there is one that can be refit."""
    while hasattr(model, "kernel_variance_"):
        if isinstance(model.estimator_, FrozenEstimator):
            return None
        model = thaw(model.estimator_)
    return model if hasattr(model, "prior_precision_") else None


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
