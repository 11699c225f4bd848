"""The Gaussian processes against scikit-learn's, and against dense formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from sklaplace import (
    DeepKernelRegressor,
    ResidualGPClassifier,
    ResidualGPRegressor,
    SVGPClassifier,
    SVGPRegressor,
)
from sklaplace._data.fit_data import FitData
from sklaplace.kernels import DoubleSidedCubicSpline
from tests.support import assert_drawn_from, frozen_net, make_data, make_net, quick_builtin

NOISE = 0.3
X, y = make_data("one_target", 50)
NEW = 1.5 * make_data(n=20, seed=1)[0]
scaled = StandardScaler().fit(X).transform


def padded(rows):
    """Return what the encoder makes of clean numbers."""
    return np.c_[scaled(rows), np.zeros((len(rows), 2))]


def exact(kernel, z, residuals, new, *, tune=False):
    """Return scikit-learn's mean and variance, with the kernel in units of the residuals."""
    unit = np.sqrt(np.mean(residuals**2))
    options = {} if tune else {"optimizer": None}
    gp = GaussianProcessRegressor(kernel, alpha=(NOISE / unit) ** 2, **options)
    mean, std = gp.fit(z, residuals / unit).predict(new, return_std=True)
    return unit * mean, (unit * std) ** 2


def hyperparameters(model):
    return model._model.posterior.processes.processes[0].prior.theta.exp().numpy()


def assert_latent(model, rows, mean, variance, tolerance=1e-5):
    latent = model.predict_latent(rows)
    assert_allclose(latent.mean[:, 0], mean, atol=tolerance)
    assert_allclose(latent.variance[:, 0], variance, rtol=10 * tolerance, atol=1e-7)


def test_svgp_with_every_row_inducing_is_the_exact_process():
    model = SVGPRegressor(noise=NOISE, max_iter=5).fit(X, y)
    variance, *lengths = hyperparameters(model)
    kernel = variance * Matern(lengths, nu=2.5)
    mean, variance = exact(kernel, padded(X), y - y.mean(), padded(NEW))
    assert model.n_inducing_ == len(X)
    assert_latent(model, NEW, y.mean() + mean, variance)
    assert_allclose(model.predict(NEW, return_std=True)[1] ** 2, variance + NOISE**2, rtol=1e-4)


def one_column():
    rng = np.random.default_rng(0)
    x = StandardScaler().fit_transform(rng.uniform(size=(30, 1)))
    return x, np.sin(3 * x[:, 0]) + NOISE * rng.normal(size=30), np.linspace(-2, 2, 9)[:, None]


@pytest.mark.thorough
def test_svgp_finds_the_hyperparameters_of_the_exact_process():
    x, target, new = one_column()
    model = SVGPRegressor(kernel="rbf", noise=NOISE, max_iter=600).fit(x, target)
    mean, variance = exact(1.0 * RBF(), x, target - target.mean(), new, tune=True)
    assert_latent(model, new, target.mean() + mean, variance, tolerance=0.02)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("rbf", 1.0 * RBF()),
        ("matern", 1.0 * Matern(nu=2.5)),
        (1.0 * Matern(nu=1.5), 1.0 * Matern(nu=1.5)),
    ],
    ids=str,
)
def test_the_residual_process_is_tuned_as_scikit_learns_is(ours, theirs):
    x, target, new = one_column()
    line = LinearRegression().fit(x, target)
    model = ResidualGPRegressor(LinearRegression(), kernel=ours, residuals="training", noise=NOISE)
    mean, variance = exact(theirs, x, target - line.predict(x), new, tune=True)
    assert_latent(model.fit(x, target), new, line.predict(new) + mean, variance, tolerance=3e-3)


def test_gp_dscs_over_a_net_is_scikit_learns_with_the_spline():
    net = frozen_net("one_target", X, y)
    model = ResidualGPRegressor(net, kernel="dscs", residuals="training", noise=NOISE).fit(X, y)
    residuals = y - net.predict(X)[:, 0]
    kernel = DoubleSidedCubicSpline(hyperparameters(model)[0])
    mean, variance = exact(kernel, scaled(X), residuals, scaled(NEW))
    assert_latent(model, NEW, net.predict(NEW)[:, 0] + mean, variance)


def test_rio_adds_a_kernel_on_the_out_of_fold_predictions():
    tree, folds = DecisionTreeRegressor(max_depth=3, random_state=0), KFold(4)
    model = ResidualGPRegressor(tree, cv=folds, noise=NOISE).fit(X, y)
    unseen, final = cross_val_predict(tree, X, y, cv=folds), tree.fit(X, y).predict(NEW)
    first, *lengths, second, length = hyperparameters(model)
    kernel = first * RBF([*lengths, np.inf]) + second * RBF([*[np.inf] * 6, length])
    z, new = (
        np.c_[padded(rows), (outputs - unseen.mean()) / unseen.std()]
        for rows, outputs in ((X, unseen), (NEW, final))
    )
    mean, variance = exact(kernel, z, y - unseen, new)
    assert_latent(model, NEW, final + mean, variance)


