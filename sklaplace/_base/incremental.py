"""``partial_fit``, for the methods that only sum over the rows of a frozen net."""

import warnings
from dataclasses import replace
from itertools import zip_longest
from typing import Any, ClassVar, Self

import torch
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metaestimators import available_if
from skorch import NeuralNet
from torch import nn

from sklaplace._base.estimator import GaussianEstimator, Inference
from sklaplace._base.later_labels import MOST_DISSENT, dissent
from sklaplace._base.model import Model
from sklaplace._data.fit_data import FitData
from sklaplace._data.time_units import remember_unit
from sklaplace._training.class_weights import refuse_reweighting
from sklaplace._training.context import FitContext
from sklaplace._unwrap import thaw

#: The parameters that nothing summed so far depends on.
_FREE = {"estimator", "outliers", "random_state", "memory", "verbose"}
#: Nor does it depend on these, but the earlier rows are no longer there to tune them on.
_TUNABLE = {"prior_precision", "kernel_variance"}
_ENOUGH_TO_TUNE = 200


class IncrementalEstimator(GaussianEstimator):
    """A method supplies ``_infer_more``, which updates its posterior and tunes what it can."""

    def _sums_rows(self) -> bool:
        frozen = isinstance(self.estimator, FrozenEstimator)
        return frozen and isinstance(thaw(self.estimator), NeuralNet)

    @available_if(lambda self: self._sums_rows())
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        classes: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Add more of a frozen net's training rows to the posterior. Only a frozen net has this.

        The result is that of one ``fit`` on all the rows so far, at the same prior and noise. What
        the evidence chooses is chosen anew. What is tuned out of sample keeps its value from the
        first call, unless ``X_val`` is given, but an estimated noise grows to cover the later rows'
        errors. ``class_weight`` must be ``None``: the rows get the class weights that the net was
        trained with.

        A classifier that keeps such a tuned prior leaves out, with a warning, a part whose labels
        it gets wrong clearly more often than its confidence allows.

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
        refuse_reweighting(self.class_weight, "for partial_fit")
        options = {"X_val": X_val, "y_val": y_val, "classes": classes}
        data = FitData.checked(self, X, y, sample_weight, **options)
        fitted = self.__sklearn_is_fitted__()
        with self._draft(resume=fitted) as draft:
            if fitted:
                draft._require_same_settings(can_tune=X_val is not None)
                draft._add(data)
            else:
                draft._fit(data)
                remember_unit(draft, data.unit)
        return self

    __metadata_request__partial_fit: ClassVar = {"X_val": True, "y_val": True}

    def _add(self, data: FitData) -> None:
        """Add rows to this fitted estimator, unless they would make it surer of wrong answers."""
        updated = self._copy()
        context, found = updated._update(data), 0.0
        if context.classifier and context.validation is None and updated._keeps_prior():
            found = dissent(updated._model, context.training, self._model.dissent)
        if found > MOST_DISSENT:
            warnings.warn(
                f"partial_fit left out these {len(context.training):,} rows: the net gets the "
                "latest labels wrong too often to grow surer from them. Check the labels, and "
                "shuffle parts that are sorted by class. If the data have changed, recalibrate or "
                "train anew. To add the rows and tune again, pass X_val and y_val.",
                stacklevel=3,
            )
        else:
            self.__dict__ = updated.__dict__
        # Kept at the limit at most, so that the next part is added if its own labels are right.
        self._model = replace(self._model, dissent=min(found, MOST_DISSENT))

    def _keeps_prior(self) -> bool:
        """Tell whether the prior was tuned on held-out labels, which later rows cannot redo."""
        return self.get_params()["prior_precision"] in ("auto", "nll")

    def _update(self, data: FitData) -> FitContext:
        """Sum more rows into the model."""
        self._check_parameters()
        self._check_targets(data)
        earlier, context = self._model, self._context_for(data)
        if data.classes is not None:
            earlier.trained.targets.encode(data.classes, "classes")
        trained = replace(earlier.trained, targets=earlier.trained.targets.joined(data.targets()))
        context, posterior, likelihood = self._infer_more(replace(context, trained=trained))
        likelihood = likelihood.measured(context.network, context.training, earlier.likelihood)
        model = self._assemble(context, posterior, likelihood)
        self._store(context, self._finish_more(model, context, data))
        return context

    def _infer_more(self, context: FitContext) -> Inference:
        """Add a context's training rows to the model's posterior."""
        raise NotImplementedError

    def _store(self, context: FitContext, model: Model) -> None:
        first = context.validation is None and not self.__sklearn_is_fitted__()
        n_tuned = len(context.training) if first else None
        super()._store(context, replace(model, settings=self._settings(), n_tuned=n_tuned))

    def _settings(self) -> dict[str, str]:
        settings = self.get_params().items() if self._sums_rows() else ()
        return {k: repr(v) for k, v in settings if k.rpartition("__")[2] not in _FREE}

    def _require_same_settings(self, *, can_tune: bool) -> None:
        now, net = self._settings(), thaw(self.estimator)
        while isinstance(net, GaussianEstimator):
            net = thaw(net.estimator)
        changed = [name for name, value in self._model.settings.items() if now.get(name) != value]
        module = getattr(net, "module_", None)
        same = module is not None and _has_weights_of(module, self._model.trained.network.module)
        if not self._model.settings or not (same or net is self.net_):
            changed = ["estimator"]
        elif not same:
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

    def _warn_if_tuned_on_few(self, what: str) -> None:
        """Warn, on the second call, if settings that stay as they are were tuned on few rows."""
        if (n_tuned := self._model.n_tuned) is not None and n_tuned < _ENOUGH_TO_TUNE:
            warnings.warn(
                f"partial_fit keeps {what} as tuned on the first {n_tuned} rows, which are few. "
                "Pass X_val and y_val with the last rows, or start with more.",
                stacklevel=2,
            )


def _has_weights_of(module: nn.Module, other: nn.Module) -> bool:
    pairs = zip_longest(module.parameters(), other.parameters())
    return all(a is not None and b is not None and torch.equal(a.to(b), b) for a, b in pairs)
