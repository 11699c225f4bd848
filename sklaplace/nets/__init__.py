"""Built-in networks, which ``estimator=None`` stands for, and ways to train or freeze any other."""

from sklaplace.nets._freeze import freeze
from sklaplace.nets._penalties import ACET, FisherPenalty, OutlierExposure
from sklaplace.nets._sam import SAM
from sklaplace.nets._tabular.classifier import TabularNetClassifier
from sklaplace.nets._tabular.regressor import TabularNetRegressor

__all__ = [
    "ACET",
    "SAM",
    "FisherPenalty",
    "OutlierExposure",
    "TabularNetClassifier",
    "TabularNetRegressor",
    "freeze",
]
