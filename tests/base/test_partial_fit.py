"""Rows added in parts give the posterior of one fit on all of them."""

import copy
import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from torch import nn

from sklaplace import (
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    RGPRRegressor,
)
from sklaplace._methods.laplace import approximation
from tests.support import MLP, everything, frozen_net, make_data, make_net, quick_builtin

NEW = make_data(n=10, seed=1)[0]
PARTS = [slice(0, 7), slice(7, 8), slice(8, 20), slice(20, None)]


def with_norm():
    return nn.Sequential(MLP(), nn.LayerNorm(3).double())


def assert_equals_one_fit(model, X, y):
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    whole = clone(model).fit(X, y, weights)
    for part in PARTS:
        model = pickle.loads(pickle.dumps(model.partial_fit(X[part], y[part], weights[part])))
    assert_allclose(everything(model, NEW), everything(whole, NEW), rtol=1e-6, atol=1e-9)
    for name in ("log_marginal_likelihood_", "prior_precision_", "noise_"):
        assert_allclose(getattr(model, name, 0), getattr(whole, name, 0), rtol=1e-6)
    return model


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
@pytest.mark.parametrize(("curvature", "prior"), [("ggn", 2.0), ("ef", "marglik")])
@pytest.mark.parametrize("task", ["multiclass", "one_target"])
def test_laplace(task, curvature, prior, structure, subset):
    X, y = make_data(task, 80)
    model = LaplaceClassifier(frozen_net(task, X, y))
    if task == "one_target":
        model = LaplaceRegressor(model.estimator, noise="auto" if prior == "marglik" else 0.4)
    model.set_params(
        subset_of_weights=subset,
        hessian_structure=structure,
        curvature=curvature,
        prior_precision=prior,
    )
    assert_equals_one_fit(model, X, y)


@pytest.mark.parametrize(
    "make",
    [
        lambda net: ICLAClassifier(net, prior_precision="marglik"),
        lambda net: ICLAClassifier(net, prior_precision="marglik", tuning_curvature="identity"),
        lambda net: RGPRClassifier(net, prior_precision=1.0, kernel_variance=0.1),
        lambda net: RGPRClassifier(
            ICLAClassifier(net), prior_precision="marglik", kernel_variance=0.1
        ),
        lambda net: LaplaceClassifier(net, hessian_structure="kron", prior_precision=1.0),
    ],
)
def test_other_methods(make):
    X, y = make_data(n=80)
    X[:, 3] = np.arange(80) == 5  # A quiet column, which RGPR tells by its extremes.
    assert_equals_one_fit(make(frozen_net("multiclass", X, y, with_norm)), X, y)


def test_rgpr_with_several_targets():
    X, y = make_data("targets", 80)
    base = LaplaceRegressor(frozen_net("targets", X, y), prior_precision=1.0, noise=[0.3, 0.8])
    assert_equals_one_fit(RGPRRegressor(base, kernel_variance=0.1), X, y)


def test_auto_takes_a_structure_that_suits_any_number_of_rows(monkeypatch):
    monkeypatch.setattr(approximation, "_LARGEST_FULL", 30)
    X, y = make_data(n=80)
    model = LaplaceClassifier(frozen_net("multiclass", X, y, with_norm), prior_precision=1.0)
    assert clone(model).fit(X[:8], y[:8]).hessian_structure_ == "kron"
    assert assert_equals_one_fit(model, X, y).hessian_structure_ == "kron"


def test_tuned_settings_stay_until_validation_rows_come():
    (X, y), (X_val, y_val) = make_data("one_target", 80), make_data("one_target", 50, seed=2)
    base = LaplaceRegressor(frozen_net("one_target", X, y), noise="constant")
    model = RGPRRegressor(base).partial_fit(X[:30], y[:30])
    first = model.prior_precision_, *model.kernel_variance_
    with pytest.warns(UserWarning, match="tuned on the first 30 rows"):
        model.partial_fit(X[30:60], y[30:60])
    assert_allclose((model.prior_precision_, *model.kernel_variance_), first)
    assert_allclose(model.noise_**2, np.mean((y - model.predict(X))[:60] ** 2))  # It was less.
    model.partial_fit(X[60:], y[60:], X_val=X_val, y_val=y_val)
    whole = clone(model).fit(X, y, X_val=X_val, y_val=y_val)
    ours, theirs = (each.predict(NEW, return_std=True)[1] for each in (model, whole))
    assert_allclose(ours, theirs, rtol=0.01)


