"""The arguments of ``fit``, checked."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import assert_all_finite, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from sklaplace._checks import check_weights, on_host
from sklaplace._data.class_weights import ClassFactors, row_factors
from sklaplace._data.containers import require_complete, require_rows, require_training_rows
from sklaplace._data.cv import check_groups, find_holdout, group_codes
from sklaplace._data.doubtful_classes import warn_of_doubtful_classes
from sklaplace._data.examples import as_rates
from sklaplace._data.exposures import exposure_reader
from sklaplace._data.holdout import Holdout, dependence
from sklaplace._data.moments import Moments
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import Partitioned, computed, is_dask
from sklaplace._data.tables import count_rows, is_named, take_rows
from sklaplace._data.targets import Labels, Values
from sklaplace._data.time_units import fitted_unit, in_ticks, time_unit
from sklaplace._data.validation_rows import warn_if_not_new_groups, warn_if_unscaled
from sklaplace._data.wild_targets import drops_wild_targets, tame_validation, tame_weights


@dataclass(frozen=True)
class FitData:
    """Rows, targets, weights, groups and validation rows. Encoding checks the values in ``X``.

    Attributes
    ----------
    y
        One label a row, or float64 targets of shape ``(n, k)``.
    weights
        ``None`` where they are all 1.
    classes
        The labels that ``partial_fit`` was told of, if any.
    holdout
        What ``split_by`` made of ``groups`` and a ``cv``.
    factors
        What ``weighted_by`` has multiplied each class's ``weights`` by, if anything.
    unit
        The dtype whose ticks the targets count, if they were durations or dates.
    drops_wild
        Whether wild targets are left out.
    exposure, exposure_val
        Each row's, if the network has one. A row with none has weight zero, or is left out.
    """

    X: Any
    y: np.ndarray
    weights: np.ndarray | None = None
    X_val: Any = None
    y_val: Any = None
    classes: np.ndarray | None = None
    groups: np.ndarray | None = None
    groups_val: np.ndarray | None = None
    holdout: Holdout | None = None
    factors: ClassFactors | None = None
    unit: str | None = None
    drops_wild: bool = False
    exposure: np.ndarray | None = None
    exposure_val: np.ndarray | None = None

    @classmethod
    def checked(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        classes: Any = None,
        groups: Any = None,
        groups_val: Any = None,
    ) -> "FitData":
        """Check what a classifier's or a regressor's ``fit`` was given.

        The rows of wild targets get weight zero.
        """
        name, classifier = type(estimator).__name__, is_classifier(estimator)
        require_training_rows(name, X, y)
        require_rows(X_val, "X_val")
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val go together: pass both, or neither.")
        if groups_val is not None and X_val is None:
            raise ValueError("groups_val labels the rows of X_val, but there is no X_val.")
        if classes is not None and not classifier:
            raise ValueError(f"classes is for classifiers; {name} takes none.")
        X, y, sample_weight, groups, X_val, y_val, groups_val = paired(
            X, y, sample_weight, groups, validation=(X_val, y_val, groups_val)
        )
        y, X_val, y_val = map(computed, (y, X_val, y_val))
        unit = None if classifier else _unit_for(estimator, y)
        check: Any = check_labels if classifier else partial(check_values, unit=unit)
        y = check(y, "y")
        if not is_dask(X) and (n_rows := count_rows(X)) and not is_named(X):
            check_consistent_length(range(n_rows), y)  # Or else the weights would be blamed.
        groups = check_groups(groups, len(y))
        if y_val is not None:
            y_val = check(y_val, "y_val")
            if (n_rows := count_rows(X_val)) != len(y_val):
                raise ValueError(f"X_val has {n_rows} rows, but y_val has {len(y_val)}.")
            warn_if_unscaled(X, X_val)
            groups_val = check_groups(groups_val, len(y_val), "groups_val")
            warn_if_not_new_groups(groups, groups_val)
        weights = check_weights(computed(sample_weight), len(y))
        if (mean := weights[weights > 0].mean()) < 0.1:
            warnings.warn(
                f"sample_weight averages {mean:.2g}. A weight counts rows, so the model takes its "
                f"data for {weights.sum():.2g} row(s), and its uncertainty will be wrong. If the "
                "weights are only relative, divide them by their mean.",
                stacklevel=3,
            )
        exposure = exposure_val = None
        if read := exposure_reader(estimator):
            exposure = read(X := computed(X), y, weights, name="y")[1]
            weights = weights * (exposure > 0)
            if y_val is not None:
                exposure_val = read(X_val, y_val, np.ones(len(y_val)), name="y_val")[1]
        drops_wild = not classifier and drops_wild_targets(estimator)
        if classifier:
            warn_of_doubtful_classes(X, y)
        elif drops_wild:
            weights = tame_weights(X, y, weights, exposure)
        if y_val is not None:
            rest = np.arange(len(y_val))
            if drops_wild and y_val.shape[1] == y.shape[1]:
                lengths = None if exposure is None else np.r_[exposure_val, exposure[weights > 0]]
                rest = tame_validation(X_val, y_val, y[weights > 0], lengths)
            if exposure_val is not None:
                exposure_val = exposure_val[rest := rest[exposure_val[rest] > 0]]
            if len(rest) < len(y_val):
                X_val, y_val = take_rows(X_val, rest), y_val[rest]
                groups_val = None if groups_val is None else groups_val[rest]
        classes = None if classes is None else check(on_host(classes), "classes")
        uneven = None if (weights == 1).all() else weights
        handling: dict[str, Any] = {"unit": unit, "drops_wild": drops_wild}
        handling |= {"exposure": exposure, "exposure_val": exposure_val}
        return cls(X, y, uneven, X_val, y_val, classes, groups, groups_val, **handling)

    @property
    def classifier(self) -> bool:
        """Whether ``y`` has labels."""
        return self.y.ndim == 1

    @property
    def row_weights(self) -> np.ndarray:
        """``weights`` as an array, even where they are all 1."""
        return np.ones(len(self.y)) if self.weights is None else self.weights

    @property
    def counts(self) -> np.ndarray:
        """The weights as they were given, without any class's factor."""
        return self.row_weights / (1 if self.factors is None else row_factors(self.factors, self.y))

    @cached_property
    def kept(self) -> np.ndarray | None:
        """The positions of the rows of positive weight, or ``None`` if that is all of them."""
        return None if self.weights is None or self.weights.all() else np.flatnonzero(self.weights)

    def loaded(self, *, lazily: bool = False) -> "FitData":
        """Bring Dask rows into this process, or ``lazily`` leave them in their partitions."""
        X = Partitioned.of(self.X) if lazily and is_dask(self.X) else computed(self.X)
        if not (is_named(X) or hasattr(X, "shape") or isinstance(X, list | tuple)):
            X = np.asarray(X) if hasattr(X, "__array__") else X
        return self if is_named(X) else self.with_rows(X)

    def with_rows(self, X: Any) -> "FitData":
        """Put another form of the same rows in place of ``X``."""
        check_consistent_length(X, self.y)
        return replace(self, X=X)

    def weighted_by(self, factors: ClassFactors | None) -> "FitData":
        """Weigh the classes, among the validation rows too, or else tuning would undo it."""
        if factors is None:
            return self
        weights = row_factors(factors, self.y) * self.row_weights
        return replace(self, weights=None if (weights == 1).all() else weights, factors=factors)

    @property
    def weights_val(self) -> np.ndarray | None:
        """The weights of the validation rows, which only their classes give them."""
        return None if self.factors is None else row_factors(self.factors, self.y_val)

    def positive(self) -> "FitData":
        """Drop the rows of weight zero."""
        if self.kept is None or self.weights is None:
            return self
        X, weights = take_rows(self.X, self.kept), self.weights[self.kept]
        return replace(
            self,
            X=X,
            y=self.y[self.kept],
            weights=weights if (weights != 1).any() else None,
            groups=None if self.groups is None else self.groups[self.kept],
            holdout=self.holdout and self.holdout.take(self.kept),
            exposure=None if self.exposure is None else self.exposure[self.kept],
        )

    def split_by(self, cv: Any, seed: int) -> "FitData":
        """Decide which rows are held out, from ``cv`` and the groups."""
        holdout = find_holdout(cv, self.X, self.y, self.groups, self.row_weights, seed)
        return replace(self, holdout=holdout)

    def validation_holdout(self) -> Holdout | None:
        """Return how the validation rows depend on each other, if they or the others do."""
        if self.groups_val is not None:
            return Holdout.unsplit(len(self.y_val), group_codes(self.groups_val))
        return dependence(self.holdout) and Holdout.unsplit(len(self.y_val))

    def targets(self) -> Any:
        """Return the ``Labels`` or the unscaled ``Values`` of the rows of positive weight."""
        kept = slice(None) if self.kept is None else self.kept
        if self.classifier:
            classes = np.unique(self.y[kept] if self.classes is None else self.classes)
            return Labels(classes, self.factors)
        weights, k = None if self.weights is None else self.weights[kept], self.y.shape[1]
        y = self.y[kept]
        if self.exposure is not None:
            y, weights = as_rates(y, self.row_weights[kept], self.exposure[kept])
        return Values(np.zeros(k), np.ones(k), Moments.of_arrays(y, weights))


