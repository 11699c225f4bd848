"""Tuning the prior and the noise out of sample."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import log_loss
from skorch.dataset import ValidSplit
from skorch.helper import predefined_split

from sklaplace import ICLAClassifier, LaplaceClassifier, LaplaceRegressor
from sklaplace._data.fit_data import FitData
from sklaplace._methods.laplace.variances import left_out_covariances
from tests.reference import DenseLaplace, diagonals
from tests.support import ALL, frozen_net, make_data, make_net, ridge_net

OVERFIT = {"module__width": 24, "max_epochs": 150}


def nll(model, X, y):
    if hasattr(model, "classes_"):
        return log_loss(y, model.predict_proba(X))
    return -stats.norm(*model.predict(X, return_std=True)).logpdf(y).mean()


@pytest.fixture(scope="module")
def overfit_classifier():
    X, y = make_data(n=80)
    return X, y, frozen_net("multiclass", X, y, **OVERFIT)


@pytest.fixture(scope="module")
def overfit_regressor():
    X, y = make_data("one_target", 80)
    return X, y, frozen_net("one_target", X, y, **OVERFIT)


@pytest.mark.parametrize(
    "model",
    [
        LaplaceClassifier(link="probit"),
        LaplaceClassifier(subset_of_weights="last_layer", hessian_structure="diag"),
        LaplaceClassifier(hessian_structure="kron", curvature="ef", link="mc", n_mc_samples=64),
        ICLAClassifier(),
    ],
    ids=str,
)
def test_nll_is_as_good_as_a_brute_force_search(model, overfit_classifier):
    X, y, net = overfit_classifier
    X_val, y_val = make_data(n=150, seed=1)
    model.set_params(estimator=net, prior_precision="nll").fit(X, y, X_val=X_val, y_val=y_val)
    tuned = nll(model, X_val, y_val)
    grid = [
        nll(model.set_params(prior_precision=prior).fit(X, y), X_val, y_val)
        for prior in np.logspace(-4, 4, 25)
    ]
    assert tuned < min(grid) + 1e-3
    assert tuned < log_loss(y_val, net.predict_proba(X_val)) - 0.1


@pytest.mark.thorough
@pytest.mark.parametrize("curvature", ["ggn", "ef"])
@pytest.mark.parametrize("prior", ["nll", 30.0])
def test_noise_and_prior_are_tuned_together(curvature, prior, overfit_regressor):
    X, y, net = overfit_regressor
    X_val, y_val = make_data("one_target", 150, seed=1)
    model = LaplaceRegressor(net, curvature=curvature, prior_precision=prior, noise="constant")
    tuned = nll(model.fit(X, y, X_val=X_val, y_val=y_val), X_val, y_val)
    priors = np.logspace(-2, 5, 8) if prior == "nll" else [prior]
    grid = [
        nll(model.set_params(prior_precision=p, noise=s).fit(X, y), X_val, y_val)
        for p in priors
        for s in np.geomspace(0.1, 1, 8)
    ]
    assert tuned < min(grid) + 1e-3


@pytest.mark.parametrize("n", [4, 30])
def test_leave_one_out_equals_refitting_a_linear_model(n):
    (X, Y), prior, noise = make_data("targets", n), 2.0, [0.5, 1.1]
    model = LaplaceRegressor(ridge_net(X, Y, prior, noise)[0], prior_precision=prior, noise=noise)
    context = model._fit(FitData.checked(model, X, Y))
    likelihood = model._model.likelihood.at(context.network, context.training.rows)
    arguments = context.network, model._model.posterior.curvature, context.training, likelihood
    means = context.held_out.outputs
    ((_, _, variances),) = left_out_covariances(*arguments, [prior], "marginal")

    for i in range(n):
        rest = np.delete(X, i, 0), np.delete(Y, i, 0)
        net = ridge_net(*rest, prior, noise)[0]
        dense = DenseLaplace(net.module_, *rest, ["weight", "bias"], prior, noise=np.array(noise))
        mean, covariance = dense.latent(X[[i]])
        assert_allclose(means[i], mean[0], atol=1e-4)
        assert_allclose(variances[0, i], diagonals(covariance)[0], rtol=1e-4)


@pytest.mark.parametrize("curvature", ["ggn", "ef"])
def test_a_classifiers_left_out_variance_drops_the_rows_curvature(curvature):
    X, y = make_data(n=15)
    net = frozen_net("multiclass", X, y)
    model = LaplaceClassifier(net, prior_precision=0.5, curvature=curvature)
    context = model._fit(FitData.checked(model, X, y))
    arguments = (
        context.network,
        model._model.posterior.curvature,
        context.training,
        model._model.likelihood,
    )
    ((_, _, covariances),) = left_out_covariances(*arguments, [0.5], "joint")
    dense = DenseLaplace(net.module_, X[1:], y[1:], ALL, 0.5, curvature=curvature)
    assert_allclose(covariances[0, 0], dense.latent(X[:1])[1][0], rtol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_an_overfit_regressor_covers_on_average_with_no_rows_held_out(subset):
    X_test, y_test = make_data("one_target", 2000, seed=99)
    naive, ours = [], []
    for seed in range(6):  # From 80 rows, one training set's coverage is anywhere in 75% to 90%.
        X, y = make_data("one_target", 80, seed)
        model = LaplaceRegressor(make_net("one_target", **OVERFIT), subset_of_weights=subset)
        low, high = model.fit(X, y).predict_interval(X_test).T
        ours.append((low < y_test) & (y_test < high))
        naive.append(np.abs(y_test - model.predict(X_test)) < 1.645 * np.std(y - model.predict(X)))
    assert np.mean(naive) < 0.6
    assert 0.8 < np.mean(ours) < 0.97


def test_an_overfit_classifier_improves_with_no_rows_held_out(overfit_classifier):
    X, y, net = overfit_classifier
    X_test, y_test = make_data(n=2000, seed=2)
    plain = log_loss(y_test, net.predict_proba(X_test))
    assert nll(LaplaceClassifier(net).fit(X, y), X_test, y_test) < 0.7 * plain


def test_held_out_rows_tune_and_stay_out_of_the_curvature():
    X, y = make_data(n=100)
    model = LaplaceClassifier(make_net(train_split=ValidSplit(5), **OVERFIT)).fit(X, y)
    explicit = LaplaceClassifier(make_net(**OVERFIT))
    explicit.fit(X[20:], y[20:], X_val=X[:20], y_val=y[:20])
    assert_allclose(model.prior_precision_, explicit.prior_precision_)
    assert_allclose(model.predict_proba(X), explicit.predict_proba(X))


def test_a_predefined_split_holds_none_of_our_rows_out():
    X, y = make_data(n=50)
    other = torch.utils.data.TensorDataset(*map(torch.tensor, make_data(n=20, seed=1)))
    split = LaplaceClassifier(make_net(train_split=predefined_split(other))).fit(X, y)
    assert_allclose(
        split.predict_proba(X), LaplaceClassifier(make_net()).fit(X, y).predict_proba(X)
    )


@pytest.mark.parametrize("varies", [True, False])
def test_auto_noise_follows_the_input_only_where_it_should(varies):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, size=(1500, 4))
    deviation = 0.3 * np.exp(0.7 * X[:, 0] * varies)
    y = X[:, 0] + X[:, 1] + deviation * rng.normal(size=len(X))
    model = LaplaceRegressor(make_net("one_target", module__width=8)).fit(X, y)
    noise = np.sqrt(model.predict_uncertainty(X).aleatoric)
    assert np.median(np.abs(np.log(noise / deviation))) < 0.2
    assert (np.ptp(noise) > 0) == varies
    assert_allclose(model.noise_, np.sqrt(np.mean(noise**2)))
    far = np.sqrt(model.predict_uncertainty(1e6 * X).aleatoric)
    assert noise.min() * 0.999 <= far.min() <= far.max() <= noise.max() * 1.001


def test_varying_noise_weights_the_curvature():
    X, y = make_data("targets", 80)
    net = frozen_net("targets", X, y)
    model = LaplaceRegressor(net, noise="heteroscedastic", prior_precision=2.0).fit(X, y)
    noise = np.sqrt(model.predict_uncertainty(X).aleatoric)
    dense = DenseLaplace(net.module_, X, y, ALL, 2.0, noise=noise)
    assert np.ptp(noise, axis=0).min() > 0
    assert_allclose(model.predict_latent(X).variance, diagonals(dense.latent(X)[1]), rtol=1e-7)
    assert_allclose(model.log_marginal_likelihood_, dense.evidence)


@pytest.mark.parametrize("copies", [1, 3])
def test_weights_and_copies_are_left_out_whole(copies):
    X, y = make_data("one_target", 40)
    net = frozen_net("one_target", X, y, **OVERFIT)
    plain = LaplaceRegressor(net, noise="constant").fit(X, y)
    rows = np.repeat(np.arange(40), copies)
    heavier = LaplaceRegressor(net, noise="constant").fit(X[rows], y[rows], np.full(len(rows), 1.1))
    fresh = make_data("one_target", 200, seed=1)[0]
    deviations = [model.predict(fresh, return_std=True)[1].mean() for model in (plain, heavier)]
    assert_allclose(*deviations, rtol=0.15)


def test_weights_that_count_too_few_rows_get_a_warning(overfit_classifier):
    X, y, net = overfit_classifier
    with pytest.warns(UserWarning, match="divide them by their mean"):
        LaplaceClassifier(net).fit(X, y, np.full(len(y), 1 / len(y)))