def skewed(n, seed):
    X = make_data(n=n, seed=seed)[0]
    return X, X[:, 0] + np.random.default_rng(seed).lognormal(0, 0.7, n)


def counts(n, seed):
    X = make_data(n=n, seed=seed)[0]
    X[:, 3] = 0.5 + (X[:, 3] > 0)
    return X, np.random.default_rng(seed).poisson(X[:, 3] * np.exp(X[:, 0] / 3)) * 1.0


NOISES = {
    "normal": (lambda n, seed: make_data("one_target", n, seed), {"distribution": "normal"}),
    "targets": (lambda n, seed: make_data("targets", n, seed), {"distribution": "normal"}),
    "student": (lambda n, seed: make_data("one_target", n, seed), {}),
    "flexible": (skewed, {"distribution": "flexible", "target_bounds": None}),
    "poisson": (counts, {}),
    "exposure": (counts, {}),
}


@pytest.mark.filterwarnings("ignore:partial_fit keeps")
@pytest.mark.parametrize("noise", NOISES)
def test_later_errors_count_towards_the_noise(noise):
    (draw, options), n = NOISES[noise], 30 if noise == "student" else 300
    X, y = draw(n, 0)
    if noise == "exposure":
        net = FrozenEstimator(quick_builtin(False).set_params(exposure=3).fit(X, y))
    else:
        loss = {"criterion": nn.PoissonNLLLoss} if noise == "poisson" else {}
        net = frozen_net("targets" if y.ndim > 1 else "one_target", X, y, **loss)
    first = RGPRRegressor(LaplaceRegressor(net, **options)).fit(X, y)
    shift = [10, 0] if y.ndim > 1 else 10
    (X, y), (X_test, y_test) = draw(n, 1), draw(500, 2)

    like, wrong = copy.copy(first).partial_fit(X, y), copy.copy(first)
    for part in np.array_split(np.arange(n), 2):
        wrong.partial_fit(X[part], y[part] + shift)
    before, same, after = (it.predict(X_test, True)[1].mean(0) for it in (first, like, wrong))
    assert_allclose(same, before, rtol=0.3)
    assert np.ravel(after > 1.5 * before).tolist() == np.ravel(np.greater(shift, 0)).tolist()
    assert np.ravel(wrong.noise_ > 1.5 * first.noise_)[0]
    if noise not in ("poisson", "exposure"):  # No count with a mean near 1 is often above 10.
        low, high = np.moveaxis(wrong.predict_interval(X_test), -1, 0)
        assert np.mean((low < y_test + shift) & (y_test + shift < high)) > 0.8


def test_a_mixture_next_to_a_bound_covers_later_rows_that_are_far_from_its_mean():
    def draw(n, seed):
        X = make_data(n=n, seed=seed)[0]
        return X, np.random.default_rng(seed).lognormal(X[:, 0] / 2, 0.25)

    first, (X, y), (X_test, y_test) = draw(300, 0), draw(900, 1), draw(500, 2)
    net = LaplaceRegressor(quick_builtin(False)).fit(*first).net_
    model = LaplaceRegressor(FrozenEstimator(net), distribution="flexible").partial_fit(*first)
    assert model.target_bounds_ == (0, None)
    low, high = model.partial_fit(X, y + 10).predict_interval(X_test).T
    assert np.mean((low < y_test + 10) & (y_test + 10 < high)) > 0.8


def noisy_classes(n, seed):
    X = make_data(n=n, seed=seed)[0]
    return X, (2 * X[:, :3] + np.random.default_rng([seed, 1]).gumbel(size=(n, 3))).argmax(1)


