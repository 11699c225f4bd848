"""``partial_fit``, for the methods that only sum over the rows of a frozen net."""

import warnings
from itertools import zip_longest
from typing import Any, ClassVar, Self

import torch
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metaestimators import available_if
from skorch import NeuralNet
from torch import nn

from sklaplace._base.estimator import GaussianEstimator, thaw
from sklaplace._base.problem import Problem

#: The parameters that nothing summed so far depends on.
_FREE = {"estimator", "outliers", "random_state", "memory", "verbose"}
#: Nor does it depend on these, but the earlier rows are no longer there to tune them on.
_TUNABLE = {"prior_precision", "kernel_variance"}
_ENOUGH_TO_TUNE = 200


class IncrementalEstimator(GaussianEstimator):
    """A method supplies ``_extend``, and calls ``_note_tuning`` or ``_note_kept``."""

    _settings: dict[str, str]
    _n_tuned = _ENOUGH_TO_TUNE

    def _sums_rows(self) -> bool:
        frozen = isinstance(self.estimator, FrozenEstimator)
        return frozen and isinstance(thaw(self.estimator), NeuralNet)

    @available_if(lambda self: self._sums_rows())
    def partial_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        classes: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Add more of a frozen net's training rows to the posterior. Only a frozen net has this.

        The result is that of one ``fit`` on all the rows so far, at the same prior and noise. What
        the evidence chooses is chosen anew. What is tuned out of sample keeps its value from the
        first call, unless ``X_val`` is given.

        Parameters
        ----------
        X, y, sample_weight, X_val, y_val
            As for ``fit``.
        classes : array-like, default=None
            All the labels, for a net that does not know its own, if the first rows lack some.

        Returns
        -------
        self : object
            The estimator. If the call fails or is interrupted, it is left as it was.
        """
        if classes is not None and not is_classifier(self):
            raise ValueError(f"classes is for classifiers; {type(self).__name__} takes none.")
        fitted = self.__sklearn_is_fitted__()
        with self._draft(resume=fitted) as draft:
            if fitted:
                draft._require_same_settings(can_tune=X_val is not None)
                if classes is not None:
                    draft._targets.encode(draft._targets.check(classes, "classes"), "classes")
                draft._add(X, y, sample_weight, X_val, y_val)
                draft._remember_settings()
            else:
                draft._fit(X, y, sample_weight, X_val, y_val, classes=classes)
        return self

    __metadata_request__partial_fit: ClassVar = {"X_val": True, "y_val": True}

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any, classes: Any = None
    ) -> Problem:
        problem = super()._fit(X, y, sample_weight, X_val, y_val, classes)
        self._remember_settings()
        return problem

    def _add(self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any) -> Problem:
        """Add rows to this fitted estimator, changing nothing that a copy of it may share."""
        self._check_parameters()
        problem = self._revisit(X, y, sample_weight, X_val, y_val)
        self._targets = self._targets.joined(problem.training)
        self._extend(problem)
        return problem

    def _extend(self, problem: Problem) -> None:
        """Add a problem's training rows to the fitted method."""
        raise NotImplementedError

    def _describe_settings(self) -> dict[str, str]:
        settings = self.get_params().items() if self._sums_rows() else ()
        return {k: repr(v) for k, v in settings if k.rpartition("__")[2] not in _FREE}

    def _remember_settings(self) -> None:
        self._settings = self._describe_settings()

    def _require_same_settings(self, *, can_tune: bool) -> None:
        now, net = self._describe_settings(), thaw(self.estimator)
        while isinstance(net, GaussianEstimator):
            net = thaw(net.estimator)
        changed = [name for name, value in self._settings.items() if now.get(name) != value]
        if net is not self.net_ or not self._settings:
            changed = ["estimator"]
        elif not _has_weights_of(net.module_, self._adapter.network.module):
            raise ValueError(
                "The frozen net has been trained further since the earlier rows were added, and "
                "their curvature holds only for its old weights. Finish training it, then call fit."
            )
        for name in changed:
            if name.rpartition("__")[2] not in _TUNABLE:
                raise ValueError(
                    f"{name} has changed since the earlier rows were added. Call fit, or start "
                    "again on a clone."
                )
            value = self.get_params().get(name)
            if isinstance(value, str) and value != "marglik" and not can_tune:
                raise ValueError(
                    f"{name} has changed to {value!r}, which is tuned out of sample, but the "
                    "earlier rows are gone. Pass X_val and y_val, or call fit."
                )

    def _note_tuning(self, problem: Problem) -> None:
        """Record that settings were tuned out of sample, on this problem."""
        self._n_tuned = len(problem.training) if problem.held_out is None else _ENOUGH_TO_TUNE

    def _note_kept(self, what: str) -> None:
        """Warn, once, if settings that stay as they are were tuned on few rows."""
        if self._n_tuned < _ENOUGH_TO_TUNE:
            warnings.warn(
                f"partial_fit keeps {what} as tuned on the first {self._n_tuned} rows, which are "
                "few. Pass X_val and y_val with the last rows, or start with more.",
                stacklevel=2,
            )
            self._n_tuned = _ENOUGH_TO_TUNE


def _has_weights_of(module: nn.Module, other: nn.Module) -> bool:
    pairs = zip_longest(module.parameters(), other.parameters())
    return all(a is not None and b is not None and torch.equal(a.to(b), b) for a, b in pairs)
