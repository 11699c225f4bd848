import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from torch import nn

from sklaplace import (
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    RGPRRegressor,
)
from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import Inference
from sklaplace._base.posterior import Posterior
from sklaplace._data import rows
from sklaplace._likelihoods.gaussian import Gaussian, narrow
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace.datasets import uniform_noise
from sklaplace.nets import freeze
from tests import reference
from tests.support import ALL, frozen_net, make_data, make_net, quick_builtin

NEW = make_data(n=12, seed=1)[0] * 2
RELU = {"module__activation": nn.ReLU, "module__width": 16}


def layers_of(net, X):
    m = net.module_
    with torch.no_grad():
        first = m.act1(m.first(torch.tensor(X)))
        return X, first.numpy(), m.act2(m.second(first)).numpy()


def added_variance(net, X, new, kernel_variance):
    pairs = zip(layers_of(net, X), layers_of(net, new), strict=True)
    return np.array([reference.spline_variance(*pair) for pair in pairs]).T @ kernel_variance


@pytest.mark.parametrize("budget", [rows.BATCH_BUDGET, 500])
@pytest.mark.parametrize("link", ["probit", "centered_probit", "mc"])
def test_the_classifier_matches_the_reference(link, budget, monkeypatch):
    monkeypatch.setattr(rows, "BATCH_BUDGET", budget)
    X, y = make_data()
    net, variances = frozen_net("multiclass", X, y), [0.5, 0.1, 2.0]
    base = LaplaceClassifier(net, prior_precision=3.0, link=link, n_mc_samples=4096)
    model = RGPRClassifier(base, kernel_variance=variances).fit(X, y)
    mean, covariance = reference.DenseLaplace(net.module_, X, y, ALL, 3.0).latent(NEW)
    covariance += added_variance(net, X, NEW, variances)[:, None, None] * np.eye(3)

    assert model.layers_ == ["act1", "act2"]
    assert_allclose(model.predict_latent(NEW), (mean, reference.diagonals(covariance)))
    if link == "mc":
        expected = reference.sampled_probabilities(mean, covariance).mean(1)
        assert_allclose(model.predict_proba(NEW), expected, atol=6e-3)
    else:
        assert_allclose(
            model.predict_proba(NEW), reference.probit(mean, covariance, link != "probit")
        )


def test_the_regressor_adds_the_same_variance_to_every_target():
    X, y = make_data("targets")
    net = frozen_net("targets", X, y)
    model = RGPRRegressor(net, kernel_variance=0.2).fit(X, y)
    (mean, deviation), (base_mean, base_deviation) = (
        m.predict(NEW, return_std=True) for m in (model, model.estimator_)
    )
    assert_array_equal(mean, base_mean)
    added = added_variance(net, X, NEW, [0.2] * 3)
    assert_allclose(deviation**2 - base_deviation**2, np.c_[added, added])


def test_the_builtin_kernel_variance_is_in_standardised_units():
    X, y = make_data("one_target")
    model = RGPRRegressor(quick_builtin(False), kernel_variance=1.0, layers=[]).fit(X, 50 * y)
    added = model.predict_latent(NEW).variance - model.estimator_.predict_latent(NEW).variance
    z = (NEW - X.mean(axis=0)) / X.std(axis=0)
    assert_allclose(added[:, 0], np.var(50 * y) * np.mean(np.abs(z) ** 3, 1) / 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("task", "kind", "base"),
    [
        ("multiclass", RGPRClassifier, LaplaceClassifier(link="mc", ood_score="entropy")),
        ("one_logit", RGPRClassifier, LaplaceClassifier(ood_score="mutual_information")),
        ("binary", RGPRClassifier, ICLAClassifier(ood_score="variance")),
        ("targets", RGPRRegressor, LaplaceRegressor(noise="heteroscedastic")),
    ],
)
def test_zero_kernel_variance_is_the_base(task, kind, base):
    X, y = make_data(task)
    base.set_params(estimator=make_net(task))
    model = kind(base, kernel_variance=0).fit(X, y)
    base.fit(X, y)
    for method in ("predict", "predict_latent", "predict_uncertainty", "score_samples"):
        assert_array_equal(getattr(model, method)(NEW), getattr(base, method)(NEW))


@pytest.mark.parametrize("builtin", [False, True])
def test_variance_grows_as_the_cube_along_any_ray(builtin):
    X, y = make_data("one_target")
    net = quick_builtin(False) if builtin else make_net("one_target", **RELU)
    model = RGPRRegressor(net).fit(X, y)

    def growth(m):
        return m.predict_latent(1e11 * NEW).variance / m.predict_latent(1e10 * NEW).variance

    assert_allclose(growth(model), 1000, rtol=1e-3)
    assert growth(model.estimator_).max() < 101