@functools.cache
def first_part(kind):
    X, y = noisy_classes(300, 0)
    net = FrozenEstimator(quick_builtin(True).set_params(max_epochs=30).fit(X, y))
    return kind(net).partial_fit(X, y)


def doubt(model):
    X = noisy_classes(200, 2)[0]
    width = np.diff(model.predict_proba_interval(X)).mean()
    return np.array([1 - model.predict_proba(X).max(1).mean(), width])


@pytest.mark.parametrize("kind", [LaplaceClassifier, ICLAClassifier, RGPRClassifier])
@pytest.mark.parametrize("share", [1.0, 0.25])
def test_wrong_labels_make_a_classifier_no_surer_and_right_ones_still_do(kind, share):
    first, (X, y) = first_part(kind), noisy_classes(900, 1)
    with pytest.warns(UserWarning, match="left out these 900 rows"):
        wrong = copy.copy(first).partial_fit(X, (y + (np.arange(900) < share * 900)) % 3)
    assert_array_equal(doubt(wrong), doubt(first))
    right = copy.copy(first).partial_fit(X, y)
    assert doubt(right)[1] < doubt(first)[1]
    assert_array_equal(doubt(wrong.partial_fit(X, y)), doubt(right))


def test_wrong_labels_add_up_even_one_at_a_time():
    def feed(model, rows):
        for row in rows:
            model = pickle.loads(pickle.dumps(model.partial_fit(X[[row]], (y[[row]] + 1) % 3)))
        return model

    X, y = noisy_classes(60, 1)
    with pytest.warns(UserWarning, match="left out"):
        early = feed(copy.copy(first_part(LaplaceClassifier)), range(30))
    with pytest.warns(UserWarning, match="left out"):
        late = feed(copy.copy(early), range(30, 60))
    # Only the few get in whose wrong label the model finds likely.
    assert_allclose(doubt(late), doubt(early), rtol=0.015)


def test_right_rows_count_again_at_once_after_a_wrong_part():
    first, (X, y) = first_part(LaplaceClassifier), noisy_classes(300, 1)
    with pytest.warns(UserWarning, match="left out"):
        model = copy.copy(first).partial_fit(X, (y + 1) % 3)
    right = first.predict(X[:10])
    expected = copy.copy(first).partial_fit(X[:10], right)
    assert_array_equal(doubt(model.partial_fit(X[:10], right)), doubt(expected))


def test_one_stray_label_does_not_decide_however_heavy():
    first, (X, y) = first_part(LaplaceClassifier), noisy_classes(100, 1)
    p = first.predict_proba(X)
    row, y[row] = np.unravel_index(p.argmin(), p.shape)
    model = copy.copy(first).partial_fit(X, y, sample_weight=1 + 49 * (np.arange(100) == row))
    assert doubt(model)[1] < doubt(first)[1]


def test_noisy_labels_and_a_few_stray_ones_all_count():
    first, (X, y) = first_part(LaplaceClassifier), noisy_classes(600, 1)
    y[::100] = first.predict_proba(X[::100]).argmin(1)
    model = copy.copy(first)
    for part in np.array_split(np.arange(600), 12):
        model.partial_fit(X[part], y[part])
    whole = clone(first).set_params(prior_precision=first.prior_precision_)
    whole.fit(*map(np.concatenate, zip(noisy_classes(300, 0), (X, y), strict=True)))
    assert_allclose(*(it.predict_latent(NEW).variance for it in (model, whole)), rtol=1e-4)


@pytest.mark.parametrize("kind", [LaplaceClassifier, RGPRClassifier])
def test_at_a_fixed_prior_wrong_labels_count_as_in_one_fit(kind):
    X, y = make_data(n=200)
    model = kind(frozen_net("multiclass", X, y), prior_precision=1.0)
    model.set_params(**{"kernel_variance": 0.1} if kind is RGPRClassifier else {})
    assert_equals_one_fit(model, X, (y + 1) % 3)


