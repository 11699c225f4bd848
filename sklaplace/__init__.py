"""Honest uncertainty for neural networks, behind scikit-learn's interface."""

from sklaplace import (
    datasets,
    diagnostics,
    experiments,
    kernels,
    metrics,
    model_selection,
    nets,
    plots,
    preprocessing,
    scorers,
)
from sklaplace._methods.duq.estimator import DUQClassifier
from sklaplace._methods.ensemble.estimators import DeepEnsembleClassifier, DeepEnsembleRegressor
from sklaplace._methods.gp.deep_kernel import DeepKernelClassifier, DeepKernelRegressor
from sklaplace._methods.gp.residual_estimators import ResidualGPClassifier, ResidualGPRegressor
from sklaplace._methods.gp.svgp import SVGPClassifier, SVGPRegressor
from sklaplace._methods.laplace.estimators import LaplaceClassifier, LaplaceRegressor
from sklaplace._methods.laplace.icla import ICLAClassifier
from sklaplace._methods.map import MAPClassifier, MAPRegressor
from sklaplace._methods.novelty.detector import NoveltyDetector
from sklaplace._methods.rgpr.estimators import RGPRClassifier, RGPRRegressor
from sklaplace._methods.swag.estimators import SWAGClassifier, SWAGRegressor
from sklaplace._saving import format2_novelty as _format2_novelty  # noqa: F401  For its tag.
from sklaplace._saving import format2_regression as _format2  # noqa: F401  It registers its tags.
from sklaplace._saving.tags import publish as _publish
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
    "experiments",
    "kernels",
    "metrics",
    "model_selection",
    "nets",
    "plots",
    "scorers",
    "unwrap",
]

for _module in (datasets, experiments, metrics, model_selection, nets, plots, preprocessing):
    _publish(_module.__name__)
_publish(__name__)
