"""scikit-learn's mixins, with a ``score`` that reads its arguments as ``fit`` does."""

from typing import Any

from sklearn import base
from sklearn.metrics import accuracy_score, r2_score

from sklaplace._data.containers import require_complete
from sklaplace._data.exposures import require_exposure
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.time_units import fitted_unit, in_ticks


class ClassifierMixin(base.ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of ``predict(X)`` against ``y``, weighted by ``sample_weight``."""
        predicted, y, weights = _predicted(self, X, y, sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=weights))


class RegressorMixin(base.RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of ``predict(X)`` against ``y``, weighted by ``sample_weight``."""
        predicted, y, weights = _predicted(self, X, y, sample_weight)
        return float(r2_score(y, predicted, sample_weight=weights))


def _predicted(model: Any, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    X, y, sample_weight = paired(X, y, sample_weight)
    require_complete(y := computed(y), "y")
    if base.is_regressor(model):
        y = in_ticks(y, fitted_unit(model), "y")
        require_exposure(model, X, y, sample_weight)
    return computed(model.predict(X)), y, computed(sample_weight)
