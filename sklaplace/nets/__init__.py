"""Built-in networks: what ``estimator=None`` stands for."""

from sklaplace.nets._classifier import TabularNetClassifier
from sklaplace.nets._regressor import TabularNetRegressor

__all__ = ["TabularNetClassifier", "TabularNetRegressor"]