def test_classes_name_the_labels_that_the_first_rows_lack():
    X, y = make_data()
    net, labels = FrozenEstimator(make_net().initialize()), np.array(["a", "b", "c"])[y]
    model = LaplaceClassifier(net, prior_precision=1.0)
    model.partial_fit(X[y == 1], labels[y == 1], classes=["a", "b", "c"])
    model.partial_fit(X[y != 1], labels[y != 1])
    assert_allclose(model.predict_proba(X), clone(model).fit(X, labels).predict_proba(X))


def test_it_needs_a_frozen_net():
    X, y = make_data()
    frozen_base = FrozenEstimator(LaplaceClassifier(frozen_net("multiclass", X, y)).fit(X, y))
    for model in (LaplaceClassifier(), RGPRClassifier(make_net()), RGPRClassifier(frozen_base)):
        assert not hasattr(model, "partial_fit")


@pytest.mark.parametrize(
    ("change", "rows", "message"),
    [
        ({"estimator__curvature": "ef"}, slice(None), "estimator__curvature has changed"),
        ({"layers": []}, slice(None), "layers has changed"),
        ({"estimator__estimator": FrozenEstimator(make_net().initialize())}, slice(None), "has ch"),
        ({}, slice(3), "3 features"),
    ],
)
def test_a_refused_call_loses_nothing(change, rows, message):
    X, y = make_data()
    base = LaplaceClassifier(frozen_net("multiclass", X, y), prior_precision=1.0)
    model = RGPRClassifier(base, kernel_variance=0.1).fit(X, y)
    before = everything(model, NEW)
    with pytest.raises(ValueError, match=message):
        model.set_params(**change).partial_fit(X[:, rows], y)
    assert_array_equal(everything(model, NEW), before)


def test_the_cached_curvature_is_left_alone():
    X, y = make_data(n=20)
    model = LaplaceClassifier(frozen_net("multiclass", X, y), prior_precision=1.0)
    before = everything(model.fit(X, y), NEW)
    model.partial_fit(X, y)
    assert_array_equal(everything(clone(model).fit(X, y), NEW), before)


def test_a_net_that_was_trained_further_is_refused():
    X, y = make_data()
    net = frozen_net("multiclass", X, y)
    model = RGPRClassifier(net, prior_precision=1.0, kernel_variance=0.1).fit(X, y)
    net.estimator.partial_fit(X, y)
    with pytest.raises(ValueError, match="trained further"):
        model.partial_fit(X, y)


def test_a_number_gives_way_to_tuning_only_with_validation_rows():
    (X, y), (X_val, y_val) = make_data(), make_data(seed=2)
    model = LaplaceClassifier(frozen_net("multiclass", X, y), prior_precision=5.0)
    model.fit(X[:20], y[:20]).set_params(prior_precision=7.0).partial_fit(X[20:30], y[20:30])
    with pytest.raises(ValueError, match="prior_precision has changed to 'nll'"):
        model.set_params(prior_precision="nll").partial_fit(X[30:], y[30:])
    model.partial_fit(X[30:], y[30:], X_val=X_val, y_val=y_val)
    whole = clone(model).fit(X, y, X_val=X_val, y_val=y_val)
    assert_allclose(model.partial_fit(X, y).prior_precision_, whole.prior_precision_, rtol=1e-3)


@pytest.mark.parametrize("kind", [LaplaceClassifier, ICLAClassifier])
def test_the_variance_for_a_new_gap_follows_all_the_rows(kind):
    X, y = make_data()
    model = kind(FrozenEstimator(quick_builtin(True).fit(X, y)), prior_precision=100.0)
    gaps = np.where([True, False, False, False], np.nan, NEW)
    whole = clone(model).fit(X, y)
    model.partial_fit(X[:1], y[:1]).partial_fit(X[1:], y[1:])
    assert_allclose(*(each.predict_latent(gaps).variance for each in (model, whole)), rtol=0.02)