def check_labels(y: Any, name: str) -> np.ndarray:
    """Return one label a row."""
    require_complete(y, name)
    y = column_or_1d(y, warn=True, input_name=name)
    if not len(y):
        raise ValueError(f"Found {name} with 0 sample(s); at least one row is required.")
    if y.dtype.kind == "O" and not all(isinstance(label, str | int | float) for label in y):
        raise ValueError(f"Unknown label type: {name} has a missing or unusable label.")
    assert_all_finite(y, input_name=name)
    check_classification_targets(y)
    return np.asarray(y)


def check_values(y: Any, name: str, unit: str | None = None) -> np.ndarray:
    """Return float64 targets, ``(n, k)``. Durations and dates become ticks of the ``unit``."""
    require_complete(y, name)
    y = in_ticks(y, unit, name)
    try:
        values = check_array(y, ensure_2d=False, dtype=np.float64, input_name=name)
    except ValueError as error:
        if "could not convert" not in str(error):
            raise
        raise ValueError(f"{name} must be numeric, or use a classifier: {error}") from error
    return np.asarray(values).reshape(len(values), -1)


def _unit_for(estimator: Any, y: Any) -> str | None:
    """Return the unit to fit in: the estimator's, or that of a frozen model in it, or ``y``'s."""
    unit = fitted_unit(estimator)
    while unit is None and (estimator := getattr(estimator, "estimator", None)) is not None:
        unit = fitted_unit(estimator) if isinstance(estimator, FrozenEstimator) else None
    return unit or time_unit(y)
