"""Honest uncertainty for neural networks, behind scikit-learn's interface."""

from sklaplace import datasets, kernels, metrics, nets, plots, scorers
from sklaplace._estimators.gp.deep_kernel import DeepKernelClassifier, DeepKernelRegressor
from sklaplace._estimators.gp.residual import ResidualGPClassifier, ResidualGPRegressor
from sklaplace._estimators.gp.svgp import SVGPClassifier, SVGPRegressor
from sklaplace._estimators.icla import ICLAClassifier
from sklaplace._estimators.laplace import LaplaceClassifier, LaplaceRegressor
from sklaplace._estimators.rgpr import RGPRClassifier, RGPRRegressor
from sklaplace._unwrap import unwrap
from sklaplace.preprocessing import TabularEncoder

__version__ = "0.1.0"

__all__ = [
    "DeepKernelClassifier",
    "DeepKernelRegressor",
    "ICLAClassifier",
    "LaplaceClassifier",
    "LaplaceRegressor",
    "RGPRClassifier",
    "RGPRRegressor",
    "ResidualGPClassifier",
    "ResidualGPRegressor",
    "SVGPClassifier",
    "SVGPRegressor",
    "TabularEncoder",
    "datasets",
    "kernels",
    "metrics",
    "nets",
    "plots",
    "scorers",
    "unwrap",
]
