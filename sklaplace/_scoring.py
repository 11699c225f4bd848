"""scikit-learn's mixins, with a ``score`` that takes tensors from any device, as ``fit`` does."""

from typing import Any

from sklearn import base

from sklaplace._checks import on_host


class ClassifierMixin(base.ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of ``predict(X)`` against ``y``, weighted by ``sample_weight``."""
        return float(super().score(X, on_host(y), on_host(sample_weight)))


class RegressorMixin(base.RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of ``predict(X)`` against ``y``, weighted by ``sample_weight``."""
        return float(super().score(X, on_host(y), on_host(sample_weight)))
