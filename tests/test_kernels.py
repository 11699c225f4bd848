"""The double-sided cubic spline as a scikit-learn kernel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct, WhiteKernel

from sklaplace.kernels import DoubleSidedCubicSpline

X, Y = np.split(np.random.default_rng(0).normal(size=(12, 3)), [7])


def test_it_is_the_covariance_of_many_relu_features():
    step = 1e-3
    kinks = np.arange(step / 2, 4, step)

    def features(rows):
        both = np.c_[rows, -rows][:, :, None]
        return np.maximum(both - kinks, 0).reshape(len(rows), -1) * np.sqrt(step / 3)

    kernel = DoubleSidedCubicSpline(2.5)
    assert_allclose(kernel(X, Y), 2.5 * features(X) @ features(Y).T, atol=1e-5)
    assert_allclose(kernel(X), 2.5 * features(X) @ features(X).T, atol=1e-5)
    assert_allclose(kernel.diag(X), kernel(X).diagonal())


@pytest.mark.parametrize(
    "kernel",
    [
        DoubleSidedCubicSpline(0.7),
        DoubleSidedCubicSpline(0.7) * DotProduct(2.0) + DoubleSidedCubicSpline(3.0) ** 2,
        DoubleSidedCubicSpline(0.7, "fixed") + WhiteKernel(),
    ],
    ids=["alone", "combined", "fixed"],
)
def test_the_gradient_matches_differences(kernel):
    def at(shift):
        return clone(kernel).clone_with_theta(kernel.theta + shift)(X)

    differences = [(at(h) - at(-h)) / 2e-6 for h in 1e-6 * np.eye(len(kernel.theta))]
    assert_allclose(kernel(X, eval_gradient=True)[1], np.dstack(differences), rtol=1e-6, atol=1e-8)


def test_scikit_learn_tunes_it_and_the_variance_grows_cubically():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, size=(60, 1))
    kernel = DoubleSidedCubicSpline(1e-2) + WhiteKernel()
    model = GaussianProcessRegressor(kernel).fit(x, x[:, 0] ** 2 + 0.1 * rng.normal(size=60))
    assert model.kernel_.k1.variance > 0.5
    mean, std = model.predict([[1.0], [1e4], [1e5]], return_std=True)
    assert mean[0] == pytest.approx(1, abs=0.1)
    assert (std[2] / std[1]) ** 2 == pytest.approx(1000, rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DoubleSidedCubicSpline(-1.0)(X), "variance must be"),
        (lambda: DoubleSidedCubicSpline()(X, Y[:, :2]), "3 columns"),
        (lambda: DoubleSidedCubicSpline()(X[0]), "shape"),
        (lambda: DoubleSidedCubicSpline()(X, Y, eval_gradient=True), "omit Y"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
