"""``recalibrate``: check newly labelled rows, and let the estimator's correction follow them."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from sklaplace._base.bounds import given_support, parse_bounds
from sklaplace._base.recalibrated import RecalibratedClassifier, RecalibratedRegression
from sklaplace._base.regression_model import RegressionModel
from sklaplace._checks import check_weights, on_host
from sklaplace._data.class_weights import row_factors
from sklaplace._data.containers import require_rows
from sklaplace._data.fit_data import check_labels, check_values
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.rows import working_on
from sklaplace._data.tables import count_rows, take_rows
from sklaplace._data.time_units import fitted_unit
from sklaplace._likelihoods.recalibration.classes import ClassCorrection
from sklaplace._likelihoods.recalibration.targets import TargetCorrection
from sklaplace._unwrap import thaw


class RecalibrationMixin:
    """The fitted model stays as it is. Predictions are asked of ``_predictor``, which wraps it."""

    _model: Any
    _copy: Any
    _working: Any
    #: What ``recalibrate`` has learnt, if it has been called since ``fit``.
    _correction: Any = None

    def recalibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Follow newly labelled rows, without training.

        It corrects a regressor's level and width, or a classifier's base rates and confidence, as
        far as the rows show them to be off by more than chance. Every prediction then has the
        correction, until the next ``fit``.

        Call it whenever labels arrive, with each row once. The rows of a call count alike, and
        those of later calls count for more. Over many calls, a regressor's 90% intervals tend to
        cover 90% of the targets, however those change.

        Parameters
        ----------
        X : rows, as for ``predict``
            The model must not have trained on them.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their labels or targets.
        sample_weight : array-like of shape (n_samples,), default=None
            How many rows each row counts as.

        Returns
        -------
        self : object
            The estimator. If the call fails or is interrupted, it is left as it was.
        """
        check_is_fitted(self)
        with self._working():
            draft = self._copy()
            X, y, weights = self._labelled(X, y, sample_weight)
            with working_on(np.flatnonzero(weights)):
                draft._follow(*_positive(X, y, weights))
        self.__dict__ = draft.__dict__
        return self

    def _labelled(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the rows, with their checked targets and weights."""
        require_rows(X, n_features=vars(self).get("n_features_in_"))
        if y is None:
            raise ValueError("recalibrate needs the rows' labels, but y is None.")
        X, y, sample_weight = map(computed, paired(X, y, sample_weight))
        y = check_labels(y, "y") if is_classifier(self) else check_values(y, "y", fitted_unit(self))
        if (n_rows := count_rows(X := on_host(X))) != len(y):
            remedy = " For one record, pass [record]." * isinstance(X, dict)
            raise ValueError(f"X has {n_rows} rows, but y has {len(y)}.{remedy}")
        return X, y, check_weights(sample_weight, len(y))

    def _follow(self, X: Any, y: np.ndarray, weights: np.ndarray) -> None:
        """Set the correction of a draft, changing nothing that it shares with the estimator."""
        raise NotImplementedError


class RecalibratesClasses(RecalibrationMixin):
    """For one classifier, or for an ensemble, whose members all get the same correction."""

    @property
    def _predictor(self) -> Any:
        if self._correction is None:
            return self._model
        return RecalibratedClassifier(self._model, self._correction)

    def _follow(self, X: Any, y: np.ndarray, weights: np.ndarray) -> None:
        members = [member._copy() for member in getattr(self, "estimators_", [self])]
        labels = members[0]._model.trained.targets
        codes, factors = labels.encode(y), row_factors(labels.factors or [], y)
        for member in members:
            member._correction = None
        logs = np.array([member.predict_log_proba(X) for member in members])

        earlier = self._correction or ClassCorrection.none(logs.shape[-1])
        self._correction = earlier.following(logs, codes, weights, factors)
        if hasattr(self, "estimators_"):
            for member in members:
                member._correction = self._correction
            self.estimators_ = members


class RecalibratesTargets(RecalibrationMixin):
    """For one regressor, or for an ensemble, whose mixture is corrected as a whole."""

    _models: Any
    estimator: Any
    target_bounds: Any

    @property
    def _predictor(self) -> Any:
        if self._correction is None:
            return self._model
        return RecalibratedRegression(self._model, self._models()[0], self._correction)

    def _replace_models(self, models: list[RegressionModel]) -> None:
        """Put others in place of ``_models``."""
        (self._model,) = models

    def _stated_bounds(self) -> np.ndarray | None:
        """Return the bounds that the user gave, to this regressor or to one that it wraps."""
        pairs, inner = parse_bounds(self.target_bounds), thaw(self.estimator)
        if pairs is None and isinstance(inner, RecalibratesTargets):
            return inner._stated_bounds()
        return pairs

    def _follow(self, X: Any, y: np.ndarray, weights: np.ndarray) -> None:
        first = self._models()[0]
        targets = first.trained.targets
        targets.encode(y)
        if (pairs := self._stated_bounds()) is not None:
            given_support(pairs, y)
        if exposure := first.trained.exposure:  # A row without any says nothing.
            table = first.trained.encoding.encoder._table(X)
            exposed = exposure.to_learn_from(table, y, weights, "y") > 0
            X, y, weights = _positive(X, y, weights * exposed)
        first.require_possible(y)

        origin = targets.moments.mean.numpy()
        earlier = self._correction or TargetCorrection.none(first.noise.limits.low == 0, origin)
        strays, admitted = first.noise.support.straying(y, weights, earlier.strays)
        self._replace_models([_admitting(model, admitted) for model in self._models()])
        positive = self._models()[0].noise.limits.low == 0
        self._correction = replace(earlier.for_targets(positive), strays=strays)
        forecast = self._predictor.forecast(X)
        self._correction = self._correction.following(forecast, y, weights, targets.deviation)


def _positive(X: Any, y: np.ndarray, weights: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    kept = np.flatnonzero(weights)
    return (X, y, weights) if len(kept) == len(y) else (take_rows(X, kept), y[kept], weights[kept])


def _admitting(model: RegressionModel, y: np.ndarray) -> RegressionModel:
    """Give up the bounds and the whole numbers that the targets contradict."""
    atoms = model.atoms and model.atoms.loosened(y)
    return replace(model, noise=model.noise.loosened(y), atoms=atoms)
