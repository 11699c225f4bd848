"""Built-in networks, which ``estimator=None`` stands for, and ways to train any network."""

from sklaplace.nets._classifier import TabularNetClassifier
from sklaplace.nets._penalties import ACET, FisherPenalty, OutlierExposure
from sklaplace.nets._regressor import TabularNetRegressor
from sklaplace.nets._sam import SAM

__all__ = [
    "ACET",
    "SAM",
    "FisherPenalty",
    "OutlierExposure",
    "TabularNetClassifier",
    "TabularNetRegressor",
]
