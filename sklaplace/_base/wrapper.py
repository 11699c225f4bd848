"""What all estimators that wrap a network or another estimator have in common."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

from sklearn.base import is_classifier, is_regressor
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from sklaplace._base.durable import DurableEstimator
from sklaplace._checks import on_host
from sklaplace._data.containers import require_rows
from sklaplace._data.fit_data import FitData
from sklaplace._data.partitions import by_partition
from sklaplace._data.time_units import remember_unit
from sklaplace._training.fitting import warn_if_trained
from sklaplace._training.frozen import refuse_unwrapped

Method = TypeVar("Method", bound=Callable[..., Any])


def prediction(method: Method) -> Method:
    """Make a method of rows need a fitted estimator, work in any mode of torch, and take Dask."""

    @functools.wraps(method)
    def checked(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check takes longer than a prediction.
            check_is_fitted(self)
        require_rows(X, n_features=vars(self).get("n_features_in_"))
        with self._working():
            return method(self, on_host(X), *args, **kwargs)

    return cast(Method, by_partition(checked))


class Wrapper(DurableEstimator):
    """A subclass supplies ``_fit``, which works on a draft."""

    estimator: Any
    random_state: Any
    memory: Any
    cv: Any
    class_weight: Any = None  # A regressor has no such parameter.

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        groups: Any = None,
        groups_val: Any = None,
    ) -> Self:
        """Train the network, unless it is frozen or cached, and fit its uncertainty.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, ...)
            The rows. Over a frozen net, they are taken to be the rows it was trained on. Your own
            module may also take a dict of arrays, as keyword arguments.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Labels or target values. They are required.
        sample_weight : array-like of shape (n_samples,), default=None
            How many rows each row counts as, in the loss and in the curvature.
        X_val, y_val : array-like, default=None
            Rows to tune on, which the network never sees. They must be in the same space as ``X``.
        groups : array-like of shape (n_samples,), default=None
            Each row's patient, shop or other group. Whole groups are then held out for tuning, so
            the uncertainty is that for new groups. A ``cv`` splitter gets them too.
        groups_val : array-like, default=None
            The groups of the rows of ``X_val``.

        Returns
        -------
        self : object
            The fitted estimator. If ``fit`` fails or is interrupted, it is left as it was.
        """
        with self._draft() as draft:
            refuse_unwrapped(self.estimator)
            options = {"X_val": X_val, "y_val": y_val, "groups": groups, "groups_val": groups_val}
            data = FitData.checked(draft, X, y, sample_weight, **options)
            draft._fit(data)
            remember_unit(draft, data.unit)
        return self

    __metadata_request__fit: ClassVar = dict.fromkeys(
        ("X_val", "y_val", "groups", "groups_val"), True
    )

    def _fit(self, data: FitData) -> Any:
        raise NotImplementedError

    def _require_same_task(self, other: Any) -> None:
        if is_regressor(other) if is_classifier(self) else is_classifier(other):
            raise ValueError(
                f"estimator is a {type(other).__name__}, but {type(self).__name__} needs a "
                f"{get_tags(self).estimator_type}."
            )

    def _show(self, attributes: dict[str, Any]) -> None:
        """Set fitted attributes by name."""
        for name, value in attributes.items():
            setattr(self, name, value)

    def _inherit(self, source: Any, *names: str) -> None:
        """Show those of the named fitted attributes that ``source`` has as our own."""
        self._show({name: getattr(source, name) for name in names if hasattr(source, name)})

    def set_params(self, **params: Any) -> Self:
        """Set parameters, the wrapped estimator's among them."""
        nested = [name for name in params if name.startswith("estimator__")]
        if nested and params.get("estimator", self.estimator) is None:
            raise ValueError(
                f"Cannot set {nested[0]!r} while estimator is None. Pass the estimator to be "
                "configured, such as a built-in net from sklaplace.nets."
            )
        return super().set_params(**params)

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __sklearn_clone__(self) -> Self:
        warn_if_trained(self.estimator)  # After cloning, nothing would show that it was.
        return super().__sklearn_clone__()