@pytest.mark.parametrize(
    ("task", "base"),
    [
        ("multiclass", LaplaceClassifier(link="probit")),
        ("multiclass", LaplaceClassifier(subset_of_weights="last_layer")),
        ("multiclass", LaplaceClassifier(link="mc")),
        ("one_logit", LaplaceClassifier()),
        ("multiclass", ICLAClassifier()),
    ],
)
def test_confidence_falls_to_uniform(task, base):
    X, y = make_data(task)
    base.set_params(estimator=make_net(task, module__dtype=torch.float32, **RELU))
    model = RGPRClassifier(base).fit(X, y)
    uniform = 1 / len(model.classes_)
    excess = [model.score_samples(alpha * NEW).mean() - uniform for alpha in (1e8, 1e10, 1e30)]
    stuck = [model.estimator_.score_samples(alpha * NEW).mean() - uniform for alpha in (1e8, 1e30)]
    assert stuck[1] == pytest.approx(stuck[0], rel=1e-3)  # The base's confidence stops falling.
    assert stuck[1] > 0.02
    if base.link == "mc":
        assert excess[2] < 0.02
    else:
        assert_allclose(excess[0] / excess[1], 10, rtol=0.05)  # As α^(-1/2).
        assert excess[2] < 1e-9


@pytest.mark.parametrize("objective", ["nll", "ood"])
def test_tuning_minimises_its_objective(objective):
    X, y = make_data(n=80)
    X_val, y_val = make_data(n=200, seed=1)
    outliers = 3 * make_data(n=100, seed=2)[0]
    net = frozen_net("multiclass", X, y, max_epochs=80, **RELU)
    model = RGPRClassifier(net, prior_precision=1e4, kernel_variance=objective, outliers=outliers)
    best = model.fit(X, y, X_val=X_val, y_val=y_val).kernel_variance_

    def loss(kernel_variance):
        model.set_params(kernel_variance=kernel_variance).fit(X, y)
        reward = 0.5 * model.predict_log_proba(outliers).mean() * (objective == "ood")
        return log_loss(y_val, model.predict_proba(X_val)) - reward

    others = [*np.logspace(-2, 3, 6), *(best * (1 + s * e) for e in np.eye(3) for s in (-0.3, 0.3))]
    assert best[0] > 0
    assert loss(best) < min(map(loss, others)) + 2e-4
    assert loss(best) < loss(0) - 0.05


def test_outliers_widen_a_regressors_variance_on_them():
    X, y = make_data("one_target", 200)
    X_test, y_test = make_data("one_target", 500, seed=3)
    net, received = make_net("one_target", max_epochs=60), []

    def generator(rows):
        received.append(rows)
        return uniform_noise(3 * rows)

    plain = RGPRRegressor(net, kernel_variance="nll").fit(X, y)
    wary = RGPRRegressor(net, outliers=generator).fit(X, y)
    far = uniform_noise(3 * X, random_state=1)
    assert_array_equal(received, [X])
    assert wary.score_samples(far).mean() < 1.5 * plain.score_samples(far).mean()
    losses = [
        -stats.norm(*m.predict(X_test, return_std=True)).logpdf(y_test) for m in (plain, wary)
    ]
    assert losses[1].mean() < losses[0].mean() + 0.1


def test_the_inputs_kernel_variance_keeps_a_floor():
    X, y = make_data(n=200)
    model = RGPRClassifier(make_net(max_epochs=1)).fit(X, y)  # Underconfident: it wants none.
    assert 0.01 < model.kernel_variance_[0] < 1


def test_quiet_units_do_not_make_ordinary_rows_explode():
    X, y = make_data(n=300)
    X[:, 2] = 7.0
    X[:, 3] = 0.0
    X[0, 3] = 1e-4
    model = RGPRClassifier(make_net(**RELU), kernel_variance=1.0, prior_precision=1e9).fit(X, y)
    new = X[:50] + np.array([0, 0, 0.1, 0.1])
    assert model.predict_latent(new).variance.max() < 100


def test_columns_in_small_units_are_standardised_like_any_other():
    X, y = make_data()
    X = X * [1e-6, 1, 1, 1e3]
    model = RGPRClassifier(make_net(), kernel_variance=1.0, layers=[], prior_precision=1e15)
    variance = model.fit(X, y).predict_latent(X).variance[:, 0]
    assert_allclose(variance, reference.spline_variance(X, X), rtol=1e-5)


