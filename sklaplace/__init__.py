"""Honest uncertainty for neural networks, behind scikit-learn's interface."""

from sklaplace import datasets, metrics, nets, plots, scorers
from sklaplace._estimators.icla import ICLAClassifier
from sklaplace._estimators.laplace import LaplaceClassifier, LaplaceRegressor
from sklaplace._estimators.rgpr import RGPRClassifier, RGPRRegressor
from sklaplace._unwrap import unwrap
from sklaplace.preprocessing import TabularEncoder

__version__ = "0.1.0"

__all__ = [
    "ICLAClassifier",
    "LaplaceClassifier",
    "LaplaceRegressor",
    "RGPRClassifier",
    "RGPRRegressor",
    "TabularEncoder",
    "datasets",
    "metrics",
    "nets",
    "plots",
    "scorers",
    "unwrap",
]
