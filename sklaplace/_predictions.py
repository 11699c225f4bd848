"""Ask any library's fitted estimator for probabilities, distributions or scores, and check them."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.compose import TransformedTargetRegressor
from torch import Tensor

from sklaplace._data.exposures import require_exposure
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.tables import count_rows
from sklaplace._data.time_units import fitted_unit, in_ticks
from sklaplace._unwrap import unwrap

from . import metrics
from .metrics._targets import as_targets, check_same_shape
from .metrics._validation import check_labels

# The levels whose quantiles cut the CRPS's integral into pieces, closer together in the tails.
_CUTS = np.r_[1e-6, np.sin(np.pi / 2 * (np.arange(30) + 0.5) / 30) ** 2, 1 - 1e-6]
_N_NODES = 4

#: The methods that can score a target, best first. sklaplace's own knows where it holds mass.
LOG_SCORES = ("_log_score", "logpdf", "logpmf")


def labelled(model: Any, X: Any, y: Any, sample_weight: Any = None) -> tuple[Any, Any, Any, Any]:
    """Return ``unwrap(model, X)``, and then targets in that estimator's unit, and weights."""
    X, y, sample_weight = paired(X, y, sample_weight)
    estimator, X = unwrap(model, X)
    if unit := fitted_unit(estimator):
        y = in_ticks(computed(y), unit, "y")
    require_exposure(estimator, X, y, sample_weight)
    return estimator, X, y, sample_weight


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


@dataclass(frozen=True)
class Forecast:
    """What ``predict_distribution`` returned, read with SciPy's names. Results are ``(n, k)``."""

    distribution: Any
    shape: tuple[int, ...]

    @property
    def is_gaussian(self) -> bool:
        """Whether it is known to be Gaussian, so that closed forms apply."""
        return bool(getattr(self.distribution, "_is_gaussian", False))

    def quantiles(self, levels: Any) -> np.ndarray:
        """Return ``(n, k, n_levels)`` quantiles."""
        values = self.distribution.ppf(np.reshape(levels, (-1,) + (1,) * len(self.shape)))
        return np.moveaxis(np.reshape(values, (len(levels), self.shape[0], -1)), 0, -1)

    def log_score(self, y: Any) -> np.ndarray:
        """Return the log of the density or of the mass at each target."""
        name = next(name for name in LOG_SCORES if hasattr(self.distribution, name))
        return self._at(name, self._checked(y))

    def cdf(self, values: np.ndarray) -> np.ndarray:
        """Return P(Y ≤ value), for values that end in ``(n, k)``."""
        return self._at("cdf", values)

    def cdf_and_mass(self, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return P(Y ≤ y) and P(Y = y)."""
        truth = self._checked(y)
        has_atoms = hasattr(self.distribution, "pmf")
        return self._at("cdf", truth), self._at("pmf", truth) if has_atoms else np.zeros_like(truth)

    def crps(self, y: Any) -> np.ndarray:
        """Return ∫ (F(t) − [t ≥ y])² dt, by Gauss-Legendre rules between quantiles and ``y``.

        The quantile function jumps between modes and between whole numbers, so a mean of pinball
        losses would need far more quantiles. ``F`` changes little within a piece, and is cheap.
        """
        truth = self._checked(y)
        cuts = np.sort([*np.moveaxis(self.quantiles(_CUTS), -1, 0), truth], axis=0)
        starts, widths = cuts[:-1], np.diff(cuts, axis=0)
        total = np.zeros_like(truth)
        for node, weight in zip(*np.polynomial.legendre.leggauss(_N_NODES), strict=True):
            gaps = self._at("cdf", starts + widths * (node + 1) / 2) - (starts >= truth)
            total += weight / 2 * (widths * gaps**2).sum(axis=0)
        return total

    def _checked(self, y: Any) -> np.ndarray:
        truth = as_targets(y, "y_true")
        check_same_shape(as_targets(np.zeros(self.shape), "y_mean"), "y_mean", truth, "y_true")
        return truth

    def _at(self, method: str, values: np.ndarray) -> np.ndarray:
        """Call a method on values that end in ``(n, k)``, whichever shape the distribution has."""
        result = getattr(self.distribution, method)(values.reshape(values.shape[:-2] + self.shape))
        return np.asarray(result, dtype=np.float64).reshape(values.shape)


def forecast(estimator: Any, X: Any, *one_of: str) -> Forecast | None:
    """Return ``predict_distribution(X)``, or None if there is none that can be read.

    It must hold a distribution for each row, with ``ppf`` and one of the named methods, if any.
    """
    if not callable(getattr(estimator, "predict_distribution", None)):
        return None
    try:
        distribution = estimator.predict_distribution(X)
    except NotImplementedError:
        return None
    if not hasattr(distribution, "ppf"):
        return None
    if one_of and not any(hasattr(distribution, name) for name in one_of):
        return None
    # The cdf is the cheaper: a quantile may need a search.
    shape = np.shape(getattr(distribution, "cdf", distribution.ppf)(0.5))
    return Forecast(distribution, shape) if len(shape) in (1, 2) else None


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
        return _copied(outliers)
    rows = outliers(_copied(X))
    if not count_rows(rows):
        raise ValueError(f"The generator of {asker} returned no rows.")
    return rows


def _copied(rows: Any) -> Any:
    return deepcopy(rows.detach() if isinstance(rows, Tensor) else rows)
