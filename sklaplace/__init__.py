"""Honest uncertainty for neural networks, behind scikit-learn's interface."""

from sklaplace import datasets, diagnostics, kernels, metrics, nets, plots, scorers
from sklaplace._estimators.duq import DUQClassifier
from sklaplace._estimators.ensemble.classifier import DeepEnsembleClassifier
from sklaplace._estimators.ensemble.regressor import DeepEnsembleRegressor
from sklaplace._estimators.gp.deep_kernel import DeepKernelClassifier, DeepKernelRegressor
from sklaplace._estimators.gp.residual_classifier import ResidualGPClassifier
from sklaplace._estimators.gp.residual_regressor import ResidualGPRegressor
from sklaplace._estimators.gp.svgp import SVGPClassifier, SVGPRegressor
from sklaplace._estimators.icla import ICLAClassifier
from sklaplace._estimators.laplace import LaplaceClassifier, LaplaceRegressor
from sklaplace._estimators.map import MAPClassifier, MAPRegressor
from sklaplace._estimators.novelty.detector import NoveltyDetector
from sklaplace._estimators.rgpr import RGPRClassifier, RGPRRegressor
from sklaplace._estimators.swag import SWAGClassifier, SWAGRegressor
from sklaplace._unwrap import unwrap
from sklaplace.preprocessing import TabularEncoder

__version__ = "0.1.0"

__all__ = [
    "DUQClassifier",
    "DeepEnsembleClassifier",
    "DeepEnsembleRegressor",
    "DeepKernelClassifier",
    "DeepKernelRegressor",
    "ICLAClassifier",
    "LaplaceClassifier",
    "LaplaceRegressor",
    "MAPClassifier",
    "MAPRegressor",
    "NoveltyDetector",
    "RGPRClassifier",
    "RGPRRegressor",
    "ResidualGPClassifier",
    "ResidualGPRegressor",
    "SVGPClassifier",
    "SVGPRegressor",
    "SWAGClassifier",
    "SWAGRegressor",
    "TabularEncoder",
    "datasets",
    "diagnostics",
    "kernels",
    "metrics",
    "nets",
    "plots",
    "scorers",
    "unwrap",
]
