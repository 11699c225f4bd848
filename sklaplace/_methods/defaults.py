"""The Gaussian estimators that a method on top of a base uses when it is given only a net."""

from sklaplace._methods.laplace.estimators import LaplaceClassifier, LaplaceRegressor

DEFAULT_CLASSIFIER = LaplaceClassifier
DEFAULT_REGRESSOR = LaplaceRegressor