@pytest.mark.parametrize("base", [LinearRegression(), quick_builtin(False)], ids=["line", "net"])
def test_a_scikit_learn_kernel_has_a_length_scale_for_each_column(base):
    kernel = RBF([1, 2, 3, 4], "fixed")
    model = ResidualGPRegressor(base, kernel=kernel, residuals="training", noise=NOISE).fit(X, y)
    seen, new = (model.estimator_.predict(rows).ravel() for rows in (X, NEW))
    mean, variance = exact(kernel, scaled(X), y - seen, scaled(NEW))
    assert_latent(model, NEW, new + mean, variance)


def test_inducing_points_give_the_formulas_of_titsias():
    kernel, line = ConstantKernel(1, "fixed") * RBF(2, "fixed"), LinearRegression().fit(X, y)
    model = ResidualGPRegressor(
        FrozenEstimator(line), kernel=kernel, residuals="training", n_inducing=12, noise=NOISE
    ).fit(X, y)
    points, residuals = (
        model._model.posterior.processes.processes[0].prior.points.numpy(),
        y - line.predict(X),
    )
    kernel = np.mean(residuals**2) * kernel
    own, seen, new = kernel(points), kernel(points, scaled(X)), kernel(points, scaled(NEW))
    inverse = np.linalg.inv(own + seen @ seen.T / NOISE**2)
    mean = new.T @ inverse @ seen @ residuals / NOISE**2
    covariance = kernel(scaled(NEW)) - new.T @ (np.linalg.inv(own) - inverse) @ new
    assert model.n_inducing_ == 12
    assert_latent(model, NEW, line.predict(NEW) + mean, np.diag(covariance))
    assert_between_rows(model, line.predict(NEW) + mean, covariance)


def test_inference_is_exact_up_to_2000_rows():
    rows, target = make_data("one_target", 2001)
    model = ResidualGPRegressor(LinearRegression(), kernel=RBF(1, "fixed"), noise=NOISE)
    assert model.fit(rows[1:], target[1:]).n_inducing_ == 2000
    assert model.fit(rows, target).n_inducing_ == 512


def test_rows_are_left_out_as_a_refit_would():
    line = FrozenEstimator(LinearRegression().fit(X, y))
    kernel = ConstantKernel(1, "fixed") * RBF(2, "fixed")
    model = ResidualGPRegressor(line, kernel=kernel, residuals="training", noise=NOISE).fit(X, y)
    unseen = model._model.posterior.held_out(
        model._context_for(FitData.checked(model, X, y)), model._model.likelihood
    )
    row, residuals = unseen.examples.rows.index[0], y - line.predict(X)
    gp = GaussianProcessRegressor(np.mean(residuals**2) * kernel, alpha=NOISE**2, optimizer=None)
    gp.fit(np.delete(scaled(X), row, 0), np.delete(residuals, row))
    mean, std = gp.predict(scaled(X[[row]]), return_std=True)
    found = y.mean() + y.std() * float(unseen.latent.mean[0, 0])
    assert found == pytest.approx(line.predict(X[[row]])[0] + mean[0], abs=1e-5)
    assert y.var() * float(unseen.latent.variance[0, 0]) == pytest.approx(std[0] ** 2, rel=1e-4)


def test_a_deep_kernel_is_the_exact_process_on_its_features():
    net = frozen_net("one_target", X, y)
    model = DeepKernelRegressor(net, noise=NOISE, max_iter=5).fit(X, y)
    module = net.estimator.module_

    def hidden(rows):
        for layer in (module.first, module.second):
            rows = np.tanh(rows @ layer.weight.detach().numpy().T + layer.bias.detach().numpy())
        return rows

    centre, outputs = hidden(X).mean(0), StandardScaler().fit(net.predict(X))
    _, sizes, axes = np.linalg.svd((hidden(X) - centre) / np.sqrt(len(X)))
    z, new = (
        np.c_[
            (hidden(rows) - centre) @ axes.T / np.linalg.norm(sizes),
            outputs.transform(net.predict(rows)),
        ]
        for rows in (X, NEW)
    )
    variance, *lengths = hyperparameters(model)
    mean, variance = exact(variance * RBF(lengths), z, y - y.mean(), new)
    assert_latent(model, NEW, y.mean() + mean, variance, tolerance=1e-3)


