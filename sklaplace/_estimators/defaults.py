"""The Gaussian estimators that a method on top of a base uses when it is given only a net."""

from sklaplace._estimators.laplace import LaplaceClassifier, LaplaceRegressor

DEFAULT_CLASSIFIER = LaplaceClassifier
DEFAULT_REGRESSOR = LaplaceRegressor