def test_the_prior_is_set_on_a_clone():
    X, y = make_data()
    base = LaplaceClassifier(make_net(), prior_precision=1.0)
    model = RGPRClassifier(base, prior_precision=7.0).fit(X, y)
    assert (model.prior_precision_, model.estimator_.prior_precision) == (7.0, 7.0)
    assert base.prior_precision == 1.0
    assert not hasattr(base, "net_")


def test_a_frozen_base_is_used_as_it_is(trainings, one_search):
    X, y = make_data()
    base = LaplaceClassifier(make_net()).fit(X, y)
    expected = RGPRClassifier(base).fit(X, y).predict_proba(NEW)
    model = RGPRClassifier(FrozenEstimator(base), memory=None).fit(X, y)
    assert len(trainings) == 1
    base.fit(X[:30], y[:30])
    assert_allclose(model.predict_proba(NEW), expected)
    with pytest.raises(ValueError, match="prior_precision cannot be set on a frozen base"):
        RGPRClassifier(FrozenEstimator(base), prior_precision=1.0).fit(X, y)


class UnitPosterior(Posterior):
    def marginals(self, batch, view):
        mean = batch.recording.outputs()
        covariance = torch.eye(3, dtype=mean.dtype).expand(len(mean), 3, 3)
        return Gaussian(mean, narrow(covariance, view), view)

    def held_out(self, context, likelihood):
        return HeldOut(context.training, self.latent(context.training.rows), "estimate")


class UnitVariance(GaussianClassifier):
    """A base that the package has never heard of."""

    link, n_mc_samples, ood_score, random_state, memory = "probit", 8, "confidence", 0, None
    verbose, cv = 0, None

    def __init__(self, estimator=None):
        self.estimator = estimator

    def _infer(self, context):
        likelihood = self._estimate_likelihood(context).model
        return Inference(context, UnitPosterior(context.network), likelihood)


def test_a_new_base_needs_only_the_protocol():
    X, y = make_data()
    model = RGPRClassifier(UnitVariance(make_net())).fit(X, y)
    added = added_variance(model.net_, X, NEW, model.kernel_variance_)
    assert_allclose(model.predict_latent(NEW).variance[:, 0], 1 + added)
    with pytest.raises(ValueError, match="UnitVariance has no prior_precision"):
        model.set_params(prior_precision=1.0).fit(X, y)


def test_a_classifiers_default_is_as_large_as_ordinary_rows_allow():
    (X, y), (X_val, y_val) = make_data(n=200), make_data(n=300, seed=1)
    model = RGPRClassifier(make_net(max_epochs=8), prior_precision=1e4)
    model.fit(X, y, X_val=X_val, y_val=y_val)
    own = softmax(model.predict_latent(X_val).mean, axis=1)
    divergence = stats.entropy(own, model.predict_proba(X_val), axis=1).mean()
    gain = stats.entropy(np.bincount(y_val)) - log_loss(y_val, own)
    allowance = min(0.01, 0.02 * gain, 0.01 * stats.entropy(own, axis=1).mean())
    assert divergence == pytest.approx(allowance, rel=0.02)
    assert (model.kernel_variance_ > 0).all()

    bold = RGPRClassifier(make_net(max_epochs=80), prior_precision=1e4)
    found = bold.fit(X, y, X_val=X_val, y_val=y_val).kernel_variance_
    bold.set_params(kernel_variance="nll").fit(X, y, X_val=X_val, y_val=y_val)
    assert_allclose(found, bold.kernel_variance_)


def test_it_leaves_a_rare_class_rare_where_the_columns_tell_nothing():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 4)), rng.random(600) < 0.05
    assert RGPRClassifier().fit(X, y).predict_proba(X)[:, 1].mean() == pytest.approx(
        y.mean(), abs=0.015
    )


def test_slight_noise_on_quiet_pixels_adds_little_doubt():
    rng = np.random.default_rng(0)
    images = np.zeros((300, 1, 8, 8))
    images[:, :, 1:7, 1:7] = rng.random((300, 1, 6, 6))
    images[0] += 0.01
    net = freeze(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)).double())
    model = RGPRClassifier(net, prior_precision=1e12, kernel_variance=1.0, layers=[])
    model.fit(images, np.arange(300) % 2)
    noisy = images + 0.1 * rng.normal(size=images.shape)
    clean, noisy, far = (
        model.predict_latent(it).variance.mean() for it in (images, noisy, images + 1)
    )
    assert noisy < 2 * clean < far / 20