def test_joint_training_moves_a_copy_of_the_net():
    def moved(rate):
        model = DeepKernelRegressor(make_net("one_target"), max_iter=5, net_learning_rate=rate)
        used, trained = model.fit(X, y)._model.trained.network.module, model.net_.module_
        return float((used.first.weight - trained.first.weight.detach()).abs().max())

    assert moved(0) == 0
    assert moved(0.01) > 0.01


def best_gaussian(K, prior_mean, labels):
    """Return the variational optimum for one logit, by quadrature and fixed-point steps."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    mean, covariance = prior_mean, K
    for _ in range(200):
        p = expit(mean[:, None] + np.sqrt(covariance.diagonal())[:, None] * nodes)
        slope, curvature = (v @ weights / weights.sum() for v in (labels[:, None] - p, p * (1 - p)))
        covariance = np.linalg.solve(np.eye(len(K)) + K * curvature, K)
        mean = mean + 0.5 * covariance @ (slope - np.linalg.solve(K, mean - prior_mean))
    return mean, covariance.diagonal()


def test_svgp_reaches_the_variational_optimum_for_two_classes():
    labels = make_data("binary", 50)[1]
    model = SVGPClassifier(max_iter=10).fit(X, labels)
    variance, *lengths = hyperparameters(model)
    K = variance * Matern(lengths, nu=2.5)(padded(X))
    assert_latent(model, X, *best_gaussian(K, np.zeros(50), labels), tolerance=0.02)


@pytest.mark.parametrize("bounds", ["fixed", (0.1, 10)], ids=["fixed", "tuned"])
def test_the_residual_classifier_has_the_logits_as_its_prior_mean(bounds):
    labels = make_data("one_logit", 50)[1]
    net = frozen_net("one_logit", X, labels)
    kernel = ConstantKernel(2, bounds) * RBF(1.5, "fixed")
    model = ResidualGPClassifier(net, kernel=kernel, residuals="training", max_iter=10)
    K = kernel.clone_with_theta(np.log(hyperparameters(model.fit(X, labels))))(scaled(X))
    logits = net.estimator.forward(X).numpy().ravel()
    assert_latent(model, X, *best_gaussian(K, logits, labels), tolerance=0.01)


def test_the_residual_classifier_learns_what_the_net_missed():
    # The leave-one-out outputs of an untrained net give the labels away, which must not mislead.
    (rows, labels), test = make_data(n=300), make_data(n=2000, seed=1)
    net = frozen_net("multiclass", rows, labels, lr=1e-9, max_epochs=1)
    model = ResidualGPClassifier(net, n_inducing=32, max_iter=100).fit(rows, labels)
    assert net.score(*test) < 0.5
    assert model.score(*test) > LogisticRegression().fit(rows, labels).score(*test) - 0.03


def test_intervals_hold_over_a_model_that_overfits_resampled_rows():
    rows, target = make_data("one_target", 600)
    resampled = np.random.default_rng(0).integers(150, size=450)
    model = ResidualGPRegressor(RandomForestRegressor(5)).fit(rows[resampled], target[resampled])
    low, high = model.predict_interval(rows[150:]).T
    assert 0.84 < np.mean((low < target[150:]) & (target[150:] < high)) < 0.96


def test_intervals_hold_when_joint_training_learns_the_rows_by_heart():
    (rows, target), (new, truth) = make_data("one_target", 100), make_data("one_target", 2000, 1)
    net = make_net("one_target", module__width=32)
    model = DeepKernelRegressor(net, n_inducing=16, max_iter=80, net_learning_rate=0.02)
    low, high = model.fit(rows, target).predict_interval(new).T
    assert np.std(target - model.predict(rows)) < np.std(truth - model.predict(new)) / 2
    assert 0.82 < np.mean((low < truth) & (truth < high)) < 0.98


def test_the_exact_process_covaries_between_rows_as_scikit_learns_does():
    kernel, line = RBF(2, "fixed"), LinearRegression().fit(X, y)
    model = ResidualGPRegressor(FrozenEstimator(line), kernel=kernel, residuals="training")
    model.set_params(noise=NOISE).fit(X, y)
    residuals = y - line.predict(X)
    scale = ConstantKernel(np.mean(residuals**2), "fixed")
    gp = GaussianProcessRegressor(scale * kernel, alpha=NOISE**2).fit(scaled(X), residuals)
    mean, covariance = gp.predict(scaled(NEW), return_cov=True)
    assert_between_rows(model, line.predict(NEW) + mean, covariance)


def assert_between_rows(model, mean, covariance):
    expected = covariance + NOISE**2 * np.eye(len(NEW))
    assert_allclose(model.predict(NEW, return_cov=True)[1], expected, atol=1e-6)
    assert_drawn_from(model.sample_latent(NEW, 20_000, 0), mean, covariance)
