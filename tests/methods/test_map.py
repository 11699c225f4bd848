"""The plain network, and temperature scaling on top of it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss

from sklaplace import LaplaceClassifier, MAPClassifier, MAPRegressor
from tests.support import frozen_net, make_data, make_net, quick_builtin

NEW = 2 * make_data(n=20, seed=1)[0]


@pytest.mark.parametrize("link", ["auto", "probit", "mc"])
@pytest.mark.parametrize("task", ["multiclass", "binary", "one_logit"])
def test_the_probabilities_are_the_nets_own(task, link):
    X, y = make_data(task)
    net = frozen_net(task, X, y)
    model = MAPClassifier(net, link=link).fit(X, y)
    assert_allclose(model.predict_proba(NEW), net.predict_proba(NEW))
    assert not model.predict_latent(NEW).variance.any()
    assert_allclose(model.predict_uncertainty(NEW).epistemic, 0, atol=1e-12)


def test_the_builtin_net_is_left_plain_even_for_a_new_gap():
    model = MAPClassifier(quick_builtin(True)).fit(*make_data())
    rows = np.where(np.eye(20, 4), np.nan, NEW)
    assert_allclose(model.predict_proba(rows), model.net_.predict_proba(rows))


def test_the_noise_is_the_error_on_unseen_rows():
    (X, y), (X_val, y_val) = make_data("targets"), make_data("targets", seed=2)
    net = frozen_net("targets", X, y)
    model = MAPRegressor(net, noise="constant").fit(X, y, X_val=X_val, y_val=y_val)
    errors = np.sqrt(np.mean((net.predict(X_val) - y_val) ** 2, axis=0))
    assert_allclose(model.predict(NEW, return_std=True), (net.predict(NEW), [errors] * 20))
    assert_allclose(model.noise_, errors)
    assert model.noise_model_ == "constant"
    assert_allclose(MAPRegressor(net, noise=[2, 3]).fit(X, y).noise_, [2, 3])


def test_the_noise_can_follow_the_input():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1400, 4))
    y = X[:, 0] + 0.2 * np.exp(X[:, 0] / 2) * rng.normal(size=1400)
    model = MAPRegressor(make_net("one_target")).fit(X[:400], y[:400])
    low, high = model.predict_interval(X[400:]).T
    assert model.noise_model_ == "heteroscedastic"
    assert np.mean((low < y[400:]) & (y[400:] < high)) == pytest.approx(0.9, abs=0.04)


def test_laplace_finds_the_same_net_in_the_cache(trainings, one_search):
    for kind in (MAPClassifier, LaplaceClassifier):
        kind(make_net()).fit(*make_data())
    assert len(trainings) == 1


@pytest.mark.parametrize("task", ["multiclass", "one_logit"])
def test_temperature_scaling_divides_the_logits_by_the_best_number(task):
    (X, y), (X_val, y_val) = make_data(task), make_data(task, n=300, seed=2)
    plain = MAPClassifier(make_net(task, max_epochs=60, module__width=16)).fit(X, y)
    scaled = CalibratedClassifierCV(FrozenEstimator(plain), method="temperature").fit(X_val, y_val)

    def at(temperature, rows):
        logits = plain.predict_latent(rows).mean
        logits = np.c_[0 * logits, logits] if task == "one_logit" else logits
        return softmax(logits / temperature, axis=1)

    best = minimize_scalar(lambda t: log_loss(y_val, at(t, X_val)), bounds=(0.1, 30)).x
    assert best > 1.5
    assert_allclose(scaled.predict_proba(X_val), at(best, X_val), atol=5e-3)
    assert_array_equal(scaled.predict(NEW), plain.predict(NEW))


def test_temperature_scaling_by_cross_validation_lowers_the_loss():
    (X, y), (X_test, y_test) = make_data(), make_data(n=500, seed=2)
    plain = MAPClassifier(make_net(max_epochs=60, lr=0.05, module__width=32))
    scaled = CalibratedClassifierCV(plain, method="temperature", cv=3, ensemble=False)
    before, after = (log_loss(y_test, m.fit(X, y).predict_proba(X_test)) for m in (plain, scaled))
    assert after < 0.8 * before
